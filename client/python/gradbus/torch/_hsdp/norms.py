"""Computes a sharded model's gradient norm from the statistics that the daemon reports."""

import math
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.options import invalid_argument
from gradbus.torch._hsdp.shards import Shard, shard_of

Parameters = nn.Module | Tensor | Iterable[Tensor]


class _Measure(NamedTuple):
    sum_of_squares: float
    nonfinite: bool


def _shards(parameters: Parameters) -> list[Shard]:
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    shards = [
        shard_of(each) for each in ([parameters] if isinstance(parameters, Tensor) else parameters)
    ]
    if None in shards:
        raise InvalidArgumentError(
            f"parameter {shards.index(None)} is not managed by hsdp(); apply it to the whole model"
        )
    return [shard for shard in dict.fromkeys(shards) if shard is not None]


def _measure(shards: list[Shard]) -> _Measure:
    units: dict[Any, None] = dict.fromkeys(shard.owner for shard in shards)
    squares, nonfinite, left = 0.0, False, dict.fromkeys(shards)
    for unit in units:
        unit.schedule.synchronize()
        for bucket in unit.gradients.buckets:
            fence = bucket.measuring_fence()
            if fence is not None and all(shard in left for shard in bucket.shards):
                result = fence.result()
                squares += result.sum_of_squares
                nonfinite |= result.nonfinite_count != 0
                for shard in bucket.shards:
                    del left[shard]

    # Gradients that were changed since, or are only part of an operation, are measured here.
    changed = [(shard, shard.chunk.grad) for shard in left if shard.chunk.grad is not None]
    if changed:
        group = changed[0][0].owner.schedule.job.gradients
        totals = array("d", [0, 0])
        for shard, grad in changed:
            if group.rank < shard.layout.shard_size:  # The others hold replicas.
                totals[0] += torch.linalg.vector_norm(grad, dtype=torch.float64).item() ** 2
                totals[1] += not grad.isfinite().all()
        group.all_reduce(totals).wait()
        squares += totals[0]
        nonfinite |= totals[1] != 0
    return _Measure(squares, nonfinite)


def has_nonfinite_grads(parameters: Parameters) -> bool:
    """Whether any rank's gradients hold a NaN or an infinity. Every rank must call it."""
    return _measure(_shards(parameters)).nonfinite


def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clips like `torch.nn.utils.clip_grad_norm_`, over all chunks. Every rank must call it."""
    if norm_type != 2:
        raise invalid_argument("norm_type", norm_type, "2")
    if not max_norm >= 0:
        raise invalid_argument("max_norm", max_norm, "a number that is not negative")
    shards = _shards(parameters)
    norm = math.sqrt(_measure(shards).sum_of_squares)
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"the gradients' norm is {norm}, so they cannot be clipped")
    gradients = [shard.chunk.grad for shard in shards if shard.chunk.grad is not None]
    factor = max_norm / (norm + 1e-6)
    if gradients and not factor >= 1:
        torch._foreach_mul_(gradients, factor)
    return torch.tensor(norm)
