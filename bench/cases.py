"""What is measured."""

from typing import NamedTuple

KIB, MIB = 2**10, 2**20
SIZES = (4 * KIB, 64 * KIB, MIB, 25 * MIB, 256 * MIB)


class Case(NamedTuple):
    ranks: int
    dtype: str
    nbytes: int

    @property
    def batch(self) -> int:
        """All-reduces to a sample. Small ones are timed back to back, to hide the barrier."""
        return max(1, min(32, 8 * MIB // self.nbytes))


# Median microseconds, by case and contender.
Times = dict[Case, dict[str, float]]


def size_name(nbytes: int) -> str:
    return f"{nbytes // MIB} MiB" if nbytes >= MIB else f"{nbytes // KIB} KiB"
