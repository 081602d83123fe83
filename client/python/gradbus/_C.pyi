# ruff: noqa: N999
"""The compiled module, which binds gradbus.h. Its source is in client/python/module.

Clients, groups, streams and memory are passed as their addresses, fences as their numbers, and
timeouts in milliseconds. A call that may block releases the GIL.
"""

from collections.abc import Callable, Sequence
from typing import Any

VERSION: str
DTYPES: list[tuple[str, int]]  # The name and size of each gradbus_dtype, from 1 on.
ALL_REDUCE: int
REDUCE_SCATTER: int
ALL_GATHER: int
BROADCAST: int
SEND: int
RECV: int
ANY_SOURCE: int
FOREVER: int
EXIT_UNREPORTED_FAILURE: int

def check(status: int, /) -> bool:
    """Raises this thread's last error if `status` is one. Otherwise returns whether it is OK."""

def connect(socket: bytes | None, timeout: int, /) -> int: ...
def disconnect(client: int, /) -> None: ...
def is_connected(client: int, /) -> bool: ...
def reconnect(client: int, /) -> bool: ...
def create_ticket(client: int, /) -> str: ...
def begin_join(
    client: int,
    ticket: bytes | None,
    rank: int,
    world_size: int,
    name: bytes,
    job_name: bytes,
    timeout: int,
    weight: int,
    /,
) -> tuple[int, int]:
    """Returns the group, and the fence of its forming."""

def allocate(client: int, nbytes: int, pooled: bool, /) -> int: ...
def free(client: int, memory: int, /) -> bool: ...
def share(client: int, memory: int, /) -> None: ...
def unshare(client: int, memory: int, /) -> None: ...
def watch_allocator(library: bytes, blocks: list[int], /) -> bool: ...
def enable_recovery() -> None: ...
def fail_at_exit(message: bytes, /) -> None: ...
def is_message(fence: int, /) -> bool: ...
def chunk(count: int, shard_size: int, rank: int, /) -> tuple[int, int]: ...

class Memory:
    """Offers bytes that it does not own through the buffer protocol."""

    def __init__(self, address: int, nbytes: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class View:
    """Says where an array's elements lie, and keeps `owner` alive."""

    address: int
    dtype: int  # A gradbus_dtype.
    count: int
    rows: int  # Chunks are whole rows.
    on_gpu: bool
    readonly: bool
    contiguous: bool  # If not, it must be a `_views.PackableView`.

    def __init__(
        self,
        owner: object,
        address: int,
        dtype: int,
        count: int,
        rows: int,
        on_gpu: bool,
        readonly: bool,
        contiguous: bool,
        /,
    ) -> None: ...

def describe_buffer(memory: memoryview, /) -> tuple[int, int]:
    """Returns the address, and the gradbus_dtype or 0."""

def describe_capsule(
    capsule: object, /
) -> tuple[int, int, tuple[int, int, int], tuple[int, ...], tuple[int, ...], bool]:
    """Reads a DLPack capsule without consuming it.

    Returns the address, the gradbus_dtype or 0, DLPack's (code, bits, lanes), the shape, the
    strides in elements if it has any, and whether the array is read-only.
    """

def copy_strided(
    address: int,
    itemsize: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    packed: int,
    pack: bool,
    /,
) -> None:
    """Copies a host array to contiguous memory, or without `pack` back from there."""

def tensor_reader(
    tensor_class: type, parameter_class: type, describe: Callable[[Any, bool], View | None], /
) -> Callable[[Any, bool], list[Any]]:
    """Returns a function of (tensors, rows) that lists their views. None and views stay.

    It leaves every tensor that is not plain and contiguous to `describe(tensor, rows)`.
    """

class Handle:
    """Owns a group, and keeps the arrays of its unfinished operations alive.

    A subclass has `name`, `invalid_argument`, `note_failure_reported` and `_submit_with_copies`.
    The methods that submit take one array or a list on each side, and return the fence.
    """

    def all_reduce(
        self,
        inputs: Any,
        outputs: Any,
        timeout: int,
        stream: int,
        reduction: int,
        reduce_type: int,
        scale: float,
        /,
    ) -> int: ...
    def reduce_scatter(
        self,
        inputs: Any,
        outputs: Any,
        timeout: int,
        stream: int,
        reduction: int,
        reduce_type: int,
        scale: float,
        owners: list[int] | None,
        /,
    ) -> int: ...
    def all_gather(
        self,
        inputs: Any,
        outputs: Any,
        timeout: int,
        stream: int,
        owners: list[int] | None,
        shard_size: int | list[int] | None,
        /,
    ) -> int: ...
    def reduce_gradients(
        self,
        inputs: Any,
        outputs: Any,
        timeout: int,
        stream: int,
        reduction: int,
        reduce_type: int,
        scale: float,
        shard_size: int | list[int] | None,
        level: int,
        accumulators: Any,
        /,
    ) -> int: ...
    def broadcast(
        self, inputs: Any, outputs: Any, timeout: int, stream: int, root: int, /
    ) -> int: ...
    def scatter(
        self,
        inputs: Any,
        outputs: Any,
        timeout: int,
        stream: int,
        routes: Sequence[tuple[Any, ...]],
        /,
    ) -> int:
        """Each route begins with the source, the destination or None, and the elements."""

    def barrier(self, timeout: int, /) -> int: ...
    def send(self, array: Any, timeout: int, stream: int, peer: int, tag: int, /) -> int: ...
    def recv(self, array: Any, timeout: int, stream: int, peer: int, tag: int, /) -> int: ...
    def check(self) -> None:
        """Raises the error that the next operation would."""

    def is_replacement(self) -> bool: ...
    def set_location(self, location: bytes, /) -> None: ...
    def set_timeout(self, timeout: int, /) -> None: ...
    def assignment(self) -> tuple[int, int, int]:
        """Returns the rank, the world size and the generation, and submits as that rank."""

    def wait_briefly(self, fence: int, timeout: int, /) -> bool:
        """Returns whether the operation is done, or raises. Ctrl-C does not interrupt it."""

    def open_descriptor(self, fence: int, /) -> int: ...
    def result(self, fence: int, /) -> tuple[float, int, tuple[int, ...], int]: ...
    def release_arrays(self, fence: int, /) -> None:
        """Releases an operation's arrays early, for an allocator that works in stream order."""

    def release_finished(self) -> None:
        """Releases the arrays of every operation that has succeeded, and reports no failure."""

    def snapshot_agree(self) -> int:
        """Returns the step, or -1."""

    def snapshot_commit(
        self, step: int, buffers: Sequence[tuple[str, Any, bool, bool]], kept: list[object], /
    ) -> None:
        """Appends to `kept` what must live until the background copies are done."""

    def snapshot_wait(self) -> None: ...
    def snapshot_wait_for_copies(self) -> None: ...
    def snapshot_size(self, name: str, /) -> int: ...
    def snapshot_restore(self, buffers: Sequence[tuple[str, Any, bool, bool]], /) -> None: ...
    def snapshot_discard(self) -> None: ...
    def lend(self, finish: Callable[[], None], before_submit: Callable[[], None], /) -> int:
        """Returns the group, for compiled code that uses it by itself.

        From then on the handle calls `finish` in place of gradbus_finish, and `before_submit`
        before each operation of its own.
        """

    def close_at_exit(self) -> None:
        """Has the library wait for the operations once the process's exit code is known."""

    def submitted(self) -> int:
        """Returns how many operations Python has submitted, in all generations."""

    def _abort(self, status: int, reason: bytes, /) -> None: ...
    def _open(self, group: int, /) -> None: ...
    def _close(self) -> None: ...
    def _is_closed(self) -> bool: ...
    def _is_lent(self) -> bool: ...
    def _rejoin(self, shrink: bool, timeout: int, wait: int, /) -> bool: ...
    def _submit_copies(
        self,
        operation: object,
        inputs: list[View | None],
        outputs: list[View | None],
        write_back: Callable[[], None] | None,
        /,
    ) -> int:
        """Submits with these arrays instead. It calls `write_back` once that has succeeded."""

    def _stream_wait(self, fence: int, stream: int, lazily: bool, /) -> None: ...
    def stream_flush(self, fence: int, stream: int, /) -> None: ...
    def _is_matched(self, fence: int, /) -> bool: ...
    def _give_up(self, fence: int, /) -> None: ...
    def _collectives(self, after: int, /) -> list[tuple[Any, ...]]:
        """Lists the unfinished collectives after a fence, as `_copies.Unfinished` has them."""

    def _messages(self, only: int, /) -> list[tuple[Any, ...]]:
        """Does the same for the message with this fence, or with 0 for all."""

    def _collective_count(self) -> int: ...
    def _has_graphs(self) -> bool:
        """Whether a CUDA graph has captured one of its collectives."""

    def _has_write_backs(self) -> bool:
        """Whether an unfinished collective has a write-back."""
