"""The description of one collective, which is the parameter of its JAX primitive."""

import enum
from dataclasses import dataclass

from gradbus import _C
from gradbus._dtypes import DType
from gradbus.jax._lent_group import LentGroup


class Kind(enum.IntEnum):
    """Those of gradbus_kind that JAX has."""

    ALL_REDUCE = _C.ALL_REDUCE
    REDUCE_SCATTER = _C.REDUCE_SCATTER
    ALL_GATHER = _C.ALL_GATHER
    BROADCAST = _C.BROADCAST


@dataclass(frozen=True)
class Collective:
    kind: Kind
    group: LentGroup
    rank: int
    # What the program was traced for. With 0 it holds for any size, and so survives a shrink.
    world_size: int
    op: str = "sum"
    scale: float = 1.0
    reduce_dtype: DType | None = None
    root: int = 0
