"""Finds the ranks that `hsdp()` shards over, and sets up `torch.distributed` if need be."""

import hashlib
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.device_mesh import DeviceMesh

from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._hsdp.job import Job
from gradbus._hsdp.options import invalid_argument
from gradbus.torch._backend.process_group import BACKEND, ProcessGroup, agree_on_ticket
from gradbus.torch._hsdp.meshes import Meshes
from gradbus.torch._hsdp.schedule import Schedule


class _LauncherStore(Store):
    """The store of a default group whose ranks meet through the launcher, and so need none."""

    def compare_set(self, *_: object) -> bytes:
        return b""  # The empty ticket is the launcher's.

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            "hsdp() has set up torch.distributed without a store, which this call needs; call "
            "torch.distributed.init_process_group() before hsdp()"
        )

    add = check = clone = get = set = wait = _refuse  # type: ignore[assignment]


_STORE = _LauncherStore()  # c10d does not keep a store's Python object alive.
_world: dist.ProcessGroup | None = None  # The default group that the following belong to.
_schedules: dict[tuple[int, ...], Schedule] = {}  # By the job's ranks in that group.
_meshes: dict[DeviceMesh | None, Meshes] = {}


def schedules() -> list[Schedule]:
    return list(_schedules.values())


def job_for(mesh: Any) -> tuple[Schedule, Meshes]:
    """Returns the schedule and meshes of `mesh`'s ranks, or of all ranks. They all must call it."""
    global _world
    if mesh is not None and not (isinstance(mesh, DeviceMesh) and mesh.ndim <= 2):
        raise invalid_argument(
            "mesh", mesh, "the data-parallel DeviceMesh, as (shard,) or (replicate, shard)"
        )
    if mesh is not None and mesh.get_coordinate() is None:
        raise InvalidArgumentError(f"hsdp(): rank {dist.get_rank()} is not in the mesh {mesh}")
    if _world is None or _world is not dist.group.WORLD:
        _schedules.clear()
        _meshes.clear()
        if not dist.is_initialized():
            job = Job("torch")
            rank, size = job.gradients.rank, job.world_size
            dist.init_process_group(BACKEND, store=_STORE, rank=rank, world_size=size)
            _schedules[tuple(range(size))] = _schedule_of(job)
        _world = dist.group.WORLD

    everyone = tuple(range(dist.get_world_size()))
    ranks = everyone if mesh is None else tuple(mesh.mesh.flatten().tolist())
    timeout: timedelta | None = _world.timeout if isinstance(_world, ProcessGroup) else None
    if ranks not in _schedules:
        digest = hashlib.sha256(repr(ranks).encode()).hexdigest()[:8]
        job = Job(
            "torch" if ranks == everyone else f"torch mesh {digest}",
            agree_on_ticket(dist.distributed_c10d._get_default_store()) or None,
            ranks.index(dist.get_rank()),
            len(ranks),
            timeout.total_seconds() if timeout else None,
        )
        _schedules[ranks] = _schedule_of(job)
    return _schedules[ranks], _meshes.setdefault(mesh, Meshes(mesh, timeout))


def _schedule_of(job: Job) -> Schedule:
    if isinstance(world := dist.group.WORLD, ProcessGroup):
        job.end_with(world.group)
    return Schedule(job)
