"""The process group. It is Python, so that one build serves every version of PyTorch."""

# c10d's stubs list overloads that its C++ resolves before it calls a backend.
# mypy: disable-error-code="override, assignment"

import atexit
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from gradbus._client import connect
from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._fence import Fence
from gradbus.torch._cuda import CudaStreams, CudaWork, current_stream
from gradbus.torch._tensors import TensorView, has_arithmetic
from gradbus.torch._work import Completer, Work

BACKEND = "gradbus"
_NO_TIME = timedelta()

_REDUCTIONS = {"SUM": "sum", "AVG": "average", "MIN": "min", "MAX": "max"}
# By number, because asking an operation for its name takes microseconds.
_OP_NAMES = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
# Booleans travel as bytes, and their sum is "any".
_BOOL_REDUCTIONS = {"sum": "max", "max": "max", "min": "min"}


def _reduction(options: Any, tensors: Sequence[Tensor]) -> str:
    """Takes c10d's options, a bare ReduceOp, or None."""
    op = getattr(options, "reduceOp", options)
    kind = "SUM" if op is None else _OP_NAMES[int(getattr(op, "op", op))]
    name = _REDUCTIONS.get(kind)
    if name is None:
        raise UnsupportedError(f"the gradbus backend has no {kind}; use SUM, AVG, MIN or MAX")
    dtype = tensors[0].dtype if tensors else torch.float32
    if dtype is torch.bool and name in _BOOL_REDUCTIONS:
        return _BOOL_REDUCTIONS[name]
    if not has_arithmetic(dtype):
        raise UnsupportedError(f"the gradbus backend has no {kind} of {dtype}; cast it first")
    return name


def _timeout(options: Any) -> float | None:
    """c10d spells "the group's" as a negative timeout."""
    timeout = getattr(options, "timeout", _NO_TIME)
    return timeout.total_seconds() if timeout > _NO_TIME else None


def _options(options: Any, tensors: Sequence[Tensor]) -> dict[str, Any]:
    on_gpu = tensors and tensors[0].is_cuda
    stream = current_stream(tensors[0].device) if on_gpu else None
    return {"timeout": _timeout(options), "stream": stream}


def _views(tensors: Sequence[Tensor]) -> list[TensorView]:
    return [TensorView(tensor) for tensor in tensors]


def _missing(name: str) -> Callable[..., NoReturn]:
    def refuse(*_arguments: object, **_options: object) -> NoReturn:
        raise UnsupportedError(
            f"the gradbus backend has no {name}; call it on a group from "
            'torch.distributed.new_group(backend="gloo")'
        )

    return refuse


class ProcessGroup(dist.ProcessGroup):
    """`group` is the `gradbus.Group` underneath, for casts, scales and results."""

    def __init__(
        self, ticket: str, name: str, rank: int, world_size: int, timeout: timedelta
    ) -> None:
        super().__init__(rank, world_size)  # type: ignore[arg-type, call-arg]
        self.ticket = ticket
        self.timeout = timeout
        self.group = connect().join(
            ticket, rank, world_size, name=name, timeout=timeout.total_seconds()
        )
        self._completer = Completer()
        self._streams: CudaStreams | None = None
        # A thread that is inside PyTorch when the interpreter ends would crash the process.
        atexit.register(self.abort)

    def allreduce(self, tensors: Tensor | list[Tensor], opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        op = _reduction(opts, tensors)
        fence = self.group.all_reduce(_views(tensors), op=op, **_options(opts, tensors))
        return self._work(fence, tensors)

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: Tensor | list[Tensor], opts: Any = 0) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        root = getattr(opts, "rootRank", opts)
        fence = self.group.broadcast(_views(tensors), root=root, **_options(opts, tensors))
        return self._work(fence, tensors)

    def barrier(self, opts: Any = None) -> Work:
        # As on NCCL, a rank arrives only once its stream has.
        if self._streams is not None:
            torch.cuda.current_stream(self._streams.device).synchronize()
        return self._work(self.group.barrier(timeout=_timeout(opts)), [])

    def allgather(
        self, output_lists: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        wholes, own, owners = self._by_owner(output_lists, inputs)
        fence = self.group.all_gather(own, _views(wholes), owners=owners, **_options(opts, wholes))
        return self._work(fence, wholes)

    def reduce_scatter(
        self, outputs: list[Tensor], input_lists: list[list[Tensor]], opts: Any = None
    ) -> Work:
        wholes, own, owners = self._by_owner(input_lists, outputs)
        fence = self.group.reduce_scatter(
            _views(wholes),
            own,
            op=_reduction(opts, outputs),
            owners=owners,
            **_options(opts, wholes),
        )
        return self._work(fence, outputs)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        self._check_equal_chunks(outputs, inputs)
        fence = self.group.all_gather(_views(inputs), _views(outputs), **_options(opts, outputs))
        return self._work(fence, outputs)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Work:
        self._check_equal_chunks(inputs, outputs)
        fence = self.group.reduce_scatter(
            _views(inputs), _views(outputs), op=_reduction(opts, outputs), **_options(opts, outputs)
        )
        return self._work(fence, outputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    # The names that PyTorch 2.11 calls.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    reduce = _missing("reduce")
    gather = _missing("gather")
    scatter = _missing("scatter")
    send = _missing("send")
    recv = recv_anysource = _missing("recv")
    alltoall = alltoall_base = all_to_all_single = _missing("all_to_all")
    allgather_coalesced = _missing("all_gather_coalesced")

    def shutdown(self) -> None:
        self._leave(wait=True)

    def abort(self) -> None:
        self._leave(wait=False)

    def getBackendName(self) -> str:  # noqa: N802 - c10d calls it
        return BACKEND

    def getGroupName(self) -> str:  # noqa: N802
        return self.group.name

    # c10d asks this of a group that was given a `device_id`.
    supports_splitting = False

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def _leave(self, *, wait: bool) -> None:
        atexit.unregister(self.abort)
        self.group.leave(wait=wait)
        self._completer.stop()

    def _work(self, fence: Fence, outputs: list[Tensor]) -> Work:
        if not (outputs and outputs[0].is_cuda):
            return Work(fence, outputs, self._completer)
        if self._streams is None:
            self._streams = CudaStreams(outputs[0].device)
        return CudaWork(fence, outputs, self._completer, self._streams)

    def _by_owner(
        self, lists: list[list[Tensor]], own: list[Tensor]
    ) -> tuple[list[Tensor], list[TensorView | None], list[int]]:
        """Spells c10d's lists, which hold a tensor for each rank, as tensors with owners."""
        if isinstance(own, Tensor):  # Callers of the group's methods may leave out the outer lists.
            lists, own = [lists], [own]
        ranks = range(self.group.world_size)
        for tensors in lists:
            if len(tensors) != len(ranks):
                raise InvalidArgumentError(
                    f"the list has {len(tensors)} tensors; pass one for each of {len(ranks)} ranks"
                )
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
    # The first rank's offer stands. So does an earlier attempt's, which is still good.
    return str(store.compare_set("gradbus/ticket", "", connect().ticket()).decode())


def create_process_group(options: Any, _backend_options: object) -> ProcessGroup:
    ticket = agree_on_ticket(options.store)
    return ProcessGroup(
        ticket, options.group_id, options.group_rank, options.group_size, options.timeout
    )
