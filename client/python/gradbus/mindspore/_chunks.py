"""Tells which parameters are chunks, and converts between those and whole tensors.

Apart from a model's parameters, their clones and copies are chunks, such as an optimizer's state.
"""

from typing import Any

import mindspore as ms
import numpy as np

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.layout import Layout
from gradbus.mindspore._job import job, synchronize

_LAYOUT = "_gradbus_layout"


def layout_of(value: object) -> Layout | None:
    """Returns the layout of a chunk, and None for anything that is whole."""
    layout: Layout | None = getattr(value, "__dict__", {}).get(_LAYOUT)
    return layout


def set_layout(parameter: object, layout: Layout | None) -> None:
    if layout is not None and layout.sharded:
        vars(parameter)[_LAYOUT] = layout


def shard_size_of(parameter: object) -> int:
    layout = layout_of(parameter)
    return layout.shard_size if layout else 1


def gather(layout: Layout, chunk: Any) -> Any:
    """Returns the whole NumPy array of a chunk's."""
    whole = np.empty(layout.shape, chunk.dtype)
    job().gather([layout], [chunk], [whole])[0].wait()
    return whole


def whole_copy(parameter: Any) -> Any:
    """Returns a new parameter with the whole value. For a chunk, every rank must call it."""
    synchronize()
    layout, values = layout_of(parameter), parameter.asnumpy()
    whole = gather(layout, values) if layout else values
    return ms.Parameter(ms.Tensor(whole), parameter.name, parameter.requires_grad)


def own_rows(parameter: Any, value: Any) -> Any:
    """Returns what `parameter` takes of a value that is being loaded into it."""
    layout, given = layout_of(parameter), layout_of(value)
    if layout is None or not isinstance(value, ms.Tensor):
        return value
    if given and (given.shape, given.rows) == (layout.shape, layout.rows):
        return value
    if given or tuple(value.shape) != layout.shape:
        raise InvalidArgumentError(
            f"the value for {parameter.name!r} has the shape {tuple(value.shape)}, but hsdp() has "
            f"sharded a parameter of the shape {layout.shape}; load whole tensors, such as "
            "save_checkpoint writes"
        )
    rows = value.asnumpy()[layout.rows].copy()
    return ms.Parameter(ms.Tensor(rows, value.dtype), parameter.name)
