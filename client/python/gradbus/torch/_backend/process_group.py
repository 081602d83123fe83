"""Implements c10d's process group, in Python so that one build serves every PyTorch."""

# c10d's stubs list overloads that its C++ resolves before it calls a backend.
# mypy: disable-error-code="override, assignment"

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradbus._client import connect
from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._exit import leave_at_exit
from gradbus._fence import Fence
from gradbus._native import to_milliseconds
from gradbus._p2p import PointToPoint
from gradbus.torch._backend import scatter_gather, sparse
from gradbus.torch._backend.all_to_all import AllToAll
from gradbus.torch._backend.cuda import CudaStreams, CudaWork
from gradbus.torch._backend.options import keywords_of, reduction_of, root_of, stream_of, timeout_of
from gradbus.torch._backend.work import AllOf, Completer, Work
from gradbus.torch._patches import patch_fsdp
from gradbus.torch._tensors import TensorView

BACKEND = "gradbus"


def _views(tensors: Sequence[Tensor]) -> list[TensorView]:
    return [TensorView(tensor) for tensor in tensors]


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    """Wraps a bare tensor in a list, which callers of the group's own methods may leave out."""
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _inner(lists: list[Any]) -> list[Tensor]:
    return lists[0] if lists and not isinstance(lists[0], Tensor) else lists


class ProcessGroup(dist.ProcessGroup):
    """The "gradbus" backend. `group` is the `gradbus.Group` beneath, for casts and results."""

    def __init__(
        self, ticket: str, name: str, rank: int, world_size: int, timeout: timedelta
    ) -> None:
        super().__init__(rank, world_size)  # type: ignore[arg-type, call-arg]
        self.ticket = ticket
        self.timeout = timeout
        client, seconds = connect(), timeout.total_seconds()
        self.group = client.join(ticket or None, rank, world_size, name=name, timeout=seconds)
        self._p2p = PointToPoint(client, ticket or None, self.group, seconds)
        self._uneven_all_to_all: AllToAll | None = None
        self._coalesced: list[Work] | None = None
        self._completer = Completer()
        self._streams: CudaStreams | None = None
        self.group._drain_callbacks.add(self._drain)
        self.group._handle.flush_callbacks.add(self._flush)
        self._pid = os.getpid()
        # A thread that is inside PyTorch when the interpreter ends would crash the process.
        atexit.register(self._leave_at_exit)

    def allreduce(self, tensors: Tensor | list[Tensor], opts: Any = None) -> Work:
        tensors = _listed(tensors)
        op = reduction_of(opts, tensors)
        if tensors and tensors[0].is_sparse:
            return self._sum_sparse(tensors, op)
        fence = self.group.all_reduce(_views(tensors), op=op, **keywords_of(opts, tensors))
        return self._work(fence, tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensor | list[Tensor], opts: Any = 0, op: Any = None) -> Work:
        tensors, root = _listed(tensors), root_of(opts)
        views = _views(tensors)
        fence = self.group.reduce_scatter(
            views,
            views if root == self.group.rank else [None] * len(views),
            op=reduction_of(op if isinstance(opts, int) else opts, tensors),
            owners=[root] * len(views),
            **keywords_of(opts, tensors),
        )
        return self._work(fence, tensors)

    def broadcast(self, tensors: Tensor | list[Tensor], opts: Any = 0) -> Work:
        tensors = _listed(tensors)
        root = root_of(opts)
        fence = self.group.broadcast(_views(tensors), root=root, **keywords_of(opts, tensors))
        return self._work(fence, tensors)

    def barrier(self, opts: Any = None) -> Work:
        # As on NCCL, a rank arrives only once its stream has.
        if self._streams is not None:
            torch.cuda.current_stream(self._streams.device).synchronize()
        return self._work(self.group.barrier(timeout=timeout_of(opts)), [])

    def allgather(
        self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        wholes, own, owners = self._by_owner(output_lists, inputs)
        fence = self.group.all_gather(
            own, _views(wholes), owners=owners, **keywords_of(opts, wholes)
        )
        return self._work(fence, wholes)

    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        """Gathers like `allgather`, but `output_lists` has one list for each rank."""
        for tensors in output_lists:
            if len(tensors) != len(inputs):
                raise InvalidArgumentError(
                    f"a rank's list has {len(tensors)} tensors; pass one for each of the "
                    f"{len(inputs)} inputs"
                )
        return self.allgather(
            [list(each) for each in zip(*output_lists, strict=True)], inputs, opts
        )

    def reduce_scatter(
        self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any = None
    ) -> Work:
        wholes, own, owners = self._by_owner(input_lists, outputs)
        fence = self.group.reduce_scatter(
            _views(wholes),
            own,
            op=reduction_of(opts, outputs),
            owners=owners,
            **keywords_of(opts, wholes),
        )
        return self._work(fence, outputs)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        patch_fsdp()
        self._check_equal_chunks(outputs, inputs)
        fence = self.group.all_gather(_views(inputs), _views(outputs), **keywords_of(opts, outputs))
        return self._work(fence, outputs)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        patch_fsdp()
        self._check_equal_chunks(inputs, outputs)
        fence = self.group.reduce_scatter(
            _views(inputs),
            _views(outputs),
            op=reduction_of(opts, outputs),
            **keywords_of(opts, outputs),
        )
        return self._work(fence, outputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def gather(self, output_lists: list[Any], inputs: Any, opts: Any = 0) -> Work:
        outputs, (own,) = _inner(output_lists), _listed(inputs)
        moves = scatter_gather.rooted(self.group, root_of(opts), own, outputs, gather=True)
        return self._work(self.group.scatter(moves, **keywords_of(opts, [own])), outputs or [own])

    def scatter(self, outputs: Any, input_lists: list[Any], opts: Any = 0) -> Work:
        (own,) = outputs = _listed(outputs)
        moves = scatter_gather.rooted(
            self.group, root_of(opts), own, _inner(input_lists), gather=False
        )
        return self._work(self.group.scatter(moves, **keywords_of(opts, outputs)), outputs)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        for tensors in (outputs, inputs):
            scatter_gather.check_one_for_each_rank(self.group, tensors)
        fence = self._all_to_all(_views(inputs), _views(outputs), inputs[0], opts)
        return self._work(fence, outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_sizes: list[int],
        input_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        if output_sizes or input_sizes:
            received = scatter_gather.split(self.group, output, output_sizes)
            sent = scatter_gather.split(self.group, tensor, input_sizes)
            fence = self._all_to_all(sent, received, tensor, opts)
        else:
            moves = scatter_gather.even_all_to_all(self.group, output, tensor)
            fence = self.group.scatter(moves, **keywords_of(opts, [output]))
        return self._work(fence, [output])

    def send(self, tensors: list[Tensor], receiver: int, tag: int) -> Work:
        (tensor,) = tensors
        fence = self._p2p.send(TensorView(tensor), receiver, tag, stream_of(tensors))
        return self._work(fence, tensors)

    def recv(self, tensors: list[Tensor], sender: int | None, tag: int) -> Work:
        (tensor,) = tensors
        fence = self._p2p.receive(TensorView(tensor), sender, tag, stream_of(tensors))
        return self._work(fence, tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Runs an ordinary barrier, which already names the ranks that miss it."""
        self.group.barrier(timeout=timeout.total_seconds() if timeout else None).wait()

    # The names that PyTorch 2.11 calls.
    alltoall_base = all_to_all_single
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def shutdown(self) -> None:
        self._leave(self.group.leave)

    def abort(self) -> None:
        self._leave(self.group._handle.close)

    def getBackendName(self) -> str:  # noqa: N802 - c10d calls it
        return BACKEND

    def getGroupName(self) -> str:  # noqa: N802
        return self.group.name

    # c10d asks this of a group that was given a `device_id`.
    supports_splitting = False
    supports_coalescing = False

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._coalesced = self._coalesced or [], None
        return AllOf(works)

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def _drain(self) -> None:
        self._p2p.abandon()
        self._completer.drain()

    def _flush(self, timeout: float | None) -> None:
        self._p2p.flush(timeout)
        if timeout is None:
            self._completer.drain()

    def _leave_at_exit(self) -> None:
        self._leave(lambda: leave_at_exit(self.group._handle))

    def _leave(self, leave_group: Callable[[], None]) -> None:
        atexit.unregister(self._leave_at_exit)
        if os.getpid() != self._pid:
            return
        try:
            leave_group()
        finally:
            self.group._drain_callbacks.discard(self._drain)
            self.group._handle.flush_callbacks.clear()
            if self._streams is not None:
                self._streams.poller.stop()
            self._p2p.close()
            self._completer.stop()

    def _work(self, fence: Fence, outputs: list[Tensor]) -> Work:
        if outputs and outputs[0].is_cuda:
            self._streams = self._streams or CudaStreams(outputs[0].device)
            work: Work = CudaWork(fence, outputs, self._completer, self._streams)
        else:
            work = Work(fence, outputs, self._completer)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _all_to_all(
        self, sent: list[TensorView], received: list[TensorView], like: Tensor, opts: Any
    ) -> Fence:
        self._uneven_all_to_all = self._uneven_all_to_all or AllToAll(self.group)
        timeout_ms, stream = to_milliseconds(timeout_of(opts)), stream_of([like]) or 0
        return self._uneven_all_to_all.submit(sent, received, like, timeout_ms, stream)

    def _sum_sparse(self, tensors: list[Tensor], op: str) -> Work:
        if op != "sum":
            raise UnsupportedError(f"sparse tensors have no {op}; use SUM, or make them dense")
        for tensor in tensors:
            sparse.sum_in_place(self, tensor)
        return Work(self.group.barrier(), tensors, self._completer)

    def _by_owner(
        self, lists: list[list[Tensor]], own: list[Tensor]
    ) -> tuple[list[Tensor], list[TensorView | None], list[int]]:
        """Converts c10d's lists, which hold a tensor for each rank, to tensors with owners."""
        if isinstance(own, Tensor):  # Callers of the group's methods may leave out the outer lists.
            lists, own = [lists], [own]
        ranks = range(self.group.world_size)
        for tensors in lists:
            scatter_gather.check_one_for_each_rank(self.group, tensors)
        return (
            [tensor for tensors in lists for tensor in tensors],
            [
                TensorView(mine) if rank == self.group.rank else None
                for mine in own
                for rank in ranks
            ],
            [rank for _ in lists for rank in ranks],
        )

    def _check_equal_chunks(self, wholes: list[Tensor], chunks: list[Tensor]) -> None:
        for whole, chunk in zip(wholes, chunks, strict=True):
            if whole.numel() != chunk.numel() * self.group.world_size:
                raise InvalidArgumentError(
                    f"the whole tensor has {whole.numel()} elements, but {self.group.world_size} "
                    f"chunks of {chunk.numel()} make {chunk.numel() * self.group.world_size}"
                )


def agree_on_ticket(store: Any) -> str:
    if isinstance(world := dist.group.WORLD, ProcessGroup):
        return world.ticket  # One job, however many subgroups.
    # The first ticket in the store wins, even that of an earlier attempt, which is still valid.
    return str(store.compare_set("gradbus/ticket", "", connect().ticket()).decode())


def create_process_group(options: Any, _backend_options: object) -> ProcessGroup:
    ticket = agree_on_ticket(options.store)
    return ProcessGroup(
        ticket, options.group_id, options.group_rank, options.group_size, options.timeout
    )
