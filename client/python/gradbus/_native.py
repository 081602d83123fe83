"""Binds gradbus.h with ctypes, so that one build serves every Python. Calls release the GIL."""

import ctypes
import functools
import math
import operator
import os
import struct
from ctypes import (
    POINTER,
    Structure,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path

from gradbus._errors import BY_STATUS, GradbusError, InvalidArgumentError, Touched

OK, PENDING = 0, 1
ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, BARRIER, REDUCE_GRADIENT, SCATTER = range(1, 8)
ACCUMULATE, NO_SYNC = 1, 2
SHRINK = 1
MAX_LISTED_RANKS = 16
MAX_TENSORS = 8192
TICKET_SIZE = 256
FOREVER = 2**64 - 1
EXIT_UNREPORTED_FAILURE = 70


class ClientOptions(Structure):
    _fields_ = (("size", c_size_t), ("socket", c_char_p), ("timeout_ms", c_uint64))


class GroupOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("ticket", c_char_p),
        ("rank", c_int32),
        ("world_size", c_int32),
        ("name", c_char_p),
        ("job_name", c_char_p),
        ("timeout_ms", c_uint64),
        ("weight", c_uint32),
    )


class RejoinOptions(Structure):
    _fields_ = (("size", c_size_t), ("flags", c_uint32), ("timeout_ms", c_uint64))


# gradbus_tensor and gradbus_op. Packing one is several times faster than filling a Structure.
TENSOR = struct.Struct("NPPQQiPii0P")
OP = struct.Struct("N5IidPNQPII")


class Result(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("sum_of_squares", c_double),
        ("nonfinite_count", c_uint64),
        ("nonfinite_rank_count", c_uint32),
        ("nonfinite_ranks", c_int32 * MAX_LISTED_RANKS),
    )


class _Range(Structure):
    _fields_ = (("begin", c_uint64), ("end", c_uint64))


def _load() -> ctypes.CDLL:
    path = Path(__file__).parent / "lib/libgradbus.so"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ImportError(
            f"cannot load {error}; install the wheel, or use ./dev run in a checkout"
        ) from None
    handle, fence = c_void_p, c_uint64
    for name, result, *arguments in (
        ("last_error", c_char_p),
        ("last_error_ranks", c_size_t, POINTER(c_int)),
        ("last_error_touched", c_uint32),
        ("version", c_char_p),
        ("connect", c_int, POINTER(ClientOptions), POINTER(handle)),
        ("client_check", c_int, handle),
        ("reconnect", c_int, handle),
        ("disconnect", None, handle),
        ("alloc", c_int, handle, c_size_t, POINTER(c_void_p)),
        ("alloc_pooled", c_int, handle, c_size_t, POINTER(c_void_p)),
        ("free", c_int, handle, c_void_p),
        ("share", c_int, handle, c_void_p),
        ("unshare", c_int, handle, c_void_p),
        ("watch_allocator", c_int, c_char_p, POINTER(c_void_p), c_size_t),
        ("ticket_create", c_int, handle, c_char_p),
        ("join_async", c_int, handle, POINTER(GroupOptions), POINTER(handle), POINTER(fence)),
        ("rank", c_int, handle),
        ("world_size", c_int, handle),
        ("generation", c_uint32, handle),
        ("rejoin", c_int, handle, POINTER(RejoinOptions), c_uint64),
        ("group_check", c_int, handle, POINTER(c_int)),
        ("abort", c_int, handle, c_char_p),
        ("finish", c_int, handle, c_uint64),
        ("finish_at_exit", c_int, handle),
        ("fail_at_exit", c_int, c_char_p),
        ("chunk", _Range, c_uint64, c_int, c_int),
        ("generation_fences", _Range, fence),
        ("submit", c_int, handle, c_char_p, POINTER(fence)),
        ("wait", c_int, handle, fence, c_uint64),
        ("stream_wait", c_int, handle, fence, c_void_p),
        ("enable_recovery", None),
        ("fence_fd", c_int, handle, fence, POINTER(c_int)),
        ("get_result", c_int, handle, fence, POINTER(Result)),
    ):
        function = getattr(library, f"gradbus_{name}")
        function.restype, function.argtypes = result, arguments
    return library


lib = _load()
__version__: str = lib.gradbus_version().decode()


def check(status: int) -> bool:
    """Raises for an error. Otherwise returns whether the call is done rather than pending."""
    if status <= PENDING:
        return status == OK
    message = lib.gradbus_last_error().decode(errors="replace")
    ranks = (c_int * MAX_LISTED_RANKS)()
    count = lib.gradbus_last_error_ranks(ranks)
    touched = Touched(lib.gradbus_last_error_touched())
    raise BY_STATUS.get(status, GradbusError)(message, tuple(ranks[:count]), touched)


@functools.lru_cache(maxsize=4096)
def chunk_of(rows: int, shard_size: int, rank: int) -> range:
    """Returns the rows that `rank` owns. The cache spares each operation a call into C."""
    chunk = lib.gradbus_chunk(max(rows, 0), shard_size, rank)
    return range(chunk.begin, chunk.end)


# These convert arguments, since ctypes would wrap a large number and C would cut a string at a NUL.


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
