"""Allocates tensors for the daemon, describes them to it, and waits for their operations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradbus._C import View
from gradbus._fence import Fence
from gradbus._hsdp.job import allocate_buffers
from gradbus.torch._tensors import current_stream, views_of

_SWAPS_STORAGE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # PyTorch 2.11 does not.


def rows_of(tensors: Sequence[Tensor]) -> Sequence[View | None]:
    return views_of(tensors, True)


def cast_on_gpu(chunks: list[Tensor], wholes: Sequence[Tensor]) -> list[Tensor]:
    """Returns the chunks to gather. Those on a GPU have their wholes' type.

    The daemon could cast them, but its kernel would have to interrupt the trainer's, and a copy
    need not.
    """
    pairs = list(zip(chunks, wholes, strict=True))
    if not chunks[0].is_cuda or all(chunk.dtype == whole.dtype for chunk, whole in pairs):
        return chunks
    cast = [chunk.new_empty(chunk.shape, dtype=whole.dtype) for chunk, whole in pairs]
    torch._foreach_copy_(cast, [chunk.detach() for chunk in chunks])
    return cast


def await_fence(fence: Fence, device: torch.device) -> None:
    """Waits for a fence: with the current stream on a GPU, and otherwise with this thread."""
    if device.type == "cuda":
        fence.wait_on(current_stream(device))
        fence._release_arrays()
    else:
        fence.wait()


def shared_zeros(
    kinds: Sequence[tuple[Sequence[int], torch.dtype]], device: torch.device
) -> list[Tensor]:
    """Returns zeroed tensors of these shapes and types that the daemon reaches with no copy."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds]
    memories = (
        allocate_buffers(sizes) if device.type == "cpu" and any(sizes) else [None] * len(sizes)
    )
    with torch.inference_mode(False):  # They outlive the pass that happens to need them first.
        return [
            torch.frombuffer(memory, dtype=dtype).resize_(shape)
            if memory
            else torch.zeros(shape, dtype=dtype, device=device)
            for memory, (shape, dtype) in zip(memories, kinds, strict=True)
        ]


class FreeableTensors:
    """Tensors whose memory can be freed and replaced while autograd holds views of them.

    On the CPU the memory comes from gradbus's pool, which the daemon fills with no copy. The C heap
    would keep much of what is freed into it, up to the size of the whole model.
    """

    def __init__(
        self, kinds: Sequence[tuple[Sequence[int], torch.dtype]], device: torch.device
    ) -> None:
        self.tensors = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in kinds]
        self._storages: list[Any] = [tensor.untyped_storage() for tensor in self.tensors]
        self._sizes = [storage.nbytes() for storage in self._storages]
        self._pooled = device.type == "cpu" and any(self._sizes) and _SWAPS_STORAGE
        self.free()

    def allocate(self) -> None:
        if not self._pooled:
            for storage, size in zip(self._storages, self._sizes, strict=True):
                storage.resize_(size)
            return
        for storage, memory in zip(
            self._storages, allocate_buffers(self._sizes, pooled=True), strict=True
        ):
            if memory:
                storage._swap_data_ptr_(
                    torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
                )

    def free(self) -> None:
        for storage in self._storages:
            if self._pooled:
                storage._swap_data_ptr_(torch.UntypedStorage(0, device="cpu"))
            else:
                storage.resize_(0)
