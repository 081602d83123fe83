"""Saves and loads state dicts of whole tensors, which suit any world size and shard size."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.unit import unit_of
from gradbus.torch._hsdp.shards import Shard, rows_of, shard_of
from gradbus.torch._tensors import stream_of


def _gather(shard: Shard, chunk: Tensor) -> Tensor:
    """Gathers `chunk`, which is the parameter's or has its shape, into a whole CPU tensor."""
    chunk = chunk.detach()
    if not shard.layout.sharded:
        return chunk.to("cpu", copy=True)
    whole = chunk.new_empty(shard.layout.shape)
    job, stream = shard.owner.schedule.job, stream_of(chunk.device)
    job.gather([shard.layout], rows_of([chunk]), rows_of([whole]), stream)[0].wait()
    return whole.cpu()


def _own_chunk(shard: Shard, whole: Tensor) -> Tensor:
    return whole[shard.layout.rows] if shard.layout.sharded else whole


def _chunks_by_name(module: nn.Module) -> dict[str, Any]:
    for unit in filter(None, map(unit_of, module.modules())):
        unit.shard()
    return module.state_dict(keep_vars=True)


def full_state_dict(module: nn.Module) -> dict[str, Any]:
    """Returns the `state_dict()` of the unsharded model, on the CPU. Every rank must call it."""
    state = _chunks_by_name(module)
    gathered: dict[Shard, Tensor] = {}  # Tied parameters stay tied.
    for name, value in state.items():
        if (shard := shard_of(value)) is not None:
            if shard not in gathered:
                gathered[shard] = _gather(shard, value)
            state[name] = gathered[shard]
        elif isinstance(value, Tensor):
            state[name] = value.detach().to("cpu", copy=True)
    return state


def load_full_state_dict(module: nn.Module, state: Mapping[str, Any], strict: bool = True) -> Any:
    """Loads whole tensors like `load_state_dict`. Each rank takes its own rows."""
    own = state.copy() if isinstance(state, dict) else dict(state)
    if hasattr(state, "_metadata"):
        vars(own)["_metadata"] = state._metadata
    for name, value in _chunks_by_name(module).items():
        if (shard := shard_of(value)) is None or name not in state:
            continue
        if tuple(state[name].shape) != shard.layout.shape:
            raise InvalidArgumentError(
                f"{name!r} has shape {list(state[name].shape)} in the state dict, but the whole "
                f"parameter has {list(shard.layout.shape)}; save it with full_state_dict()"
            )
        own[name] = _own_chunk(shard, state[name])
    return module.load_state_dict(own, strict)


def _shards_by_index(optimizer: torch.optim.Optimizer) -> list[Shard | None]:
    return [shard_of(each) for group in optimizer.param_groups for each in group["params"]]


def full_optimizer_state_dict(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Returns the optimizer's `state_dict()` with whole tensors. Every rank must call it."""
    saved, shards = optimizer.state_dict(), _shards_by_index(optimizer)
    states = {}
    for index, state in sorted(saved["state"].items()):
        shard, states[index] = shards[index], dict(state)
        for key, value in state.items():
            if not isinstance(value, Tensor):
                continue
            if shard is not None and tuple(value.shape) == shard.layout.chunk_shape:
                states[index][key] = _gather(shard, value)
            else:
                states[index][key] = value.to("cpu", copy=True)
    return {**saved, "state": states}


def load_full_optimizer_state_dict(
    optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]
) -> None:
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    shards = dict(zip(indices, _shards_by_index(optimizer), strict=False))
    states = {}
    for index, state in saved["state"].items():
        shard, states[index] = shards.get(index), dict(state)
        for key, value in state.items():
            if isinstance(value, Tensor):
                whole = shard is not None and tuple(value.shape) == shard.layout.shape
                states[index][key] = (
                    _own_chunk(shard, value) if shard and whole else value
                ).clone()
    optimizer.load_state_dict({**saved, "state": states})
