"""Checks the arguments of `hsdp()`, and holds them as `Options`."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from gradbus._dtypes import DType, dtype_of
from gradbus._errors import InvalidArgumentError

_KIB = 1024
_LEVELS = {"level1": 1, "level2": 2, "level3": 3}


@dataclass(frozen=True)
class Options:
    shard_size: int
    threshold_bytes: int
    level: int
    accumulates: bool
    scale: float
    reduce_dtype: DType | None
    comm_async: bool
    bucket_bytes: float  # 0 for one tensor to an operation; may be infinite.


def invalid_argument(name: str, value: object, allowed: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is {value!r}; it must be {allowed}")


def checked_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise invalid_argument(name, value, "True or False")
    return value


def _integer(name: str, value: Any, minimum: int, allowed: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise invalid_argument(name, value, allowed)
    return int(value)


def checked_shard_size(name: str, value: object, world_size: int) -> int:
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    allowed = f"-1 or a divisor of the world size, {world_size}: {', '.join(map(str, divisors))}"
    size = _integer(name, value, -1, allowed)
    if size != -1 and size not in divisors:
        raise invalid_argument(name, value, allowed)
    return world_size if size == -1 else size


def _reduce_dtype(value: object) -> DType | None:
    try:
        dtype = None if value is None else dtype_of(value)
        if dtype is None or dtype.is_float:
            return dtype
    except InvalidArgumentError:
        pass
    raise invalid_argument("reduce_dtype", value, "None, float32, bfloat16, float16 or float64")


def parse_options(
    world_size: int,
    shard_size: int,
    threshold: int,
    optimizer_level: str,
    enable_grad_accumulation: bool,
    grad_scale: Any,
    reduce_dtype: object,
    comm_async: bool,
    comm_fusion: bool,
    bucket_size: int,
    **_others: object,
) -> Options:
    """Checks the arguments of a framework's `hsdp()`, which passes its `locals()`."""
    level = _LEVELS.get(str(optimizer_level).lower())
    if level is None:
        raise invalid_argument("optimizer_level", optimizer_level, "'level1', 'level2' or 'level3'")
    real = isinstance(grad_scale, numbers.Real) and not isinstance(grad_scale, bool)
    if not real or not math.isfinite(grad_scale):
        raise invalid_argument("grad_scale", grad_scale, "a finite number")
    bucket = _integer("bucket_size", bucket_size, -1, "a whole number of KiB, or -1 for no limit")
    limit = math.inf if bucket == -1 else bucket * _KIB
    return Options(
        shard_size=checked_shard_size("shard_size", shard_size, world_size),
        threshold_bytes=_integer("threshold", threshold, 0, "a whole number of KiB") * _KIB,
        level=level,
        accumulates=checked_flag("enable_grad_accumulation", enable_grad_accumulation),
        scale=float(grad_scale),
        reduce_dtype=_reduce_dtype(reduce_dtype),
        comm_async=checked_flag("comm_async", comm_async),
        bucket_bytes=limit if checked_flag("comm_fusion", comm_fusion) else 0,
    )
