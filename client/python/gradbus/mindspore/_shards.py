"""Gathers one MindSpore parameter, and reduces its gradient.

MindSpore differentiates with respect to the chunk. Each use of the whole parameter stashes its
gradient and passes zeros on. The chunk's hook then runs once, and submits their sum.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from gradbus._hsdp.job import allocate_buffers
from gradbus._hsdp.layout import Layout
from gradbus._hsdp.options import Options
from gradbus._views import view_of_bytes
from gradbus.mindspore._chunks import gather, set_layout
from gradbus.mindspore._job import job, synchronize

_SHARD = "_gradbus_shard"
_accumulating: "weakref.WeakSet[Shard]" = weakref.WeakSet()


def python_operator(
    function: Any, shape: tuple[int, ...] | None = None, *, collective: bool
) -> Any:
    """Makes an operator whose result has its first operand's type, and by default its shape."""
    operator = ops.Custom(
        function,
        lambda first, *_: first if shape is None else shape,
        lambda first, *_: first,
        "pyfunc",
    )
    # The runtime runs other operators as their inputs arrive, which differs from rank to rank. And
    # the compiler merges equal ones that it takes to be pure.
    operator.add_prim_attr("is_comm_op" if collective else "side_effect_hidden", True)
    return operator


class _Gather(nn.Cell):  # type: ignore[misc]
    """One use of a sharded parameter in a compiled graph."""

    def __init__(self, shard: "Shard", *, regathers: bool) -> None:
        super().__init__()
        self.gather = python_operator(
            lambda chunk: gather(shard.layout, chunk), shard.layout.shape, collective=True
        )
        self.stash_gradient = python_operator(
            shard.stash_gradient, shard.layout.chunk_shape, collective=False
        )
        if regathers:
            self.gather.recompute()

    def construct(self, chunk: Any) -> Any:
        return self.gather(chunk)

    def bprop(self, chunk: Any, whole: Any, gradient: Any) -> Any:
        return (self.stash_gradient(gradient),)


class Shard:
    """Manages `chunk`, a parameter that holds this rank's rows already."""

    def __init__(self, owner: Any, options: Options, layout: Layout, chunk: Any) -> None:
        self.owner = owner
        self.options = options
        self.layout = layout
        self.chunk = chunk
        self.trainable = False
        self.gatherers: list[Any] = []  # The units that gather it: several if it is tied.
        # In PyNative mode, while a unit holds it: gives that unit's whole parameters.
        self.held: Callable[[], dict[Shard, Any]] | None = None
        self.in_graph = _Gather(self, regathers=options.level == 3) if layout.sharded else None
        self._stashed: Any = None
        self._delivered = False  # Whether the last backward pass has synced.
        self.pending = False  # The accumulator holds part of a gradient.
        self._memory = memoryview(bytearray())
        self._accumulators: list[Any] = []
        vars(chunk)[_SHARD] = self
        set_layout(chunk, layout)
        self.reduce_if_trainable()

    def reduce_if_trainable(self) -> None:
        """Hooks the gradient. MindSpore allows that only once a parameter is not frozen."""
        if self.trainable or not self.chunk.requires_grad:
            return
        self.trainable = True
        if self.options.accumulates:
            shape, dtype = self.layout.accumulator(self.options)
            (self._memory,) = allocate_buffers([int(np.prod(shape)) * dtype.size])
            self._accumulators = [view_of_bytes(self._memory, dtype, shape)]
            _accumulating.add(self)
        reduce = python_operator(self._reduce, self.layout.chunk_shape, collective=True)

        def hook(gradient: Any) -> Any:
            return reduce(gradient)

        self.chunk.register_hook(hook)

    def stash_gradient(self, gradient: Any) -> Any:
        self._stashed = gradient.copy() if self._stashed is None else self._stashed + gradient
        return np.zeros(self.layout.chunk_shape, gradient.dtype)

    def zero(self) -> None:
        self._stashed = None
        self._zero_accumulator()

    def _zero_accumulator(self) -> None:
        self._delivered = self.pending = False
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
        sync = self.owner.syncs or not self.options.accumulates
        job().reduce(
            self.options, [self.layout], [whole], self._accumulators, [chunk] if sync else None
        ).wait()
        self._delivered, self.pending = sync, not sync
        return chunk


def shard_of(parameter: object) -> Shard | None:
    shard: Shard | None = getattr(parameter, "__dict__", {}).get(_SHARD)
    return shard


def restart_accumulation(shards: Iterable[Shard] = _accumulating) -> None:
    """Zeroes the accumulators whose sums the program has received."""
    for shard in list(shards):
        if shard._delivered:
            shard._zero_accumulator()


class _FullParameters(ms._Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, shards: list[Shard], wholes: list[Any], *chunks: Any) -> Any:
        context.shards = shards
        return tuple(wholes)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        zeros = [
            ms.Tensor(shard.stash_gradient(gradient.asnumpy()))
            for shard, gradient in zip(context.shards, gradients, strict=True)
        ]
        return None, None, *zeros


def link(shards: list[Shard], wholes: list[Any]) -> Any:
    """Links whole parameters to their chunks in PyNative mode. All get a gradient if any does."""
    # Given the parameter itself, MindSpore would expect a gradient of its first shape.
    chunks = [shard.chunk.view(shard.chunk.shape) for shard in shards]
    return _FullParameters.apply(shards, wholes, *chunks)


class WriteBack:
    """Passes on to the chunk what a call changes in place in a whole parameter."""

    def __init__(self, shard: Shard, whole: Any) -> None:
        self._shard, self.whole = shard, whole
        self._before = self._own_rows().tobytes()
        self._required_grad = shard.chunk.requires_grad

    def finish(self) -> None:
        synchronize()
        if (rows := self._own_rows()).tobytes() != self._before:
            self._shard.chunk.set_data(ms.Tensor(rows.copy()))
        if isinstance(self.whole, ms.Parameter) and self.whole.requires_grad != self._required_grad:
            self._shard.chunk.requires_grad = self.whole.requires_grad

    def _own_rows(self) -> Any:
        return self.whole.asnumpy()[self._shard.layout.rows]
