"""c10d's handle on an operation, and the thread that completes its futures."""

import queue
import sys
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradbus._errors import GradbusError
from gradbus._fence import Fence
from gradbus._threads import reset_after_fork, start_thread
from gradbus.torch._backend.future_errors import note_error_read, wait_for_future
from gradbus.torch._patches.futures import watch_futures

Future = torch.futures.Future[Any]


class Completer:
    """Fires futures in the order they were asked for, on a thread that starts with the first."""

    def __init__(self) -> None:
        self._triggers: queue.SimpleQueue[Future | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # A signal handler may call stop().
        self._thread: threading.Thread | None = None
        self._stopped = False
        reset_after_fork(self, Completer._forget_thread)

    def fire(self, trigger: Future) -> None:
        with self._lock:
            # A callback that waits for a further operation would wait for its own thread.
            if not self._stopped and threading.current_thread() is not self._thread:
                if self._thread is None:
                    self._thread = start_thread(self._run)
                self._triggers.put(trigger)
                return
        trigger.set_result(None)

    def drain(self) -> None:
        """Waits for the callbacks of the futures so far, which may submit further operations."""
        if self._thread is not None:
            reached = threading.Event()
            marker: Future = torch.futures.Future()
            marker.add_done_callback(lambda _: reached.set())
            self.fire(marker)
            reached.wait()

    def stop(self) -> None:
        """Stops the thread. The group must have been left, so that no callback blocks."""
        with self._lock:
            self._stopped = True
            self._triggers.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _forget_thread(self) -> None:
        self._lock, self._thread, self._stopped = threading.RLock(), None, True

    def _run(self) -> None:
        while (trigger := self._triggers.get()) is not None:
            trigger.set_result(None)
            del trigger  # It holds the operation's tensors.


class Work(dist.Work):
    def __init__(self, fence: Fence, outputs: list[torch.Tensor], completer: Completer) -> None:
        super().__init__()
        self.fence = fence
        self._outputs = outputs
        self._completer = completer
        self._future: Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        # c10d spells "no limit" as zero.
        self.fence.wait(timeout.total_seconds() if timeout else None)
        return True

    def exception(self) -> GradbusError | None:
        try:
            self.fence.done()
        except GradbusError as error:
            return error
        return None

    def is_completed(self) -> bool:
        return self.fence._is_finished()

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.fence.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.fence.wait()
        return self.fence._source

    _source_rank = source_rank

    def get_future(self) -> Future:
        if self._future is None:
            fence, outputs = self.fence, self._outputs
            # PyTorch's own C++ always reads its futures, but a program may not.
            caller = sys._getframe().f_back
            asked_by_python = caller is not None and "get_future" in caller.f_code.co_names
            wait = wait_for_future if asked_by_python else Fence.wait
            if asked_by_python:
                watch_futures(note_error_read)

            def finish(_: Future) -> list[torch.Tensor]:
                wait(fence)
                return outputs

            # Only an exception raised in a callback reaches C++ callers, such as DDP, as an error.
            trigger: Future = torch.futures.Future()
            self._future = trigger.then(finish)
            self._completer.fire(trigger)
        return self._future


class AllOf(dist.Work):
    """One `Work` for all the operations under c10d's coalescing manager."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)
