"""Gives operations on CUDA tensors the stream and allocator behaviour of the NCCL backend."""

from datetime import timedelta
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from gradbus._group import Group
from gradbus.torch._backend.completer import Completer
from gradbus.torch._backend.profiling import Event
from gradbus.torch._backend.releaser import Releaser
from gradbus.torch._backend.work import Future, Work
from gradbus.torch._tensors import current_stream


class CudaStreams:
    """The side stream and the releasing thread that a process group keeps for its GPU."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.device = device
        # Futures wait here, so that no stream of the trainer's is held until it asks to be.
        self.waiting = torch.cuda.Stream(device, priority=-1)
        self.releaser = Releaser(group._handle)


class CudaWork(Work):
    """An operation on CUDA tensors. Waiting holds the current stream, not the thread."""

    def __init__(
        self, group: Group, number: int, outputs: Any, completer: Completer, streams: CudaStreams
    ) -> None:
        super().__init__(group, number, outputs, completer)
        self._streams = streams
        # Outputs that go through a copy are copied back on this stream.
        self._copying: torch.cuda.Stream | None = None
        if group._handle.writes_back(number):
            self._copying = torch.cuda.current_stream(streams.device)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.fence.wait_on(current_stream(self._streams.device))
        if self._copying is not None:
            torch.cuda.current_stream(self._streams.device).wait_stream(self._copying)
        # The allocator hands memory out again in stream order, so it may have it back already.
        self.fence._release_arrays()
        return super().wait(timeout) if timeout else True

    def get_future(self) -> Future:
        """Returns a completed future, whose value comes with a CUDA event that its users await."""
        if self._future is None:
            waiting = self._streams.waiting
            self._hold_for_future(waiting)
            if self._copying is not None:
                waiting.wait_stream(self._copying)
            future: Future = torch.futures.Future(devices=[self._streams.device])
            with torch.cuda.stream(waiting):
                future.set_result(tree_leaves(self._outputs))
            self._future = future
        return self._future

    def record(self, event: Event, asynchronous: bool) -> None:
        """Ends the event now. As NCCL's does, it stands for the thread's part of the operation."""
        event.end()

    def _hold_for_future(self, stream: object) -> None:
        """Lets the daemon batch DDP's buckets, which are needed only when backward ends."""
        fence, device = self.fence, self._streams.device
        if torch._C._current_graph_task_id() == -1:
            fence.wait_on(stream)
            return
        fence._wait_lazily_on(stream)
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: fence._flush_on(current_stream(device)))
