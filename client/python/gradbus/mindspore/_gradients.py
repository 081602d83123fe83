"""Tells which gradients are chunks, for the tools that see nothing but tensors.

MindSpore returns gradients as plain tensors in the order of their parameters, and a compiled graph
knows only their shapes. So shapes are all that there is to go by, and doubt is an error.
"""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from mindspore import ops

from gradbus._errors import UnsupportedError
from gradbus.mindspore._chunks import shard_size_of
from gradbus.mindspore._shards import shard_of

Shapes = tuple[tuple[int, ...], ...]


class _ParameterList(NamedTuple):
    shapes: Shapes
    shard_sizes: tuple[int, ...]
    accumulates: bool

    @property
    def has_chunks(self) -> bool:
        return max(self.shard_sizes, default=1) > 1


_lists: "weakref.WeakKeyDictionary[Any, _ParameterList]" = weakref.WeakKeyDictionary()


def note_parameters(owner: object, parameters: Iterable[Any]) -> None:
    """Notes the parameters of a cell or an optimizer, whose gradients may come as one tuple."""
    parameters = list(parameters)
    _lists[owner] = _ParameterList(
        tuple(tuple(each.shape) for each in parameters),
        tuple(map(shard_size_of, parameters)),
        any((shard := shard_of(each)) and shard.options.accumulates for each in parameters),
    )


def shapes_of(tensors: Any) -> Any:
    shapes = ()
    for tensor in tensors:
        shapes += (tensor.shape,)  # type: ignore[assignment]
    return shapes


def _shard_sizes(shapes: Shapes, tool: str) -> tuple[int, ...]:
    """Returns the shard size of each tensor, or nothing if none of them is a chunk."""
    known = list(_lists.values())
    answers = {each.shard_sizes for each in known if each.shapes == shapes}
    if len(answers) == 1:
        (sizes,) = answers
        return sizes if max(sizes, default=1) > 1 else ()
    sharded = [each for each in known if each.has_chunks]
    by_shape: dict[tuple[int, ...], set[int]] = {}
    for each in sharded:
        for shape, size in zip(each.shapes, each.shard_sizes, strict=True):
            by_shape.setdefault(shape, set()).add(size)
    choices = [by_shape.get(shape, set()) for shape in shapes]
    if not all(choices):
        if not any(Counter(each.shapes) <= Counter(shapes) for each in sharded):
            return ()
    elif all(each == {1} for each in choices):
        return ()
    # A single tensor's shape may be a coincidence.
    elif not answers and len(shapes) > 1 and all(len(each) == 1 for each in choices):
        return tuple(min(each) for each in choices)
    raise _doubt(tool)


def _refuse_chunk(shape: tuple[int, ...], tool: str) -> bool:
    if _shard_sizes((shape,), tool):
        raise _doubt(tool)
    return False


def _may_be_gradients(shapes: Shapes) -> bool:
    """Returns whether any tensor may be a chunk of a gradient, or an accumulated gradient."""
    known = list(_lists.values())
    if exact := [each for each in known if each.shapes == shapes]:
        return any(each.has_chunks or each.accumulates for each in exact)
    given = set(shapes)
    return any(
        shape in given and (size > 1 or each.accumulates)
        for each in known
        for shape, size in zip(each.shapes, each.shard_sizes, strict=True)
    )


def _doubt(tool: str) -> UnsupportedError:
    return UnsupportedError(
        f"{tool} cannot tell whether it was given chunks of gradients, which hsdp() has sharded. "
        "Pass all of an optimizer's gradients at once to ops.clip_by_norm or "
        "ops.clip_by_global_norm, or scale them by gradbus.mindspore.Norms. For a tensor that "
        "merely has a chunk's shape, add a dimension first."
    )


# A graph's compiler calls these in Python. Their answers change with each hsdp().
shard_sizes, refuse_chunk, may_be_gradients = (
    ops.constexpr(function, reuse_result=False, check=False)
    for function in (_shard_sizes, _refuse_chunk, _may_be_gradients)
)
