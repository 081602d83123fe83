"""A thread that releases the tensors of finished GPU operations, for which no other one waits."""

import threading

from gradbus._group_handle import GroupHandle
from gradbus._threads import start_thread

_INTERVAL_SECONDS = 0.05


class Releaser:
    def __init__(self, handle: GroupHandle) -> None:
        self._stopped = threading.Event()
        self._thread = start_thread(self._run, handle)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self, handle: GroupHandle) -> None:
        while not self._stopped.wait(_INTERVAL_SECONDS):
            handle.release_finished()
