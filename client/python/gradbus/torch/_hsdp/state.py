"""Saves and loads state dicts of whole tensors, which suit any world size and shard size."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.unit import unit_of
from gradbus.torch._hsdp.meshes import is_another_ranks
from gradbus.torch._hsdp.shards import Shard, shard_of

# PyTorch's optimizers keep these as plain scalars, whatever the parameter is.
_SCALAR_STATE = ("eta", "mu", "mu_product", "step")


def gather_to_cpu(tensor: Tensor, *, keep: bool = True) -> Tensor | None:
    """Returns a whole copy of a plain tensor or a DTensor. Without `keep` it only takes part."""
    whole = tensor.detach()
    if isinstance(whole, DTensor):
        whole = whole.full_tensor()
    return whole.to("cpu", copy=True, memory_format=torch.contiguous_format) if keep else None


def sharded_state(module: nn.Module) -> dict[str, Any]:
    """Returns the `state_dict()` with the parameters themselves, so that ties show."""
    for unit in filter(None, map(unit_of, module.modules())):
        unit.shard()
    return module.state_dict(keep_vars=True)


def full_state_dict(module: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """Returns the `state_dict()` of the unsharded model, on the CPU. Every rank must call it.

    With `rank0_only`, the other ranks get an empty one.
    """
    state, keep = sharded_state(module), not rank0_only or dist.get_rank() == 0
    tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
    gathered = {key: gather_to_cpu(value, keep=keep) for key, value in tensors.items()}
    state.update({name: gathered.get(id(value), value) for name, value in state.items()})
    return state if keep else {}


def load_full_state_dict(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """Does what `module.load_state_dict` does: each rank takes its own rows of whole tensors."""
    return module.load_state_dict(state, strict)


def register_load_hooks(module: nn.Module) -> None:
    module.register_load_state_dict_pre_hook(_take_own_chunks)
    module.register_load_state_dict_post_hook(_follow_assignments)


def _take_own_chunks(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    unit_of(module).shard()
    for name, parameter in module.named_parameters(remove_duplicate=False):
        shard, value = shard_of(parameter), state.get(prefix + name)
        if shard and parameter is shard.parameter and isinstance(value, Tensor):
            if not isinstance(value, DTensor) and value.shape != parameter.shape:
                raise InvalidArgumentError(
                    f"hsdp(): {prefix + name!r} has shape {list(value.shape)} in the state dict, "
                    f"but the whole parameter has {list(parameter.shape)}; save it with "
                    "full_state_dict() or torch.distributed.checkpoint"
                )
            state[prefix + name] = _own_chunk(shard, value)


def _follow_assignments(module: nn.Module, _keys: object) -> None:
    unit = unit_of(module)
    unit.uses.follow_module()
    for owner in unit.owners:
        owner.weights.follow_parameters(move=True)


def _own_chunk(shard: Shard, value: Tensor) -> Tensor:
    """Returns the DTensor for a value that belongs to the parameter, whole or sharded already."""
    if not isinstance(value, DTensor):
        if value.shape == shard.parameter.shape:
            return shard.chunk_of(value)
        everywhere = [Replicate()] * shard.spec.mesh.ndim
        return distribute_tensor(value, shard.spec.mesh, everywhere, src_data_rank=None)
    if value.device_mesh.shape != shard.spec.mesh.shape or is_another_ranks(value):
        raise InvalidArgumentError(
            f"hsdp(): what was loaded for {shard.layout.name!r} is the chunk of another rank or "
            "mesh, and a file of torch.save(state_dict()) holds no others; save with "
            "torch.distributed.checkpoint, full_state_dict() or full_optimizer_state_dict()"
        )
    return value


def shard_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Replaces whole tensors that were loaded into an optimizer by this rank's chunks of them."""
    for parameter, state in optimizer.state.items():
        if (shard := shard_of(parameter)) is None or not isinstance(state, dict):
            continue
        for key, value in state.items():
            if not isinstance(value, Tensor) or key in _SCALAR_STATE:
                continue
            # Any other shape is a chunk from another layout, unless it is a factor of this one.
            shape = shard.parameter.shape
            if value.ndim == len(shape) and all(
                size in (1, whole) for size, whole in zip(value.shape, shape, strict=True)
            ):
                own = _own_chunk(shard, value)
                state[key] = own if own is value else own.clone()


def full_optimizer_state_dict(
    optimizer: torch.optim.Optimizer, *, rank0_only: bool = False
) -> dict[str, Any]:
    """Returns the optimizer's `state_dict()` with whole tensors. Every rank must call it."""
    saved, keep = optimizer.state_dict(), not rank0_only or dist.get_rank() == 0
    states = {
        index: {
            key: gather_to_cpu(value, keep=keep) if isinstance(value, Tensor) else value
            for key, value in state.items()
        }
        for index, state in sorted(saved["state"].items())
    }
    return {**saved, "state": states} if keep else {}


def load_full_optimizer_state_dict(
    optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]
) -> None:
    """Loads whole tensors like `load_state_dict`, but never puts them on the device whole."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    shards = [shard_of(each) for group in optimizer.param_groups for each in group["params"]]
    by_index, states = dict(zip(indices, shards, strict=False)), {}
    for index, state in saved["state"].items():
        shard, states[index] = by_index.get(index), dict(state)
        for key, value in state.items():
            if isinstance(value, Tensor):
                splits = shard and shard.layout.sharded and value.shape == shard.parameter.shape
                states[index][key] = (
                    _own_chunk(shard, value) if shard and splits else value
                ).clone()
    optimizer.load_state_dict({**saved, "state": states})
    shard_optimizer_state(optimizer)
