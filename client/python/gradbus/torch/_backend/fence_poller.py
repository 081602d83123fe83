"""A thread that polls the fences of GPU operations, for which no other thread waits."""

import threading

from gradbus._fence import Fence
from gradbus._threads import start_thread

_INTERVAL_SECONDS = 0.05


class FencePoller:
    """Releases the tensors of finished operations, and fails a message whose group has failed.

    Any thread may call it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal handler may call stop().
        self._fences: dict[Fence, None] = {}  # In the order of submission.
        self._stopped = threading.Event()
        self._thread = start_thread(self._run)

    def add(self, fence: Fence) -> None:
        with self._lock:
            self._fences[fence] = None

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _snapshot(self) -> list[Fence]:
        with self._lock:
            return list(self._fences)

    def _run(self) -> None:
        while not self._stopped.wait(_INTERVAL_SECONDS):
            self._poll()

    def _poll(self) -> None:
        pending = set()  # Groups with an unfinished operation. Later ones need no poll.
        for fence in self._snapshot():
            if fence._handle not in pending and fence._is_finished():
                with self._lock:
                    del self._fences[fence]
            else:
                pending.add(fence._handle)
