"""Gives operations on CUDA tensors the stream and allocator behaviour of the NCCL backend."""

from datetime import timedelta

import torch

from gradbus._fence import Fence
from gradbus.torch._backend.fence_poller import FencePoller
from gradbus.torch._backend.work import Completer, Future, Work
from gradbus.torch._tensors import current_stream, is_plain


class CudaStreams:
    """The side stream and the fence poller that a process group keeps for its GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Futures wait here, so that no stream of the trainer's is held until it asks to be.
        self.waiting = torch.cuda.Stream(device, priority=-1)
        self.poller = FencePoller()


class CudaWork(Work):
    """An operation on CUDA tensors. Waiting holds the current stream, not the thread."""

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
        """Returns a completed future, whose value comes with a CUDA event that its users await."""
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
