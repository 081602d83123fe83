"""Norms and overflow checks over all chunks, which also compile into graphs. See _patches.py."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.ops.function.clip_func import apply_global_norm

from gradbus._hsdp.options import invalid_argument
from gradbus.mindspore._chunks import shard_size_of
from gradbus.mindspore._gradients import may_be_gradients, refuse_chunk, shapes_of, shard_sizes
from gradbus.mindspore._job import job
from gradbus.mindspore._shards import python_operator, restart_accumulation


def _over_chunks(reduce: Any) -> Any:
    """Makes a function that reduces element i of a vector over a shard group of `sizes[i]`."""

    def run(operand: Any) -> Any:
        group, (values, sizes) = job().gradients, operand
        table = np.empty((group.world_size, len(values)), values.dtype)
        group.all_gather(values, table).wait()
        # Every rank takes the first shard group's values, so that all agree to the bit.
        members = np.arange(group.world_size)[:, None] < sizes
        return np.stack([reduce(table, axis=0, where=members, initial=0), sizes])

    operator = python_operator(run, collective=True)

    def over_chunks(values: Any, sizes: Any) -> Any:
        # In a graph, MindSpore cannot allocate for a collective that has two operands.
        row = ms.Tensor(sizes, values.dtype).broadcast_to(values.shape)
        return operator(ops.stack((values, row)))[0]

    return over_chunks


def _agree_on_finite(finite: Any) -> Any:
    everywhere = finite.copy()
    job().gradients.all_reduce(everywhere, op="min").wait()
    if not everywhere.all():  # The step is skipped, and the sums would stay infinite.
        restart_accumulation()
    return everywhere


sum_over_chunks, _max_over_chunks = _over_chunks(np.sum), _over_chunks(np.max)
_finite_everywhere = python_operator(_agree_on_finite, collective=True)


def _norms(tensors: Any, sizes: Any, norm_type: float, absolute: bool) -> Any:
    """Returns the whole tensors' norms, as a vector of float64."""
    parts = ()
    for tensor in tensors:
        values = tensor.astype(ms.float32) if tensor.dtype == ms.float16 else tensor
        if norm_type == math.inf:
            part = values.abs().max()
        else:
            part = ops.pow(values.abs() if absolute else values, norm_type).sum()
        parts += (part.astype(ms.float64),)  # type: ignore[assignment]
    if norm_type == math.inf:
        return _max_over_chunks(ops.stack(parts), sizes)
    return ops.pow(sum_over_chunks(ops.stack(parts), sizes), 1 / norm_type)


class Norms(nn.Cell):  # type: ignore[misc]
    """Computes the norm of each whole gradient from its chunks, as a vector of float32.

    Every rank calls it with one tensor for each of `parameters`: its gradient, or anything else
    of its shape. `norm_type` is positive, and may be infinite.
    """

    def __init__(self, parameters: Iterable[Any], norm_type: float = 2.0) -> None:
        super().__init__()
        if not isinstance(norm_type, numbers.Real) or not norm_type > 0:
            raise invalid_argument("norm_type", norm_type, "a positive number or math.inf")
        parameters = list(parameters)
        self.shapes: Any = shapes_of(parameters)
        self.shard_sizes: Any = tuple(map(shard_size_of, parameters))
        self.norm_type: float = float(norm_type)

    def construct(self, tensors: Any) -> Any:
        if shapes_of(tensors) != self.shapes:
            raise ValueError("Norms takes one tensor for each parameter, of the parameter's shape")
        return _norms(tensors, self.shard_sizes, self.norm_type, True).astype(ms.float32)


# Each of these takes a function of MindSpore's, and returns what replaces it.


def total_norm(stock: Any) -> Any:
    def replacement(x: Any, norm_type: float) -> Any:
        sizes = shard_sizes(shapes_of(x), "clip_by_norm")
        if not sizes:
            return stock(x, norm_type)
        # MindSpore takes no absolute values for a finite norm.
        return stock((_norms(x, sizes, norm_type, False),), norm_type).astype(x[0].dtype)

    return replacement


def clip_by_global_norm(stock: Any) -> Any:
    def construct(self: Any, x: Any) -> Any:
        sizes = shard_sizes(shapes_of(x), "clip_by_global_norm")
        if not sizes:
            return stock(self, x)
        norm = _norms(x, sizes, 2.0, False).square().sum().sqrt().astype(ms.float32).reshape(1)
        divisor = ops.select(norm >= self.clip_norm, norm, self.clip_norm)
        return self.hyper_map(ops.partial(apply_global_norm, self.clip_norm, divisor), x)

    return construct


def clip_one_by_norm(stock: Any) -> Any:
    def construct(self: Any, x: Any, clip_norm: Any) -> Any:
        if _spans_rows(self.gradbus_axis, x.ndim):
            refuse_chunk(x.shape, "nn.ClipByNorm")
        return stock(self, x, clip_norm)

    return construct


def expose_axis(stock: Any) -> Any:
    """A graph cannot read an operator's attribute, but can read a cell's."""

    def get(self: Any, name: str) -> Any:
        return self.clip_by_norm.axis if name == "gradbus_axis" else stock(self, name)

    return get


def all_finite(stock: Any) -> Any:
    def replacement(inputs: Any, check_overflow_mode: Any, enable_allfinite: Any) -> Any:
        finite = stock(inputs, check_overflow_mode, enable_allfinite)
        if not may_be_gradients(shapes_of((inputs,) if isinstance(inputs, ms.Tensor) else inputs)):
            return finite
        return _finite_everywhere(finite.astype(ms.int32).reshape(1)).reshape(()) > 0

    return replacement


@ops.constexpr  # type: ignore[untyped-decorator]
def _spans_rows(axis: int | Iterable[int], dimensions: int) -> bool:
    axes = [axis] if isinstance(axis, int) else list(axis)
    return not axes or 0 in axes or -dimensions in axes
