"""Reuses gradbus memory, whose allocation takes a round trip and a fault for every page."""

import collections
import ctypes
import threading
import weakref

from gradbus._client import connect

# A block that so many allocations in a row have passed over is freed.
_MOST_IDLE = 1024


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._allocations = 0
        self._idle: list[tuple[memoryview, int]] = []  # With the time of their return.
        # A finalizer may run in the middle of allocate(), and so takes no lock.
        self._returned: collections.deque[memoryview] = collections.deque()

    def allocate(self, nbytes: int) -> memoryview:
        """Bytes of any content. They return to the pool with their last user."""
        with self._lock:
            block = self._take(nbytes)
        if block is None:
            block = connect().allocate(nbytes)
        loan = (ctypes.c_ubyte * nbytes).from_buffer(block)
        weakref.finalize(loan, self._returned.append, block)
        return memoryview(loan)

    def _take(self, nbytes: int) -> memoryview | None:
        now = self._allocations = self._allocations + 1
        while self._returned:
            self._idle.append((self._returned.popleft(), now))
        self._idle = [(block, since) for block, since in self._idle if now - since < _MOST_IDLE]
        # The latest to return is the likeliest to be in the cache.
        fits = [
            (block.nbytes, -index)
            for index, (block, _) in enumerate(self._idle)
            if nbytes <= block.nbytes <= nbytes * 1.25
        ]
        return self._idle.pop(-min(fits)[1])[0] if fits else None
