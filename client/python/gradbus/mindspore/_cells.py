"""Gives the cells of a sharded model classes of their own, through which parameters are whole."""

import inspect
from collections.abc import Mapping
from typing import Any

from mindspore import ParameterTuple, nn

from gradbus.mindspore._chunks import layout_of
from gradbus.mindspore._on_demand import value_of, with_whole_parameters
from gradbus.mindspore._shards import Shard, shard_of

_MEMBERS = "_gradbus_members"


class _ParameterProperty(property):
    """Replaces a cell's parameter. The graph compiler reads `fget`, and Python calls `__get__`."""

    def __init__(self, shard: Shard) -> None:
        gather, chunk = shard.in_graph, shard.chunk

        def gathered(self: object) -> Any:
            return gather(chunk)  # type: ignore[misc]

        def replicated(self: object) -> Any:
            return chunk

        super().__init__(gathered if shard.layout.sharded else replicated)
        self._shard = shard

    def __get__(self, cell: object, owner: type | None = None) -> Any:
        if cell is None:
            return self
        shard = self._shard
        return value_of(shard) if shard.held is None else shard.held()[shard]


class _TupleProperty(property):
    """Likewise replaces a `ParameterTuple`, in which recurrent layers keep their weights."""

    def __init__(self, parameters: Any, shards: list[Shard]) -> None:
        self._parameters = parameters
        self._items = [_ParameterProperty(shard) for shard in shards]
        getters: Any = tuple(item.fget for item in self._items)

        def gathered(self: object) -> Any:
            return [getter(self) for getter in getters]

        super().__init__(gathered)

    def __get__(self, cell: object, owner: type | None = None) -> Any:
        if cell is None:
            return self
        values = tuple(item.__get__(cell) for item in self._items)
        return self._parameters if all(map(shard_of, values)) else values


def original_class(cell: object) -> Any:
    return type(cell).__base__ if _MEMBERS in vars(type(cell)) else type(cell)


def extend(cell: Any, members: Mapping[str, Any]) -> None:
    """Adds members to the cell's own class. The compiler sees no property that is inherited."""
    kind = original_class(cell)
    members = {**vars(type(cell)).get(_MEMBERS, {}), **members}
    cell.__class__ = type(kind.__name__, (kind,), {**members, _MEMBERS: members})


def resolve_super(stock: Any, parser: Any, named_class: Any, cell: Any) -> Any:
    """Has `super()` in a graph skip the added class, which the compiler takes for the method's."""
    proxy = stock(parser, named_class, cell)
    return super(original_class(cell), cell) if _MEMBERS in vars(proxy.__thisclass__) else proxy


def claim_parameters(root: Any, members: Mapping[str, Any]) -> list[Shard]:
    """Extends the cells that no nested unit has, also by `members`, and returns their shards."""
    shards: dict[Shard, None] = {}
    for _, cell in root.cells_and_names():
        if _MEMBERS in vars(type(cell)) or not any(map(shard_of, cell.get_parameters())):
            continue
        own = {name: shard for name, each in cell._params.items() if (shard := shard_of(each))}
        # A frozen, replicated parameter needs no copy, and a call may update it in place.
        used = {name: each for name, each in own.items() if each.layout.sharded or each.trainable}
        properties: dict[str, property] = {
            name: _ParameterProperty(shard) for name, shard in used.items()
        }
        for name, value in vars(cell).items():
            if isinstance(value, ParameterTuple) and any(map(layout_of, value)):
                properties[name] = _TupleProperty(value, list(filter(None, map(shard_of, value))))
        extend(cell, {**_wrapped_methods(type(cell)), **properties, **members})
        shards.update(dict.fromkeys(used.values()))
    return list(shards)


def _wrapped_methods(kind: type) -> dict[str, Any]:
    """Wraps `construct`, and the methods that the program's own classes have added."""
    names = {
        name
        for each in kind.__mro__
        if not each.__module__.startswith("mindspore.")
        for name in vars(each)
        if not hasattr(nn.Cell, name) and not name.endswith("__") and name != "bprop"
    }
    methods = {name: inspect.getattr_static(kind, name) for name in (*names, "construct")}
    return {
        name: with_whole_parameters(method)
        for name, method in methods.items()
        if inspect.isfunction(method)
    }
