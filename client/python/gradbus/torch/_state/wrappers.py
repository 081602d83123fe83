"""Makes DDP and FSDP2 forget a spoiled step, and says which parameters DDP keeps equal."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradbus._state.arrays import is_instance
from gradbus._state.items import accumulation_error

_FSDP = "torch.distributed.fsdp"


def fsdp_modules() -> list[Any]:
    """Returns every module of this process that `fully_shard` was applied to, inside out."""
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = getattr(registry, "_module_state_mapping", ())
    return [module for module in modules if is_instance(module, _FSDP, "FSDPModule")]


def _fsdp_groups() -> Iterator[Any]:
    for module in fsdp_modules():
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None)
        yield from filter(None, [state._fsdp_param_group] if groups is None else groups)


def _whole_gradient(parameter: Any) -> Tensor | None:
    return getattr(getattr(parameter, "_unsharded_param", None), "grad", None)


def reshard() -> None:
    """Puts FSDP2's chunks back into their modules, and raises if it holds gradients elsewhere."""
    for group in _fsdp_groups():
        if not group.is_sharded:
            group._to_sharded()
        if group._partial_reduce_output is not None or any(
            each.unsharded_accumulated_grad is not None or _whole_gradient(each) is not None
            for each in group.fsdp_params
        ):
            raise accumulation_error()


def replicas_of(modules: Iterable[nn.Module]) -> dict[Tensor, str]:
    """Names, for each parameter that DDP keeps equal, the ranks that have it."""
    replicas: dict[Tensor, str] = {}
    for ddp in modules:
        # A hook may let the ranks drift apart, as local SGD does.
        if isinstance(ddp, DistributedDataParallel) and not ddp._comm_hooks:
            name = f"rank {min(dist.get_process_group_ranks(ddp.process_group))}"
            replicas |= dict.fromkeys(ddp._module_parameters, name)
    return replicas


def obstacle(modules: Iterable[nn.Module]) -> str | None:
    """Says why a wrapper cannot go on after a failure, if one cannot."""
    for module in modules:
        if isinstance(module, DistributedDataParallel) and module.static_graph:
            return "DDP with a static graph cannot repeat a step"
        if is_instance(module, _FSDP, "FullyShardedDataParallel"):
            return "FullyShardedDataParallel cannot repeat a step"
    if not all(hasattr(module, "reset_iter_state") for module in fsdp_modules()):
        return "FSDP2 cannot repeat a step in this version of PyTorch"
    return None


def forget_step(modules: Iterable[nn.Module]) -> None:
    """Makes the wrappers of survivors and replacements alike. Every rank must call it."""
    for module in modules:
        if isinstance(module, DistributedDataParallel) and not module.static_graph:
            # A survivor has sorted its buckets by the order of the gradients, and a replacement
            # has not. Both now take the order of the parameters, and sort after the next step.
            module.reducer._reset_state()
            module.reducer._push_all_rebuilt_params()
            module.reducer._rebuild_buckets()
            module.reducer._reset_state()
    for group in _fsdp_groups():
        group._all_gather_result = None  # Waiting for it would raise.
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if _whole_gradient(parameter) is not None:
                parameter._unsharded_param.grad = None
    for module in fsdp_modules():
        if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
            module.reset_iter_state()
    reshard()
