"""Decides which rows of each parameter a rank holds, and which gradients share an operation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradbus._dtypes import DTYPES, DType
from gradbus._errors import UnsupportedError
from gradbus._group import MAX_TENSORS, Group, chunk_of
from gradbus._hsdp.options import Options, checked_shard_size


@dataclass(frozen=True)
class Layout:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    shard_size: int
    rows: slice  # The rows that this rank holds.

    @property
    def sharded(self) -> bool:
        return self.shard_size > 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return (self.rows.stop - self.rows.start, *self.shape[1:]) if self.sharded else self.shape

    def accumulator(self, options: Options) -> tuple[tuple[int, ...], DType]:
        shape = self.shape if options.level == 1 else self.chunk_shape
        return shape, options.reduce_dtype or self.dtype


def lay_out(
    name: str,
    parameter: object,
    shape: Sequence[int],
    dtype: DType,
    options: Options,
    group: Group,
    *,
    empty_chunks: bool = True,
    count: int | None = None,
) -> Layout:
    """Shards a parameter. Without `empty_chunks`, one that leaves a rank no rows is replicated.

    `count` is the number of its elements, if `shape` is only the part that this rank has.
    """
    size = options.shard_size
    if (own := getattr(parameter, "hsdp_shard_size", None)) is not None:
        size = checked_shard_size(f"hsdp_shard_size of {name!r}", own, group.world_size)
    rows = shape[0] if shape else 1
    if not shape or (count or math.prod(shape)) * dtype.size < options.threshold_bytes:
        size = 1
    if not empty_chunks and not chunk_of(rows, size, size - 1):
        size = 1
    return Layout(name, tuple(shape), dtype, size, group.chunk(rows, size))


def batches(layouts: Sequence[Layout], max_bytes: float = math.inf) -> list[list[int]]:
    """Groups the parameters' indices into operations, in the order in which those fill up."""
    closed: list[list[int]] = []
    filling: dict[DType, tuple[list[int], int]] = {}
    for index, layout in enumerate(layouts):
        batch, nbytes = filling.pop(layout.dtype, ([], 0))
        if batch and (nbytes + max(layout.nbytes, 1) > max_bytes or len(batch) == MAX_TENSORS):
            closed.append(batch)
            batch, nbytes = [], 0
        batch.append(index)
        filling[layout.dtype] = batch, nbytes + layout.nbytes
    return sorted(closed + [batch for batch, _ in filling.values()], key=lambda batch: batch[-1])


def parameter_dtype(name: str, dtype: object) -> DType:
    if known := DTYPES.get(str(dtype).removeprefix("torch.").lower()):
        return known
    raise UnsupportedError(
        f"parameter {name!r} is of type {dtype}; hsdp() takes floating-point and integer parameters"
    )
