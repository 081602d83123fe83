"""Copies the arrays that are not contiguous, and finds the overlaps that the library cannot see.

The library orders collectives and refuses overlapping outputs. But it gets only contiguous copies
of strided arrays, which Python packs before an operation and writes back after it.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradbus._C import View
from gradbus._overlap import Footprint, FootprintIndex
from gradbus._views import PackableView, footprint_of

# The input, the output and the accumulator of one tensor. An accumulator is contiguous.
TensorViews = tuple[View | None, View | None, View | None]


class WriteBack:
    """Copies one operation's results to the outputs that are not contiguous, when it is called."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.pairs: list[tuple[PackableView, View]] = []  # (Original, copy), until it is done.
        self._lock = threading.RLock()  # A signal handler may wait.

    def __call__(self) -> None:
        with self._lock:
            for original, copy in self.pairs:
                original.unpack(copy)
            self.pairs = []


class Unfinished(NamedTuple):
    """An operation that nobody has seen succeed."""

    fence: int
    kind: int
    on_gpu: bool
    awaited: bool  # Whether a stream waits for it.
    given_up: bool  # Whether a wait for it has timed out or was interrupted.
    written: list[View]  # By the library, so all contiguous.
    write_back: WriteBack | None


def pack(
    tensors: Sequence[TensorViews], write_back: WriteBack
) -> tuple[list[View | None], list[View | None]]:
    """Returns contiguous inputs and outputs, and adds the outputs' copies to `write_back`."""
    inputs, outputs = [], []
    for source, target, _ in tensors:
        in_place = source is target
        if isinstance(source, PackableView) and not source.contiguous:
            source = source.packed()
        if isinstance(target, PackableView) and not target.contiguous:
            copy = source if in_place and source else target.packed()
            write_back.pairs.append((target, copy))
            target = copy
        inputs.append(source)
        outputs.append(target)
    return inputs, outputs


def _written(tensors: Sequence[TensorViews]) -> Iterator[tuple[int, View]]:
    for number, (_, *views) in enumerate(tensors):
        yield from ((number, view) for view in views if view and view.count)


def _footprints(views: Iterable[View]) -> list[Footprint]:
    return [footprint_of(view) for view in views if view.count]


def describe_overlap(tensors: Sequence[TensorViews]) -> str | None:
    """Says where one operation would write the same memory twice through a copy, if it would."""
    written, earlier = list(_written(tensors)), FootprintIndex()
    if all(view.contiguous for _, view in written):
        return None
    for number, view in written:
        footprint = footprint_of(view)
        if footprint.overlaps_itself():
            return f"elements of the output of tensor {number} overlap each other"
        if len(written) > 1 and not (isinstance(view, PackableView) and view.may_alias):
            if (other := earlier.find(footprint)) is not None:
                return f"what tensors {other} and {number} write overlaps"
            earlier.add(footprint, number)
    return None


class PendingWrites:
    """An index of what one generation's unfinished collectives write. It is built on demand."""

    def __init__(self) -> None:
        self._direct = FootprintIndex()
        self._written_back = FootprintIndex()
        self.last_fence = 0
        self.operations = 0  # How many it has indexed. It keeps those that have finished since.

    def add(self, operation: Unfinished) -> None:
        for footprint in _footprints(operation.written):
            self._direct.add(footprint, operation.fence)
        pairs = operation.write_back.pairs if operation.write_back else []
        for footprint in _footprints(original for original, _ in pairs):
            self._written_back.add(footprint, operation.fence)
        self.last_fence = operation.fence
        self.operations += 1

    def last_conflict(self, tensors: Sequence[TensorViews]) -> int:
        """Returns the last fence that must be done before these are packed and submitted, or 0."""
        # An output that is not contiguous need not wait: its copy is written back in its turn.
        views = [view for source, _, held in tensors for view in (source, held) if view]
        views += [target for _, target, _ in tensors if target and target.contiguous]
        packed = (view for view in views if not view.contiguous)
        fences = [self._written_back.find(each) for each in _footprints(views)]
        fences += [self._direct.find(each) for each in _footprints(packed)]
        return max(filter(None, fences), default=0)
