"""The public `Group`, with a method for each collective operation."""

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from types import TracebackType

from gradbus import _native
from gradbus._dtypes import dtype_of
from gradbus._errors import GradbusError, RankLostError
from gradbus._exit import leave_when_dropped, leave_without_raising
from gradbus._fence import Fence
from gradbus._group_handle import GroupHandle, Request
from gradbus._in_flight import TensorArg
from gradbus._native import chunk_of, lib, to_int32, to_milliseconds, to_stream, to_text
from gradbus._tensor_args import Arrays, Move, ShardSizes, TensorArgBuilder

_REDUCTIONS = {
    name: code
    for code, name in enumerate(("sum", "average", "min", "max", "product", "and", "or", "xor"))
}


class Group:
    """One rank's membership of a group. Get one from `Client.join`.

    Operations return at once and run in the order they were submitted. Each takes one array or a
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
        request = self._reducing(_native.ALL_REDUCE, timeout, stream, op, scale, reduce_dtype)
        return self._submit(request, self._args.whole(arrays, out, request.stream))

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
            request, self._args.chunked(arrays, out, owners, request.stream, gather=False)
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
            self._args.chunked(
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
            raise self._args.invalid_argument(f"level is {level!r}; it must be 1, 2 or 3")
        request = self._reducing(_native.REDUCE_GRADIENT, timeout, stream, op, scale, reduce_dtype)
        flags = (0 if accumulators is None else _native.ACCUMULATE) | (
            _native.NO_SYNC if out is None else 0
        )
        request = request._replace(level=level, flags=flags)
        shard_size = self.world_size if shard_size is None else shard_size
        args = self._args.chunked(
            gradients, out, None, request.stream, gather=False, shard_size=shard_size
        )
        if accumulators is not None:
            self._args.add_accumulators(args, accumulators, level, reduce_dtype, request.stream)
        return self._submit(request, args)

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
        return self._submit(request, self._args.whole(arrays, out, request.stream))

    def scatter(
        self, moves: Sequence[Move], *, timeout: float | None = None, stream: object = None
    ) -> Fence:
        """Copies arrays between ranks, which all list the same moves. See `Move`."""
        request = Request(_native.SCATTER, to_milliseconds(timeout), to_stream(stream))
        return self._submit(request, self._args.moved(moves, request.stream))

    def barrier(self, *, timeout: float | None = None) -> Fence:
        return self._submit(Request(_native.BARRIER, to_milliseconds(timeout)), ())

    def chunk(self, rows: int, shard_size: int | None = None) -> slice:
        """Returns this rank's share of `rows` rows. The last shares may be short or empty."""
        own = chunk_of(rows, shard_size or self.world_size, self.rank)
        return slice(own.start, own.stop)

    def abort(self, reason: str) -> None:
        """Ends every rank's present and future waits with an error that quotes `reason`."""
        self._handle.call(lib.gradbus_abort, to_text(reason, "reason"))
        self._handle.note_failure_reported()

    def rejoin(self, *, shrink: bool = False, timeout: float | None = None) -> None:
        """Re-forms the group after a failure, the daemon's included. Every survivor calls it.

        It waits for a new process to `join` in each lost rank's place, or with `shrink` goes on
        without them, which changes `rank` and `world_size`. The same holds for a rank that dies
        during the rejoin. `timeout` bounds the wait for a daemon and for the others.

        Once it returns, nothing of the old generation writes any more. Fences of the previous 64
        generations still say whether their operations succeeded, but have no `result`.
        """
        size, flags = ctypes.sizeof(_native.RejoinOptions), _native.SHRINK if shrink else 0
        self._handle.note_failure_reported()
        self._drain_frameworks()
        try:
            self._handle.rejoin(_native.RejoinOptions(size, flags, to_milliseconds(timeout)))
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
                self._handle.call(lib.gradbus_group_check, ctypes.c_int())
                self.abort("it is rejoining; call rejoin on every rank")
        for drain in list(self._drain_callbacks):
            drain()

    def _read_assignment(self) -> None:
        self.rank, self.world_size, self.generation = self._handle.assignment()
        self._args = TensorArgBuilder(self.name, self.rank, self.world_size)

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
            raise self._args.invalid_argument(f"op is {op!r}; use one of {', '.join(_REDUCTIONS)}")
        reduce_type = 0 if reduce_dtype is None else dtype_of(reduce_dtype).code
        return Request(
            kind, to_milliseconds(timeout), to_stream(stream), reduction, reduce_type, float(scale)
        )

    def _submit(self, request: Request, args: Sequence[TensorArg]) -> Fence:
        codes = self._args.type_codes(args)
        return Fence(self, self._handle, self._handle.submit(request, *codes, args))
