"""Checks and converts callers' arguments for the compiled module."""

import math
import operator
import os

from gradbus._C import FOREVER
from gradbus._errors import InvalidArgumentError


def to_int32(value: int, name: str) -> int:
    number = operator.index(value)
    if not -(2**31) <= number < 2**31:
        raise InvalidArgumentError(f"{name} is {number}, which does not fit in 32 bits")
    return number


def to_text(value: str | bytes | os.PathLike[str], name: str) -> bytes:
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise InvalidArgumentError(f"{name} holds a NUL character; leave it out")
    return encoded


def to_stream(stream: object) -> int:
    """Returns the handle of a stream of PyTorch, CuPy or whatever has `__cuda_stream__`."""
    if stream is None:
        return 0
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise InvalidArgumentError(f"stream is {stream!r}; pass a CUDA stream or its handle")
    return handle


def to_milliseconds(seconds: float | None) -> int:
    """Converts a timeout. None becomes 0, which asks for the default."""
    if seconds is None:
        return 0
    if not seconds > 0:
        raise InvalidArgumentError(f"timeout is {seconds}; pass a positive number of seconds")
    return math.ceil(min(seconds * 1000, FOREVER))
