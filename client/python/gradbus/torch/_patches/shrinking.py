"""Keeps c10d's tables of ranks right when the groups shrink, and refuses where nothing could be.

A process group itself always gives its present rank and size, from which DDP takes its divisor.
"""

import functools
import gc
import sys
import weakref
from array import array
from typing import Any

import torch.distributed as dist

from gradbus._errors import RankLostError
from gradbus._recovery import check_before_shrinking, reset_on_rejoin
from gradbus.torch._patches.target import find

_c10d: Any = dist.distributed_c10d
# The classes whose objects divide a model or its state among a fixed number of ranks.
_SHARDING = {
    "torch.distributed.device_mesh": "DeviceMesh",
    "torch.distributed.fsdp": "FullyShardedDataParallel",
    "torch.distributed.optim": "ZeroRedundancyOptimizer",
    "torch.distributed.pipelining": "PipelineStage",
    "deepspeed.runtime.engine": "DeepSpeedEngine",
}


def follow_shrinking(world: Any) -> None:
    """Takes the default group, which has just been made."""
    reset_on_rejoin(world, _Renumbering(world).apply)
    check_before_shrinking(world, functools.partial(_find_obstacle, weakref.ref(world)))


class _Renumbering:
    """Knows the ranks by the numbers that they had at first, which no failure can change."""

    def __init__(self, world: Any) -> None:
        self._first_rank = world.rank()
        self._first_size = world.size()
        self._ranks = list(range(world.size()))  # By the numbers that c10d's tables have now.

    def apply(self, world: Any) -> None:
        if world is not _c10d.group.WORLD or world.size() == self._first_size:
            return
        survivors = array("i", [0] * world.size())
        world.group.all_gather(array("i", [self._first_rank]), survivors).wait()
        new_rank = {
            old: survivors.index(first)
            for old, first in enumerate(self._ranks)
            if first in survivors
        }
        tables = find(_c10d._world, "pg_group_ranks")
        members = {
            group: [new_rank[old] for old in sorted(table, key=table.get) if old in new_rank]
            for group, table in tables.items()
            if isinstance(group, dist.ProcessGroup)
        }
        if any(len(ranks) != group.size() for group, ranks in members.items()):
            world.group.abort("a further rank was lost; call gradbus.rejoin()")
            raise RankLostError("a further rank was lost while the groups were shrinking")
        for group, ranks in members.items():
            tables[group] = {each: rank for rank, each in enumerate(ranks)}
        find(_c10d, "_update_default_pg")(world)
        if list(survivors) != self._ranks and "torch._dynamo" in sys.modules:
            sys.modules["torch._dynamo"].reset()  # Its graphs hold ranks and sizes as constants.
        self._ranks = list(survivors)


def _find_obstacle(reference: weakref.ref[Any]) -> str | None:
    if (world := reference()) is None or world is not dist.group.WORLD:
        return None
    for group in find(_c10d._world, "pg_map"):
        if not isinstance(group, type(world)) or group._others is not None:
            return f"it has a process group on {dist.get_backend_config(group)!r}"
    if _find_sharding():
        gc.collect()  # It may be garbage.
        if name := _find_sharding():
            return f"a {name} is laid out over its ranks"
    return None


def _find_sharding() -> str | None:
    """Looks through all objects, since those classes keep no list of theirs."""
    found = (getattr(sys.modules.get(module), name, None) for module, name in _SHARDING.items())
    classes = tuple(filter(None, found))
    frozen = gc.get_freeze_count() != 0
    gc.unfreeze()
    kinds = set(map(type, gc.get_objects()))
    if frozen:
        gc.freeze()
    return next((kind.__name__ for kind in kinds if issubclass(kind, classes)), None)
