import ctypes
import os
import weakref
from typing import NamedTuple

from gradbus import _native
from gradbus._errors import GradbusError
from gradbus._group_handle import GroupHandle
from gradbus._native import lib, to_stream


class Result(NamedTuple):
    """What the daemon saw of the whole result, as stored. Every rank gets the same."""

    sum_of_squares: float
    nonfinite_count: int
    nonfinite_ranks: tuple[int, ...]  # Who handed in a NaN or an infinity: the lowest 16.


class Fence:
    """Stands for one operation. Its arrays are gradbus's until the fence is done or has failed."""

    _source = -1  # Of a receive.

    def __init__(self, group: object, handle: GroupHandle, number: int) -> None:
        self._group = group  # A group that is collected leaves.
        self._handle = handle
        self._number = number
        self._fd: int | None = None

    def done(self) -> bool:
        """Never blocks. Raises if the operation failed."""
        return self._handle.wait_briefly(self._number, 0)

    def wait(self, timeout: float | None = None) -> None:
        """Raises if the operation failed, or TimeoutError if it is still running by then."""
        if not self._handle.wait(self._number, timeout):
            raise TimeoutError(f"the operation is still running after {timeout} s")

    def wait_on(self, stream: object = None) -> None:
        """Holds a CUDA stream's later work until the operation is done, and blocks no thread.

        It raises a failure that is known by now. A later one ends the process before the stream
        goes on, unless `gradbus.enable_recovery()` was called.
        """
        self._handle.stream_wait(self._number, to_stream(stream), self.wait)

    def _is_finished(self) -> bool:
        """Like `done`, but leaves a failure to whoever waits."""
        try:
            return self.done()
        except GradbusError:
            return True

    def _release_arrays(self) -> None:
        self._handle.release_arrays(self._number)

    def result(self, timeout: float | None = None) -> Result:
        """Waits like `wait`."""
        self.wait(timeout)
        raw = _native.Result(ctypes.sizeof(_native.Result))
        self._handle.call(lib.gradbus_get_result, self._number, raw)
        ranks = tuple(raw.nonfinite_ranks[: raw.nonfinite_rank_count])
        return Result(raw.sum_of_squares, raw.nonfinite_count, ranks)

    def fileno(self) -> int:
        """A descriptor that becomes readable when `wait` would not block. The fence owns it."""
        if self._fd is None:
            fd = ctypes.c_int()
            self._handle.call(lib.gradbus_fence_fd, self._number, fd)
            weakref.finalize(self, os.close, fd.value)
            self._fd = fd.value
        return self._fd
