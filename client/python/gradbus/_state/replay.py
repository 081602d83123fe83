"""Records the operations of a script's start-up, so that a replacement can run that code again.

A replacement runs the script from the top, with its barriers and broadcasts. The survivors are past
those, so they submit copies of what they submitted then, and discard the results.
"""

import contextlib
import functools
import hashlib
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gradbus import _C
from gradbus._copies import Unfinished
from gradbus._dtypes import ITEM_SIZES
from gradbus._group import _REDUCTIONS
from gradbus._group_handle import GroupHandle
from gradbus._state.arrays import bytes_of, size_of
from gradbus._views import PackableView, footprint_of, view_of

MAX_BYTES = 64 << 20
MAX_OPERATIONS = 4096
_MARK = [0] * 7
_XOR = (None, 0, 0, _REDUCTIONS["xor"], 0, 1.0)

# How many of each method's first arguments are arrays. The timeout comes next.
_ARRAY_ARGUMENTS = {
    "barrier": 0,
    **dict.fromkeys(("send", "recv"), 1),
    **dict.fromkeys(
        ("all_reduce", "reduce_scatter", "all_gather", "reduce_gradients", "broadcast", "scatter"),
        2,
    ),
}


class _UnrepeatableError(Exception):
    """An operation cannot be replayed. The message says why."""


class _Array(NamedTuple):
    """An array of a recorded operation. It has `data` only if the operation reads it."""

    dtype: int
    elements: int
    rows: int
    data: bytes | None

    def view(self) -> _C.View:
        size = self.elements * ITEM_SIZES[self.dtype]
        memory = memoryview(bytearray(size if self.data is None else self.data))
        address = _C.describe_buffer(memory)[0]
        return _C.View(memory, address, self.dtype, self.elements, self.rows, False, False, True)


_Side = list[_Array | None] | None


class _Operation(NamedTuple):
    handle: GroupHandle
    method: str
    sides: list[_Side]
    settings: tuple[Any, ...]  # The arguments after the timeout.


class Replay(NamedTuple):
    """Operations that have been submitted."""

    fences: list[tuple[GroupHandle, int]]

    def wait(self) -> None:
        for handle, fence in self.fences:
            handle.wait(fence)


class Recording:
    """What this rank submits to some groups, from `watch` until `end`."""

    def __init__(self) -> None:
        self.handles: list[GroupHandle] = []
        self._obstacle: str | None = None
        self._operations: list[_Operation] = []
        self._digest = hashlib.sha256()
        self._last_fences: dict[GroupHandle, int] = {}
        self._bytes = 0
        self._paused = False

    @property
    def obstacle(self) -> str | None:
        """Says why the recording cannot be replayed, if it cannot."""
        if any(not handle.is_open for handle in self.handles):
            return "has left a group"
        return self._obstacle

    @property
    def digest(self) -> bytes:
        """Identifies the data that this rank has contributed."""
        return self._digest.digest()

    def watch(self, handle: GroupHandle) -> None:
        self.handles.append(handle)
        if not handle.is_lent:
            self._last_fences[handle] = 0
        if self._obstacle is None:
            for method in _ARRAY_ARGUMENTS:
                vars(handle)[method] = functools.partial(self._submit, handle, method)

    def mark(self) -> Replay:
        """Records an operation in each group that is unlike any of a script's."""
        handles = [handle for handle in self.handles if handle.is_open]
        for handle in handles:
            handle.flush()
        return Replay([(each, each.all_reduce(array("h", _MARK), *_XOR)) for each in handles])

    def end(self) -> None:
        """Stops after a mark.

        A replacement with more or fewer operations than its predecessor then causes a mismatch,
        where it would otherwise wait until the timeout.
        """
        marks = self.mark()
        self.stop()
        marks.wait()

    def stop(self) -> None:
        for handle in self.handles:
            for method in _ARRAY_ARGUMENTS:
                vars(handle).pop(method, None)

    def give_up(self, obstacle: str) -> None:
        self.stop()
        self._obstacle, self._operations = obstacle, []

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def add(self, handle: GroupHandle, method: str, *arguments: Any) -> None:
        """Records a call of one of the handle's methods, without making it."""
        if self._obstacle is None:
            try:
                self._append(self._describe(handle, method, arguments))
            except _UnrepeatableError as error:
                self.give_up(str(error))

    def replay(self, prepare: Callable[[GroupHandle], None], timeout_ms: int) -> Replay:
        """Submits the operations again, each after `prepare(handle)`."""
        fences = []
        for handle, method, sides, settings in self._operations:
            prepare(handle)
            arrays = [None if side is None else [a and a.view() for a in side] for side in sides]
            fences.append((handle, getattr(handle, method)(*arrays, timeout_ms, *settings)))
        return Replay(fences)

    def _submit(self, handle: GroupHandle, method: str, *arguments: Any) -> int:
        submit: Callable[..., int] = getattr(type(handle), method)
        if self._paused:
            return submit(handle, *arguments)
        try:
            operation = self._describe(handle, method, arguments)
        except _UnrepeatableError as error:
            self.give_up(str(error))
            return submit(handle, *arguments)
        fence = submit(handle, *arguments)  # A call that it refuses is not recorded.
        self._append(operation)
        if not _C.is_message(fence):
            # Those of JAX do not pass through Python, but they take fences.
            if handle.is_lent and self._last_fences.get(handle, fence - 1) != fence - 1:
                self.give_up("has collectives of JAX")
            self._last_fences[handle] = fence
        return fence

    def _append(self, operation: _Operation) -> None:
        self._operations.append(operation)
        for recorded in (each for side in operation.sides for each in side or ()):
            self._digest.update((recorded and recorded.data) or b"")

    def _describe(self, handle: GroupHandle, method: str, arguments: tuple[Any, ...]) -> _Operation:
        if len(self._operations) == MAX_OPERATIONS:
            raise _UnrepeatableError(f"has more than {MAX_OPERATIONS} operations")
        count = _ARRAY_ARGUMENTS[method]
        settings = arguments[count + 1 :]
        if method == "recv" and settings[1] == _C.ANY_SOURCE:
            raise _UnrepeatableError("receives from any rank")
        if method == "reduce_gradients" and settings[-1] is not None:
            raise _UnrepeatableError("accumulates gradients")
        only_receives = method == "recv" or (
            method == "broadcast" and settings[1] != handle.assignment()[0]
        )
        sides = [
            self._describe_side(handle, arrays, read=index == 0 and not only_receives)
            for index, arrays in enumerate(arguments[:count])
        ]
        return _Operation(handle, method, sides, settings)

    def _describe_side(self, handle: GroupHandle, arrays: Any, *, read: bool) -> _Side:
        if arrays is None:
            return None
        side: list[_Array | None] = []
        for each in arrays if isinstance(arrays, (list, tuple)) else [arrays]:
            if each is None:
                side.append(None)
                continue
            view = view_of(each)
            self._bytes += size_of(view)
            if view.on_gpu:
                raise _UnrepeatableError("has an operation on GPU memory")
            if self._bytes > MAX_BYTES:
                raise _UnrepeatableError(f"communicates more than {MAX_BYTES >> 20} MiB")
            data = _contents(handle, view) if read else None
            side.append(_Array(view.dtype, view.count, view.rows, data))
        return side


def _contents(handle: GroupHandle, view: _C.View) -> bytes:
    """Returns what an operation that is submitted now will read."""
    if not view.count:
        return b""
    for earlier in map(Unfinished._make, handle._collectives(0)):
        written = (footprint_of(each) for each in earlier.written if each.count)
        if earlier.write_back or any(map(footprint_of(view).overlaps, written)):
            handle.wait(earlier.fence)
    if isinstance(view, PackableView) and not view.contiguous:
        view = view.packed()
    return bytes(bytes_of(view))
