"""Makes the device meshes that sharded parameters lie on, and converts tensors to DTensors."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

_in_use: list[DeviceMesh] = []  # Every mesh that a parameter of hsdp() has lain on.


def is_hsdp_mesh(mesh: DeviceMesh) -> bool:
    """Whether it equals a mesh of `hsdp()`. DTensor's caches exchange meshes that are equal."""
    return mesh in _in_use


def is_from_hsdp(tensor: Tensor) -> bool:
    """Whether it lies on the very mesh of `hsdp()`, and not on an equal one of FSDP2's."""
    return isinstance(tensor, DTensor) and any(tensor.device_mesh is mesh for mesh in _in_use)


class Meshes:
    """The (replicate, shard) meshes of one job. Every rank must ask for them in the same order."""

    def __init__(self, given: DeviceMesh | None, timeout: timedelta | None) -> None:
        self._given = given
        self._timeout = timeout
        self._made: dict[tuple[str, int], DeviceMesh] = {}
        self._joined: dict[tuple[DeviceMesh, DeviceMesh], DeviceMesh] = {}

    def spec(
        self, like: Tensor, mesh_shard_size: int, inner: DTensorSpec | None, *, sharded: bool
    ) -> DTensorSpec:
        """Describes a parameter like `like`. `inner` is its split by tensor parallelism."""
        mesh = self._given or self._make(like.device.type, mesh_shard_size)
        placements: list[Placement] = [Replicate()] * mesh.ndim
        if sharded:
            # Tensor parallelism has split the rows first, though its dimensions come last.
            parts = inner.num_shards_map[0] if inner else 1
            placements[-1] = _StridedShard(0, split_factor=parts) if parts > 1 else Shard(0)
        if inner:
            if (mesh, inner.mesh) not in self._joined:
                self._joined[mesh, inner.mesh] = DeviceMesh._concatenate([mesh, inner.mesh])
            mesh = self._joined[mesh, inner.mesh]
            placements += inner.placements
        if not any(mesh is other for other in _in_use):
            _in_use.append(mesh)
            # What DTensor has decided for an equal mesh lacks gradbus's corrections.
            torch._C._clear_DTensor_sharding_propagator_cache()
        return spec_for(mesh, tuple(placements), like.shape, like.dtype)

    def _make(self, device_type: str, shard_size: int) -> DeviceMesh:
        if device_type == "meta":
            device_type = "cuda" if torch.cuda.is_available() else "cpu"
        if (device_type, shard_size) not in self._made:
            ranks = torch.arange(dist.get_world_size(), device="cpu").view(-1, shard_size)
            # Never the default group, which an asynchronous checkpoint uses from another thread.
            groups = [
                dist.new_subgroups_by_enumeration(rows.tolist(), self._timeout)[0]
                for rows in (ranks.T, ranks)
            ]
            self._made[device_type, shard_size] = DeviceMesh.from_group(
                groups, device_type, ranks, mesh_dim_names=("replicate", "shard")
            )
        return self._made[device_type, shard_size]


def spec_for(
    mesh: DeviceMesh, placements: tuple[Placement, ...], shape: torch.Size, dtype: torch.dtype
) -> DTensorSpec:
    strides = torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, placements, TensorMeta(shape, strides, dtype))


def as_dtensor(local: Tensor, spec: DTensorSpec, *, requires_grad: bool = False) -> DTensor:
    """Wraps this rank's part. `DTensor.from_local` would copy it to the mesh's device, slowly."""
    if not local.storage_offset():
        return DTensor(local, spec, requires_grad=requires_grad)
    # A DTensor would take over the offset, and could then be neither copied nor pickled.
    tensor = DTensor(local.new_empty(0), spec, requires_grad=requires_grad)
    tensor._local_tensor = local
    return tensor


def distribute_like(whole: Tensor, like: DTensor) -> DTensor:
    """Returns this rank's part of a tensor that all ranks have, placed as `like` is."""
    return distribute_tensor(whole.detach(), like.device_mesh, like.placements, src_data_rank=None)


def sharded_dimensions(tensor: DTensor) -> tuple[int, ...]:
    """Returns the dimensions of its mesh along which ranks hold different values."""
    return tuple(
        dimension
        for dimension, placement in enumerate(tensor.placements)
        if not placement.is_replicate() and tensor.device_mesh.size(dimension) > 1
    )


def is_another_ranks(tensor: DTensor) -> bool:
    """Whether it holds another rank's chunk, as one does that `torch.load` read from their file."""
    mesh = tensor.device_mesh
    holder, own = mesh.get_coordinate(), (mesh.mesh == dist.get_rank()).nonzero().tolist()
    return not (holder and own) or any(holder[i] != own[0][i] for i in sharded_dimensions(tensor))
