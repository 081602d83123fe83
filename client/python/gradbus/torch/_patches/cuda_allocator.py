"""Watches the CUDA caching allocator, which has no hook that runs before it frees a block."""

import torch

from gradbus import _C


def watch_allocator() -> None:
    """Hooks the CUDA caching allocator, so that its memory is not staged. It starts no CUDA.

    If it fails the memory is staged, which the first collective says.
    """
    if torch.version.cuda is None:
        return
    blocks = []
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
        # Other pools may have allocators of their own, whose frees would go unseen.
        blocks = [
            segment["address"]
            for segment in torch.cuda.memory_snapshot()
            if tuple(segment["segment_pool_id"]) == (0, 0)
        ]
    _C.watch_allocator(b"libc10_cuda.so", blocks)
