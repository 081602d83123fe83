"""Watches PyTorch raise the errors of futures, for which it has no hook."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradbus.torch._patches.dynamo import hide_from_dynamo
from gradbus.torch._patches.target import find, optional

_Restore = Callable[[RuntimeError], RuntimeError]


@functools.cache
@optional("a future's failure is a plain RuntimeError, and is reported again when its group ends")
def watch_futures(restore: _Restore) -> None:
    """From now on, reading a future that has failed raises what `restore` makes of its error."""
    for name in ("wait", "value"):
        setattr(torch._C.Future, name, _restoring(find(torch._C.Future, name), restore))


@functools.cache
@optional("under DDP, backward() raises a plain RuntimeError for every failure")
def watch_backward(restore: _Restore) -> None:
    """Does the same for the backward pass, at whose end DDP reads its futures in C++."""
    name = "_engine_run_backward"
    setattr(torch.autograd, name, _restoring(find(torch.autograd, name), restore))


def _restoring(function: Callable[..., object], restore: _Restore) -> Callable[..., object]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> object:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if (restored := restore(error)) is error:
                raise
        try:
            raise restored
        finally:
            del restored  # Its traceback holds this frame.

    hide_from_dynamo([call])
    return call
