"""Wraps a gradbus_group, and keeps the arrays of its unfinished operations alive."""

import contextlib
import ctypes
import functools
import math
import os
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from gradbus._confirmation import forget_stream_waits, note_stream_wait
from gradbus._errors import GradbusError, InvalidArgumentError
from gradbus._in_flight import InFlight, PendingWrites, TensorArg, describe_overlap
from gradbus._native import BARRIER, OK, OP, TENSOR, RejoinOptions, check, lib
from gradbus._threads import reset_after_fork, unreported

# A wait returns to Python this often, since signal handlers, and so Ctrl-C, run only between calls.
_POLL_MS = 100


class Request(NamedTuple):
    """The fields of a gradbus_op, other than its tensors and their types."""

    kind: int
    timeout_ms: int
    stream: int = 0
    reduction: int = 0
    reduce_type: int = 0
    scale: float = 1.0
    root: int = 0
    level: int = 0
    flags: int = 0


def poll_for(seconds: float, wait: Callable[[int], bool], interval_ms: int) -> bool:
    """Calls `wait` with at most `interval_ms` until it returns True, or the time has run out."""
    deadline = time.monotonic() + seconds
    while (left := 1000 * (deadline - time.monotonic())) > 0:
        if wait(math.ceil(min(left, interval_ms))):
            return True
    return wait(0)


@functools.lru_cache(maxsize=16)
def _barrier_op(timeout_ms: int) -> bytes:
    return OP.pack(OP.size, BARRIER, 0, 0, 0, 0, 0, 1.0, 0, 0, timeout_ms, 0, 0, 0)


class GroupHandle:
    """Owns one gradbus_group. Any thread may call it, and may close it while others wait."""

    def __init__(self, client: object, pointer: ctypes.c_void_p, name: str) -> None:
        self._client = client  # Must outlive the handle.
        self._pointer = pointer
        self.name = name
        self.owner: GroupHandle | None = None  # For a pair of ranks in _p2p.py: their whole group.
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._users = 1  # The calls in progress, and one more until close().
        self._closed = False
        self._assignment: tuple[int, ...] = ()
        self._generation_fences = range(0)
        self._finished = range(0)  # Fences known to have succeeded. Those before may have failed.
        self._in_flight: deque[InFlight] = deque()
        self._write_backs_due: deque[InFlight] = deque()  # Those of them that have write-backs.
        self._pending_writes: PendingWrites | None = None
        self._rejoined = False  # Whether operations of an earlier generation may still be listed.
        self._last_interrupted = 0  # The last fence whose wait has timed out or was interrupted.
        self._failure_reported = False
        # Groups that serve the same purpose. A failure of one that is reported counts for this too.
        self.reported_with: list[GroupHandle] = []
        # An error that an adapter has passed to its framework, which may not pass it on.
        self.undelivered: GradbusError | None = None
        # Adapters whose framework runs ahead of Python add a callback here. It takes a timeout,
        # waits until what the framework has queued has run, and raises its unreported failures.
        self.flush_callbacks: set[Callable[[float | None], None]] = set()
        self._finish: Callable[[], object] = functools.partial(lib.gradbus_finish, pointer, 0)
        self._before_submit: Callable[[], None] | None = None
        reset_after_fork(self, GroupHandle._renew_lock)

    @property
    def is_open(self) -> bool:
        return not self._closed and os.getpid() == self._pid

    @property
    def is_lent(self) -> bool:
        return self._before_submit is not None and self.is_open

    @property
    def failure_reported(self) -> bool:
        """Whether the program knows that this generation has failed."""
        return any(handle._failure_reported for handle in (self, *self.reported_with))

    @property
    def given_up(self) -> bool:
        """Whether the program has stopped waiting for its last operation, which is unfinished."""
        with self._lock:
            return bool(self._in_flight) and self._in_flight[-1].fence <= self._last_interrupted

    @property
    def may_outlive_python(self) -> bool:
        """Whether the library can wait for the unfinished operations alone, and without a limit."""
        with self._lock:
            interrupted = (
                bool(self._in_flight) and self._in_flight[0].fence <= self._last_interrupted
            )
            return not (interrupted or self._write_backs_due or self.uses_gpu)

    @property
    def uses_gpu(self) -> bool:
        """Whether an unfinished operation lies on a GPU."""
        return any(
            entry.released
            or any((view := arg.input or arg.output) and view.on_gpu for arg in entry.args)
            for entry in self._snapshot()
        )

    def is_busy(self) -> bool:
        """Returns whether it has an operation that nobody has seen finish."""
        return bool(self._in_flight)

    def note_failure_reported(self) -> None:
        if not unreported.depth:
            self._failure_reported = True

    def note_error_delivered(self) -> None:
        """Notes that the framework has raised `undelivered` in the program."""
        if not unreported.depth:
            self.undelivered = None
            with contextlib.suppress(GradbusError):
                self.call(lib.gradbus_group_check, None)

    def call(self, function: Callable[..., int], *arguments: object) -> bool:
        """Calls a function of gradbus.h on the group, and returns whether it is done."""
        with self._lock:
            if self._closed:
                raise InvalidArgumentError(f"this rank has left group {self.name!r}; join again")
            self._users += 1
        try:
            status = function(self._pointer, *arguments)
            return status == OK or check(status)
        except GradbusError:
            # Any other error has only refused this call.
            if lib.gradbus_group_check(self._pointer, None) == status:
                self.note_failure_reported()
            raise
        finally:
            self._unref()

    def lend(self, finish: Callable[[], None], before_submit: Callable[[], None]) -> int:
        """Returns the gradbus_group's address, for compiled code that submits to it.

        From now on `finish` takes the place of gradbus_finish, and `before_submit` precedes each
        operation from Python.
        """
        with self._lock:
            self.call(lambda _: OK)
            self._finish, self._before_submit = finish, before_submit
            return self._pointer.value or 0

    def close(self) -> None:
        """Leaves once no call is in progress. It never waits, so a signal handler can use it."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                forget_stream_waits(self)
                self._unref()

    def close_at_exit(self) -> None:
        """Has the library wait for the operations once the process's exit code is known."""
        with self._lock:
            if not self._closed:
                self._closed = True
                check(lib.gradbus_finish_at_exit(self._pointer))
                # The arrays must outlive the interpreter.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, self._snapshot())))

    def submit(
        self, request: Request, input_type: int, output_type: int, args: Sequence[TensorArg]
    ) -> int:
        if self._before_submit:
            self._before_submit()
        if self._in_flight:
            self._wait_for_conflicts(args, request.stream)
        entry = InFlight(0, args, [], [], request.stream)
        tensors = array("B")
        for source, target, elements, chunk, first, shard_size, accumulator, source_rank in args:
            in_place = source is target
            if source and not source.contiguous:
                source = source.packed()
                entry.copies.append(source)
            if target and not target.contiguous:
                copy = source if in_place and source else target.packed()
                entry.write_backs.append((target, copy))
                target = copy
            tensor = TENSOR.pack(
                TENSOR.size,
                source.address if source else 0,
                target.address if target else 0,
                elements,
                chunk,
                first,
                accumulator.address if accumulator else 0,
                shard_size,
                source_rank,
            )
            tensors.frombytes(tensor)
        if entry.write_backs and (overlap := describe_overlap(args)):
            rank = self.assignment()[0]
            raise InvalidArgumentError(
                f"rank {rank} of group {self.name!r}: {overlap}; use separate memory", (rank,)
            )
        kind, timeout_ms, stream, reduction, reduce_type, scale, root, level, flags = request
        op = OP.pack(
            OP.size,
            kind,
            reduction,
            input_type,
            reduce_type,
            output_type,
            root,
            scale,
            tensors.buffer_info()[0],
            len(args),
            timeout_ms,
            stream,
            level,
            flags,
        )
        fence = ctypes.c_uint64()
        with self._lock:
            try:
                self.call(lib.gradbus_submit, op, fence)
            finally:  # Even after Ctrl-C, a queued operation's arrays must stay alive.
                entry.fence = fence.value
                if entry.fence:
                    self._in_flight.append(entry)
                    if entry.write_backs:
                        self._write_backs_due.append(entry)
        return entry.fence

    def stream_wait(
        self, fence: int, stream: int, wait: Callable[[], object] | None = None
    ) -> None:
        """Holds the stream until the operation is done. `wait` does the same for a thread.

        Outputs on a GPU that are not contiguous are copied back only now, on the streams that
        their operations came from. Holding those any sooner could keep a peer waiting for good.
        """
        self.call(lib.gradbus_stream_wait, fence, stream)
        note_stream_wait(
            self.owner or self, self, fence, wait or functools.partial(self.wait, fence)
        )
        if not self._write_backs_due:
            return
        with self._lock:
            first = self._first_of_generation(fence)
            for entry in list(takewhile(lambda due: due.fence <= fence, self._write_backs_due)):
                if entry.write_backs and entry.write_backs[0][0].on_gpu and first <= entry.fence:
                    self.call(lib.gradbus_stream_wait, entry.fence, entry.stream)
                    entry.copies += [copy for _, copy in entry.write_backs]
                    self._write_back(entry)

    def submit_barrier(self, timeout_ms: int) -> int:
        """Submits a barrier with no bookkeeping, so `drain` does not wait for it."""
        fence = ctypes.c_uint64()
        self.call(lib.gradbus_submit, _barrier_op(timeout_ms), fence)
        return fence.value

    def release_arrays(self, fence: int) -> None:
        """Releases an operation's arrays early, for an allocator that works in stream order."""
        with self._lock:
            for entry in reversed(self._in_flight):
                if entry.fence == fence:
                    entry.args, entry.copies, entry.released = (), [], True
                if entry.fence <= fence:
                    return

    def wait(self, fence: int, timeout: float | None = None) -> bool:
        """Waits up to `timeout`, and returns whether the operation is done. Raises if it failed."""
        done = False
        try:
            if timeout is None:
                while not (done := self.wait_briefly(fence, _POLL_MS)):
                    pass
            else:
                done = poll_for(timeout, functools.partial(self.wait_briefly, fence), _POLL_MS)
            return done
        finally:
            if not done and timeout != 0 and not unreported.depth:
                self._last_interrupted = fence

    def wait_briefly(self, fence: int, milliseconds: int) -> bool:
        """Waits in a single call into C, which Ctrl-C does not interrupt."""
        if fence in self._finished:
            return True
        if not self.call(lib.gradbus_wait, fence, milliseconds):
            return False
        self._retire(fence)
        return True

    def assignment(self) -> tuple[int, ...]:
        """Returns the rank, the world size and the generation."""
        with self._lock:
            if not self._closed:
                calls = lib.gradbus_rank, lib.gradbus_world_size, lib.gradbus_generation
                self._assignment = tuple(call(self._pointer) for call in calls)
            return self._assignment

    def rejoin(self, options: RejoinOptions) -> None:
        generation = self.assignment()[2]
        self._failure_reported = True
        try:
            while not self.call(lib.gradbus_rejoin, options, _POLL_MS):
                pass
        finally:  # Ctrl-C may come just as it succeeds.
            if self.assignment()[2] != generation:
                self._rejoined = True
                self._failure_reported, self.undelivered = False, None
                forget_stream_waits(self)
                self._drop_finished()

    def drain(self, timeout: float | None = None) -> bool:
        """Waits for every operation so far, and returns False if one is still unfinished.

        It raises a failure that has not been reported. Fences go on reporting any failure.
        """
        if not self.is_open:
            return True
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        try:
            with unreported:
                if self._rejoined:
                    self._drop_finished()
                for operation in self._snapshot():
                    if not self.wait(operation.fence, deadline - time.monotonic()):
                        return False
            if self.undelivered is not None:
                raise self.undelivered
        except GradbusError:
            if not self._closed and not self.failure_reported:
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

    def _unref(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._finish()  # The caller has dealt with the outcome.
                self._in_flight.clear()
                self._write_backs_due.clear()

    def _snapshot(self) -> list[InFlight]:
        with self._lock:
            return list(self._in_flight)

    def _first_of_generation(self, fence: int) -> int:
        if fence not in self._generation_fences:  # The library is asked once for each generation.
            fences = lib.gradbus_generation_fences(fence)
            self._generation_fences = range(fences.begin, fences.end)
        return self._generation_fences.start

    def _retire(self, fence: int) -> None:
        """Finishes a fence that has succeeded, and with it the earlier ones of its generation."""
        with self._lock:
            first = self._first_of_generation(fence)
            while self._in_flight and first <= (oldest := self._in_flight[0]).fence <= fence:
                # It stays listed until its results are back, so an interrupted copy is made again.
                if oldest.write_backs:
                    self._write_back(oldest)
                if self._in_flight and self._in_flight[0] is oldest:  # A signal handler may wait.
                    self._in_flight.popleft()
            if fence >= self._finished.stop:
                self._finished = range(first, fence + 1)

    def _drop_finished(self) -> None:
        """Releases the arrays of earlier generations, whose operations have all ended."""
        with self._lock, unreported:
            self._pending_writes = None
            while self._in_flight:
                oldest = self._in_flight[0]
                try:
                    if not self.wait_briefly(oldest.fence, 0):
                        break
                except GradbusError:
                    self._forget_write_backs(oldest)
                    self._in_flight.popleft()
            self._rejoined = False

    def _write_back(self, entry: InFlight) -> None:
        for original, copy in entry.write_backs:
            original.unpack(copy)
        self._forget_write_backs(entry)

    def _forget_write_backs(self, entry: InFlight) -> None:
        entry.write_backs = []
        while self._write_backs_due and not self._write_backs_due[0].write_backs:
            self._write_backs_due.popleft()

    def _wait_for_conflicts(self, args: Sequence[TensorArg], stream: int) -> None:
        """Releases finished operations, and waits for those that a copy must not overtake."""
        with self._lock:
            if self._rejoined:
                self._drop_finished()
            while self._in_flight and self.wait_briefly(self._in_flight[0].fence, 0):
                pass
            if not self._write_backs_due and all(
                arg.input is None or arg.input.contiguous for arg in args
            ):
                return
            # Starting afresh once most of the index is stale costs a constant for each operation.
            writes = self._pending_writes
            if writes is None or writes.operations > 2 * len(self._in_flight):
                writes = self._pending_writes = PendingWrites()
            fence = writes.last_conflict(self._in_flight, args)
            if not self._in_flight or fence < self._in_flight[0].fence:
                return
        if any((view := arg.input or arg.output) and view.on_gpu for arg in args):
            self.stream_wait(fence, stream)
        else:
            self.wait(fence)
