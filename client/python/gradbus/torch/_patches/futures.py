"""Watches PyTorch's futures raise their errors, for which they have no hook."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gradbus.torch._patches.target import find, optional


@functools.cache
@optional("a failure that a future has raised is reported again when its group ends")
def watch_futures(note_error: Callable[[RuntimeError], None]) -> None:
    """From now on, calls `note_error` with each error that reading a future raises."""

    def noting_errors(read: Callable[[Any], object]) -> Callable[[Any], object]:
        def noting(future: Any) -> object:
            try:
                return read(future)
            except RuntimeError as error:
                note_error(error)
                raise

        return noting

    for name in ("wait", "value"):
        setattr(torch._C.Future, name, noting_errors(find(torch._C.Future, name)))
