"""The client: its session with the daemon, its memory, and joining groups."""

import functools
import math
import operator
import os
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradbus import _C
from gradbus._arguments import to_int32, to_milliseconds, to_text
from gradbus._dtypes import dtype_of
from gradbus._errors import InvalidArgumentError
from gradbus._group import Group
from gradbus._group_handle import GroupHandle
from gradbus._recovery import join_group
from gradbus._state.startup import note_join
from gradbus._views import view_of

Socket = str | os.PathLike[str] | None


def _finalize_before_exit(owner: object, function: Any, *arguments: object) -> None:
    # At exit the kernel cleans up, and other exit handlers may still use the memory.
    weakref.finalize(owner, function, *arguments).atexit = False  # type: ignore[misc]


class _Allocation(_C.Memory):
    __slots__ = ("__weakref__",)


def _free(client: "Client", address: int) -> None:
    _C.free(client._handle, address)


def shape_of(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if any(size < 0 for size in sizes):
        raise InvalidArgumentError(f"the shape is {sizes}; no size may be negative")
    return sizes


class Client:
    """A session with the daemon. Its groups and its memory keep it open. See `connect`.

    `timeout` is how many seconds the daemon may stay silent before it counts as frozen; the default
    is 30. Connecting, allocating and beginning a join ask the daemon, so a frozen one can delay
    Ctrl-C for that long.
    """

    def __init__(self, socket: Socket = None, *, timeout: float | None = None) -> None:
        path = None if socket is None else to_text(socket, "socket")
        self._handle = _C.connect(path, to_milliseconds(timeout))
        _finalize_before_exit(self, _C.disconnect, self._handle)

    @property
    def connected(self) -> bool:
        """Whether the session works. False once the daemon is lost, and in a forked child."""
        return _C.is_connected(self._handle)

    def ticket(self) -> str:
        """Makes the secret that admits ranks to a job. One rank makes it for all."""
        return _C.create_ticket(self._handle)

    def join(
        self,
        ticket: str | bytes | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        name: str = "world",
        job_name: str | None = None,
        timeout: float | None = None,
        weight: int | None = None,
    ) -> Group:
        """Joins a group and waits for all its ranks. `timeout` also bounds each operation.

        What is left out comes from the launcher: gradbus run, torchrun, msrun, mpirun or srun.
        `weight` is the job's share of the daemon beside this user's other jobs; the default is 100.
        """
        group = join_group(
            lambda: self._begin_join(ticket, rank, world_size, name, job_name, timeout, weight)
        )
        note_join(group, timeout)
        return group

    def _begin_join(
        self,
        ticket: str | bytes | None,
        rank: int | None,
        world_size: int | None,
        name: str,
        job_name: str | None = None,
        timeout: float | None = None,
        weight: int | None = None,
    ) -> tuple[GroupHandle, int]:
        """Starts to join, and returns the handle and a fence that is done when all ranks have."""
        if weight is not None and to_int32(weight, "weight") < 1:
            raise InvalidArgumentError(f"the weight is {weight}; it must be 1 to 10000")
        if (rank is None) != (world_size is None) or world_size == 0:
            raise InvalidArgumentError(
                f"rank is {rank} and world_size is {world_size}; pass both or neither, and a world "
                "size of 1 or more"
            )
        if rank is None and os.environ.get("MS_ROLE") == "MS_SCHED":
            raise SystemExit  # msrun runs the script once more, as a scheduler that nobody needs.
        group, fence = _C.begin_join(
            self._handle,
            None if ticket is None else to_text(ticket, "ticket"),
            to_int32(rank or 0, "rank"),
            to_int32(world_size or 0, "world_size"),
            to_text(name, "name"),
            to_text(Path(sys.argv[0]).name if job_name is None else job_name, "job_name"),
            to_milliseconds(timeout),
            weight or 0,
        )
        return GroupHandle(self, group, name), fence

    def allocate(self, nbytes: int) -> memoryview:
        """Returns zeroed bytes that the daemon reduces with no copy. They are freed when unused."""
        return self._allocate(nbytes, pooled=False)

    def _allocate(self, nbytes: int, *, pooled: bool) -> memoryview:
        if not 0 <= operator.index(nbytes) <= sys.maxsize:
            raise InvalidArgumentError(
                f"cannot allocate {nbytes} bytes; ask for 0 or more that fit"
            )
        address = _C.allocate(self._handle, operator.index(nbytes), pooled)
        memory = _Allocation(address, nbytes)
        _finalize_before_exit(memory, _free, self, address)
        return memoryview(memory)

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Any:
        """Returns a NumPy array in memory from `allocate`."""
        import numpy  # noqa: PLC0415 - only this method needs it

        sizes = shape_of(shape)
        size = dtype_of(numpy.dtype(dtype)).size
        return numpy.frombuffer(self.allocate(math.prod(sizes) * size), dtype).reshape(sizes)

    def share(self, array: Any) -> None:
        """Lets the daemon reduce the GPU allocation under `array` with no copy.

        In return, call `unshare` before its allocator gives it back to CUDA. PyTorch's tensors need
        neither call once `gradbus.torch` is imported.
        """
        _C.share(self._handle, view_of(array).address)

    def unshare(self, array: Any = None) -> None:
        """Undoes `share` for the GPU allocation under `array`, or for all, before a free."""
        _C.unshare(self._handle, 0 if array is None else view_of(array).address)


_shared: dict[str | None, Client] = {}


def connect(socket: Socket = None) -> Client:
    """Returns this process's client, and connects anew if its daemon is lost.

    Without `socket` or $GRADBUS_SOCKET it uses the system's daemon, or else starts a private one.
    """
    key = os.environ.get("GRADBUS_SOCKET") if socket is None else os.fspath(socket)
    client = _shared.get(key)
    # Only the old client can share its memory with the new daemon. In a fork this fails.
    if client is None or not _C.reconnect(client._handle):
        client = _shared[key] = Client(socket)
    return client


def world() -> Group:
    """Returns the group of all the ranks that the launcher started. It joins it if need be."""
    if not _world_of(connect())._handle.is_open:
        _world_of.cache_clear()
    return _world_of(connect())


@functools.lru_cache(maxsize=1)
def _world_of(client: Client) -> Group:
    return client.join()
