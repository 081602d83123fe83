"""Finds out exactly which strided arrays share memory. Arrays that only interleave do not."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# One dimension: its stride in bytes, which is not negative, and its highest index.
_Axis = tuple[int, int]


def _reach(axes: Iterable[_Axis]) -> int:
    return sum(stride * last for stride, last in axes)


def _simplified(axes: Iterable[_Axis]) -> list[_Axis]:
    """Returns the fewest axes that reach the same offsets, by growing stride."""
    merged: list[_Axis] = []
    for stride, last in sorted(axes):
        if not stride or not last:
            continue
        if (
            merged
            and stride % (inner := merged[-1])[0] == 0
            and stride <= inner[0] * (inner[1] + 1)
        ):
            merged[-1] = inner[0], inner[1] + last * (stride // inner[0])
        else:
            merged.append((stride, last))
    return merged


def _reaches(axes: Sequence[_Axis], offset: int) -> bool:
    """Returns whether some indices of these simplified axes give exactly `offset`."""
    if not 0 <= offset <= _reach(axes):
        return False
    strides = [stride for stride, _ in axes]
    if not axes or offset % math.gcd(*strides):
        return offset == 0
    if len(axes) == 1:
        return True
    # Inner axes that span less than the outer ones' common step are a problem of their own.
    for split in range(1, len(axes)):
        step = math.gcd(*strides[split:])
        if _reach(axes[:split]) < step:
            rest = offset % step
            return _reaches(axes[:split], rest) and _reaches(axes[split:], offset - rest)
    *inner, (stride, last) = axes
    lowest = max(0, -((_reach(inner) - offset) // stride))
    indices = range(lowest, min(last, offset // stride) + 1)
    return any(_reaches(inner, offset - index * stride) for index in indices)


class Footprint(NamedTuple):
    """The bytes of an array that has elements. The bytes of one element count as an axis."""

    low: int
    axes: tuple[_Axis, ...]

    @classmethod
    def of(
        cls, address: int, itemsize: int, shape: Iterable[int] = (), strides: Iterable[int] = ()
    ) -> "Footprint":
        """Takes the address of the first element, and strides in bytes."""
        axes = [(stride, size - 1) for size, stride in zip(shape, strides, strict=True) if size > 1]
        low = address + _reach(axis for axis in axes if axis[0] < 0)
        return cls(low, ((1, itemsize - 1), *sorted((abs(stride), last) for stride, last in axes)))

    def overlaps(self, other: "Footprint") -> bool:
        # Counting the other's indices backwards puts all unknowns on one side of the equation.
        offset = other.low + _reach(other.axes) - self.low
        return _reaches(_simplified(self.axes + other.axes), offset)

    def overlaps_itself(self) -> bool:
        """Returns whether two of the elements share a byte."""
        for position, (stride, last) in enumerate(self.axes[1:], start=1):
            # The outermost axis on which two such elements differ.
            inner = self.axes[:position]
            if stride <= _reach(inner) and Footprint(0, inner).overlaps(
                Footprint(stride, (*inner, (stride, last - 1)))
            ):
                return True
        return False

    def width(self, period: int) -> int:
        """Returns how many consecutive values its addresses can take, modulo `period`."""
        return min(period, 1 + _reach(axis for axis in self.axes if axis[0] % period))


class FootprintIndex:
    """Maps footprints to numbers, and finds those that overlap a given one without a full search.

    Footprints of similar extent lie in a grid of cells of that extent. Within a cell, those that
    interleave, such as the columns of a matrix, are sorted by their address modulo their stride.
    """

    def __init__(self) -> None:
        self._numbers: dict[Footprint, int] = {}
        # By the bits of the extent: (cell, period, bits of the width, address % period, footprint).
        self._grids: dict[int, list[tuple[int, int, int, int, Footprint]]] = {}

    def add(self, footprint: Footprint, number: int) -> None:
        if footprint not in self._numbers:
            bits = _reach(footprint.axes).bit_length()
            strides = (stride or 1 for stride, _ in footprint.axes)
            period = min(strides, key=lambda stride: footprint.width(stride) / stride)
            width_bits = (footprint.width(period) - 1).bit_length()
            entry = footprint.low >> bits, period, width_bits, footprint.low % period, footprint
            bisect.insort(self._grids.setdefault(bits, []), entry)
        self._numbers[footprint] = number

    def find(self, footprint: Footprint) -> int | None:
        """Returns the highest number of the footprints that overlap this one."""
        found = (each for each in self._candidates(footprint) if each.overlaps(footprint))
        return max((self._numbers[each] for each in found), default=None)

    def _candidates(self, footprint: Footprint) -> Iterator[Footprint]:
        low, high = footprint.low, footprint.low + _reach(footprint.axes)
        for bits, grid in self._grids.items():
            at = bisect.bisect_left(grid, ((low >> bits) - 1,))
            while at < len(grid) and grid[at][0] <= high >> bits:
                cell, period, width_bits = run = grid[at][:3]
                before = (1 << width_bits) - 1
                first = (low - before) % period
                end = first + min(period, before + footprint.width(period))
                for residues in ((first, end), (0, end - period)):
                    start, stop = (bisect.bisect_left(grid, (*run, each)) for each in residues)
                    yield from (entry[-1] for entry in grid[start:stop])
                at = bisect.bisect_left(grid, (cell, period, width_bits + 1))
