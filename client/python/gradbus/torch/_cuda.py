"""CUDA tensors, with the stream and allocator behaviour of PyTorch's NCCL backend."""

import functools
from datetime import timedelta

import torch

from gradbus._client import existing_client
from gradbus._fence import Fence
from gradbus.torch._work import Completer, Future, Work


def current_stream(device: torch.device) -> int:
    # torch.cuda.current_stream() builds an object, which takes as long as submitting does.
    return torch._C._cuda_getCurrentRawStream(device.index)


class CudaStreams:
    """What a process group keeps for its GPU."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Futures wait here, so that no stream of the trainer's is held until it asks to be.
        self.waiting = torch.cuda.Stream(device, priority=-1)
        unshare_before_emptying_cache(device)


class CudaWork(Work):
    """Waiting holds the current stream, not the thread."""

    def __init__(
        self, fence: Fence, outputs: list[torch.Tensor], completer: Completer, streams: CudaStreams
    ) -> None:
        super().__init__(fence, outputs, completer)
        self._streams = streams

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.fence.wait_on(current_stream(self._streams.device))
        # The allocator hands memory out again in stream order, so it may have it back already.
        self.fence._forget_arrays()
        return super().wait(timeout) if timeout else True

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Future:
        """The future is complete at once. Its value comes with an event, which its users await."""
        if self._future is None:
            waiting = self._streams.waiting
            # Tensors that are not contiguous are copied back on the current stream.
            if not all(tensor.is_contiguous() for tensor in self._outputs):
                waiting.wait_stream(torch.cuda.current_stream(self._streams.device))
            self.fence.wait_on(waiting)
            future: Future = torch.futures.Future(devices=[self._streams.device])
            with torch.cuda.stream(waiting):
                future.set_result(self._outputs)
            self._future = future
        return self._future


@functools.cache
def unshare_before_emptying_cache(device: torch.device) -> None:
    """CUDA wants the daemon to let go of memory before it is freed."""
    empty_cache = torch._C._cuda_emptyCache

    def unshare_and_empty_cache() -> None:
        # Freeing waits for the GPU anyway. Waiting first leaves no operation that names the memory.
        torch.cuda.synchronize(device)
        if (client := existing_client()) is not None:
            client.unshare()
        empty_cache()

    torch._C._cuda_emptyCache = unshare_and_empty_cache
