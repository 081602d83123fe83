"""Makes FSDP2 on the CPU take its buffers from gradbus memory, and prefetch asynchronously.

FSDP2's own hooks for these must be set by the script on each module, so this changes the defaults.
"""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradbus.torch._patches.target import find, optional
from gradbus.torch._tensors import pooled_empty

_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
_ON_THE_CPU = "cpu:gradbus"
# Below this size, staging a buffer costs less than taking it from the pool.
_MIN_POOLED_BYTES = 64 << 10


def patch_fsdp() -> None:
    """Patches FSDP2, but only once the script has imported it, which is slow."""
    if _MODULE in sys.modules:
        _patch_once()


@functools.cache
def _patch_once() -> None:
    _patch_buffers(sys.modules[_MODULE])
    _patch_gather(sys.modules[_MODULE])


@optional("FSDP2 does not overlap its gathers with computing on the CPU")
def _patch_gather(module: object) -> None:
    gather = find(module, "DefaultAllGather")
    original = find(gather, "__call__", "output_tensor", "input_tensor", "group", "async_op")

    @functools.wraps(original)
    def call(
        self: object,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> Any:
        # The CPU has no streams to overlap it with.
        if output_tensor.is_cpu and not torch.compiler.is_compiling():
            async_op |= group.name() == "gradbus"
        return original(self, output_tensor, input_tensor, group, async_op)

    gather.__call__ = call


@optional("FSDP2's buffers on the CPU are staged")
def _patch_buffers(module: object) -> None:
    allocator = find(module, "DefaultAllocMixin")
    original = find(allocator, "allocate", "size", "dtype", "device")

    @functools.wraps(original)
    def allocate(
        self: object, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> Any:
        if device.type == "cpu" and not torch.compiler.is_compiling():
            large = math.prod(size) * dtype.itemsize >= _MIN_POOLED_BYTES
            if large and _ON_THE_CPU in dist.get_backend_config():
                return pooled_empty(size, dtype)
        return original(self, size, dtype=dtype, device=device)

    allocator.allocate = allocate
