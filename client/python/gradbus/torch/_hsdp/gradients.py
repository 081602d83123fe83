"""Reduces the gradients of whole parameters, in buckets, into the gradients of their chunks."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradbus._fence import Fence
from gradbus._hsdp.layout import batches
from gradbus._hsdp.options import Options
from gradbus.torch._hsdp.shards import Shard, Weights, rows_of, shared_zeros
from gradbus.torch._tensors import stream_of


@dataclass(eq=False)
class Bucket:
    """Parameters whose gradients go in one operation."""

    shards: list[Shard]
    _fence: Fence | None = None  # The last operation that delivered gradients.
    _delivered: Sequence[tuple[weakref.ref[Tensor], int] | None] = ()  # Each gradient and version.

    def note_delivery(self, fence: Fence | None) -> None:
        """Records the gradients' versions. `fence` is None unless they are exactly its result."""
        self._fence = fence
        self._delivered = [
            None if grad is None else (weakref.ref(grad), grad._version)
            for grad in (shard.chunk.grad for shard in self.shards)
        ]

    def measuring_fence(self) -> Fence | None:
        """Returns the operation whose statistics still describe the gradients, if any does."""
        for shard, delivered in zip(self.shards, self._delivered, strict=False):
            grad = shard.chunk.grad
            if grad is None or delivered is None:
                unchanged = grad is None and delivered is None
            else:
                unchanged = grad is delivered[0]() and grad._version == delivered[1]
            if not unchanged:
                return None
        return self._fence


@dataclass
class Reduction:
    """An operation that was submitted. `chunks` is None if it only accumulates."""

    bucket: Bucket
    fence: Fence
    chunks: list[Tensor] | None
    accumulates: bool
    device: torch.device

    def deliver(self, used: Sequence[int]) -> None:
        """Sets the chunks' gradients. `used` says for each parameter whether any rank had one."""
        assert self.chunks is not None
        exact = True
        for shard, chunk, anyone in zip(self.bucket.shards, self.chunks, used, strict=True):
            if self.accumulates or shard.chunk.grad is None:
                shard.chunk.grad = chunk if anyone else None
            else:  # As autograd would.
                shard.chunk.grad += chunk
                exact = False
        self.bucket.note_delivery(self.fence if exact else None)


class Gradients:
    """Submits one unit's buckets, always in the same order, so that every rank does."""

    def __init__(self, weights: Weights, options: Options, on_gradient: Callable[[], None]) -> None:
        self.buckets: list[Bucket] = []
        self.unsynced = False  # The accumulators hold something that was never delivered.
        self._weights = weights
        self._options = options
        self._on_gradient = on_gradient
        self._trainable: list[Shard] = []
        self._hooked: set[Shard] = set()
        self._next = 0

    def follow_requires_grad(self) -> None:
        """Rebuilds the buckets if parameters were frozen or unfrozen since the last step."""
        trainable = [shard for shard in reversed(self._weights.shards) if shard.chunk.requires_grad]
        if trainable == self._trainable:
            return
        self._trainable = trainable
        for shard in self._weights.shards:
            shard.whole.requires_grad_(shard.chunk.requires_grad)
        new = [shard for shard in trainable if shard not in self._hooked]
        self._hooked.update(new)
        for shard in new:
            shard.whole.register_post_accumulate_grad_hook(lambda _: self._on_gradient())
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
            if any(shard.whole.grad is None for shard in reversed(bucket.shards)):
                break
            self._next += 1
            submitted.append(self._submit(bucket, sync=sync))
        return submitted

    def submit_rest(self, *, sync: bool) -> list[Reduction]:
        """Submits the remaining buckets, and those with a new gradient. A missing one is zeros."""
        due = [
            bucket
            for index, bucket in enumerate(self.buckets)
            if index >= self._next or any(shard.whole.grad is not None for shard in bucket.shards)
        ]
        self._next = 0
        return [self._submit(bucket, sync=sync) for bucket in due]

    def abandon(self) -> None:
        self._next = 0
        for shard in self._weights.shards:
            shard.whole.grad = None

    def zero(self) -> None:
        self.abandon()
        self.unsynced = False
        for shard in self._weights.shards:
            shard.chunk.grad, shard.used = None, False
            if shard.accumulator is not None:
                shard.accumulator.zero_()

    def _submit(self, bucket: Bucket, *, sync: bool) -> Reduction:
        accumulates, device = self._options.accumulates, self._weights.device
        sync = sync or not accumulates
        self.unsynced = not sync
        gradients, chunks = [], []
        for shard in bucket.shards:
            gradient, shard.whole.grad = shard.whole.grad, None
            shard.used |= gradient is not None
            if gradient is None:
                gradient = shard.chunk.new_zeros(shard.layout.shape)
            gradients.append(gradient.detach().to_dense().contiguous())
            if sync:
                sharded = shard.layout.sharded
                chunks.append(
                    shard.chunk.new_empty(shard.layout.chunk_shape) if sharded else gradients[-1]
                )
        fence = self._weights.job.reduce(
            self._options,
            [shard.layout for shard in bucket.shards],
            rows_of(gradients),
            rows_of(
                [shard.accumulator for shard in bucket.shards if shard.accumulator is not None]
            ),
            rows_of(chunks) if sync else None,
            stream_of(device),
        )
        return Reduction(bucket, fence, chunks if sync else None, accumulates, device)
