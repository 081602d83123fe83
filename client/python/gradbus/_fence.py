"""The fence that each operation returns, and the statistics of its result."""

import os
import weakref
from typing import NamedTuple

from gradbus._arguments import to_stream
from gradbus._errors import GradbusError
from gradbus._group_handle import GroupHandle
from gradbus._threads import unreported


class Result(NamedTuple):
    """Statistics of an operation's whole result, as stored. Every rank gets the same.

    A plain copy on GPUs is not measured, and its `sum_of_squares` is NaN.
    """

    sum_of_squares: float
    nonfinite_count: int
    nonfinite_ranks: tuple[int, ...]  # Who handed in a NaN or an infinity: the lowest 16.


class Fence:
    """The completion of one operation. Leave its arrays alone until it is done or has failed."""

    def __init__(self, group: object, handle: GroupHandle, number: int, source: int = -1) -> None:
        self._group = group  # Keeps the group alive, since one that is collected leaves.
        self._handle = handle
        self._number = number
        self._source = source  # The sender, if the operation is a receive that names it.
        self._fd: int | None = None

    def done(self) -> bool:
        """Returns whether the operation is done, without blocking. Raises if it failed."""
        return self._handle.wait_briefly(self._number, 0)

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the operation. Raises its error, or TimeoutError if it is still running."""
        if not self._handle.wait(self._number, timeout):
            raise TimeoutError(f"the operation is still running after {timeout} s")

    def wait_on(self, stream: object = None) -> None:
        """Holds a CUDA stream's later work until the operation is done, and blocks no thread.

        It raises a failure that is known by now. A later one ends the process before the stream
        goes on, unless `gradbus.enable_recovery()` was called.
        """
        self._handle.stream_wait(self._number, to_stream(stream), self.wait)

    def _wait_lazily_on(self, stream: object) -> None:
        """Does the same, but lets the daemon go on batching the kernels."""
        self._handle.stream_wait(self._number, to_stream(stream), self.wait, lazily=True)

    def _flush_on(self, stream: object) -> None:
        """Ends that batching when the stream gets here."""
        self._handle.stream_flush(self._number, to_stream(stream))

    def _is_finished(self) -> bool:
        """Returns whether the operation has succeeded or failed, and never raises."""
        try:
            with unreported:
                return self.done()
        except GradbusError:
            return True

    def _release_arrays(self) -> None:
        self._handle.release_arrays(self._number)

    def result(self, timeout: float | None = None) -> Result:
        """Waits like `wait`, and returns the statistics of the result."""
        self.wait(timeout)
        return Result(*self._handle.result(self._number)[:3])

    def source(self, timeout: float | None = None) -> int:
        """Waits like `wait`, and returns the rank that sent what `recv` has received, or -1."""
        self.wait(timeout)
        if self._source < 0:
            self._source = self._handle.result(self._number)[3]
        return self._source

    def fileno(self) -> int:
        """Returns the fence's own descriptor, which is readable once `wait` would not block."""
        if self._fd is None:
            self._fd = self._handle.open_descriptor(self._number)
            weakref.finalize(self, os.close, self._fd)
        return self._fd
