"""Describes operations' arrays, and finds the overlaps that the library cannot see.

The library orders operations and refuses overlapping outputs. But it gets only contiguous copies
of strided arrays, which Python packs before an operation and writes back after it.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradbus._overlap import Footprint, FootprintIndex
from gradbus._views import View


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


@dataclass(slots=True)
class InFlight:
    fence: int
    args: Sequence[TensorArg]
    copies: list[View]  # Contiguous copies of the inputs that are not contiguous.
    write_backs: list[tuple[View, View]]  # Such outputs, as (original, copy).
    stream: int
    released: bool = False  # Whether it has let go of its GPU arrays early.


def _written(args: Sequence[TensorArg]) -> Iterator[tuple[int, View]]:
    for number, arg in enumerate(args):
        yield from ((number, view) for view in (arg.output, arg.accumulator) if view and view.count)


def _footprints(views: Iterable[View]) -> list[Footprint]:
    return [view.footprint() for view in views if view.count]


def describe_overlap(args: Sequence[TensorArg]) -> str | None:
    """Says where one operation would write the same memory twice, if it would."""
    written, earlier = list(_written(args)), FootprintIndex()
    for number, view in written:
        footprint = view.footprint()
        if footprint.overlaps_itself():
            return f"elements of the output of tensor {number} overlap each other"
        if len(written) > 1:
            if (other := earlier.find(footprint)) is not None:
                return f"what tensors {other} and {number} write overlaps"
            earlier.add(footprint, number)
    return None


class PendingWrites:
    """An index of what one generation's unfinished operations write. It is built only on demand."""

    def __init__(self) -> None:
        self._direct = FootprintIndex()
        self._written_back = FootprintIndex()
        self._last_fence = 0
        self.operations = 0  # How many it has indexed. It keeps those that have finished since.

    def last_conflict(self, in_flight: deque[InFlight], args: Sequence[TensorArg]) -> int:
        """Returns the last fence that must be done before `args` are packed and submitted, or 0."""
        self._catch_up(in_flight)
        # An output that is not contiguous need not wait: its copy is written back in its turn.
        views = [view for arg in args for view in (arg.input, arg.accumulator) if view]
        views += [arg.output for arg in args if arg.output and arg.output.contiguous]
        packed = (view for view in views if not view.contiguous)
        fences = [self._written_back.find(each) for each in _footprints(views)]
        fences += [self._direct.find(each) for each in _footprints(packed)]
        return max(filter(None, fences), default=0)

    def _catch_up(self, in_flight: deque[InFlight]) -> None:
        new = list(itertools.takewhile(lambda e: e.fence > self._last_fence, reversed(in_flight)))
        for entry in reversed(new):
            for _, view in _written(entry.args):
                if view.contiguous:
                    self._direct.add(view.footprint(), entry.fence)
            # A GPU's copy back may be queued already, and must then still come first.
            strided = (view for _, view in _written(entry.args) if not view.contiguous)
            for footprint in _footprints([*strided, *(view for view, _ in entry.write_backs)]):
                self._written_back.add(footprint, entry.fence)
            self._last_fence = entry.fence
            self.operations += 1
