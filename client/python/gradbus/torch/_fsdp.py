"""Gives FSDP2 on CPU tensors buffers that are not staged, and a prefetch that does not block."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradbus._pool import Pool

_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
# Staging costs less than the pool's bookkeeping below this.
_LEAST_BYTES = 64 << 10


def adapt_fsdp() -> None:
    """Importing FSDP takes a second, so this acts only once the script has."""
    if _MODULE in sys.modules:
        _adapt()


@functools.cache
def _adapt() -> None:
    module = vars(sys.modules[_MODULE])
    if "DefaultAllocMixin" in module:
        _allocate_in_gradbus_memory(module["DefaultAllocMixin"])
    if "DefaultAllGather" in module:
        _gather_in_the_background(module["DefaultAllGather"])


def _gather_in_the_background(gather: Any) -> None:
    """FSDP2 leaves the overlap to streams, which a CPU lacks. It waits for any work it is given."""
    usual = gather.__call__

    def call(
        self: object,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> Any:
        if output_tensor.is_cpu and not torch.compiler.is_compiling():
            async_op |= group.name() == "gradbus"
        return usual(self, output_tensor, input_tensor, group, async_op)

    gather.__call__ = call


def _allocate_in_gradbus_memory(allocator: Any) -> None:
    usual, pool = allocator.allocate, Pool()

    def allocate(
        self: object, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> Any:
        if device.type == "cpu" and not torch.compiler.is_compiling():
            nbytes = math.prod(size) * dtype.itemsize
            if nbytes >= _LEAST_BYTES and "gradbus" in dist.get_backend():
                return torch.frombuffer(pool.allocate(nbytes), dtype=dtype).resize_(size)
        return usual(self, size, dtype=dtype, device=device)

    allocator.allocate = allocate
