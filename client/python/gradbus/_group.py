import ctypes
import weakref
from collections.abc import Sequence
from types import TracebackType
from typing import Any, NamedTuple

from gradbus import _native
from gradbus._channel import Channel, Part, Request
from gradbus._dtypes import DType, dtype_of
from gradbus._errors import InvalidArgumentError
from gradbus._fence import Fence
from gradbus._native import lib, to_int32, to_milliseconds, to_stream, to_text
from gradbus._views import View, view_of

_REDUCTIONS = {
    name: code
    for code, name in enumerate(("sum", "average", "min", "max", "product", "and", "or", "xor"))
}

# An array that supports DLPack or the buffer protocol, or a list or tuple of them.
Arrays = Any
# One for all arrays, or one for each. None is the world size.
ShardSizes = int | Sequence[int] | None


class Move(NamedTuple):
    """An array that goes from one rank to another, or without `destination` in chunks to all.

    Only those ranks pass an `input` or an `output`. A rank with no part in any move of an operation
    passes an empty one, for its type.
    """

    source: int
    destination: int | None
    elements: int
    input: Any = None
    output: Any = None


def _listed(arrays: Arrays) -> Sequence[Any]:
    return arrays if isinstance(arrays, (list, tuple)) else (arrays,)


class Group:
    """One rank's membership of a group. Get one from `Client.join`.

    Operations return at once and run in the order they were submitted. Each takes one array or a
    list of them. `out` may have another floating-point type than the input. `timeout` is in
    seconds, and bounds the wait for the other ranks. Arrays on a GPU are read once the work now
    queued on `stream` has run; None is the default stream.
    """

    def __init__(self, channel: Channel, name: str) -> None:
        self._channel = channel
        self.name = name
        self.rank, self.world_size, self.generation = channel.seat()
        # Also runs at exit, while the arrays in flight still exist.
        weakref.finalize(self, channel.close)

    def all_reduce(
        self,
        arrays: Arrays,
        out: Arrays = None,
        *,
        op: str = "sum",
        scale: float = 1.0,
        reduce_dtype: object = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Fence:
        """Reduces in place, unless there is an `out`.

        `op` is "sum", "average", "min", "max", "product", or the bitwise "and", "or" or "xor".
        """
        request = self._reducing(_native.ALL_REDUCE, timeout, stream, op, scale, reduce_dtype)
        return self._submit(request, self._whole_parts(arrays, out, request.stream))

    def reduce_scatter(
        self,
        arrays: Arrays,
        out: Arrays,
        *,
        op: str = "sum",
        scale: float = 1.0,
        reduce_dtype: object = None,
        owners: Sequence[int] | None = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Fence:
        """Reduces, and leaves this rank's rows of each array (see `chunk`) in `out`.

        With `owners`, all of array i goes to rank `owners[i]`; the others pass None in `out`.
        """
        request = self._reducing(_native.REDUCE_SCATTER, timeout, stream, op, scale, reduce_dtype)
        return self._submit(
            request, self._chunked_parts(arrays, out, owners, request.stream, gather=False)
        )

    def all_gather(
        self,
        arrays: Arrays,
        out: Arrays,
        *,
        owners: Sequence[int] | None = None,
        shard_size: ShardSizes = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Fence:
        """Fills `out` from every rank's rows of it (see `chunk`).

        With `owners`, all of `out[i]` comes from rank `owners[i]`; the others pass None as input.
        With `shard_size`, each run of so many ranks gathers among itself.
        """
        request = Request(_native.ALL_GATHER, to_milliseconds(timeout), to_stream(stream))
        return self._submit(
            request,
            self._chunked_parts(
                out, arrays, owners, request.stream, gather=True, shard_size=shard_size
            ),
        )

    def reduce_gradients(
        self,
        gradients: Arrays,
        out: Arrays,
        *,
        shard_size: ShardSizes = None,
        level: int = 1,
        accumulators: Arrays = None,
        op: str = "sum",
        scale: float = 1.0,
        reduce_dtype: object = None,
        timeout: float | None = None,
        stream: object = None,
    ) -> Fence:
        """Sums over all ranks, and leaves this rank's rows (see `chunk`) in `out`.

        With `accumulators`, it adds to them and reduces those; `out=None` then only accumulates.
        They are of the reduce type, and whole at level 1, but this rank's rows at levels 2 and 3.
        """
        if level not in (1, 2, 3):
            raise self._refusal(f"level is {level!r}; it must be 1, 2 or 3")
        request = self._reducing(_native.REDUCE_GRADIENT, timeout, stream, op, scale, reduce_dtype)
        flags = (0 if accumulators is None else _native.ACCUMULATE) | (
            _native.NO_SYNC if out is None else 0
        )
        request = request._replace(level=level, flags=flags)
        wholes = [view_of(gradient, request.stream) for gradient in _listed(gradients)]
        shard_size = self.world_size if shard_size is None else shard_size
        parts = self._chunked_parts(
            wholes, out, None, request.stream, gather=False, shard_size=shard_size
        )
        if accumulators is not None:
            for index, (whole, held) in enumerate(
                self._paired(wholes, accumulators, request.stream)
            ):
                own = self._own_elements(whole, parts[index].shard_size)
                self._check_size("accumulator", index, held, whole.count if level == 1 else own)
                dtype = whole.dtype if reduce_dtype is None else dtype_of(reduce_dtype)
                if held and (held.dtype is not dtype or held.readonly or not held.contiguous):
                    raise self._refusal(
                        f"accumulator {index} must be a writable, contiguous {dtype.name} array"
                    )
                parts[index] = parts[index]._replace(accumulator=held)
        return self._submit(request, parts)

    def broadcast(
        self,
        arrays: Arrays,
        out: Arrays = None,
        *,
        root: int = 0,
        timeout: float | None = None,
        stream: object = None,
    ) -> Fence:
        """Copies the root's arrays to every rank, in place unless there is an `out`."""
        request = Request(
            _native.BROADCAST,
            to_milliseconds(timeout),
            to_stream(stream),
            root=to_int32(root, "root"),
        )
        return self._submit(request, self._whole_parts(arrays, out, request.stream))

    def scatter(
        self, moves: Sequence[Move], *, timeout: float | None = None, stream: object = None
    ) -> Fence:
        """Copies arrays between ranks, which all list the same moves. See `Move`."""
        request = Request(_native.SCATTER, to_milliseconds(timeout), to_stream(stream))
        parts = []
        for index, (source, destination, elements, given, taken) in enumerate(moves):
            sent = None if given is None else view_of(given, request.stream)
            received = None if taken is None else view_of(taken, request.stream)
            if destination is None:
                chunk, first = -(-elements // self.world_size), 0
                own = len(range(elements)[self.chunk(elements)])
            else:
                chunk, first = elements, to_int32(destination, "a destination")
                own = elements if first == self.rank else 0
            if elements < 0:
                raise self._refusal(f"move {index} has {elements} elements; pass 0 or more")
            self._check_size("input", index, sent, elements if source == self.rank else 0)
            self._check_size("output", index, received, own)
            source_rank = to_int32(source, "a source")
            parts.append(Part(sent, received, elements, chunk, first, 0, None, source_rank))
        return self._submit(request, parts)

    def barrier(self, *, timeout: float | None = None) -> Fence:
        return self._submit(Request(_native.BARRIER, to_milliseconds(timeout)), ())

    def chunk(self, rows: int, shard_size: int | None = None) -> slice:
        """This rank's share of `rows` rows. The last ranks' shares may be short or empty."""
        shards = shard_size or self.world_size
        size, index = -(-rows // shards), self.rank % shards
        return slice(min(rows, index * size), min(rows, (index + 1) * size))

    def abort(self, reason: str) -> None:
        """Ends every rank's present and future waits with an error that quotes `reason`."""
        self._channel.call(lib.gradbus_abort, to_text(reason, "reason"))

    def rejoin(self, *, shrink: bool = False, timeout: float | None = None) -> None:
        """Re-forms the group after a failure, the daemon's included. Every survivor calls it.

        It waits for a new process to `join` in each lost rank's place, or with `shrink` goes on
        without them, which changes `rank` and `world_size`. `timeout` bounds the wait for a daemon
        and for the others. Once it returns, nothing of the old generation writes any more.
        """
        size, flags = ctypes.sizeof(_native.RejoinOptions), _native.SHRINK if shrink else 0
        try:
            self._channel.rejoin(_native.RejoinOptions(size, flags, to_milliseconds(timeout)))
        finally:
            self.rank, self.world_size, self.generation = self._channel.seat()

    def leave(self, *, wait: bool = True) -> None:
        """Leaves after this rank's operations, or with `wait=False` at once, which fails them."""
        try:
            if wait:
                self._channel.drain()
        finally:
            self._channel.close()

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.leave(wait=error is None)

    def _refusal(self, cause: str) -> InvalidArgumentError:
        message = f"rank {self.rank} of group {self.name!r}: {cause}"
        return InvalidArgumentError(message, (self.rank,))

    def _reducing(
        self,
        kind: int,
        timeout: float | None,
        stream: object,
        op: str,
        scale: float,
        reduce_dtype: object,
    ) -> Request:
        reduction = _REDUCTIONS.get(str(op).lower())
        if reduction is None:
            raise self._refusal(f"op is {op!r}; use one of {', '.join(_REDUCTIONS)}")
        reduce_type = 0 if reduce_dtype is None else dtype_of(reduce_dtype).code
        return Request(
            kind, to_milliseconds(timeout), to_stream(stream), reduction, reduce_type, float(scale)
        )

    def _paired(
        self, wholes: Arrays, others: Arrays, stream: int
    ) -> list[tuple[View, View | None]]:
        firsts, seconds = _listed(wholes), _listed(others)
        if len(firsts) != len(seconds):
            raise self._refusal(
                f"one side has {len(firsts)} arrays and the other {len(seconds)}; pass an output "
                "for each input"
            )
        return [
            (view_of(first, stream), None if second is None else view_of(second, stream))
            for first, second in zip(firsts, seconds, strict=True)
        ]

    def _check_size(self, role: str, index: int, view: View | None, expected: int) -> None:
        count = view.count if view else 0
        if count != expected:
            raise self._refusal(f"{role} {index} has {count} elements, but must have {expected}")

    def _whole_parts(self, arrays: Arrays, out: Arrays, stream: int) -> list[Part]:
        if out is None:
            views = [view_of(array, stream) for array in _listed(arrays)]
            return [Part(view, view, view.count) for view in views]
        parts = []
        for index, (source, target) in enumerate(self._paired(arrays, out, stream)):
            self._check_size("output", index, target, source.count)
            parts.append(Part(source, target, source.count))
        return parts

    def _own_elements(self, whole: View, shard_size: int) -> int:
        rows = whole.shape[0] if whole.shape else 1
        mine = self.chunk(rows, shard_size)
        return len(range(rows)[mine]) * (whole.count // max(rows, 1))

    def _shard_sizes(self, shard_size: ShardSizes, arrays: int) -> list[int]:
        """0 stands for none."""
        if shard_size is None:
            return [0] * arrays
        sizes = list(shard_size) if isinstance(shard_size, Sequence) else [shard_size] * arrays
        if len(sizes) != arrays or any(size < 1 or self.world_size % size for size in sizes):
            raise self._refusal(
                f"shard_size is {shard_size}; it must divide the world size, {self.world_size}, or "
                f"list such a number for each of the {arrays} arrays"
            )
        return sizes

    def _chunked_parts(
        self,
        wholes: Arrays,
        chunks: Arrays,
        owners: Sequence[int] | None,
        stream: int,
        *,
        gather: bool,
        shard_size: ShardSizes = None,
    ) -> list[Part]:
        """With a shard size and no `chunks`, it is gradients that are only accumulated."""
        absent = chunks is None and shard_size is not None and not gather
        pairs = self._paired(wholes, [None] * len(wholes) if absent else chunks, stream)
        if owners is not None and len(owners) != len(pairs):
            raise self._refusal(f"{len(pairs)} arrays have {len(owners)} owners; pass one for each")
        if owners is not None and shard_size is not None:
            raise self._refusal("owners and shard_size both say who holds what; pass one of them")
        parts = []
        for index, size in enumerate(self._shard_sizes(shard_size, len(pairs))):
            whole, own = pairs[index]
            if owners is None:
                rows = max(whole.shape[0], 1) if whole.shape else 1
                chunk, first_rank = -(-rows // (size or self.world_size)) * (whole.count // rows), 0
                expected = 0 if absent else self._own_elements(whole, size)
            else:
                chunk, first_rank = whole.count, to_int32(owners[index], "an owner")
                expected = whole.count if first_rank == self.rank else 0
            self._check_size("input" if gather else "output", index, own, expected)
            source, target = (own, whole) if gather else (whole, own)
            parts.append(Part(source, target, whole.count, chunk, first_rank, size))
        return parts

    def _common_type(self, so_far: DType | None, view: View) -> DType:
        if so_far is not None and so_far is not view.dtype:
            raise self._refusal(
                f"a list mixes {so_far.name} and {view.dtype.name}; use one operation for each type"
            )
        return view.dtype

    def _submit(self, request: Request, parts: Sequence[Part]) -> Fence:
        inputs = outputs = None
        for part in parts:
            if part.input:
                inputs = self._common_type(inputs, part.input)
            if part.output:
                outputs = self._common_type(outputs, part.output)
                if part.output.readonly:
                    raise self._refusal("an output is read-only or expanded; pass a writable array")
        # A rank that owns nothing has no array to take one side's type from.
        inputs, outputs = inputs or outputs, outputs or inputs
        codes = (inputs.code, outputs.code) if inputs and outputs else (0, 0)
        return Fence(self, self._channel, self._channel.submit(request, *codes, parts))
