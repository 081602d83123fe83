"""Wraps a gradbus_group, and keeps the arrays of its unfinished operations alive."""

import ctypes
import functools
import math
import os
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradbus._confirmation import forget_stream_waits, note_stream_wait
from gradbus._errors import GradbusError, InvalidArgumentError
from gradbus._native import BARRIER, OK, OP, TENSOR, RejoinOptions, check, lib
from gradbus._views import View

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


class TensorArg(NamedTuple):
    """The fields of a gradbus_tensor. An array of which this rank has no elements may be None."""

    input: View | None
    output: View | None
    elements: int
    chunk: int = 0
    first_rank: int = 0
    shard_size: int = 0
    accumulator: View | None = None  # Contiguous.
    source_rank: int = 0

    @property
    def written(self) -> tuple[View | None, View | None]:
        return self.output, self.accumulator


@dataclass(slots=True)
class _InFlight:
    fence: int
    args: Sequence[TensorArg]
    copies: list[View]  # Contiguous copies of the inputs that are not contiguous.
    write_backs: list[tuple[View, View]]  # Such outputs, as (original, copy).
    stream: int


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
        self._name = name
        self.owner: GroupHandle | None = None  # For a pair of ranks in _p2p.py: their whole group.
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._users = 1  # The calls in progress, and one more until close().
        self._closed = False
        self._assignment: tuple[int, ...] = ()
        self._generation_fences = range(0)
        self._finished = range(0)  # Fences known to have succeeded. Those before may have failed.
        self._in_flight: deque[_InFlight] = deque()
        self._write_backs_due = 0

    @property
    def is_open(self) -> bool:
        return not self._closed and os.getpid() == self._pid

    def call(self, function: Callable[..., int], *arguments: object) -> bool:
        """Calls a function of gradbus.h on the group, and returns whether it is done."""
        with self._lock:
            if self._closed:
                raise InvalidArgumentError(f"this rank has left group {self._name!r}; join again")
            self._users += 1
        try:
            status = function(self._pointer, *arguments)
            return status == OK or check(status)
        finally:
            self._unref()

    def close(self) -> None:
        """Leaves once no call is in progress. It never waits, so a signal handler can use it."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                forget_stream_waits(self)
                self._unref()

    def submit(
        self, request: Request, input_type: int, output_type: int, args: Sequence[TensorArg]
    ) -> int:
        if self._in_flight:
            self._wait_for_conflicts(args, request.stream)
        entry = _InFlight(0, args, [], [], request.stream)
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
                    self._write_backs_due += len(entry.write_backs)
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
            for entry in self._in_flight:
                on_gpu = entry.write_backs and entry.write_backs[0][0].on_gpu
                if on_gpu and first <= entry.fence <= fence:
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
                    entry.args, entry.copies = (), []
                if entry.fence <= fence:
                    return

    def wait(self, fence: int, timeout: float | None = None) -> bool:
        """Waits up to `timeout`, and returns whether the operation is done. Raises if it failed."""
        if timeout is None:
            while not self.wait_briefly(fence, _POLL_MS):
                pass
            return True
        return poll_for(timeout, functools.partial(self.wait_briefly, fence), _POLL_MS)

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
        try:
            while not self.call(lib.gradbus_rejoin, options, _POLL_MS):
                pass
        finally:  # Ctrl-C may come just as it succeeds.
            if self.assignment()[2] != generation:
                forget_stream_waits(self)
                self._drop_finished()

    def drain(self) -> None:
        """Waits for every operation so far. Their fences still report any failure."""
        for operation in self._snapshot():
            try:
                self.wait(operation.fence)
            except GradbusError:
                return

    def _unref(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                lib.gradbus_leave(self._pointer)
                self._in_flight.clear()

    def _snapshot(self) -> list[_InFlight]:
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
            while self._in_flight and first <= self._in_flight[0].fence <= fence:
                # It stays listed until its results are back, since submit() looks without the lock.
                try:
                    if self._in_flight[0].write_backs:
                        self._write_back(self._in_flight[0])
                finally:
                    self._in_flight.popleft()
            if fence >= self._finished.stop:
                self._finished = range(first, fence + 1)

    def _drop_finished(self) -> None:
        """Releases the arrays of the operations that have succeeded or failed."""
        with self._lock:
            while self._in_flight:
                oldest = self._in_flight[0]
                try:
                    if not self.wait_briefly(oldest.fence, 0):
                        return
                except GradbusError:
                    self._write_backs_due -= len(oldest.write_backs)
                    self._in_flight.popleft()

    def _write_back(self, entry: _InFlight) -> None:
        try:
            for original, copy in entry.write_backs:
                original.unpack(copy)
        finally:
            self._write_backs_due -= len(entry.write_backs)
            entry.write_backs = []

    def _wait_for_conflicts(self, args: Sequence[TensorArg], stream: int) -> None:
        """Releases finished operations, and waits for those that a copy must not overtake.

        The library orders operations, but never sees the strided arrays that Python packs and
        unpacks, so their overlaps are found here.
        """
        with self._lock:
            while self._in_flight and self.wait_briefly(self._in_flight[0].fence, 0):
                pass
        # An output that is not contiguous need not wait: its copy is written back in its turn.
        direct = [arg.output for arg in args if arg.output and arg.output.contiguous]
        views = [view for arg in args for view in (arg.input, arg.accumulator) if view] + direct
        packed = [view for view in views if not view.contiguous]
        if not packed and not self._write_backs_due:
            return
        for earlier in reversed(self._snapshot()):
            outputs = [view for arg in earlier.args for view in arg.written if view]
            if any(old.overlaps(new) for old in outputs for new in packed) or any(
                old.overlaps(new) for old, _ in earlier.write_backs for new in views
            ):
                if views[0].on_gpu:
                    self.stream_wait(earlier.fence, stream)
                else:
                    self.wait(earlier.fence)
                return
