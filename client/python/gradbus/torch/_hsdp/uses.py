"""Tracks which modules hold a unit's parameters, also when the model changes after `hsdp()`."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.unit import unit_of
from gradbus.torch._hsdp.shards import Shard, Use, replace_parameter, shard_of

_registrations = 0  # How often any module has been given a parameter or a submodule.


def _count_registration(*_: object) -> None:
    global _registrations
    _registrations += 1


@functools.cache
def _watch_registrations() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_count_registration)
    nn.modules.module.register_module_module_registration_hook(_count_registration)


class Uses:
    """The parameters within one unit's module. It looks again only after a registration."""

    def __init__(self, unit: Any) -> None:
        _watch_registrations()
        self.nested: set[Any] = set()  # The units within the module.
        self._unit = unit
        self._seen = -1
        self._unmanaged: dict[str, Tensor] = {}

    def follow_module(self, *, always: bool = False) -> None:
        """Records every use of a sharded parameter that no other unit has recorded."""
        if self._seen == _registrations and not always:
            return
        unit = self._unit
        shards = [shard for owner in unit.owners for shard in owner.weights.shards]
        if not always and any(s.owner.weights.holders or s.borrowed is not None for s in shards):
            return
        self.nested = set(filter(None, map(unit_of, unit.module.modules()))) - {unit}
        shards += [shard for other in self.nested for shard in other.weights.shards]
        known = {use: shard for shard in shards for use in shard.uses}
        self._unmanaged = {}
        for prefix, module in unit.module.named_modules():
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    path = f"{prefix}.{name}".lstrip(".")
                    self._follow(path, (module, name), parameter, known.get((module, name)))
        for (module, name), shard in known.items():
            if shard_of(module._parameters.get(name)) is not shard and (module, name) in shard.uses:
                shard.uses.remove((module, name))
        unit.submodule_calls.watch([each for each in _above_uses(unit) if each is not unit.module])
        self._seen = _registrations

    def check_all_are_managed(self) -> None:
        for path, parameter in self._unmanaged.items():
            if parameter.requires_grad and torch.is_grad_enabled() and not shard_of(parameter):
                raise InvalidArgumentError(
                    f"parameter {path!r} was added after hsdp(), so the ranks would not sum its "
                    "gradient; apply hsdp() after adding it, or to a module around it"
                )

    def _follow(self, path: str, use: Use, parameter: Tensor, previous: Shard | None) -> None:
        shard = shard_of(parameter)
        if shard is None and previous is None:
            self._unmanaged[path] = parameter
            return
        if shard is None:
            assert previous is not None
            shard = previous
            _adopt(path, shard, parameter)
        if use not in shard.uses:
            shard.uses.append(use)
            if shard.owner not in self._unit.owners:
                self._unit.owners.append(shard.owner)
        if parameter is not shard.whole and parameter is not shard.borrowed:
            use[0]._parameters[use[1]] = shard.parameter


def _above_uses(unit: Any) -> list[nn.Module]:
    """Returns the modules within the unit's that hold one of its parameters, however deeply."""
    users = {module for owner in unit.owners for s in owner.weights.shards for module, _ in s.uses}
    for nested in unit.uses.nested:  # What a nested unit gathers needs nothing more.
        users -= {
            module
            for module in nested.module.modules()
            if all(
                getattr(shard_of(each), "owner", nested) in nested.owners
                for each in module.parameters(recurse=False)
            )
        }
    return [module for module in unit.module.modules() if not users.isdisjoint(module.modules())]


def _adopt(path: str, shard: Shard, parameter: Tensor) -> None:
    """Takes a parameter that was assigned in place of the shard's, as `assign=True` does."""
    old = shard.parameter
    if not (
        isinstance(parameter, DTensor)
        and (parameter.shape, parameter.placements) == (old.shape, old.placements)
    ):
        raise InvalidArgumentError(
            f"parameter {path!r} was replaced after hsdp(); resize and replace parameters before "
            "hsdp(), and change their values with load_state_dict() or gradbus.torch.unsharded()"
        )
    shard.set_tensor("parameter", parameter)
    replace_parameter(old, shard)
    for module, name in shard.uses:
        if module._parameters.get(name) is old:
            module._parameters[name] = parameter  # type: ignore[assignment]
    shard.owner.weights.drop()
