"""Makes parameters whole in a cell's methods, where no unit's call holds them already.

Each use gathers anew, as in a compiled graph, since a method may also train the model.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import mindspore as ms

from gradbus.mindspore._chunks import gather
from gradbus.mindspore._job import records_gradients, synchronize
from gradbus.mindspore._shards import Shard, WriteBack, link

_ORIGINAL = "_gradbus_original"


class _Calls(threading.local):
    def __init__(self) -> None:
        # For each running method, the whole parameters that it was the first to use.
        self.stack: list[dict[Shard, WriteBack]] = []


_calls = _Calls()


def with_whole_parameters(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method. The graph compiler unwraps it again."""
    if inspect.isgeneratorfunction(method):
        return _wrap_generator(method)

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        _calls.stack.append({})
        try:
            return method(*arguments, **options)
        finally:
            for use in _calls.stack.pop().values():
                use.finish()

    # MindSpore reads these before it calls a cell's own bprop.
    for name in ("__defaults__", "__kwdefaults__"):
        setattr(call, name, getattr(method, name, None))
    return call


def value_of(shard: Shard) -> Any:
    """Returns the whole parameter if a wrapped method is running, and otherwise the chunk."""
    if not _calls.stack or not shard.layout.sharded:
        return shard.chunk
    chunk = shard.chunk
    uses = next((each for each in _calls.stack if shard in each), _calls.stack[-1])
    earlier = uses.pop(shard, None)
    if earlier:
        earlier.finish()
    synchronize()
    values = ms.Tensor(gather(shard.layout, chunk.asnumpy()))
    if records_gradients() and chunk.requires_grad:
        return link([shard], [values])[0]
    if earlier:  # The method may still hold it, and change it.
        whole = earlier.whole
        whole.assign_value(values)
    else:
        whole = ms.Parameter(values, chunk.name, chunk.requires_grad)
        vars(whole)[_ORIGINAL] = chunk
    uses[shard] = WriteBack(shard, whole)
    return whole


def original_of(value: object) -> Any:
    """Returns the chunk that a method has gathered `value` from, or None."""
    return getattr(value, "__dict__", {}).get(_ORIGINAL)


def _wrap_generator(method: Callable[..., Any]) -> Callable[..., Any]:
    advance, end = with_whole_parameters(next), object()

    @functools.wraps(method)
    def generate(*arguments: Any, **options: Any) -> Iterator[Any]:
        items = method(*arguments, **options)
        while (item := advance(items, end)) is not end:
            yield item

    return generate
