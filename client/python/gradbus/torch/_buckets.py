"""Has DDP allocate its gradient buckets in gradbus memory, so that they are never staged.

DDP's reducer allocates them when it is built, and once more when it has seen the order of the
gradients. PyTorch has no hook for that, so those two calls run under a dispatch mode that answers
their `aten.empty`. Reducers of other backends are left alone.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _distributed_c10d
from torch.utils._python_dispatch import TorchDispatchMode

from gradbus._recovery import reset_on_rejoin
from gradbus.torch._backend.process_group import ProcessGroup
from gradbus.torch._tensors import empty

_PADDING = 1024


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
                return empty(count + 2 * math.isqrt(count) + _PADDING, dtype).resize_(args[0])
        return func(*args, **kwargs)


def allocate_buckets_in_gradbus_memory() -> None:
    reducer_class: Any = _distributed_c10d.Reducer
    build, rebuild = reducer_class.__init__, reducer_class._rebuild_buckets
    ours: weakref.WeakSet[object] = weakref.WeakSet()

    def forget_step(reducer: Any) -> None:
        reducer._reset_state()  # After this it rebuilds its buckets once more.
        ours.add(reducer)

    @functools.wraps(build)
    def build_in_gradbus_memory(reducer: object, *args: object, **kwargs: object) -> None:
        if not any(isinstance(value, ProcessGroup) for value in (*args, *kwargs.values())):
            build(reducer, *args, **kwargs)
            return
        with _BucketAllocation():
            build(reducer, *args, **kwargs)
        ours.add(reducer)
        reset_on_rejoin(reducer, forget_step)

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
