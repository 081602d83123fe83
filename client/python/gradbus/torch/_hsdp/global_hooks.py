"""Hooks every optimizer and every wrapper of modules, where they meet a model under `hsdp()`."""

import functools
import weakref
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import ddp
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.unit import unit_of
from gradbus.torch._hsdp.eager import eager
from gradbus.torch._hsdp.jobs import schedules
from gradbus.torch._hsdp.shards import shard_of
from gradbus.torch._hsdp.state import shard_optimizer_state
from gradbus.torch._patches.target import find

# The state that each optimizer had at its last step. `load_state_dict` replaces the object.
_checked_states: "weakref.WeakKeyDictionary[Optimizer, Any]" = weakref.WeakKeyDictionary()
_WRAPPERS = ("DataParallel", "DistributedDataParallel", "FullyShardedDataParallel")


@functools.cache
def register_global_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    nn.modules.module.register_module_module_registration_hook(_refuse_wrapper)
    # The composable replicate() wraps no module. It begins by taking the chunks out of DTensors.
    localize = find(ddp, "_localize_dtensor", "module")
    vars(ddp)["_localize_dtensor"] = functools.partial(_refuse_replicate, localize)


@eager
def _before_step(optimizer: Optimizer, *_: object) -> None:
    units: dict[Any, None] = {}
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if (shard := shard_of(parameter)) is None:
            continue
        if shard.borrowed is not None or parameter is shard.whole:
            raise InvalidArgumentError(
                f"hsdp(): the optimizer steps while {shard.layout.name!r} is unsharded, or was "
                "made then; make it and step it outside unsharded() and unshard()"
            )
        units[shard.owner] = None
    if not units:
        return
    for schedule in schedules():
        schedule.synchronize()
    for unit in units:  # Whatever was gathered is about to be out of date.
        if not unit.schedule.is_in_step:
            unit.shard()
    if _checked_states.get(optimizer) is not optimizer.state:
        shard_optimizer_state(optimizer)
        _checked_states[optimizer] = optimizer.state


def _refuse_replicate(localize: Any, module: nn.Module, *args: object, **kwargs: Any) -> None:
    ignored = kwargs.get("ignored_params") or ()
    if any(shard_of(each) and each not in ignored for each in module.parameters()):
        raise InvalidArgumentError(
            "replicate() cannot take a model under hsdp(), which reduces the gradients itself; "
            "leave it out, and pass shard_size=1 to hsdp() for what should be replicated"
        )
    localize(module, *args, **kwargs)


def _refuse_wrapper(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    wrapper = next((c.__name__ for c in type(parent).__mro__ if c.__name__ in _WRAPPERS), None)
    if wrapper and child is not None and any(map(unit_of, child.modules())):
        raise InvalidArgumentError(
            f"{wrapper} cannot wrap a model under hsdp(), which reduces the gradients itself; use "
            "the model unwrapped. Hugging Face's Trainer does so as gradbus.transformers.Trainer, "
            "and Lightning with ModelParallelStrategy"
        )
