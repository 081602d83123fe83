"""Owns a gradbus_group, and the arrays that its unfinished operations use."""

import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradbus import _native
from gradbus._errors import GradbusError, InvalidArgumentError
from gradbus._native import check, lib
from gradbus._views import View

# Python runs signal handlers only between calls, so this is how long Ctrl-C can take.
_SLICE_SECONDS = 0.1
_TENSOR_SIZE = ctypes.sizeof(_native.Tensor)


class Part(NamedTuple):
    """A gradbus_tensor. A side that this rank has no elements of may be None."""

    input: View | None
    output: View | None
    elements: int
    chunk: int = 0
    first_rank: int = 0


class _InFlight(NamedTuple):
    fence: int
    parts: Sequence[Part]
    copies: list[View]  # Stand in for inputs that are not contiguous.
    write_backs: list[tuple[View, View]]  # The same for outputs, as (array, copy).


class Channel:
    """Any thread may call it, and may close it while others wait."""

    def __init__(self, client: object, handle: ctypes.c_void_p, name: str) -> None:
        self._client = client  # Must outlive the handle.
        self._handle = handle
        self._name = name
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._idle = threading.Condition(self._lock)
        self._callers = 0
        self._closed = False
        self._finished = 0
        self._in_flight: deque[_InFlight] = deque()
        self._write_backs_due = 0

    def call(self, function: Callable[..., int], *arguments: object) -> bool:
        """Calls a function of gradbus.h on the group, and returns whether it is done."""
        with self._lock:
            if self._closed:
                raise InvalidArgumentError(f"this rank has left group {self._name!r}; join again")
            self._callers += 1
        try:
            return check(function(self._handle, *arguments))
        finally:
            with self._lock:
                self._callers -= 1
                if self._closed:
                    self._idle.notify_all()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._idle.wait_for(lambda: self._callers == 0)
            lib.gradbus_leave(self._handle)
            self._in_flight.clear()

    def submit(self, op: _native.Op, parts: Sequence[Part]) -> int:
        if self._in_flight:
            self._make_way(parts)
        copies: list[View] = []
        write_backs: list[tuple[View, View]] = []
        tensors = (_native.Tensor * len(parts))()
        for index, (source, target, elements, chunk, first_rank) in enumerate(parts):
            in_place = source is target
            if source is not None and not source.contiguous:
                source = source.packed()
                copies.append(source)
            if target is not None and not target.contiguous:
                copy = source if in_place and source is not None else target.packed()
                write_backs.append((target, copy))
                target = copy
            tensors[index] = (
                _TENSOR_SIZE,
                source.address if source else None,
                target.address if target else None,
                elements,
                chunk,
                first_rank,
            )
        op.tensors, op.tensor_count = tensors, len(parts)
        fence = ctypes.c_uint64()
        with self._lock:
            try:
                self.call(lib.gradbus_submit, op, fence)
            finally:  # Even after Ctrl-C, a queued operation's arrays must stay alive.
                if fence.value:
                    self._in_flight.append(_InFlight(fence.value, parts, copies, write_backs))
                    self._write_backs_due += len(write_backs)
        return fence.value

    def wait(self, fence: int, timeout: float | None = None) -> bool:
        """Returns whether the operation is done, and raises if it failed."""
        if fence <= self._finished:
            return True
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            left = _SLICE_SECONDS if deadline is None else max(deadline - time.monotonic(), 0)
            if self.call(lib.gradbus_wait, fence, round(1000 * min(left, _SLICE_SECONDS))):
                self._retire(fence)
                return True
            if left == 0:
                return False

    def drain(self) -> None:
        """Waits for every operation so far. Their fences still report any failure."""
        for operation in self._snapshot():
            try:
                self.wait(operation.fence)
            except GradbusError:
                return

    def _snapshot(self) -> list[_InFlight]:
        with self._lock:
            return list(self._in_flight)

    def _retire(self, fence: int) -> None:
        with self._lock:
            while self._in_flight and self._in_flight[0].fence <= fence:
                for array, copy in self._in_flight[0].write_backs:
                    array.unpack(copy)
                self._write_backs_due -= len(self._in_flight.popleft().write_backs)
            self._finished = max(self._finished, fence)

    def _make_way(self, parts: Sequence[Part]) -> None:
        """Lets go of finished operations, and waits for those that a copy must not overtake."""
        with self._lock:
            while self._in_flight and self.wait(self._in_flight[0].fence, 0):
                pass
        views = [view for part in parts for view in (part.input, part.output) if view]
        packed = [view for view in views if not view.contiguous]
        if not packed and not self._write_backs_due:
            return
        for earlier in reversed(self._snapshot()):
            outputs = [part.output for part in earlier.parts if part.output]
            if any(old.overlaps(new) for old in outputs for new in packed) or any(
                old.overlaps(new) for old, _ in earlier.write_backs for new in views
            ):
                self.wait(earlier.fence)
                return
