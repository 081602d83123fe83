"""Prepares each new optimizer for chunks, or refuses it. See _patches.py."""

import weakref
from collections.abc import Iterable
from typing import Any

import mindspore as ms
from mindspore import ops

from gradbus._errors import UnsupportedError
from gradbus.mindspore._cells import extend
from gradbus.mindspore._chunks import layout_of
from gradbus.mindspore._gradients import note_parameters
from gradbus.mindspore._on_demand import original_of
from gradbus.mindspore._shards import Shard, python_operator, restart_accumulation, shard_of

# These update a parameter from its whole norm or as a whole matrix. They are known by name, since
# programs bring their own Muon.
_NOT_ELEMENTWISE = ("lamb", "lars", "muon", "thorgpu", "thorascend")

_sharded: "weakref.WeakSet[Any]" = weakref.WeakSet()


def init_optimizer(stock: Any, optimizer: Any, *arguments: Any, **options: Any) -> None:
    options = {name: _with_chunks(value) for name, value in options.items()}
    stock(optimizer, *_with_chunks(arguments), **options)
    parameters = optimizer.parameters
    _refuse_unless_elementwise(optimizer, parameters)
    note_parameters(optimizer, parameters)
    if any(map(layout_of, parameters)):
        _sharded.add(optimizer)
    shards = [shard for each in parameters if (shard := shard_of(each))]
    for shard in shards:
        shard.reduce_if_trainable()
    if any(shard.options.accumulates for shard in shards):
        _restart_after_each_step(optimizer, shards)


def init_lars(stock: Any, lars: Any, *arguments: Any, **options: Any) -> None:
    """LARS takes its parameters from the optimizer that it wraps."""
    stock(lars, *arguments, **options)
    pairs = zip(lars.parameters, lars.lars_flag, strict=True)
    _refuse_unless_elementwise(lars, [parameter for parameter, scaled in pairs if scaled])


def state_without_layout() -> set[int]:
    """Returns the ids of optimizers' tensors that count as whole, but could be chunks."""
    return {
        id(each)
        for optimizer in _sharded
        for each in optimizer.get_parameters()
        if each.ndim and not layout_of(each) and not shard_of(each)
    }


def _with_chunks(value: Any) -> Any:
    """Replaces the whole parameters that a cell's method has listed by their chunks."""
    if type(value) in (list, tuple):
        return type(value)(map(_with_chunks, value))
    if isinstance(value, dict) and "params" in value:  # A group, which the program may keep.
        value["params"] = _with_chunks(value["params"])
    original = original_of(value)
    return value if original is None else original


def _refuse_unless_elementwise(optimizer: object, parameters: Iterable[Any]) -> None:
    if not any(kind.__name__.lower() in _NOT_ELEMENTWISE for kind in type(optimizer).__mro__):
        return
    for parameter in filter(layout_of, parameters):
        raise UnsupportedError(
            f"{type(optimizer).__name__} needs whole parameters, but hsdp() has sharded "
            f"{parameter.name!r}; pass shard_size=1 to hsdp(), or set hsdp_shard_size = 1 on this "
            "optimizer's parameters before it"
        )


def _restart_after_each_step(optimizer: Any, shards: list[Shard]) -> None:
    """Has a step use the accumulated gradients up, since MindSpore has no call that zeroes any."""

    def restart(signal: Any) -> Any:
        restart_accumulation(shards)
        return signal

    operator = python_operator(restart, collective=True)
    operator.add_prim_attr("side_effect_io", True)  # Nothing reads its result.
    stock, signal = type(optimizer).construct, ms.Tensor([0], ms.int32)

    def construct(self: Any, *gradients: Any, **options: Any) -> Any:
        result = stock(self, *gradients, **options)
        operator(ops.depend(signal, gradients))
        return result

    extend(optimizer, {"construct": construct})
