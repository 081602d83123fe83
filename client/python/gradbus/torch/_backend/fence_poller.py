"""A thread that polls the fences of GPU operations, for which no other thread waits."""

import contextlib
import threading

from gradbus._errors import GradbusError
from gradbus._fence import Fence
from gradbus._threads import start_thread

_INTERVAL_SECONDS = 0.05


class FencePoller:
    """Releases the tensors of finished operations, and fails a message whose group has failed.

    Any thread may call it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal handler may call stop().
        self._fences: dict[Fence, bool] = {}  # The value says whether a stream waits for it.
        self._stopped = threading.Event()
        self._thread = start_thread(self._run)

    def add(self, fence: Fence, *, awaited: bool = False) -> None:
        with self._lock:
            self._fences[fence] = awaited

    def stop(self, *, drain: bool) -> None:
        """Stops the thread. With `drain`, it first waits for the fences that streams wait for."""
        try:
            for fence, awaited in self._snapshot() if drain else ():
                with contextlib.suppress(GradbusError):
                    if awaited:
                        fence.wait()
        finally:
            self._stopped.set()
            self._thread.join()

    def _snapshot(self) -> list[tuple[Fence, bool]]:
        with self._lock:
            return list(self._fences.items())

    def _run(self) -> None:
        while not self._stopped.wait(_INTERVAL_SECONDS):
            self._poll()

    def _poll(self) -> None:
        pending = set()  # Groups with an unfinished operation. Later ones need no poll.
        for fence, _ in self._snapshot():
            if fence._handle not in pending and fence._is_finished():
                with self._lock:
                    del self._fences[fence]
            else:
                pending.add(fence._handle)
