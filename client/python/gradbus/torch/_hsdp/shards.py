"""Keeps parameters as chunks between steps, and gathers them into whole tensors within one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradbus._errors import InvalidArgumentError
from gradbus._fence import Fence
from gradbus._hsdp.job import Job, allocate_buffers
from gradbus._hsdp.layout import Layout
from gradbus.torch._tensors import TensorView, current_stream, stream_of

_ATTRIBUTE = "_gradbus_shard"


def rows_of(tensors: Sequence[Tensor]) -> list[TensorView]:
    return [TensorView(tensor, rows=True) for tensor in tensors]


def await_fence(fence: Fence, device: torch.device) -> None:
    """Waits for a fence: with the current stream on a GPU, and otherwise with this thread."""
    if device.type == "cuda":
        fence.wait_on(current_stream(device))
        fence._release_arrays()
    else:
        fence.wait()


def shared_zeros(
    kinds: Sequence[tuple[Sequence[int], torch.dtype]], device: torch.device
) -> list[Tensor]:
    """Returns zeroed tensors of these shapes and types that the daemon reaches with no copy."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds]
    memories = (
        allocate_buffers(sizes) if device.type == "cpu" and any(sizes) else [None] * len(sizes)
    )
    return [
        torch.frombuffer(memory, dtype=dtype).resize_(shape)
        if memory
        else torch.zeros(shape, dtype=dtype, device=device)
        for memory, (shape, dtype) in zip(memories, kinds, strict=True)
    ]


@dataclass(eq=False)
class Shard:
    """One parameter. The user's object is the chunk; autograd sees only the whole."""

    layout: Layout
    chunk: nn.Parameter
    whole: nn.Parameter
    owner: Any  # The unit that manages it.
    uses: list[tuple[nn.Module, str]] = field(default_factory=list)
    accumulator: Tensor | None = None
    used: bool = False  # This rank has had a gradient for it, which is yet to be forgotten.


def shard_of(parameter: object) -> Shard | None:
    shard: Shard | None = getattr(parameter, _ATTRIBUTE, None)
    return shard


class Weights:
    """One unit's own parameters. They are whole, in their modules, while anyone holds them."""

    def __init__(
        self,
        owner: object,
        job: Job,
        level: int,
        parameters: Sequence[nn.Parameter],
        layouts: Sequence[Layout],
    ) -> None:
        self.job = job
        self.device = parameters[0].device if parameters else torch.device("cpu")
        self.holders = 0
        self.frees = level == 3
        job.broadcast(layouts, rows_of(parameters), stream_of(self.device))
        self.shards = [
            Shard(layout, parameter, parameter, owner)
            for layout, parameter in zip(layouts, parameters, strict=True)
        ]
        self._sharded = [shard for shard in self.shards if shard.layout.sharded]
        self._split_into_chunks()
        self._present = False  # The wholes have storage, which a gather has filled or is filling.
        self._gathers: list[Fence] = []
        # The chunks' versions, if they were gathered for a forward pass that has yet to come.
        self._prefetched_versions: list[int] | None = None

    def prefetch(self, *, fresh: bool) -> None:
        """Starts to gather. Without `fresh`, as in backward, values kept from forward will do."""
        if self.holders or not self._sharded:
            return
        versions = [shard.chunk._version for shard in self._sharded]
        if self._prefetched_versions == versions if fresh else self._present:
            return
        self._await_gathers()
        for shard in self._sharded:
            if (shard.chunk.dtype, shard.chunk.device) != (shard.whole.dtype, shard.whole.device):
                raise InvalidArgumentError(
                    f"parameter {shard.layout.name!r} has become {shard.chunk.dtype} on "
                    f"{shard.chunk.device}; move and cast the module before hsdp()"
                )
            if shard.whole.untyped_storage().nbytes() == 0:
                shard.whole.untyped_storage().resize_(shard.layout.nbytes)
        self._present = True
        self._prefetched_versions = versions
        self._gathers = self.job.gather(
            [shard.layout for shard in self._sharded],
            rows_of([shard.chunk for shard in self._sharded]),
            rows_of([shard.whole for shard in self._sharded]),
            stream_of(self.device),
        )

    def hold(self, *, fresh: bool) -> None:
        self.prefetch(fresh=fresh)
        self._await_gathers()
        self._prefetched_versions = None
        self.holders += 1
        if self.holders > 1:
            return
        for shard in self.shards:
            if not shard.layout.sharded and shard.whole.data_ptr() != shard.chunk.data_ptr():
                shard.whole.data = shard.chunk.data
            for module, name in shard.uses:
                module._parameters[name] = shard.whole

    def release(self) -> None:
        self.holders -= 1
        if self.holders:
            return
        for shard in self.shards:
            for module, name in shard.uses:
                module._parameters[name] = shard.chunk
        self.drop()

    def drop(self) -> None:
        """Forgets a prefetch, and at level 3 frees the wholes, unless they are held."""
        if self.holders:
            return
        self._await_gathers()
        self._prefetched_versions = None
        if self.frees:
            self._free()

    def forget_step(self) -> None:
        self._gathers, self._present, self.holders = [], False, 1
        self.release()

    def keep_if_viewed_by(self, tensors: Sequence[Tensor]) -> None:
        """Stops freeing the whole parameters if the module has returned one, or a view of one."""
        if self.frees and self._sharded:
            ours = {shard.whole.untyped_storage().data_ptr() for shard in self._sharded}
            dense = (tensor for tensor in tensors if tensor.layout is torch.strided)
            self.frees = not any(tensor.untyped_storage().data_ptr() in ours for tensor in dense)

    def _split_into_chunks(self) -> None:
        kinds = [(shard.layout.chunk_shape, shard.chunk.dtype) for shard in self._sharded]
        if not self.frees:
            kinds += [(shard.layout.shape, shard.chunk.dtype) for shard in self._sharded]
        memory = shared_zeros(kinds, self.device)
        kept = memory[len(self._sharded) :]
        for index, shard in enumerate(self._sharded):
            original = shard.chunk.detach()
            shard.chunk.data = memory[index].copy_(original[shard.layout.rows])
            # Autograd saves views of the whole, so it is its storage that is freed and refilled.
            whole = original.new_empty(original.shape) if self.frees else kept[index]
            shard.whole = nn.Parameter(whole, requires_grad=False)
            if self.frees:
                whole.untyped_storage().resize_(0)
        for shard in self.shards:
            shard.chunk.grad = None
            if not shard.layout.sharded:
                shard.whole = nn.Parameter(shard.chunk.detach(), requires_grad=False)
            setattr(shard.chunk, _ATTRIBUTE, shard)
            setattr(shard.whole, _ATTRIBUTE, shard)

    def _await_gathers(self) -> None:
        while self._gathers:
            await_fence(self._gathers.pop(), self.device)

    def _free(self) -> None:
        self._present = False
        for shard in self._sharded:
            shard.whole.untyped_storage().resize_(0)
