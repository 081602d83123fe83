"""The changes that gradbus makes to PyTorch, apart from the one in `_backend/future_errors.py`.

`patch_pytorch` runs when `gradbus.torch` is imported, and `patch_fsdp` at the first collective that
FSDP2 could have made. Models on other backends behave as before.
"""

import functools
import math
import sys
import weakref
from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from gradbus._client import connect
from gradbus._confirmation import confirm, once_recovery_is_enabled
from gradbus._native import lib
from gradbus._recovery import reset_on_rejoin
from gradbus.torch._tensors import empty

_BUCKET_PADDING = 1024
_FSDP_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
# Below this size, staging a buffer costs less than taking it from the pool.
_MIN_POOLED_BYTES = 64 << 10


def patch_pytorch(backend: str, group_class: type) -> None:
    _patch_ddp_buckets(group_class)
    watch_allocator()
    # A program that has enabled recovery must never step on a failed reduction.
    once_recovery_is_enabled(lambda: register_optimizer_step_pre_hook(lambda *_: confirm()))
    # Newer versions' flight recorder needs a backend in C++, and the daemon has one of its own.
    vars(dist.distributed_c10d).get("_FR_SELF_RECORDING_BACKENDS", set()).add(backend)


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


def _patch_ddp_buckets(group_class: type) -> None:
    """Makes DDP allocate its gradient buckets in gradbus memory, so that they are never staged.

    DDP's reducer allocates them when it is built, and once more when it has seen the order of the
    gradients. Those two calls run under a dispatch mode that answers their `aten.empty`.
    """
    reducer_class: Any = _distributed_c10d.Reducer
    build, rebuild = reducer_class.__init__, reducer_class._rebuild_buckets
    ours: weakref.WeakSet[object] = weakref.WeakSet()

    def forget_step(reducer: Any) -> None:
        reducer._reset_state()  # After this it rebuilds its buckets once more.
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


def patch_fsdp() -> None:
    """Patches FSDP2 for CPU tensors, but only once the script has imported it, which is slow."""
    if _FSDP_MODULE in sys.modules:
        _patch_fsdp_once()


@functools.cache
def _patch_fsdp_once() -> None:
    module = vars(sys.modules[_FSDP_MODULE])
    if "DefaultAllocMixin" in module:
        _patch_fsdp_buffers(module["DefaultAllocMixin"])
    if "DefaultAllGather" in module:
        _patch_fsdp_gather(module["DefaultAllGather"])


def _patch_fsdp_gather(gather: Any) -> None:
    """Makes FSDP2's prefetch asynchronous on the CPU, which has no streams to overlap it with."""
    original = gather.__call__

    def call(
        self: object,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> Any:
        if output_tensor.is_cpu and not torch.compiler.is_compiling():
            async_op |= group.name() == "gradbus"
        return original(self, output_tensor, input_tensor, group, async_op)

    gather.__call__ = call


def _patch_fsdp_buffers(allocator: Any) -> None:
    """Makes FSDP2 take its CPU buffers from gradbus memory, so that they are not staged."""
    original = allocator.allocate

    def allocate(
        self: object, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> Any:
        if device.type == "cpu" and not torch.compiler.is_compiling():
            nbytes = math.prod(size) * dtype.itemsize
            if nbytes >= _MIN_POOLED_BYTES and "gradbus" in dist.get_backend():
                memory = connect()._allocate(nbytes, lib.gradbus_alloc_pooled)
                return torch.frombuffer(memory, dtype=dtype).resize_(size)
        return original(self, size, dtype=dtype, device=device)

    allocator.allocate = allocate


def watch_allocator() -> None:
    """Hooks the CUDA caching allocator, so that its memory is not staged. It starts no CUDA.

    If it fails the memory is staged, which the first collective says.
    """
    if torch.version.cuda is None:
        return
    blocks = []
    if torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native":
        # Other pools may have allocators of their own, whose frees would go unseen.
        blocks = [
            segment["address"]
            for segment in torch.cuda.memory_snapshot()
            if tuple(segment["segment_pool_id"]) == (0, 0)
        ]
    lib.gradbus_watch_allocator(b"libc10_cuda.so", (c_void_p * len(blocks))(*blocks), len(blocks))
