"""The part of a state that PyTorch's models and optimizers make up."""

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import AveragedModel

from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._hsdp.unit import unit_of
from gradbus._launcher import recovery_mode
from gradbus._state.items import Item
from gradbus._state.trees import Reader, Writer, leaves_of
from gradbus.torch._state import modules, optimizers, wrappers
from gradbus.torch._state.gradients import GradientsItem, note_applied
from gradbus.torch._state.tensors import note_mesh
from gradbus.torch._tensors import is_dtensor


def _with_attributes(value: object) -> Iterator[object]:
    """Yields a named object, and what it holds directly, as a trainer holds an optimizer."""
    yield value
    if not isinstance(value, nn.Module):
        yield from leaves_of(list(getattr(value, "__dict__", {}).values()))


def _instances(base: type) -> list[Any]:
    classes = [base]
    for each in classes:
        classes += each.__subclasses__()
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]


def _left_out(value: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"State: the script's {type(value).__name__} would start afresh after a failure; add it to "
        "the arguments of gradbus.State()"
    )


class TrainingItem(Item):
    """All the models and optimizers among `objects`."""

    def __init__(self, objects: Mapping[str, object], wait_for_copies: Callable[[], None]) -> None:
        self.gradients = GradientsItem()
        self._wait_for_copies = wait_for_copies
        self._held = [each for value in objects.values() for each in _with_attributes(value)]
        self._models = {name: each for name, each in objects.items() if isinstance(each, nn.Module)}
        # The gradients of a spoiled step must be cleared, also in a model that is not named.
        for number, module in enumerate(reversed(wrappers.fsdp_modules())):
            if any(parameter.requires_grad for parameter in module.parameters()):
                self._models[f"FSDP2 module {number}"] = module
        found = (each for each in self._held if isinstance(each, Optimizer))
        self._optimizers = list({o: None for each in found for o in optimizers.with_inner(each)})
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def check_nothing_is_left_out(self) -> None:
        schedulers = _instances(LRScheduler)
        ours = [each for each in schedulers if getattr(each, "optimizer", None) in self._optimizers]
        scalers = [each for each in _instances(torch.amp.GradScaler) if each.is_enabled()]
        inner = [each for outer in ours for each in getattr(outer, "_schedulers", ())]
        held = [*self._held, *inner, *self._modules().values()]
        for each in ours + scalers + _instances(AveragedModel):
            if not any(each is other for other in held):
                raise _left_out(each)
        for name, parameter in self._parameters(self._modules()).items():
            modules.check_parameter(name, parameter)
            if is_dtensor(parameter) and recovery_mode() == "shrink":
                raise UnsupportedError(
                    "State: a sharded model cannot go on with fewer ranks; run it with "
                    "--max-restarts instead of --min-ranks"
                )

    def obstacle(self) -> str | None:
        return wrappers.obstacle(self._modules().values())

    def note_meshes(self) -> None:
        for parameter in filter(is_dtensor, self._parameters(self._modules()).values()):
            note_mesh(parameter.device_mesh)  # type: ignore[attr-defined]

    def forget_step(self) -> None:
        wrappers.forget_step(self._modules().values())

    def guard_background_copies(self) -> None:
        for optimizer in self._optimizers:
            optimizers.guard_state(optimizer, self._wait_for_copies)

    def save(self, writer: Writer, name: str) -> Any:
        for optimizer in self._stepped:
            if optimizer not in self._optimizers:
                raise _left_out(optimizer)
        wrappers.reshard()
        found = self._modules()
        parameters, replicas = self._parameters(found), wrappers.replicas_of(found.values())
        skeleton = {
            "parameters": {
                path: writer.store(each, path, replicas=replicas.get(each))
                for path, each in parameters.items()
            },
            "states": [],
        }
        for number, (optimizer, states) in enumerate(self._states(parameters)):
            stock = optimizers.is_stock(optimizer)
            background = optimizers.copies_in_background(optimizer)
            skeleton["states"].append(  # type: ignore[attr-defined]
                {
                    path: writer.store(
                        state,
                        f"optimizer {number}/{path}",
                        replicas=replicas.get(parameters[path]) if stock else None,
                        background=background,
                    )
                    for path, state in states.items()
                }
            )
        return skeleton | writer.store(self._rest(found), "")

    def prepare(self, reader: Reader, skeleton: Any) -> None:
        found = self._modules()
        parameters = self._parameters(found)
        if missing := skeleton["parameters"].keys() ^ parameters.keys():
            raise InvalidArgumentError(
                f"State: the parameter {min(missing)!r} is in only one of the snapshot and this "
                "process; make all parameters before the loop begins"
            )
        states = [states for _, states in self._states(parameters)]
        reader.prepare(skeleton, {"parameters": parameters, "states": states} | self._rest(found))

    def load(self, saved: Any) -> None:
        found = self._modules()
        parameters = self._parameters(found)
        for path, parameter in parameters.items():
            modules.load_parameter(parameter, saved["parameters"][path])
        for path, module in found.items():
            modules.load_own_state(module, saved["modules"][path])
        for optimizer, settings, states in zip(
            self._optimizers, saved["optimizers"], saved["states"], strict=True
        ):
            by_parameter = {parameters[path]: state for path, state in states.items()}
            optimizers.load_optimizer(optimizer, settings, by_parameter)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepped.add(optimizer)
        note_applied(optimizer)

    def _modules(self) -> dict[str, nn.Module]:
        """Returns each module once, by a name that is the same in every process."""
        seen: set[nn.Module] = set()
        return {
            path: module
            for name, model in self._models.items()
            for path, module in model.named_modules(seen, name)
        }

    def _parameters(self, found: Mapping[str, nn.Module]) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {}
        for path, module in found.items():
            if (unit := unit_of(module)) is not None and unit.weights.holders:
                unit.shard()
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    names.setdefault(parameter, f"{path}.{name}")
        for number, optimizer in enumerate(self._optimizers):
            for index, tensor in enumerate(optimizers.parameters_of(optimizer)):
                names.setdefault(tensor, f"optimizer {number}.{index}")
        return {name: parameter for parameter, name in names.items()}

    def _states(self, parameters: Mapping[str, Tensor]) -> Iterator[tuple[Optimizer, Any]]:
        for optimizer in self._optimizers:
            state = optimizer.state
            yield optimizer, {path: state[p] for path, p in parameters.items() if p in state}

    def _rest(self, found: Mapping[str, nn.Module]) -> dict[str, Any]:
        return {
            "modules": {path: modules.own_state(module) for path, module in found.items()},
            "optimizers": list(map(optimizers.settings_of, self._optimizers)),
        }
