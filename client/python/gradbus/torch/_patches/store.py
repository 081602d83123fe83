"""Lets `init_process_group` work in a rank that `gradbus run` has replaced, rank 0 too.

PyTorch's ranks meet at a store in rank 0, which dies with it, and whose keys describe the processes
that first met there. Groups on gradbus need no store under `gradbus run`. So rank 0 serves one
without waiting for the others, and they connect only if something else uses it. Where that would
mix processes of different starts, all ranks start again with an empty store.
"""

import functools
import importlib
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from gradbus._launcher import (
    is_replaceable,
    is_replacement,
    is_restarted,
    launcher_recovers,
    recovery_mode,
    restart_all_ranks,
)
from gradbus.torch._patches.target import wrap

_REPLACED_KEY = "gradbus/rank 0 was replaced"
# How long the children of a rank 0 that was killed may keep its port.
_PORT_SECONDS = 10.0
_METHODS = (
    *("add", "append", "check", "compare_set", "delete_key", "get"),
    *("multi_get", "multi_set", "num_keys", "set", "wait"),
)


class _LazyStore(Store):
    """Passes its calls on to rank 0's store, to which it connects at the first."""

    def __init__(self, connect: Callable[[], Store]) -> None:
        super().__init__()
        self._connect = connect
        self._store: Store | None = None
        _stores.append(self)

    def clone(self) -> Any:
        return self._connected().clone()  # type: ignore[attr-defined]

    def has_extended_api(self) -> bool:
        return True

    def _connected(self) -> Store:
        if self._store is None:
            if is_replacement():
                restart_all_ranks("a replaced rank needs PyTorch's store, as a group on Gloo does")
            store = self._connect()
            if store.check([_REPLACED_KEY]):
                restart_all_ranks("PyTorch's store was lost with rank 0")
            self._store = store
        return self._store


def _forward(name: str) -> Callable[..., Any]:
    def call(self: _LazyStore, *args: Any, **keywords: Any) -> Any:
        store = self._connected()
        try:
            return getattr(store, name)(*args, **keywords)
        except dist.DistNetworkError:
            if recovery_mode() == "replace":
                restart_all_ranks("PyTorch's store was lost with rank 0")
            raise

    return call


for _name in _METHODS:
    setattr(_LazyStore, _name, _forward(_name))

_stores: list[Store] = []  # c10d does not keep a store's Python object alive.


def patch_store() -> None:
    if launcher_recovers():
        module = importlib.import_module("torch.distributed.rendezvous")
        wrap(module, "_create_c10d_store", _create, "hostname", "port", "rank", "world_size")


def _create(original: Callable[..., Store], **arguments: Any) -> Store:
    if not is_replaceable(arguments["rank"], arguments["world_size"]):
        return original(**arguments)
    hostname, port, timeout = arguments["hostname"], arguments["port"], arguments["timeout"]
    if arguments["rank"] == 0:
        _stores.append(_serve(hostname, port, timeout))
    return _LazyStore(functools.partial(TCPStore, hostname, port, timeout=timeout))


def _serve(hostname: str, port: int, timeout: timedelta) -> Store:
    deadline = time.monotonic() + (_PORT_SECONDS if is_restarted() else 0)
    while True:
        try:
            server = TCPStore(
                hostname, port, None, True, timeout, wait_for_workers=False, multi_tenant=True
            )
        except dist.DistNetworkError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.01)
        else:
            if is_replacement():
                server.set(_REPLACED_KEY, "1")
            return server
