"""Implements c10d's process group, in Python so that one build serves every PyTorch."""

# c10d's stubs list overloads that its C++ resolves before it calls a backend.
# mypy: disable-error-code="override, assignment"

import atexit
import collections
import hashlib
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllreduceOptions, BarrierOptions, PrefixStore
from torch.autograd import profiler

from gradbus._arguments import to_milliseconds
from gradbus._client import connect
from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._exit import leave_at_exit
from gradbus._launcher import is_replaceable
from gradbus.torch._backend import wrappers
from gradbus.torch._backend.completer import Completer
from gradbus.torch._backend.cuda import CudaStreams, CudaWork
from gradbus.torch._backend.methods import (
    METHODS,
    TAKE_ONE_TENSOR,
    Method,
    first_tensor,
    options_of,
)
from gradbus.torch._backend.other_backends import OtherBackends
from gradbus.torch._backend.profiling import Event
from gradbus.torch._backend.reductions import PLAIN_REDUCTIONS
from gradbus.torch._backend.unsupported import refuse_inherited
from gradbus.torch._backend.work import FINISHED, AllOf, Work
from gradbus.torch._patches.c10d import requested_backends, splits_any_backend
from gradbus.torch._patches.shrinking import follow_shrinking
from gradbus.torch._tensors import WrapperTensorError, current_stream, plain_views_of, pooled_empty

BACKEND = "gradbus"
_EVERY_DEVICE = {"cpu": BACKEND, "cuda": BACKEND}
_TICKET_KEY = "gradbus/ticket"
_NO_TIME = timedelta()  # c10d spells the group's timeout as a negative one.
# These need no backend, or call a method that this one has.
_USABLE = ("name", "_get_backend_name", "_id", "_set_group_name", "_set_group_desc")


def _operation(name: str, method: Method) -> Callable[..., dist.Work]:
    """Returns the process group's method for one of c10d's operations."""
    submit, options = method.submit, method.options
    arity, last = len(method.parameters) + bool(options), options or int
    tensor_arguments, names_source = method.tensor_arguments, name == "recv"
    takes_one = name in TAKE_ONE_TENSOR

    def call(self: "ProcessGroup", *args: Any, **keywords: Any) -> dist.Work:
        if keywords or len(args) != arity or args[-1].__class__ is not last:
            args = method.bind(args, keywords)
        tensor = first_tensor(args)
        if self._others is not None and tensor.device.type in self._others.names:
            return self._collect(getattr(self._others.group, name)(*args))
        if takes_one and len(args[0]) > 1:
            raise UnsupportedError(
                f"{name}() got a list of {len(args[0])}, which Gloo would take for as many devices "
                "of this rank; make one call for each tensor, or use a coalesced operation"
            )
        timeout = args[-1].timeout if options else _NO_TIME
        limit = self._limit(timeout) if timeout > _NO_TIME or self._extension else 0
        event, work = None, None
        if profiler._is_profiler_enabled:
            event = Event(method.event, args[tensor_arguments - 1])
        try:
            if tensor.is_cuda:
                number = submit(self.group, limit, current_stream(tensor.device), *args)
                work = self._cuda_work(number, args[0], tensor.device)
            else:
                work = Work(
                    self.group, submit(self.group, limit, 0, *args), args[0], self._completer
                )
        except WrapperTensorError:
            pass  # Nothing has been submitted.
        if work is None:
            if event is not None:
                event.end()
            return wrappers.dispatch(self, name, args, tensor_arguments)
        if names_source:
            work.source = args[1]
        if event is not None:
            work.record(event, bool(options) and getattr(args[-1], "asyncOp", True))
        return work if self._coalesced is None else self._collect(work)

    call.__name__ = name
    return call


def _with_operations(cls: type["ProcessGroup"]) -> type["ProcessGroup"]:
    for name, method in METHODS.items():
        if name not in vars(cls):
            setattr(cls, name, _operation(name, method))
    return cls


@refuse_inherited(dist.ProcessGroup, _USABLE)
@_with_operations
class ProcessGroup(dist.ProcessGroup):
    """The "gradbus" backend. `group` is the `gradbus.Group` beneath, for casts and results.

    `backends` names each device type's backend, if some are not gradbus. Those, and splitting, need
    a `store`. The operations are listed in `methods.py`.
    """

    def __init__(
        self,
        ticket: str,
        name: str,
        rank: int,
        world_size: int,
        timeout: timedelta,
        store: Any = None,
        backends: dict[str, str] | None = None,
    ) -> None:
        super().__init__(rank, world_size)  # type: ignore[arg-type, call-arg]
        self.ticket = ticket  # If it is empty, the job is the launcher's.
        self.timeout = timeout
        self._name, self._description, self._store = name, "undefined", store
        self._backends = backends or _EVERY_DEVICE
        self._others = None
        if others := {device: each for device, each in self._backends.items() if each != BACKEND}:
            self._others = OtherBackends(others, store, name, rank, world_size, timeout)
        seconds = timeout.total_seconds()
        self.group = connect().join(ticket or None, rank, world_size, name=name, timeout=seconds)
        self._extension = _NO_TIME  # Of the next operation's timeout.
        self._splits: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._coalesced: list[dist.Work] | None = None
        self._completer = Completer()
        self._streams: CudaStreams | None = None
        self.group._drain_callbacks.add(self._completer.drain)
        self.group._handle.flush_callbacks.add(self._flush)
        self._pid = os.getpid()
        # A thread that is inside PyTorch when the interpreter ends would crash the process.
        atexit.register(self._leave_at_exit)

    _allreduce = _operation("allreduce", METHODS["allreduce"])

    def allreduce(self, *args: Any, **keywords: Any) -> dist.Work:
        """Takes a short way for the commonest call, a blocking one on a plain CPU tensor.

        A small all-reduce takes less time than reading its arguments and making a `Work` would.
        """
        if len(args) == 2 and (opts := args[1]).__class__ is AllreduceOptions and not opts.asyncOp:
            views = plain_views_of(args[0], False)
            reduction = PLAIN_REDUCTIONS.get(hash(opts.reduceOp))
            if (
                len(views) == 1
                and (view := views[0]) is not None
                and reduction is not None
                and opts.timeout <= _NO_TIME
                and not (view.on_gpu or self._others or self._extension or keywords)
                and not profiler._is_profiler_enabled
            ):
                handle = self.group._handle
                handle.wait(handle.all_reduce(view, None, 0, 0, reduction, 0, 1.0))
                return FINISHED
        return self._allreduce(*args, **keywords)

    def barrier(self, *settings: Any, **keywords: Any) -> dist.Work:
        options = options_of(BarrierOptions, [*settings, *keywords.values()])
        if self._others is not None and getattr(options.device, "type", "") in self._others.names:
            return self._collect(self._others.group.barrier(options))
        event = Event("barrier", []) if profiler._is_profiler_enabled else None
        # As on NCCL, a rank arrives only once its stream has.
        if self._streams is not None:
            torch.cuda.current_stream(self._streams.device).synchronize()
        number = self.group._handle.barrier(self._limit(options.timeout))
        work = Work(self.group, number, [], self._completer)
        if event is not None:
            work.record(event, getattr(options, "asyncOp", True))
        return self._collect(work)

    def monitored_barrier(
        self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Runs an ordinary barrier, which already names the ranks that miss it."""
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        # A barrier that may take no time fails unless all ranks are there, as on Gloo.
        self.group.barrier(timeout=None if seconds is None else max(seconds, 0.001)).wait()

    def set_timeout(self, timeout: timedelta) -> None:
        """Changes the timeout of later operations, also for the groups of `hsdp()`."""
        milliseconds, handle = to_milliseconds(timeout.total_seconds()), self.group._handle
        for each in (handle, *filter(lambda other: other.is_open, handle.reported_with)):
            each.set_timeout(milliseconds)
        if self._others is not None:
            self._others.set_timeout(timeout)
        self.timeout = timeout

    _set_default_timeout = set_timeout

    def _add_ephemeral_timeout(self, timeout: timedelta) -> None:
        self._extension += timeout

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device | str] | None = None,
    ) -> "ProcessGroup | None":
        """Forms a group of these of its ranks, or returns None on the others."""
        members, rank, size = tuple(ranks), self.group.rank, self.group.world_size
        if not members or len(set(members) & set(range(size))) < len(members):
            raise InvalidArgumentError(
                f"cannot split off ranks {list(ranks)}; list some of 0 to {size - 1}, each once"
            )
        if rank not in members:
            return None
        # c10d's name counts a rank's groups, of which members may have different numbers.
        self._splits[members] += 1
        digest = hashlib.sha256(repr((self.group.name, members, self._splits[members])).encode())
        name = f"split {digest.hexdigest()[:16]}"
        kept = [torch.device(each).type for each in device_types or self._backends]
        group = ProcessGroup(
            self.ticket,
            name,
            members.index(rank),
            len(members),
            timeout or self.timeout,
            None if self._store is None else PrefixStore(name, self._store),
            {device: each for device, each in self._backends.items() if device in kept},
        )
        group._name = group_name or name
        group._description = group_desc or f"{self._description}:split"
        return group

    def shutdown(self) -> None:
        try:
            self._leave(self.group.leave)
        finally:
            if self._others is not None:
                self._others.group.shutdown()

    def abort(self) -> None:
        self._leave(self.group._handle.close)
        if self._others is not None:
            self._others.group.abort()

    def get_group_store(self) -> Any:
        return self._store

    # Both change when the group shrinks.

    def rank(self) -> int:
        return self.group.rank

    def size(self) -> int:
        return self.group.world_size

    # c10d's C++ calls these by their C++ names.

    getRank, getSize = rank, size  # noqa: N815

    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description

    # The group is its own backend, of which c10d and FSDP2 ask the following.

    def _get_backend(self, device: torch.device) -> Any:
        if self._others is not None and device.type in self._others.names:
            return self._others.group._get_backend(device)
        return self

    get_backend = _get_backend
    supports_coalescing = supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False

    @property
    def supports_splitting(self) -> bool:
        return splits_any_backend()  # Otherwise a patch calls `split_group`.

    @property
    def _device_types(self) -> list[torch.device]:
        return list(map(torch.device, self._backends))

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Does nothing, since the group has connected when it was made."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """Does nothing, since a group forms without the ranks that are not in it."""

    def _set_sequence_number_for_group(self) -> None:
        """Does nothing, since the daemon numbers the operations alike for all ranks."""

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Any:
        if device.type == "cpu":
            return pooled_empty([size], dtype)
        return torch.empty(size, dtype=dtype, device=device)

    def _has_hooks(self) -> bool:
        return False

    def _wait_for_pending_works(self) -> None:
        self.group._handle.drain()
        self._completer.drain()

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._coalesced = self._coalesced or [], None
        return AllOf(works)

    def _collect(self, work: dist.Work) -> dist.Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _limit(self, timeout: timedelta) -> int:
        """Returns the next operation's timeout in milliseconds, or 0 for the group's."""
        if timeout <= _NO_TIME and not self._extension:
            return 0
        total = (timeout if timeout > _NO_TIME else self.timeout) + self._extension
        self._extension = _NO_TIME
        return to_milliseconds(total.total_seconds())

    def _cuda_work(self, number: int, outputs: Any, device: torch.device) -> Work:
        self._streams = self._streams or CudaStreams(self.group, device)
        return CudaWork(self.group, number, outputs, self._completer, self._streams)

    def _flush(self, timeout: float | None) -> None:
        if timeout is None:
            self._completer.drain()

    def _leave_at_exit(self) -> None:
        # A future's thread can wait for its operation only while Python runs.
        may_defer = not self._completer.awaits_messages()
        self._leave(lambda: leave_at_exit(self.group._handle, may_defer=may_defer))

    def _leave(self, leave_group: Callable[[], None]) -> None:
        atexit.unregister(self._leave_at_exit)
        if os.getpid() != self._pid:
            return
        try:
            leave_group()
        finally:
            self.group._drain_callbacks.discard(self._completer.drain)
            self.group._handle.flush_callbacks.clear()
            if self._streams is not None:
                self._streams.releaser.stop()
            self._completer.stop()


def agree_on_ticket(store: Any) -> str:
    """Returns the ticket of the default group's job, whose store this is."""
    if isinstance(world := dist.group.WORLD, ProcessGroup):
        return world.ticket
    if is_replaceable(dist.get_rank(), dist.get_world_size()):
        return ""
    return _first_ticket(store, connect().ticket())


def _first_ticket(store: Any, own: str) -> str:
    # The first ticket in the store wins, even that of an earlier attempt, which is still valid.
    return str(store.compare_set(_TICKET_KEY, "", own).decode())


def create_process_group(options: Any, _backend_options: object) -> ProcessGroup:
    # A subgroup belongs to the default group's job. A group that has its own store has no ranks in
    # that group, and is a job of its own, since it may span several.
    ranks, name = options.global_ranks_in_group, options.group_id
    world = dist.group.WORLD if ranks else None
    if isinstance(world, ProcessGroup):
        own = world.ticket
    elif not dist.is_initialized() and is_replaceable(options.group_rank, options.group_size):
        own = ""
    else:
        own = connect().ticket()
    backends = requested_backends()
    # Ranks that each make only their own subgroup give those one name.
    partial = world is not None and len(ranks) < world.size()
    group = ProcessGroup(
        own and _first_ticket(options.store, own),
        f"{name} from rank {ranks[0]}" if partial else name,
        options.group_rank,
        options.group_size,
        options.timeout,
        options.store,
        backends if set(backends.values()) - {BACKEND} else None,
    )
    if not dist.is_initialized():
        follow_shrinking(group)
    return group
