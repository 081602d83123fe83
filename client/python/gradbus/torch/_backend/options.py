"""Converts c10d's options to the arguments of a `gradbus.Group`."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradbus._errors import UnsupportedError
from gradbus.torch._tensors import current_stream, has_arithmetic

_NO_TIME = timedelta()

_REDUCTIONS = {
    "SUM": "sum",
    "AVG": "average",
    "MIN": "min",
    "MAX": "max",
    "PRODUCT": "product",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
# By number, because asking an operation for its name takes microseconds.
_OP_NAMES = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def reduction_of(options: Any, tensors: Sequence[Tensor]) -> str:
    """Returns gradbus's name for the reduction in c10d's options, a bare ReduceOp, or None."""
    op = getattr(options, "reduceOp", options)
    kind = "SUM" if op is None else _OP_NAMES[int(getattr(op, "op", op))]
    name = _REDUCTIONS.get(kind)
    if name is None:
        raise UnsupportedError(
            f"the gradbus backend has no {kind}; use one of {', '.join(_REDUCTIONS)}"
        )
    dtype = tensors[0].dtype if tensors else torch.float32
    # Booleans travel as bytes, and their sum is "any".
    if dtype is torch.bool and name != "average":
        return "max" if name == "sum" else name
    if not has_arithmetic(dtype) or (dtype.is_complex and name not in ("sum", "average")):
        raise UnsupportedError(f"the gradbus backend has no {kind} of {dtype}; cast it first")
    return name


def timeout_of(options: Any) -> float | None:
    """Returns the timeout in seconds, or None for the group's, which c10d spells as negative."""
    timeout = getattr(options, "timeout", _NO_TIME)
    return timeout.total_seconds() if timeout > _NO_TIME else None


def root_of(options: Any) -> int:
    """Returns the root rank, from c10d's options or a bare rank."""
    return int(getattr(options, "rootRank", options))


def stream_of(tensors: Sequence[Tensor]) -> int | None:
    return current_stream(tensors[0].device) if tensors and tensors[0].is_cuda else None


def keywords_of(options: Any, tensors: Sequence[Tensor]) -> dict[str, Any]:
    return {"timeout": timeout_of(options), "stream": stream_of(tensors)}
