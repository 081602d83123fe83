"""Computes norms of sharded gradients, from the daemon's statistics where those still hold."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from gradbus._errors import InvalidArgumentError
from gradbus._fence import Result
from gradbus._hsdp.options import invalid_argument
from gradbus.torch._hsdp.meshes import sharded_dimensions
from gradbus.torch._hsdp.shards import GRAD, Shard, shard_of
from gradbus.torch._tensors import local_part

Parameters = nn.Module | Tensor | Iterable[Tensor]


@torch.no_grad()
def total_norm(tensors: Sequence[Tensor], order: float) -> Tensor:
    """Returns the norm of the tensors' norms as a plain tensor, which is the same on every rank.

    DTensor's own norm fails on empty chunks and mixed meshes, and reading it is a collective.
    """
    if not tensors:
        return torch.tensor(0.0)
    # The norms of all tensors that are split over the same ranks travel together.
    alike: dict[tuple[DeviceMesh | None, tuple[int, ...]], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            alike[tensor.device_mesh, sharded_dimensions(tensor)].append(tensor._local_tensor)
        else:
            alike[None, ()].append(tensor)
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    wide, device, norms = torch.promote_types(dtype, torch.float32), tensors[0].device, []
    for (mesh, dimensions), chunks in alike.items():
        if all(chunk.numel() and chunk.dtype == wide for chunk in chunks):
            own = torch.stack(torch._foreach_norm(chunks, order))
        else:
            own = torch.stack([_chunk_norm(chunk, order, wide) for chunk in chunks])
        for dimension in dimensions:
            assert mesh is not None
            everyones = [torch.empty_like(own) for _ in range(mesh.size(dimension))]
            dist.all_gather(everyones, own, mesh.get_group(dimension))
            rows = torch.stack(everyones)
            own = torch.linalg.vector_norm(rows, order, dim=0) if order else rows.sum(dim=0)
        norms.append(own.to(device))
    total: Tensor = torch.linalg.vector_norm(torch.cat(norms), order)
    return total.to(dtype)


def _chunk_norm(chunk: Tensor, order: float, dtype: torch.dtype) -> Tensor:
    if not chunk.numel():  # This is the value that leaves the other ranks' norm as it is.
        return chunk.new_full((), math.inf if order < 0 else 0, dtype=dtype)
    norm: Tensor = torch.linalg.vector_norm(chunk, order, dtype=dtype)
    return norm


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


def _measured(shards: list[Shard]) -> list[Result] | None:
    """Returns the daemon's statistics, if on every rank they describe exactly these gradients."""
    units: dict[Any, None] = dict.fromkeys(shard.owner for shard in shards)
    jobs = {unit.schedule.job for unit in units}
    if len(jobs) != 1 or any(shard.inner for shard in shards):
        return None
    fences, left = [], set(shards)
    for unit in units:
        unit.schedule.synchronize()
        for bucket in unit.gradients.buckets:
            if left.issuperset(bucket.shards) and (fence := bucket.measuring_fence()):
                fences.append(fence)
                left.difference_update(bucket.shards)
    holds = array("B", [all(GRAD.__get__(s.parameter) is None and not s.pending for s in left)])
    jobs.pop().parameters.all_reduce(holds, op="min").wait()
    return [fence.result() for fence in fences] if holds[0] else None


def _gradients(shards: list[Shard]) -> list[Tensor]:
    return [grad for shard in shards if (grad := shard.parameter.grad) is not None]


def has_nonfinite_grads(parameters: Parameters) -> bool:
    """Whether any rank's gradients hold a NaN or an infinity. Every rank must call it."""
    shards = _shards(parameters)
    if (results := _measured(shards)) is not None:
        return any(result.nonfinite_count for result in results)
    return not total_norm(_gradients(shards), math.inf).isfinite()


def clip_grad_norm_(
    parameters: Parameters,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clips like `torch.nn.utils.clip_grad_norm_`. Every rank must call it.

    If nothing has read the gradients yet, it takes the 2-norm from the daemon and saves a pass.
    """
    if not max_norm >= 0:
        raise invalid_argument("max_norm", max_norm, "a number that is not negative")
    shards, order = _shards(parameters), float(norm_type)
    if order == 2 and (results := _measured(shards)) is not None:
        norm = math.sqrt(sum(result.sum_of_squares for result in results))
    else:
        norm = total_norm(_gradients(shards), order).item()
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"the gradients' norm is {norm}, so they cannot be clipped")
    factor = max_norm / (norm + 1e-6)
    if not factor >= 1 and (gradients := _gradients(shards)):
        torch._foreach_mul_([local_part(gradient) for gradient in gradients], factor)
    return torch.tensor(norm, device="cpu")
