"""Checks an operation's arrays, and describes them as the tensors of gradbus.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradbus._dtypes import DType, dtype_of
from gradbus._errors import InvalidArgumentError
from gradbus._in_flight import TensorArg
from gradbus._native import chunk_of, to_int32
from gradbus._views import View, view_of

# An array that supports DLPack or the buffer protocol, or a list or tuple of them.
Arrays = Any
# A shard size for all arrays, or one for each. None is the world size.
ShardSizes = int | Sequence[int] | None


class Move(NamedTuple):
    """An array that goes from one rank to another, or without `destination` in chunks to all.

    Only those ranks pass an `input` or an `output`. A rank with no part in any move of an operation
    passes an empty one, for its type, or on GPUs moves an element to itself.
    """

    source: int
    destination: int | None
    elements: int
    input: Any = None
    output: Any = None


def _listed(arrays: Arrays) -> Sequence[Any]:
    return arrays if isinstance(arrays, (list, tuple)) else (arrays,)


class TensorArgBuilder:
    """Builds one rank's `TensorArg`s from a caller's arrays, and checks their sizes and types."""

    def __init__(self, name: str, rank: int, world_size: int) -> None:
        self.name, self.rank, self.world_size = name, rank, world_size

    def invalid_argument(self, cause: str) -> InvalidArgumentError:
        message = f"rank {self.rank} of group {self.name!r}: {cause}"
        return InvalidArgumentError(message, (self.rank,))

    def read_only_output(self) -> InvalidArgumentError:
        return self.invalid_argument("an output is read-only or expanded; pass a writable array")

    def whole(self, arrays: Arrays, out: Arrays, stream: int) -> list[TensorArg]:
        if out is None:
            views = [view_of(array, stream) for array in _listed(arrays)]
            return [TensorArg(view, view, view.count) for view in views]
        args = []
        for index, (source, target) in enumerate(self._paired(arrays, out, stream)):
            self._check_size("output", index, target, source.count)
            args.append(TensorArg(source, target, source.count))
        return args

    def chunked(
        self,
        wholes: Arrays,
        chunks: Arrays,
        owners: Sequence[int] | None,
        stream: int,
        *,
        gather: bool,
        shard_size: ShardSizes = None,
    ) -> list[TensorArg]:
        """Pairs whole arrays with their chunks. Gradients that only accumulate have no `chunks`."""
        absent = chunks is None and shard_size is not None and not gather
        pairs = self._paired(wholes, [None] * len(_listed(wholes)) if absent else chunks, stream)
        if owners is not None and len(owners) != len(pairs):
            raise self.invalid_argument(
                f"{len(pairs)} arrays have {len(owners)} owners; pass one for each"
            )
        if owners is not None and shard_size is not None:
            raise self.invalid_argument(
                "owners and shard_size both say who holds what; pass one of them"
            )
        args = []
        for index, size in enumerate(self._shard_sizes(shard_size, len(pairs))):
            whole, own = pairs[index]
            if owners is None:
                chunk, first_rank = self._chunk_elements(whole, size, 0), 0
                expected = 0 if absent else self._chunk_elements(whole, size, self.rank)
            else:
                chunk, first_rank = whole.count, to_int32(owners[index], "an owner")
                expected = whole.count if first_rank == self.rank else 0
            self._check_size("input" if gather else "output", index, own, expected)
            source, target = (own, whole) if gather else (whole, own)
            args.append(TensorArg(source, target, whole.count, chunk, first_rank, size))
        return args

    def add_accumulators(
        self,
        args: list[TensorArg],
        accumulators: Arrays,
        level: int,
        reduce_dtype: object,
        stream: int,
    ) -> None:
        wholes = [arg.input for arg in args]
        for index, (whole, held) in enumerate(self._paired(wholes, accumulators, stream)):
            own = self._chunk_elements(whole, args[index].shard_size, self.rank)
            self._check_size("accumulator", index, held, whole.count if level == 1 else own)
            dtype = whole.dtype if reduce_dtype is None else dtype_of(reduce_dtype)
            if held and (held.dtype is not dtype or held.readonly or not held.contiguous):
                raise self.invalid_argument(
                    f"accumulator {index} must be a writable, contiguous {dtype.name} array"
                )
            args[index] = args[index]._replace(accumulator=held)

    def moved(self, moves: Sequence[Move], stream: int) -> list[TensorArg]:
        args = []
        for index, (source, destination, elements, given, taken) in enumerate(moves):
            sent = None if given is None else view_of(given, stream)
            received = None if taken is None else view_of(taken, stream)
            if destination is None:
                chunk, first = len(chunk_of(elements, self.world_size, 0)), 0
                own = len(chunk_of(elements, self.world_size, self.rank))
            else:
                chunk, first = elements, to_int32(destination, "a destination")
                own = elements if first == self.rank else 0
            if elements < 0:
                raise self.invalid_argument(f"move {index} has {elements} elements; pass 0 or more")
            self._check_size("input", index, sent, elements if source == self.rank else 0)
            self._check_size("output", index, received, own)
            source_rank = to_int32(source, "a source")
            args.append(TensorArg(sent, received, elements, chunk, first, 0, None, source_rank))
        return args

    def type_codes(self, args: Sequence[TensorArg]) -> tuple[int, int]:
        """Returns the gradbus_dtype of the inputs and that of the outputs."""
        inputs = outputs = None
        for arg in args:
            if arg.input:
                inputs = self._common_type(inputs, arg.input)
            if arg.output:
                outputs = self._common_type(outputs, arg.output)
                if arg.output.readonly:
                    raise self.read_only_output()
        # A rank that owns nothing has no array to take one side's type from.
        inputs, outputs = inputs or outputs, outputs or inputs
        return (inputs.code, outputs.code) if inputs and outputs else (0, 0)

    def _paired(
        self, wholes: Arrays, others: Arrays, stream: int
    ) -> list[tuple[View, View | None]]:
        firsts, seconds = _listed(wholes), _listed(others)
        if len(firsts) != len(seconds):
            raise self.invalid_argument(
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
            raise self.invalid_argument(
                f"{role} {index} has {count} elements, but must have {expected}"
            )

    def _chunk_elements(self, whole: View, shard_size: int, rank: int) -> int:
        rows = whole.shape[0] if whole.shape else 1
        own = chunk_of(rows, shard_size or self.world_size, rank)
        return len(own) * (whole.count // (rows or 1))

    def _shard_sizes(self, shard_size: ShardSizes, arrays: int) -> list[int]:
        """Returns each array's shard size, or 0 for each if the caller gave none."""
        if shard_size is None:
            return [0] * arrays
        sizes = list(shard_size) if isinstance(shard_size, Sequence) else [shard_size] * arrays
        if len(sizes) != arrays or any(size < 1 or self.world_size % size for size in sizes):
            raise self.invalid_argument(
                f"shard_size is {shard_size}; it must divide the world size, {self.world_size}, or "
                f"list such a number for each of the {arrays} arrays"
            )
        return sizes

    def _common_type(self, so_far: DType | None, view: View) -> DType:
        if so_far is not None and so_far is not view.dtype:
            raise self.invalid_argument(
                f"a list mixes {so_far.name} and {view.dtype.name}; use one operation for each type"
            )
        return view.dtype
