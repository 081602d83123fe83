"""Converts c10d's ReduceOp to a gradbus_reduction."""

from typing import Any

import torch
import torch.distributed as dist

from gradbus._errors import UnsupportedError
from gradbus._group import _REDUCTIONS
from gradbus.torch._tensors import NATIVE_TYPES, has_arithmetic

SUM = _REDUCTIONS["sum"]
PREMUL_SUM = -1  # The library has no such reduction: each rank multiplies, and then all sum.

_CODES = {
    "SUM": SUM,
    "AVG": _REDUCTIONS["average"],
    "MIN": _REDUCTIONS["min"],
    "MAX": _REDUCTIONS["max"],
    "PRODUCT": _REDUCTIONS["product"],
    "BAND": _REDUCTIONS["and"],
    "BOR": _REDUCTIONS["or"],
    "BXOR": _REDUCTIONS["xor"],
    "PREMUL_SUM": PREMUL_SUM,
}
# The reductions of the daemon's own types. The key is the hash of a ReduceOp, which is the number
# of its kind, and far quicker to get.
PLAIN_REDUCTIONS = {
    kind.value: _CODES[name]
    for name, kind in dist.ReduceOp.RedOpType.__members__.items()
    if _CODES.get(name, PREMUL_SUM) != PREMUL_SUM and hash(dist.ReduceOp(kind)) == kind.value
}


def reduction_of(op: Any, dtype: torch.dtype) -> int:
    if dtype in NATIVE_TYPES and (reduction := PLAIN_REDUCTIONS.get(hash(op))) is not None:
        return reduction
    return _convert(op.op.name, dtype)


def factor_of(op: Any) -> float | torch.Tensor:
    """Returns the factor of a PREMUL_SUM, for which older versions have no attribute."""
    factor: float | torch.Tensor = op.__getstate__()[1]
    return factor


def _convert(kind: str, dtype: torch.dtype) -> int:
    if kind not in _CODES:
        raise UnsupportedError(f"the gradbus backend has no {kind}; use one of {', '.join(_CODES)}")
    # Booleans travel as bytes, and their sum is "any".
    if dtype is torch.bool and kind not in ("AVG", "PREMUL_SUM"):
        return _CODES["MAX" if kind == "SUM" else kind]
    if dtype.is_complex:
        defined = kind in ("SUM", "AVG", "PREMUL_SUM")
    else:
        defined = dtype.is_floating_point or kind != "PREMUL_SUM"
    if not (defined and has_arithmetic(dtype)):
        raise UnsupportedError(f"the gradbus backend has no {kind} of {dtype}; cast it first")
    return _CODES[kind]
