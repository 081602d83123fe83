"""All-to-all with uneven sizes: the ranks gather each other's sizes, then scatter the tensors."""

from array import array

from torch import Tensor

from gradbus._errors import MismatchError
from gradbus._fence import Fence
from gradbus._group import Group
from gradbus._group_handle import Request
from gradbus._in_flight import TensorArg
from gradbus._native import ALL_GATHER, MAX_TENSORS, SCATTER
from gradbus._views import view_of
from gradbus.torch._tensors import TensorView


class AllToAll:
    """Runs uneven all-to-alls. It builds `TensorArg`s itself, since a `Move` per pair is slow."""

    def __init__(self, group: Group) -> None:
        self._group = group
        # What a rank sends to each, and then what it expects of each.
        self._own = array("q", [0] * 2 * group.world_size)
        self._every = self._own * group.world_size
        own, every = view_of(self._own), view_of(self._every)
        self._sizes = (TensorArg(own, every, every.count, own.count),)
        self._size_type = own.dtype.code

    def submit(
        self,
        sent: list[TensorView],
        received: list[TensorView],
        like: Tensor,
        timeout_ms: int,
        stream: int,
    ) -> Fence:
        """Submits once every rank has called it. `like` has the type and device of `sent`."""
        group, ranks = self._group, self._group.world_size
        rank, handle = group.rank, group._handle
        codes = group._args.type_codes(
            [TensorArg(*pair, 0) for pair in zip(sent, received, strict=True)]
        )
        self._agree_on_sizes([view.count for view in sent + received], timeout_ms)
        at_once = MAX_TENSORS // ranks - 1
        for first in range(0, ranks, at_once):
            args = [
                TensorArg(
                    sent[target] if source == rank else None,
                    received[source] if target == rank else None,
                    count,
                    count,
                    target,
                    source_rank=source,
                )
                for source in range(first, min(first + at_once, ranks))
                for target in range(ranks)
                if (count := self._every[2 * ranks * source + target])
            ]
            if sent[0].on_gpu:
                args += self._self_copies(args, like, sent[0].dtype.size)
            fence = handle.submit(Request(SCATTER, timeout_ms, stream), *codes, args)
        return Fence(group, handle, fence)

    def _self_copies(
        self, args: list[TensorArg], like: Tensor, element_bytes: int
    ) -> list[TensorArg]:
        """Gives each idle rank an element to copy to itself, or it would count as on the host."""
        busy = {rank for arg in args for rank in (arg.source_rank, arg.first_rank)}
        copies = []
        for rank in sorted(set(range(self._group.world_size)) - busy):
            spare = TensorView(like.new_empty(1)) if rank == self._group.rank else None
            count = like.itemsize // element_bytes
            copies.append(TensorArg(spare, spare, count, count, rank, source_rank=rank))
        return copies

    def _agree_on_sizes(self, own: list[int], timeout_ms: int) -> None:
        handle, every, ranks = self._group._handle, self._every, self._group.world_size
        self._own[:] = array("q", own)
        request = Request(ALL_GATHER, timeout_ms)
        handle.wait(handle.submit(request, self._size_type, self._size_type, self._sizes))
        for source in range(ranks):
            sent = every[2 * ranks * source : 2 * ranks * source + ranks]
            expected = every[ranks + source :: 2 * ranks]
            if sent != expected:
                target = next(rank for rank in range(ranks) if sent[rank] != expected[rank])
                raise MismatchError(
                    f"all-to-all of group {self._group.name!r}: rank {source} sends "
                    f"{sent[target]} elements to rank {target}, which expects {expected[target]}; "
                    "make their sizes agree",
                    tuple(sorted({source, target})),
                )
