"""Adds to the compiled handle of a group what is off the hot path: copies, and leaving."""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Sequence

from gradbus import _C
from gradbus._confirmation import forget_stream_waits, note_stream_wait
from gradbus._copies import (
    PendingWrites,
    TensorViews,
    Unfinished,
    WriteBack,
    describe_overlap,
    pack,
)
from gradbus._errors import AbortedError, GradbusError, InvalidArgumentError, status_of
from gradbus._threads import reset_after_fork, unreported

# A wait returns to Python this often, since signal handlers, and so Ctrl-C, run only between calls.
_POLL_MS = 100
# How long a rank that leaves waits for a receive's send, whose rank may be leaving as well.
_MATCH_SECONDS = 5.0


def _poll_for(seconds: float, wait: Callable[[int], bool]) -> bool:
    """Calls `wait` with a few milliseconds until it returns True, or the time has run out."""
    deadline = time.monotonic() + seconds
    while (left := 1000 * (deadline - time.monotonic())) > 0:
        if wait(math.ceil(min(left, _POLL_MS))):
            return True
    return wait(0)


class GroupHandle(_C.Handle):
    """Owns one gradbus_group. Any thread may call it, and may close it while others wait."""

    def __init__(self, client: object, group: int, name: str) -> None:
        self._open(group)
        self._client = client  # Must outlive the handle.
        self.name = name
        self._pid = os.getpid()
        self._lock = threading.RLock()  # Of `_pending_writes`.
        self._pending_writes = PendingWrites()
        self._failure_reported = False
        self.changed_timeout: float | None = None  # In seconds, if the program has set one.
        self.rejoining = False  # Whether an attempt has begun, and nobody has seen it end.
        # Groups that serve the same purpose. A failure of one that is reported counts for this too.
        self.reported_with: list[GroupHandle] = []
        # An error that an adapter has passed to its framework, which may not pass it on.
        self.undelivered: GradbusError | None = None
        # Adapters whose framework runs ahead of Python add a callback here. It takes a timeout,
        # waits until what the framework has queued has run, and raises its unreported failures.
        self.flush_callbacks: set[Callable[[float | None], None]] = set()
        # The arrays of the last commit, which the library may be copying until the group is left.
        self.snapshot_arrays: list[object] = []
        reset_after_fork(self, GroupHandle._renew_lock)

    @property
    def is_open(self) -> bool:
        return not self._is_closed() and os.getpid() == self._pid

    @property
    def is_lent(self) -> bool:
        return self._is_lent() and self.is_open

    @property
    def failure_reported(self) -> bool:
        """Whether the program knows that this generation has failed."""
        return any(handle._failure_reported for handle in (self, *self.reported_with))

    @property
    def given_up(self) -> bool:
        """Whether the program has stopped waiting for its last collective, which is unfinished."""
        return any(Unfinished(*last).given_up for last in self._collectives(0)[-1:])

    @property
    def may_outlive_python(self) -> bool:
        """Whether the library can wait for the unfinished operations alone, and without a limit."""
        return not any(op.given_up or op.write_back or op.on_gpu for op in self._unfinished())

    def is_busy(self) -> bool:
        """Returns whether it has an operation that nobody has seen finish."""
        return bool(self._unfinished())

    def writes_back(self, fence: int) -> bool:
        """Returns whether an unfinished operation has outputs that go through a copy."""
        found = self._messages(fence) if _C.is_message(fence) else self._collectives(fence - 1)[:1]
        return any(Unfinished._make(operation).write_back for operation in found)

    def set_timeout(self, timeout: int, /) -> None:
        super().set_timeout(timeout)
        self.changed_timeout = timeout / 1000 or None

    def invalid_argument(self, cause: str) -> InvalidArgumentError:
        rank = self.assignment()[0]
        return InvalidArgumentError(f"rank {rank} of group {self.name!r}: {cause}", (rank,))

    def note_failure_reported(self) -> None:
        if not unreported.depth:
            self._failure_reported = True

    def note_error_delivered(self) -> None:
        """Notes that the framework has raised `undelivered` in the program."""
        if not unreported.depth:
            self.undelivered = None
            with contextlib.suppress(GradbusError):
                self.check()

    def close(self) -> None:
        """Leaves once no call is in progress. It never waits, so a signal handler can use it."""
        if os.getpid() == self._pid:
            forget_stream_waits(self)
            self._close()

    def stream_wait(
        self, fence: int, stream: int, wait: Callable[[], object], *, lazily: bool = False
    ) -> None:
        """Holds the stream until the operation is done. `wait` does the same for a thread.

        Outputs on a GPU that are not contiguous are copied back only now, on the streams that
        their operations came from. Holding those any sooner could keep a peer waiting for good.
        """
        self._stream_wait(fence, stream, lazily)
        message = _C.is_message(fence)
        note_stream_wait(self, fence, wait, message)
        if not message and not self._has_write_backs():
            return
        due = self._messages(fence) if message else self._collectives(0)
        for op in map(Unfinished._make, due):
            if op.fence <= fence and op.on_gpu and op.write_back and op.write_back.pairs:
                self._stream_wait(op.fence, op.write_back.stream, False)
                op.write_back()

    def wait(self, fence: int, timeout: float | None = None) -> bool:
        """Waits up to `timeout`, and returns whether the operation is done. Raises if it failed."""
        done = False
        try:
            if timeout is None:
                while not (done := self.wait_briefly(fence, _POLL_MS)):
                    pass
            else:
                done = _poll_for(timeout, functools.partial(self.wait_briefly, fence))
            return done
        finally:
            if not done and timeout != 0 and not unreported.depth:
                self._give_up(fence)

    def failure(self) -> GradbusError | None:
        """Returns the error that has ended this generation. That does not count as reporting it."""
        try:
            with unreported:
                self.check()
        except GradbusError as error:
            return error
        return None

    def abort(self, reason: bytes, kind: type[GradbusError] = AbortedError) -> None:
        """Fails the group on every rank, with AbortedError or with the type of a loss."""
        self._abort(status_of(kind), reason)

    def rejoin(self, shrink: bool, timeout_ms: int, wait_ms: int = _POLL_MS) -> bool:
        """Begins or continues an attempt, and returns whether it has succeeded within `wait_ms`."""
        generation = self.assignment()[2]
        self._failure_reported = self.rejoining = True
        try:
            return self._rejoin(shrink, timeout_ms, wait_ms)
        except GradbusError:
            self.rejoining = False
            raise
        finally:  # Ctrl-C may come just as it succeeds.
            if self.assignment()[2] != generation:
                self._failure_reported, self.undelivered, self.rejoining = False, None, False
                self._pending_writes = PendingWrites()
                forget_stream_waits(self)

    def drain(self, timeout: float | None = None) -> bool:
        """Waits for every operation so far, and returns False if one is still unfinished.

        It raises a failure that has not been reported. Fences go on reporting any failure.
        """
        if not self.is_open:
            return True
        try:
            with unreported:
                if not self._wait_for_all(math.inf if timeout is None else timeout):
                    return False
            if self.undelivered is not None:
                raise self.undelivered
        except GradbusError:
            if not self._is_closed() and not self.failure_reported:
                self.note_failure_reported()
                raise
        return True

    def flush(self, timeout: float | None = None) -> None:
        """Waits until the frameworks have submitted what they have queued for this group."""
        if self.is_open:
            for flush in list(self.flush_callbacks):
                flush(timeout)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def _unfinished(self) -> list[Unfinished]:
        return list(map(Unfinished._make, self._collectives(0) + self._messages(0)))

    def _wait_for_all(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        for collective in map(Unfinished._make, self._collectives(0)):
            if not self.wait(collective.fence, deadline - time.monotonic()):
                return False
        matched_by = time.monotonic() + _MATCH_SECONDS
        for message in map(Unfinished._make, self._messages(0)):
            if message.given_up:
                continue
            if message.kind == _C.RECV and not message.awaited and matched_by <= deadline:
                self._wait_for_match(message.fence, matched_by - time.monotonic())
            if not self.wait(message.fence, deadline - time.monotonic()):
                return False
        return True

    def _wait_for_match(self, fence: int, timeout: float) -> None:
        if not _poll_for(
            timeout, lambda ms: self.wait_briefly(fence, ms) or self._is_matched(fence)
        ):
            rank = self.assignment()[0]
            raise AbortedError(
                f"rank {rank} leaves group {self.name!r} with a receive that no send has matched; "
                "post its other side, and wait for it first",
                (rank,),
            )

    def _submit_with_copies(
        self, operation: object, tensors: Sequence[TensorViews], stream: int, message: bool
    ) -> int:
        """Submits what the compiled module hands over: see `_copies.py`."""
        if overlap := describe_overlap(tensors):
            raise self.invalid_argument(f"{overlap}; use separate memory")
        if not message and self._collective_count():
            self._wait_for_conflicts(tensors, stream)
        # Collectives in a CUDA graph are listed with the messages. Copies wait for all of those.
        for op in map(Unfinished._make, self._messages(0) if stream and not message else ()):
            if op.kind < _C.SEND and not self.wait_briefly(op.fence, 0):
                self._stream_wait(op.fence, stream, False)
        write_back = WriteBack(stream)
        inputs, outputs = pack(tensors, write_back)
        fence = self._submit_copies(
            operation, inputs, outputs, write_back if write_back.pairs else None
        )
        if message or not stream:
            return fence
        # A graph knows nothing of these copies, so they are queued before one can be launched.
        if _C.is_message(fence) or (write_back.pairs and self._has_graphs()):
            self.stream_wait(fence, stream, functools.partial(self.wait, fence))
        return fence

    def _wait_for_conflicts(self, tensors: Sequence[TensorViews], stream: int) -> None:
        """Waits for the collectives that a copy must not overtake."""
        with self._lock:
            # Starting afresh once most of the index is stale costs a constant for each operation.
            if self._pending_writes.operations > 2 * self._collective_count():
                self._pending_writes = PendingWrites()
            writes = self._pending_writes
            for collective in self._collectives(writes.last_fence):
                writes.add(Unfinished._make(collective))
            fence = writes.last_conflict(tensors)
        if not fence or self.wait_briefly(fence, 0):
            return
        if any(view and view.on_gpu for views in tensors for view in views):
            self.stream_wait(fence, stream, functools.partial(self.wait, fence))
        else:
            self.wait(fence)
