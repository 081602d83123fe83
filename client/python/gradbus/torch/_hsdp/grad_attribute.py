"""Reads and writes a sharded parameter's `.grad`, so that every way of doing so is right."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from gradbus._errors import InvalidArgumentError
from gradbus.torch._hsdp.shards import GRAD, Shard, shard_of

_DESCRIBING = {
    *("device", "dim", "dtype", "grad_fn", "is_complex", "is_cuda", "is_floating_point"),
    *("is_sparse", "layout", "ndim", "numel", "requires_grad", "shape", "size"),
}
_ALIASING = {"data", "detach", "detach_", "requires_grad_"}
_ZEROING_WITH_ZERO = {"fill_", "mul_", "__imul__"}


class AccumulatingGradient(Tensor):
    """The `.grad` of a parameter whose gradient is still spread over the ranks' accumulators.

    It can be zeroed but not read. `zero_grad()` would pass over None, and leave the accumulator.
    """

    shard: Shard

    def __repr__(self) -> str:  # type: ignore[override]
        return f"AccumulatingGradient({self.shard.layout.name!r})"

    def __deepcopy__(self, memo: object) -> None:
        """A parameter's copy has no gradient."""

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        own = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, cls))
        if name in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        if name in _ALIASING:
            return own
        if name == "zeros_like":
            return torch.zeros_like(own.shard.parameter, **kwargs or {})
        if name == "_foreach_zero_":
            for gradient in args[0]:
                gradient.zero_()
            return None
        by_zero = len(args) == 2 and isinstance(args[1], (int, float)) and args[1] == 0
        if name == "zero_" or (name in _ZEROING_WITH_ZERO and by_zero):
            own.shard.parameter.grad = torch.zeros_like(own.shard.parameter)
            return own
        raise InvalidArgumentError(
            f"hsdp(): the gradient of {own.shard.layout.name!r} is still being accumulated, so "
            f"{name}() cannot read it; call set_requires_grad_sync(True) before the last backward "
            "pass"
        )


def get_grad(tensor: DTensor) -> Tensor | None:
    if (shard := shard_of(tensor)) is not None and tensor is shard.parameter:
        shard.owner.schedule.synchronize()
        shard.unseen = None
        if shard.pending:
            memory = shard.chunk.new_empty(()).expand(tensor.shape)
            stand_in = memory.as_subclass(AccumulatingGradient)
            stand_in.shard = shard
            return stand_in
    gradient: Tensor | None = GRAD.__get__(tensor)
    return gradient


def set_grad(tensor: DTensor, gradient: Tensor | None = None) -> None:
    if (shard := shard_of(tensor)) is not None and tensor is shard.parameter:
        if isinstance(gradient, AccumulatingGradient) and gradient.shard is shard:
            return
        shard.owner.schedule.synchronize()
        shard.discard_accumulated()
        shard.unseen = None
        if type(gradient) is Tensor and gradient.shape == tensor.shape:
            gradient = shard.chunk_of(gradient)
    GRAD.__set__(tensor, gradient)
