"""Keeps one unit's parameters as chunks between steps, and gathers them within one."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradbus._errors import InvalidArgumentError
from gradbus._fence import Fence
from gradbus._hsdp.job import Job
from gradbus._hsdp.layout import parameter_dtype
from gradbus._hsdp.options import Options
from gradbus.torch._hsdp.memory import (
    FreeableTensors,
    await_fence,
    cast_on_gpu,
    rows_of,
    shared_zeros,
)
from gradbus.torch._hsdp.meshes import Meshes
from gradbus.torch._hsdp.shards import Shard
from gradbus.torch._tensors import local_part, stream_of


class Weights:
    """One unit's own parameters. They are whole, in their modules, while anyone holds them."""

    def __init__(
        self,
        job: Job,
        meshes: Meshes,
        options: Options,
        compute_dtype: torch.dtype | None,
        shards: list[Shard],
    ) -> None:
        self.job = job
        self.meshes = meshes
        self.compute_dtype = compute_dtype
        self.shards = shards
        self.device = shards[0].chunk.device if shards else torch.device("cpu")
        self.holders = 0
        self.frees = options.level == 3
        self._options = options
        self._sharded = [shard for shard in shards if shard.layout.sharded]
        self._replicated = [shard for shard in shards if not shard.layout.sharded]
        self._kinds = [(shard.chunk.dtype, shard.chunk.device) for shard in shards]
        self._gathered: list[Tensor] = []  # The memory of the wholes of `_sharded`.
        self._freeable: FreeableTensors | None = None
        self._present = False  # The wholes have storage, which a gather has filled or is filling.
        self._gathers: list[Fence] = []
        # The chunks' versions, if they were gathered for a forward pass that has yet to come.
        self._prefetched_versions: list[int] | None = None
        self._held_versions: list[int] = []

    def follow_parameters(self, *, move: bool = False) -> None:
        """Notices a new device or type. With `move`, it puts the chunks into gradbus memory."""
        if self.holders:
            return
        kinds = [(shard.chunk.dtype, shard.chunk.device) for shard in self.shards]
        if kinds != self._kinds:
            self.drop()
            self._kinds, self.device, self._present, self._gathered = kinds, kinds[0][1], False, []
            for shard in self.shards:
                self._describe_anew(shard)
        if move:
            self._move_to_shared_memory()

    def prepare(self) -> None:
        """Makes the wholes, if the parameters have none that suit them."""
        self.follow_parameters()
        if not self.shards or self.shards[0].whole is not None:
            return
        self.check_materialized()
        kinds = [(shard.layout.shape, self._whole_dtype(shard)) for shard in self._sharded]
        with torch.inference_mode(False):
            self._freeable = FreeableTensors(kinds, self.device) if self.frees else None
            self._gathered = (
                self._freeable.tensors if self._freeable else shared_zeros(kinds, self.device)
            )
            copies = [s.chunk.data.to(self._whole_dtype(s)) for s in self._replicated]
            for shard, memory in zip(
                self._sharded + self._replicated, self._gathered + copies, strict=True
            ):
                shard.set_tensor("whole", shard.as_whole(memory))

    def check_materialized(self) -> None:
        for shard in self.shards:
            if shard.chunk.is_meta:
                raise InvalidArgumentError(
                    f"hsdp(): parameter {shard.layout.name!r} is on the meta device; call "
                    "to_empty() and then load or initialize it, or use load_pretrained()"
                )
        check_one_device([shard.chunk for shard in self.shards])

    def prefetch(self, *, fresh: bool) -> None:
        """Starts to gather. Without `fresh`, as in backward, values kept from forward will do."""
        if self.holders or not self._sharded or self.is_borrowed():
            return
        self.prepare()
        versions = [shard.parameter._version for shard in self._sharded]
        if self._prefetched_versions == versions if fresh else self._present:
            return
        self._await_gathers()
        if self._freeable and not self._present:
            self._freeable.allocate()
        self._present = True
        self._prefetched_versions = versions
        self._gathers = self.job.gather(
            [shard.layout for shard in self._sharded],
            rows_of(cast_on_gpu([shard.chunk for shard in self._sharded], self._gathered)),
            rows_of(self._gathered),
            stream_of(self.device),
        )

    def hold(self, *, fresh: bool) -> None:
        if self.holders:
            self.holders += 1
            return
        self._check_in_place()
        self.prepare()
        self.prefetch(fresh=fresh)
        self._await_gathers()
        self._prefetched_versions = None
        self.holders = 1
        for shard in self._replicated:
            assert shard.whole is not None
            whole = local_part(shard.whole)
            if whole.dtype != shard.chunk.dtype:
                whole.data.copy_(shard.chunk)  # This leaves the version that autograd has saved.
            elif whole.data_ptr() != shard.chunk.data_ptr():
                whole.data = shard.chunk.data
        for shard in self.shards:
            shard.install(shard.whole)
            if shard.held_version != shard.parameter._version and shard.whole is not None:
                # Autograd then refuses a backward pass that needs the old values.
                shard.held_version = shard.parameter._version
                torch.autograd.graph.increment_version(shard.whole)
        self._held_versions = self._whole_versions()

    def release(self) -> None:
        self.holders -= 1
        if not self.holders:
            for shard in self.shards:
                shard.install(shard.parameter)
            self.drop()

    def drop(self) -> None:
        """Forgets a prefetch, and at level 3 frees the wholes, unless they are held."""
        if self.holders:
            return
        self._await_gathers()
        self._prefetched_versions = None
        if self.frees and self._freeable and self._present:
            self._present = False
            self._freeable.free()

    def forget_step(self) -> None:
        self._gathers, self.holders = [], 1
        self.release()
        self._present = False

    def is_borrowed(self) -> bool:
        """Whether `unsharded()` has put all the parameters into their modules."""
        return bool(self.shards) and all(shard.borrowed is not None for shard in self.shards)

    def overwritten(self) -> Shard | None:
        """Returns a parameter that was changed in place while held, if the change is lost."""
        if self.holders and (versions := self._whole_versions()) != self._held_versions:
            before, self._held_versions = self._held_versions, versions
            for shard, old, new in zip(self.shards, before, versions, strict=True):
                if old != new and (self.job.world_size > 1 or self.compute_dtype):
                    return shard
        return None

    def keep_if_viewed_by(self, tensors: Sequence[Tensor]) -> None:
        """Stops freeing the whole parameters if the module has returned one, or a view of one."""
        if self.frees and self._sharded:
            ours = {tensor.untyped_storage()._cdata for tensor in self._gathered}
            dense = (local_part(tensor) for tensor in tensors if tensor.layout is torch.strided)
            self.frees = not any(tensor.untyped_storage()._cdata in ours for tensor in dense)

    def _whole_dtype(self, shard: Shard) -> torch.dtype:
        return (self.compute_dtype if shard.layout.dtype.is_float else None) or shard.chunk.dtype

    def _whole_versions(self) -> list[int]:
        return [shard.whole._version for shard in self.shards if shard.whole is not None]

    def _check_in_place(self) -> None:
        for shard in self.shards:
            for module, name in shard.uses:
                if module._parameters.get(name) is not shard.parameter:
                    raise InvalidArgumentError(
                        f"hsdp(): this module runs with parameter {shard.layout.name!r} replaced, "
                        "as by functional_call() or by unsharded() of a part of it; run it within "
                        "`with gradbus.torch.unsharded(module):` for the whole module"
                    )

    def _describe_anew(self, shard: Shard) -> None:
        dtype = parameter_dtype(shard.layout.name, shard.chunk.dtype)
        shard.layout = replace(shard.layout, dtype=dtype)
        shard.spec = shard.parameter._spec = self.meshes.spec(
            shard.parameter,
            mesh_shard_size(shard.layout.shard_size, self._options),
            shard.inner,
            sharded=shard.layout.sharded,
        )
        shard.set_tensor("whole", None)
        shard.accumulator, shard.hooked = None, False

    def _move_to_shared_memory(self) -> None:
        moving = [
            shard
            for shard in self._sharded
            if not shard.chunk.is_meta and shard.chunk.data_ptr() != shard.own_address
            # On a GPU any memory will do, unless the chunk is a view that keeps a whole alive.
            if shard.chunk.is_cpu or shard.chunk.untyped_storage().nbytes() > shard.chunk.nbytes
        ]
        kinds = [(shard.layout.chunk_shape, shard.chunk.dtype) for shard in moving]
        for shard, memory in zip(moving, shared_zeros(kinds, self.device), strict=True):
            shard.parameter._local_tensor = memory.copy_(shard.chunk.detach())
            shard.own_address = memory.data_ptr()

    def _await_gathers(self) -> None:
        while self._gathers:
            await_fence(self._gathers.pop(), self.device)


def mesh_shard_size(shard_size: int, options: Options) -> int:
    """Replicated parameters share the mesh of the others, so that one operator can take all."""
    return shard_size if shard_size > 1 else options.shard_size


def check_one_device(tensors: Sequence[Tensor]) -> None:
    if len(devices := {str(each.device) for each in tensors}) > 1:
        raise InvalidArgumentError(
            f"hsdp(): the parameters lie on {' and '.join(sorted(devices))}; use one device"
        )
