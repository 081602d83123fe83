"""CUDA tensors, with the stream and allocator behaviour of PyTorch's NCCL backend."""

from ctypes import c_void_p
from datetime import timedelta

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradbus._confirmation import confirm, once_recovery_is_enabled
from gradbus._fence import Fence
from gradbus._native import lib
from gradbus.torch._backend.fence_poller import FencePoller
from gradbus.torch._backend.work import Completer, Future, Work
from gradbus.torch._tensors import is_plain

_ALLOCATOR = b"libc10_cuda.so"


def current_stream(device: torch.device) -> int:
    # torch.cuda.current_stream() builds an object, which takes as long as submitting does.
    return torch._C._cuda_getCurrentRawStream(device.index)


class CudaStreams:
    """What a process group keeps for its GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Futures wait here, so that no stream of the trainer's is held until it asks to be.
        self.waiting = torch.cuda.Stream(device, priority=-1)
        self.poller = FencePoller()


class CudaWork(Work):
    """Waiting holds the current stream, not the thread."""

    def __init__(
        self, fence: Fence, outputs: list[torch.Tensor], completer: Completer, streams: CudaStreams
    ) -> None:
        super().__init__(fence, outputs, completer)
        self._streams = streams
        streams.poller.add(fence)
        # Outputs that are not contiguous are copied back on this stream.
        self._copying: torch.cuda.Stream | None = None
        if not all(map(is_plain, outputs)):
            self._copying = torch.cuda.current_stream(streams.device)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._hold(current_stream(self._streams.device))
        if self._copying is not None:
            torch.cuda.current_stream(self._streams.device).wait_stream(self._copying)
        # The allocator hands memory out again in stream order, so it may have it back already.
        self.fence._release_arrays()
        return super().wait(timeout) if timeout else True

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future:
        """The future is complete at once. Its value comes with an event, which its users await."""
        if self._future is None:
            waiting = self._streams.waiting
            self._hold(waiting)
            if self._copying is not None:
                waiting.wait_stream(self._copying)
            future: Future = torch.futures.Future(devices=[self._streams.device])
            with torch.cuda.stream(waiting):
                future.set_result(self._outputs)
            self._future = future
        return self._future

    def _hold(self, stream: object) -> None:
        self.fence.wait_on(stream)
        self._streams.poller.add(self.fence, awaited=True)


def watch_allocator() -> None:
    """Lets the daemon reduce the caching allocator's memory where it lies. It starts no CUDA.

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
    lib.gradbus_watch_allocator(_ALLOCATOR, (c_void_p * len(blocks))(*blocks), len(blocks))


def confirm_before_optimizer_steps() -> None:
    """So that even a program that has enabled recovery never steps on a failed reduction."""
    once_recovery_is_enabled(lambda: register_optimizer_step_pre_hook(lambda *_: confirm()))
