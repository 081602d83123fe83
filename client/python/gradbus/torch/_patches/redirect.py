"""Puts the process groups of a script that was written for NCCL or Gloo on gradbus.

PyTorch has no hook for replacing its own backends, so this wraps the functions that take a
backend's name. It does so only if $GRADBUS_REDIRECT is 1, which `gradbus run` sets.

`get_backend()` still returns the name that the script asked for, because scripts and libraries
choose devices and code paths by it. `get_backend_config()` says what really runs.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._launcher import launcher_recovers
from gradbus.torch._patches.target import wrap

_BACKEND = "gradbus"
_UNDEFINED = "undefined"
# Asynchronous checkpoints run in a process of their own, whose default group is a side group.
_CHECKPOINT_PROCESS = "torch.distributed.checkpoint._async_process_executor"

# The name that the script has given to each group that was redirected.
_requested: weakref.WeakKeyDictionary[dist.ProcessGroup, str] = weakref.WeakKeyDictionary()


def redirect_if_asked() -> None:
    value = os.environ.get("GRADBUS_REDIRECT", "")
    if value not in ("", "0", "1"):
        raise InvalidArgumentError(f"GRADBUS_REDIRECT is {value!r}; set it to 1 or 0")
    if value != "1":
        return
    try:
        _redirect()
    except UnsupportedError as error:
        raise UnsupportedError(
            f'{error}, or set GRADBUS_REDIRECT=0 and pass "gradbus" as the backend'
        ) from None


@functools.cache
def _redirect() -> None:
    wrap(dist, "init_process_group", _init_process_group, "backend", "pg_options", "device_id")
    wrap(dist, "new_group", _new_group, "backend", "pg_options")
    wrap(dist, "split_group", _split_group, "parent_pg", "pg_options")
    wrap(dist, "get_backend", _get_backend, "group")


def _backends_in(name: str) -> set[str]:
    """Returns the backends of a name such as "nccl" or "cpu:gloo,cuda:nccl"."""
    return {part.rpartition(":")[2] for part in name.split(",")}


def _name_of(group: dist.ProcessGroup | None) -> str | None:
    """Returns the script's name for a redirected group's backend. None is the default group."""
    group = group or dist.group.WORLD
    return _requested.get(group) if isinstance(group, dist.ProcessGroup) else None


def _remember(group: object, name: str) -> None:
    if isinstance(group, dist.ProcessGroup):  # Other ranks' groups are not.
        # Programs may compare with `Backend.NCCL` by identity. Any other name becomes a new string,
        # which `_new_group` can tell from an equal one.
        _requested[group] = dist.Backend.NCCL if name == "nccl" else "".join(list(name))


def _default_name(device: torch.device | int | None) -> str:
    """Returns the backend that PyTorch takes for a device, or for this machine if it is None."""
    if not isinstance(device, torch.device):
        device = torch.accelerator.current_accelerator() or torch.device("cpu")
    return dist.Backend.default_device_backend_map.get(device.type, "")


@functools.cache
def _announce(name: str) -> None:
    replaced = "PyTorch's default backend" if name == _UNDEFINED else f'"{name}"'
    sys.stderr.write(
        f"gradbus: torch.distributed runs on gradbus in place of {replaced} "
        "(gradbus run --no-redirect or GRADBUS_REDIRECT=0 turns this off)\n"
    )


def _init_process_group(original: Callable[..., None], **arguments: Any) -> None:
    name, device = arguments.get("backend"), arguments.get("device_id")
    if name is None:
        name = _UNDEFINED if device is None else _default_name(device)
    name = dist.Backend(name)
    backends = {_default_name(device)} if name == _UNDEFINED else _backends_in(name)
    caller = sys._getframe(2).f_globals.get("__name__")
    if not backends <= {"gloo", "nccl"} or caller == _CHECKPOINT_PROCESS:
        original(**arguments)
        return
    original(**arguments | {"backend": _BACKEND, "pg_options": None})
    _remember(dist.group.WORLD, name)
    if dist.get_rank() == 0:
        _announce(name)


def _new_group(original: Callable[..., object], **arguments: Any) -> object:
    name = arguments.get("backend") or _name_of(None)
    if name is None:
        return original(**arguments)
    # A name that came from get_backend() asks for a group like that one, and not for Gloo.
    if any(name is each for each in _requested.values()):
        backend = _BACKEND
    else:
        name = dist.Backend(name)
        backends = _backends_in(name)
        # A group on Gloo could not take in a replacement.
        if launcher_recovers() and backends <= {"gloo", "nccl"}:
            backend = _BACKEND
        elif "nccl" in backends:
            backend = _BACKEND if len(backends) == 1 else name.replace("nccl", _BACKEND)
        else:
            return original(**arguments)
    group = original(**arguments | {"backend": backend, "pg_options": None})
    _remember(group, name)
    return group


def _split_group(original: Callable[..., object], **arguments: Any) -> object:
    name = _name_of(arguments.get("parent_pg"))
    if name is None:
        return original(**arguments)
    # This would select among the parent's backends, by names that the parent does not have.
    arguments.pop("backend", None)
    group = original(**arguments | {"pg_options": None})
    _remember(group, name)
    return group


def _get_backend(original: Callable[..., str], group: dist.ProcessGroup | None = None) -> str:
    backend = original(group)
    return _name_of(group) or backend
