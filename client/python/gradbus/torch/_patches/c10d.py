"""Gives a process group that is written in Python what c10d keeps for its own backends.

Newer versions of PyTorch call the group's own methods for all three of the functions that this
wraps, and are then left alone.
"""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from types import CodeType
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from gradbus.torch._patches.target import find, optional, wrap

_c10d: Any = distributed_c10d
_CREATOR = "_new_process_group_helper"
_RECORDER = "_maybe_attach_flight_recorder"


def patch_c10d(group_class: type) -> None:
    if not hasattr(dist, "set_timeout"):
        with optional("only a group's own set_timeout() changes its timeout"):
            replacement = functools.partial(_set_timeout, group_class)
            wrap(_c10d, "_set_pg_timeout", replacement, "timeout", "group")
    with optional("monitored_barrier() may refuse gradbus"):
        if "GLOO" in _code_of("monitored_barrier").co_names:
            replacement = functools.partial(_monitored_barrier, group_class)
            wrap(_c10d, "monitored_barrier", replacement, "group", "timeout", "wait_all_ranks")
    with optional("split_group() may refuse gradbus"):
        if not splits_any_backend():
            replacement = functools.partial(_split_group, group_class)
            wrap(_c10d, "split_group", replacement, "parent_pg", "split_ranks", "timeout")
    # Newer versions' flight recorder needs a backend in C++, and the daemon has one of its own.
    if hasattr(_c10d, _RECORDER):
        wrap(_c10d, _RECORDER, functools.partial(_attach_flight_recorder, group_class), "pg")


@functools.cache
def splits_any_backend() -> bool:
    """Whether c10d splits groups without a GPU, and never takes a group that splits for NCCL's."""
    needs_gpu = "No device associated" in str(_code_of("split_group").co_consts)
    return not needs_gpu and "requested_backend" in _code_of("_get_split_source").co_varnames


def requested_backends() -> dict[str, str]:
    """Returns each device's backend in the group that c10d is creating. No creator is told."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == _CREATOR and frame.f_globals is vars(_c10d):
            config = frame.f_locals.get("backend_config")
            return dict(find(config, "get_device_backend_map")())
    return {}


def create_unlisted_group(
    backends: dict[str, str], store: object, name: str, rank: int, size: int, timeout: timedelta
) -> dist.ProcessGroup:
    """Creates a group of PyTorch's own backends, which c10d then neither counts nor destroys."""
    create = find(_c10d, _CREATOR, "backend", "store", "group_name", "timeout")
    config = ",".join(f"{device}:{backend}" for device, backend in backends.items())
    group: dist.ProcessGroup = create(size, rank, [], config, store, name, timeout=timeout)[0]
    for table in ("pg_map", "pg_names", "pg_backend_config", "pg_to_tag"):
        find(_c10d._world, table).pop(group, None)
    for groups in find(_c10d._world, "tags_to_pg").values():
        groups[:] = [each for each in groups if each is not group]
    find(_c10d, "_unregister_process_group")(name)
    return group


def _code_of(name: str) -> CodeType:
    code: CodeType = find(inspect.unwrap(find(_c10d, name)), "__code__")
    return code


def _attach_flight_recorder(
    group_class: type, original: Callable[..., None], **arguments: Any
) -> None:
    if not isinstance(arguments["pg"], group_class):
        original(**arguments)


def _set_timeout(
    group_class: type, original: Callable[..., None], timeout: timedelta, group: Any = None
) -> None:
    chosen: Any = dist.group.WORLD if group is None else group
    if isinstance(chosen, group_class):
        chosen.set_timeout(timeout)  # type: ignore[attr-defined]
    else:
        original(timeout, group)


def _monitored_barrier(
    group_class: type, original: Callable[..., None], group: Any = None, **arguments: Any
) -> None:
    chosen: Any = dist.group.WORLD if group is None else group
    if isinstance(chosen, group_class):
        chosen.monitored_barrier(**arguments)  # type: ignore[attr-defined]
    else:
        original(group, **arguments)


def _split_group(group_class: type, original: Callable[..., Any], **arguments: Any) -> Any:
    parent: Any = arguments.get("parent_pg") or dist.group.WORLD
    if not isinstance(parent, group_class):
        return original(**arguments)
    return _split(parent, **{key: arguments[key] for key in arguments.keys() - {"parent_pg"}})


def _split(
    parent: Any,
    split_ranks: list[list[int]] | None = None,
    timeout: timedelta | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    """Splits a group by its own method, and lists the new one as c10d lists its groups."""
    listed = [rank for ranks in split_ranks or () for rank in ranks]
    if not split_ranks or not all(split_ranks) or len(set(listed)) < len(listed):
        raise ValueError(
            f"split_ranks is {split_ranks}; pass lists that are not empty, with each rank only once"
        )
    world = _c10d._world
    name, config = world.pg_map[parent][0], world.pg_backend_config[parent]
    devices = None
    if backend is not None:
        name, chosen = dist.Backend(backend), dist.BackendConfig(dist.Backend(backend))
        pairs = chosen.get_device_backend_map().items()
        devices = [device for device, each in pairs if f"{device}:{each}" in config.split(",")]
        if not devices:
            raise ValueError(f"the backend is {backend!r}, but the parent group has {config!r}")
        config = str(chosen)
    ranks = sorted(next((each for each in split_ranks if parent.rank() in each), split_ranks[0]))
    group = parent.split_group(ranks, timeout, pg_options, None, group_desc, devices)
    if group is None:
        return None
    group.bound_device_id = parent.bound_device_id
    global_ranks = [dist.get_global_rank(parent, rank) for rank in ranks]
    tag = f"ptd:{group.group_name}"
    world.pg_map[group] = name, group.get_group_store()
    world.pg_names[group] = group.group_name
    world.pg_backend_config[group] = config
    world.pg_group_ranks[group] = {each: rank for rank, each in enumerate(global_ranks)}
    world.pg_to_tag[group] = tag
    world.tags_to_pg.setdefault(tag, []).append(group)
    find(_c10d, "_register_process_group")(group.group_name, group)
    return group
