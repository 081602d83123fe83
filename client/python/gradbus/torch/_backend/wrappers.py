"""Runs an operation on tensors that stand for others, such as a subclass without storage.

A process group in Python bypasses PyTorch's dispatcher, where such a tensor would unwrap itself.
So this sends the call through the dispatcher, as Gloo's is, and catches it where it comes out with
plain tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gradbus.torch._backend.work import AllOf
from gradbus.torch._tensors import is_wrapper


class _Unwrapped(TorchDispatchMode):
    """Submits the operators of c10d that have only plain tensors. A wrapper may call several."""

    def __init__(self, submit: Callable[..., dist.Work], tensor_arguments: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._submit, self._tensor_arguments = submit, tensor_arguments
        self.works: list[dist.Work] = []

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func.namespace != "c10d":
            return func(*args, **(kwargs or {}))
        tensors = args[: self._tensor_arguments]
        if any(map(is_wrapper, tree_leaves(tensors))):
            return NotImplemented
        self.works.append(work := self._submit(*tensors))
        return work.boxed() if len(func._schema.returns) == 1 else (args[0], work.boxed())


def dispatch(
    group: dist.ProcessGroup, name: str, args: tuple[Any, ...], tensor_arguments: int
) -> dist.Work:
    """Calls a method of the group, whose first arguments hold wrappers."""
    method, rest = getattr(group, name), args[tensor_arguments:]
    without_backends: Any = dist.ProcessGroup(group.rank(), group.size())  # type: ignore[arg-type, call-arg]
    with _Unwrapped(lambda *tensors: method(*tensors, *rest), tensor_arguments) as mode:
        work: dist.Work = getattr(without_backends, name)(*args)
    if not mode.works:  # The wrapper has dealt with it in another way.
        return work
    return mode.works[0] if len(mode.works) == 1 else AllOf(mode.works)
