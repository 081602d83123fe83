"""Reduces the gradients of whole parameters, in buckets, into the gradients of their chunks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from gradbus._errors import UnsupportedError
from gradbus._fence import Fence
from gradbus._hsdp.layout import batches
from gradbus._hsdp.options import Options
from gradbus.torch._hsdp.eager import eager
from gradbus.torch._hsdp.memory import rows_of, shared_zeros
from gradbus.torch._hsdp.meshes import as_dtensor
from gradbus.torch._hsdp.shards import GRAD, Shard
from gradbus.torch._hsdp.weights import Weights
from gradbus.torch._tensors import stream_of


def _identity(gradient: Tensor | None) -> tuple[int, int]:
    return id(gradient), 0 if gradient is None else gradient._version


def has_hooks(shard: Shard) -> bool:
    return bool(shard.parameter._backward_hooks or shard.parameter._post_accumulate_grad_hooks)


@dataclass(eq=False)
class Bucket:
    """Parameters whose gradients go in one operation."""

    shards: list[Shard]
    fence: Fence | None = None  # The last operation that delivered gradients.

    def measuring_fence(self) -> Fence | None:
        """Returns the operation whose statistics describe the gradients, if that is certain.

        A version misses many writes, so it is certain only until someone reads `.grad`. Autograd
        alone gets past that property, and it does raise the version.
        """
        unseen = all(s.unseen == _identity(GRAD.__get__(s.parameter)) for s in self.shards)
        return self.fence if unseen else None


@dataclass
class Reduction:
    """An operation that was submitted. `chunks` is None if it only accumulates."""

    bucket: Bucket
    fence: Fence
    chunks: list[Tensor] | None
    accumulates: bool
    device: torch.device

    def deliver(self, used: Sequence[int]) -> None:
        """Adds to the gradients as autograd would. `used` says whether any rank had each one."""
        assert self.chunks is not None
        self.bucket.fence = self.fence
        for shard, chunk, anyone in zip(self.bucket.shards, self.chunks, used, strict=True):
            shard.discard_accumulated()
            parameter, before = shard.parameter, GRAD.__get__(shard.parameter)
            exact = before is None and not has_hooks(shard)
            if anyone:
                gradient: Tensor = as_dtensor(chunk, shard.spec)
                for hook in tuple((parameter._backward_hooks or {}).values()):
                    if (changed := hook(gradient)) is not None:
                        gradient = changed
                GRAD.__set__(parameter, gradient if before is None else before.add_(gradient))
                for hook in tuple((parameter._post_accumulate_grad_hooks or {}).values()):
                    hook(parameter)
            shard.unseen = _identity(GRAD.__get__(parameter)) if exact else None


class Gradients:
    """Submits one unit's buckets, always in the same order, so that every rank does."""

    def __init__(self, weights: Weights, options: Options, on_gradient: Callable[[], None]) -> None:
        self.buckets: list[Bucket] = []
        self.unsynced = False  # The accumulators hold something that was never delivered.
        self._weights = weights
        self._options = options
        self._on_gradient = on_gradient
        self._trainable: list[Shard] = []
        self._next = 0

    def follow_requires_grad(self) -> None:
        """Rebuilds the buckets if parameters were frozen, unfrozen or cast since the last step."""
        self._weights.prepare()
        trainable = [s for s in reversed(self._weights.shards) if s.parameter.requires_grad]
        if any("_in_backward_optimizers" in vars(shard.parameter) for shard in trainable):
            raise UnsupportedError(
                "under hsdp(), the optimizers of _apply_optimizer_in_backward() would never step; "
                "step them in a hook of register_post_accumulate_grad_hook()"
            )
        new = [shard for shard in trainable if not shard.hooked]
        if trainable == self._trainable and not new:
            return
        self._trainable = trainable
        for shard in self._weights.shards:
            _whole(shard).requires_grad_(shard.parameter.requires_grad)
            if not shard.parameter.requires_grad:
                shard.discard_accumulated()
        report = eager(lambda _: self._on_gradient())
        for shard in new:
            shard.hooked = True
            _whole(shard).register_post_accumulate_grad_hook(report)
        if self._options.accumulates:
            kinds = [shard.layout.accumulator(self._options) for shard in new]
            zeros = shared_zeros(
                [(shape, getattr(torch, dtype.name)) for shape, dtype in kinds],
                self._weights.device,
            )
            for shard, accumulator in zip(new, zeros, strict=True):
                shard.accumulator = accumulator
        layouts = [shard.layout for shard in trainable]
        self.buckets = [
            Bucket([trainable[index] for index in batch])
            for batch in batches(layouts, self._options.bucket_bytes)
        ]

    def submit_ready(self, *, sync: bool) -> list[Reduction]:
        submitted = []
        while self._next < len(self.buckets):
            bucket = self.buckets[self._next]
            if any(_whole(shard).grad is None for shard in reversed(bucket.shards)):
                break
            self._next += 1
            submitted.append(self._submit(bucket, sync=sync))
        return submitted

    def submit_rest(self, *, sync: bool) -> list[Reduction]:
        """Submits the remaining buckets, and those with a new gradient. A missing one is zeros."""
        due = [
            bucket
            for index, bucket in enumerate(self.buckets)
            if index >= self._next or any(_whole(s).grad is not None for s in bucket.shards)
        ]
        self._next = 0
        return [self._submit(bucket, sync=sync) for bucket in due]

    def abandon(self) -> None:
        """Forgets the whole gradients of a backward pass that raised."""
        self._next = 0
        for shard in self._weights.shards:
            shard.used &= shard.pending
            if shard.whole is not None:
                shard.whole.grad = None

    def zero(self) -> None:
        self.abandon()
        self.unsynced = False
        for shard in self._weights.shards:
            GRAD.__set__(shard.parameter, None)
            shard.discard_accumulated()
            shard.unseen = None

    def _submit(self, bucket: Bucket, *, sync: bool) -> Reduction:
        options, device = self._options, self._weights.device
        sync = sync or not options.accumulates
        self.unsynced = not sync
        gradients, chunks, accumulators = [], [], []
        for shard in bucket.shards:
            gradients.append(gradient := self._take_gradient(shard))
            if shard.accumulator is not None:
                accumulators.append(shard.accumulator.zero_() if shard.stale else shard.accumulator)
                shard.pending, shard.stale = True, False
            if sync:
                in_place = not shard.layout.sharded and gradient.dtype == shard.chunk.dtype
                chunks.append(
                    gradient if in_place else shard.chunk.new_empty(shard.layout.chunk_shape)
                )
        if self._weights.compute_dtype and options.reduce_dtype is None:
            options = replace(options, reduce_dtype=bucket.shards[0].layout.dtype)
        fence = self._weights.job.reduce(
            options,
            [shard.layout for shard in bucket.shards],
            rows_of(gradients),
            rows_of(accumulators),
            rows_of(chunks) if sync else None,
            stream_of(device),
        )
        return Reduction(bucket, fence, chunks if sync else None, options.accumulates, device)

    def _take_gradient(self, shard: Shard) -> Tensor:
        whole = _whole(shard)
        gradient, whole.grad = GRAD.__get__(whole), None
        if gradient is None:
            return shard.chunk.new_zeros(shard.layout.shape, dtype=whole.dtype)
        shard.used = True
        with torch.no_grad():
            if isinstance(gradient, DTensor) and shard.inner:  # It may be a partial sum.
                gradient = gradient.redistribute(placements=shard.inner.placements).to_local()
                gradient = getattr(gradient, "wait", gradient.detach)()
            taken: Tensor = gradient.detach().to_dense().contiguous()
        return taken


def _whole(shard: Shard) -> Tensor:
    assert shard.whole is not None
    return shard.whole
