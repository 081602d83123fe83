"""Gathers one MindSpore parameter, and reduces its gradient.

MindSpore differentiates with respect to the chunk. Each use of the whole parameter stashes its
gradient and passes zeros on. The chunk's hook then runs once, and submits their sum.
"""

from collections.abc import Callable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from gradbus._hsdp.job import Job, allocate_buffers
from gradbus._hsdp.layout import Layout
from gradbus._hsdp.options import Options
from gradbus._views import view_of_bytes


def _python_operator(function: Any, shape: tuple[int, ...], *, collective: bool) -> Any:
    operator = ops.Custom(function, lambda _: shape, lambda dtype: dtype, "pyfunc")
    # The runtime runs other operators as their inputs arrive, which differs from rank to rank. And
    # the compiler merges equal ones that it takes to be pure.
    operator.add_prim_attr("is_comm_op" if collective else "side_effect_hidden", True)
    return operator


class _Gather(nn.Cell):  # type: ignore[misc]
    """One use of a sharded parameter in a compiled graph."""

    def __init__(self, shard: "Shard", *, regathers: bool) -> None:
        super().__init__()
        self.gather = _python_operator(shard.gather, shard.layout.shape, collective=True)
        self.stash_gradient = _python_operator(
            shard.stash_gradient, shard.layout.chunk_shape, collective=False
        )
        if regathers:
            self.gather.recompute()

    def construct(self, chunk: Any) -> Any:
        return self.gather(chunk)

    def bprop(self, chunk: Any, whole: Any, gradient: Any) -> Any:
        return (self.stash_gradient(gradient),)


class Shard:
    def __init__(
        self, owner: Any, job: Job, options: Options, layout: Layout, chunk: Any, values: Any
    ) -> None:
        self.owner = owner
        self.layout = layout
        self.chunk = chunk
        # In PyNative mode, while a unit holds it: gives that unit's whole parameters.
        self.held: Callable[[], dict[Shard, Any]] | None = None
        self._job = job
        self._options = options
        self._stashed: Any = None
        self._memory = memoryview(bytearray())
        self._accumulators = []
        chunk.assign_value(ms.Tensor(values[layout.rows].copy() if layout.sharded else values))
        self.in_graph = _Gather(self, regathers=options.level == 3) if layout.sharded else None
        if not chunk.requires_grad:
            return
        if options.accumulates:
            shape, dtype = layout.accumulator(options)
            (self._memory,) = allocate_buffers([int(np.prod(shape)) * dtype.size])
            self._accumulators = [view_of_bytes(self._memory, dtype, shape)]
        reduce = _python_operator(self._reduce, layout.chunk_shape, collective=True)

        def hook(gradient: Any) -> Any:
            return reduce(gradient)

        chunk.register_hook(hook)

    def gather(self, chunk: Any) -> Any:
        whole = np.empty(self.layout.shape, chunk.dtype)
        self._job.gather([self.layout], [chunk], [whole])[0].wait()
        return whole

    def stash_gradient(self, gradient: Any) -> Any:
        self._stashed = gradient.copy() if self._stashed is None else self._stashed + gradient
        return np.zeros(self.layout.chunk_shape, gradient.dtype)

    def zero(self) -> None:
        self._stashed = None
        np.frombuffer(self._memory, np.uint8).fill(0)

    def _reduce(self, direct: Any) -> Any:
        """Reduces the stashed gradient plus `direct`, the chunk's own, as from a weight penalty."""
        whole, self._stashed = self._stashed, None
        if whole is None:
            whole = np.zeros(self.layout.shape, direct.dtype)
        chunk = np.zeros(self.layout.chunk_shape, direct.dtype)
        if not self.layout.sharded:
            whole = np.asarray(whole + direct)
        elif direct.shape == chunk.shape:  # For an unused one it is zeros, of the first shape.
            # Each rank of the shard group would have had it, had the parameter been whole.
            whole[self.layout.rows] += direct * self.layout.shard_size
        sync = self.owner.syncs or not self._options.accumulates
        self._job.reduce(
            self._options, [self.layout], [whole], self._accumulators, [chunk] if sync else None
        ).wait()
        return chunk
