"""Makes DDP allocate its gradient buckets in gradbus memory, so that they are never staged.

DDP asks only a backend in C++ for buckets. Its reducer allocates them when it is built, and once
more when it has seen the order of the gradients. Those two calls run under a dispatch mode that
answers their `aten.empty`.
"""

import functools
import inspect
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from gradbus._recovery import reset_on_rejoin
from gradbus._state import startup
from gradbus.torch._backend.future_errors import restore_error
from gradbus.torch._patches.futures import watch_backward
from gradbus.torch._patches.target import find, optional
from gradbus.torch._tensors import empty

_BUCKET_PADDING = 1024


class _BucketAllocation(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.empty.memory_format:
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            on_host = str(kwargs.get("device")) == "cpu"
            if on_host and (dtype.is_floating_point or dtype.is_complex):
                count = math.prod(args[0])
                # Hooks pad a bucket in place: batched PowerSGD to a square, others to a multiple.
                return empty(count + 2 * math.isqrt(count) + _BUCKET_PADDING, dtype).resize_(
                    args[0]
                )
        return func(*args, **kwargs)


@optional("DDP's buckets are staged, and DDP does not recover after gradbus.rejoin()")
def patch_ddp(group_class: type) -> None:
    reducer_class = find(_distributed_c10d, "Reducer")
    build = find(reducer_class, "__init__", "process_group")
    rebuild, reset = find(reducer_class, "_rebuild_buckets"), find(reducer_class, "_reset_state")
    ours: weakref.WeakSet[object] = weakref.WeakSet()

    def forget_step(reducer: object) -> None:
        reset(reducer)  # After this it rebuilds its buckets once more.
        ours.add(reducer)

    @functools.wraps(build)
    def build_in_gradbus_memory(reducer: object, *args: object, **kwargs: object) -> None:
        if not any(isinstance(value, group_class) for value in (*args, *kwargs.values())):
            build(reducer, *args, **kwargs)
            return
        with _BucketAllocation():
            build(reducer, *args, **kwargs)
        ours.add(reducer)
        reset_on_rejoin(reducer, forget_step)
        watch_backward(restore_error)

    # DDP calls this before every forward pass, and it acts at most once.
    @functools.wraps(rebuild)
    def rebuild_in_gradbus_memory(reducer: object) -> Any:
        if reducer not in ours:
            return rebuild(reducer)
        with _BucketAllocation():
            rebuilt = rebuild(reducer)
        if rebuilt:
            ours.discard(reducer)
        return rebuilt

    reducer_class.__init__ = build_in_gradbus_memory
    reducer_class._rebuild_buckets = rebuild_in_gradbus_memory


@optional("a job under DDP restarts all its ranks after a loss")
def patch_initial_broadcast(group_class: type) -> None:
    """Has a replacement's DDP do without rank 0's values, since it takes the snapshot's."""
    build = find(DistributedDataParallel, "__init__", "process_group", "device_mesh", "init_sync")
    signature = inspect.signature(build)

    @functools.wraps(build)
    def build_unless_replacing(ddp: object, *args: object, **kwargs: object) -> None:
        if startup.current() is None:
            build(ddp, *args, **kwargs)
            return
        call = signature.bind(ddp, *args, **kwargs)
        mesh, group = call.arguments.get("device_mesh"), call.arguments.get("process_group")
        group = group or (dist.group.WORLD if mesh is None else mesh.get_group(0))
        if not isinstance(group, group_class):
            build(ddp, *args, **kwargs)
            return
        with startup.initial_broadcast(group.group, ddp) as wanted:  # type: ignore[attr-defined]
            if not wanted:
                call.arguments["init_sync"] = False
            build(*call.args, **call.kwargs)

    DistributedDataParallel.__init__ = build_unless_replacing  # type: ignore[method-assign, assignment]
