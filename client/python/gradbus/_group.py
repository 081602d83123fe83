"""The public `Group`, with a method for each operation."""

import contextlib
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NamedTuple

from gradbus import _C
from gradbus._arguments import to_int32, to_milliseconds, to_stream, to_text
from gradbus._dtypes import dtype_of
from gradbus._errors import GradbusError, RankLostError
from gradbus._exit import leave_when_dropped, leave_without_raising
from gradbus._fence import Fence
from gradbus._group_handle import GroupHandle

# An array that supports DLPack or the buffer protocol, or a list or tuple of them.
Arrays = Any
# A shard size for all arrays, or one for each. None is the world size.
ShardSizes = int | Sequence[int] | None

MAX_TENSORS = 8192  # In one operation.
_REDUCTIONS = {
    name: code
    for code, name in enumerate(("sum", "average", "min", "max", "product", "and", "or", "xor"))
}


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


def chunk_of(rows: int, shard_size: int, rank: int) -> range:
    """Returns the rows that `rank` owns."""
    return range(*_C.chunk(max(rows, 0), to_int32(shard_size, "shard_size"), rank))


def _listed(numbers: ShardSizes) -> int | list[int] | None:
    return list(numbers) if isinstance(numbers, Sequence) else numbers


class Group:
    """One rank's membership of a group. Get one from `Client.join`.

    Collectives return at once and run in the order they were submitted. Each takes one array or a
    list of them. `out` may have another floating-point type than the input. Arrays on a GPU are
    read once the work now queued on `stream` has run; None is the default stream.

    `timeout` is in seconds, and runs from when the operation reaches the head of the first rank's
    queue. It bounds the wait for the other ranks, not the time that reducing takes.
    """

    def __init__(self, handle: GroupHandle, name: str) -> None:
        self._handle = handle
        self.name = name
        # Adapters whose framework runs ahead of Python add a callback here. It waits until what the
        # framework has queued has finished, and raises none of its failures.
        self._drain_callbacks: set[Callable[[], None]] = set()
        self._read_assignment()
        leave_when_dropped(self, handle)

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
        settings = self._reducing(timeout, stream, op, scale, reduce_dtype)
        return Fence(self, self._handle, self._handle.all_reduce(arrays, out, *settings))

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
        settings = self._reducing(timeout, stream, op, scale, reduce_dtype)
        number = self._handle.reduce_scatter(
            arrays, out, *settings, None if owners is None else list(owners)
        )
        return Fence(self, self._handle, number)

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
        number = self._handle.all_gather(
            arrays,
            out,
            to_milliseconds(timeout),
            to_stream(stream),
            None if owners is None else list(owners),
            _listed(shard_size),
        )
        return Fence(self, self._handle, number)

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
            raise self._handle.invalid_argument(f"level is {level!r}; it must be 1, 2 or 3")
        settings = self._reducing(timeout, stream, op, scale, reduce_dtype)
        sizes = self.world_size if shard_size is None else _listed(shard_size)
        number = self._handle.reduce_gradients(
            gradients, out, *settings, sizes, level, accumulators
        )
        return Fence(self, self._handle, number)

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
        number = self._handle.broadcast(
            arrays, out, to_milliseconds(timeout), to_stream(stream), to_int32(root, "root")
        )
        return Fence(self, self._handle, number)

    def scatter(
        self, moves: Sequence[Move], *, timeout: float | None = None, stream: object = None
    ) -> Fence:
        """Copies arrays between ranks, which all list the same moves. See `Move`."""
        routes = [Move(*move) for move in moves]
        inputs, outputs = [move.input for move in routes], [move.output for move in routes]
        number = self._handle.scatter(
            inputs, outputs, to_milliseconds(timeout), to_stream(stream), routes
        )
        return Fence(self, self._handle, number)

    def barrier(self, *, timeout: float | None = None) -> Fence:
        return Fence(self, self._handle, self._handle.barrier(to_milliseconds(timeout)))

    def send(
        self,
        array: Any,
        destination: int,
        *,
        tag: int = 0,
        timeout: float | None = None,
        stream: object = None,
    ) -> Fence:
        """Sends one array to a rank. It finishes once that rank's `recv` has matched it.

        Messages with one tag arrive in the order they were sent. They wait neither for collectives
        nor for other messages, and their `timeout` runs from the first wait for their fence.
        """
        peer = to_int32(destination, "destination")
        number = self._handle.send(
            array, to_milliseconds(timeout), to_stream(stream), peer, to_int32(tag, "tag")
        )
        return Fence(self, self._handle, number)

    def recv(
        self,
        out: Any,
        source: int | None = None,
        *,
        tag: int = 0,
        timeout: float | None = None,
        stream: object = None,
    ) -> Fence:
        """Receives an array of the size and type of `out`. See `send`.

        Without `source` it takes any rank's message, and the fence's `source()` says whose.
        """
        if source is not None and source < 0:
            raise self._handle.invalid_argument(f"source is {source}; pass a rank, or None for any")
        peer = _C.ANY_SOURCE if source is None else to_int32(source, "source")
        number = self._handle.recv(
            out, to_milliseconds(timeout), to_stream(stream), peer, to_int32(tag, "tag")
        )
        return Fence(self, self._handle, number, peer)

    def set_timeout(self, timeout: float) -> None:
        """Changes this rank's timeout for what it submits or begins to wait for from now on."""
        self._handle.set_timeout(to_milliseconds(timeout))

    def chunk(self, rows: int, shard_size: int | None = None) -> slice:
        """Returns this rank's share of `rows` rows. The last shares may be short or empty."""
        own = chunk_of(rows, shard_size or self.world_size, self.rank)
        return slice(own.start, own.stop)

    def abort(self, reason: str) -> None:
        """Ends every rank's present and future waits with an error that quotes `reason`."""
        self._handle.abort(to_text(reason, "reason"))
        self._handle.note_failure_reported()

    def rejoin(self, *, shrink: bool = False, timeout: float | None = None) -> None:
        """Re-forms the group after a failure, the daemon's included. Every survivor calls it.

        It waits for a new process to `join` in each lost rank's place, or with `shrink` goes on
        without them, which changes `rank` and `world_size`. The same holds for a rank that dies
        during the rejoin. `timeout` bounds the wait for a daemon and for the others.

        Once it returns, nothing of the old generation writes any more. Fences of the previous 64
        generations still say whether their operations succeeded, but have no `result`.
        """
        self._handle.note_failure_reported()
        self._drain_frameworks()
        try:
            while not self._handle.rejoin(shrink, to_milliseconds(timeout)):
                pass
        finally:
            self._read_assignment()

    def leave(self, *, wait: bool = True) -> None:
        """Leaves after this rank's operations, or with `wait=False` at once, which fails them.

        It raises the error of an operation that has failed, unless the program knows of the group's
        failure. The end of a `with` block does the same.
        """
        try:
            if wait:
                self._handle.flush()
                self._handle.drain()
            else:
                self._handle.drain(0)
        except RankLostError as error:
            # Ranks that all give their operations up must not depend on who is first.
            if wait or "left the group" not in str(error):
                raise
        finally:
            self._handle.close()

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.leave()
        elif isinstance(error, SystemExit) and not error.code:
            self.leave(wait=not self._handle.given_up)
        else:  # The block's own exception goes first, but the program may catch it.
            leave_without_raising(self._handle)

    def _drain_frameworks(self) -> None:
        """Finishes the frameworks' queued work, so that none of it enters the next generation."""
        if self._drain_callbacks:
            with contextlib.suppress(GradbusError):  # It has failed already.
                self._handle.check()
                self.abort("it is rejoining; call rejoin on every rank")
        for drain in list(self._drain_callbacks):
            drain()

    def _read_assignment(self) -> None:
        self.rank, self.world_size, self.generation = self._handle.assignment()

    def _reducing(
        self, timeout: float | None, stream: object, op: str, scale: float, reduce_dtype: object
    ) -> tuple[int, int, int, int, float]:
        reduction = _REDUCTIONS.get(str(op).lower())
        if reduction is None:
            raise self._handle.invalid_argument(
                f"op is {op!r}; use one of {', '.join(_REDUCTIONS)}"
            )
        reduce_type = 0 if reduce_dtype is None else dtype_of(reduce_dtype).code
        return to_milliseconds(timeout), to_stream(stream), reduction, reduce_type, float(scale)
