"""The cases that the all-reduce benchmark measures: ranks, type and size."""

from typing import NamedTuple

KIB, MIB = 2**10, 2**20
SIZES = (4 * KIB, 64 * KIB, MIB, 25 * MIB, 256 * MIB)


class Case(NamedTuple):
    ranks: int
    dtype: str
    nbytes: int

    @property
    def batch(self) -> int:
        """Returns the all-reduces in one sample. Small ones are batched to hide the barrier."""
        # Each one multiplies the values by the number of ranks, and they must stay finite.
        return max(1, min(32, 100 // (self.ranks.bit_length() - 1), 8 * MIB // self.nbytes))


# Median microseconds, by case and contender.
Times = dict[Case, dict[str, float]]


def size_name(nbytes: int) -> str:
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"
