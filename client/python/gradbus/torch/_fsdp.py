"""Has FSDP2 take the buffers of its collectives from gradbus memory, which is not staged."""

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
    allocator: Any = getattr(sys.modules[_MODULE], "DefaultAllocMixin", None)
    if allocator is None:
        return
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
