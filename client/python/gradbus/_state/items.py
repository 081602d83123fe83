"""Saves and loads each kind of object that a program can name as its state."""

import collections
import importlib
import types
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from gradbus._errors import InvalidArgumentError
from gradbus._state.arrays import is_instance, kind_of, size_of
from gradbus._state.generators import Generator, generator_of
from gradbus._state.trees import Reader, Writer, leaves_of, map_tree
from gradbus._views import view_of


class Item(ABC):
    """One part of the state."""

    @abstractmethod
    def save(self, writer: Writer, name: str) -> Any:
        """Returns its skeleton."""

    def prepare(self, reader: Reader, skeleton: Any) -> None:
        reader.prepare(skeleton)

    @abstractmethod
    def load(self, saved: Any) -> None:
        """Takes what the reader has built of its skeleton."""

    def is_of(self, value: object) -> bool:
        """Whether it stands for this object with a `state_dict`."""
        return False

    def whole(self, limit: float) -> Any:
        """Returns what `load` takes with no reader, or None if its arrays exceed `limit` bytes."""
        return None


class StatefulItem(Item):
    """An object with `state_dict` and `load_state_dict`."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def save(self, writer: Writer, name: str) -> Any:
        return writer.store(self._value.state_dict(), name)

    def load(self, saved: Any) -> None:
        self._value.load_state_dict(saved)

    def is_of(self, value: object) -> bool:
        return value is self._value

    def whole(self, limit: float) -> Any:
        saved, writer = self._value.state_dict(), Writer()
        writer.store(saved, "")
        size = sum(size_of(view_of(buffer.array)) for buffer in writer.buffers)
        return saved if size <= limit else None


class GradScalerItem(StatefulItem):
    def load(self, saved: Any) -> None:
        super().load(saved)
        # It would otherwise take the repeated step for a second one before its update().
        getattr(self._value, "_per_optimizer_states", {}).clear()


class ContainerItem(Item):
    """A dictionary or a list. Its arrays keep their identity if they are mutable."""

    def __init__(self, value: dict[Any, Any] | list[Any]) -> None:
        self._value = value

    def save(self, writer: Writer, name: str) -> Any:
        return writer.store(self._value, name)

    def prepare(self, reader: Reader, skeleton: Any) -> None:
        reader.prepare(skeleton, self._value)

    def load(self, saved: Any) -> None:
        _refill(self._value, saved)

    def whole(self, limit: float) -> Any:
        return map_tree(lambda leaf, _: _Unchanged if kind_of(leaf) else leaf, self._value)


class _Unchanged:
    """Stands for an array that stays as it is."""


def _refill(container: Any, saved: Any) -> None:
    """Gives a container the saved contents."""
    is_list = isinstance(container, list)
    before = dict(enumerate(container)) if is_list else dict(container)
    pairs = enumerate(saved) if is_list else saved.items()
    contents = {key: _restored(before.get(key), value) for key, value in pairs}
    container.clear()
    if is_list:
        container.extend(contents.values())
    else:
        for key, value in contents.items():
            container[key] = value


def _restored(live: Any, saved: Any) -> Any:
    """Returns the saved value. It keeps a mutable object, which the program may hold elsewhere."""
    if saved is _Unchanged or any(leaf is _Unchanged for leaf in _tuple_leaves(saved)):
        return live
    if type(live) is not type(saved) or live is saved:
        return saved
    if isinstance(live, (dict, list)):
        _refill(live, saved)
    elif isinstance(live, (set, collections.deque)):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(saved)
    elif (target := generator_of(live)) and (source := generator_of(saved)):
        target.set(source.get())
    elif _is_mutable_record(live):
        _refill(vars(live), vars(saved))
    else:
        return saved
    return live


def _tuple_leaves(value: Any) -> list[Any]:
    return leaves_of(value) if isinstance(value, tuple) else []


def _is_mutable_record(value: Any) -> bool:
    """Whether its `__dict__` is all of its state. What has a hash of its own must not change."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    return (
        hasattr(value, "__dict__")
        and kind.__basicsize__ == _Unchanged.__basicsize__  # It has no slots and no native fields.
        and kind.__hash__ in (None, object.__hash__)
        and (kind.__reduce__, kind.__reduce_ex__) == (object.__reduce__, object.__reduce_ex__)
        and not hasattr(value, "__setstate__")
        and not kind_of(value)
    )


class ArraysItem(Item):
    """Mutable arrays, which are restored in place."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._arrays = list(arrays)

    def save(self, writer: Writer, name: str) -> Any:
        return writer.store(self._arrays, name)

    def prepare(self, reader: Reader, skeleton: Any) -> None:
        reader.prepare(skeleton, self._arrays)

    def load(self, saved: Any) -> None:
        for array, restored in zip(self._arrays, saved, strict=True):
            if restored is not array:
                array[...] = restored


class GeneratorItem(Item):
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    def save(self, writer: Writer, name: str) -> Any:
        return self._generator.get()

    def load(self, saved: Any) -> None:
        self._generator.set(saved)

    def whole(self, limit: float) -> Any:
        return self._generator.get()


def accumulation_error() -> InvalidArgumentError:
    return InvalidArgumentError(
        "State: a step has ended while a sharded model is accumulating gradients, which no "
        "snapshot can hold; run all the backward passes of one update within one step"
    )


def is_stateful(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def flattened(named: Mapping[str, object]) -> dict[str, object]:
    """Replaces each container of models, optimizers and the like by its members."""
    found: dict[str, object] = {}
    for name, value in named.items():
        members: Any = dict(enumerate(value)) if isinstance(value, (list, tuple)) else value
        if isinstance(members, dict) and any(map(_has_own_state, leaves_of(members))):
            found |= flattened({f"{name}[{key!r}]": each for key, each in members.items()})
        elif value is not None:
            found[name] = value
    return found


def is_model_or_optimizer(value: object) -> bool:
    """Whether it is one of PyTorch's. Those are saved together, since they share tensors."""
    return is_instance(value, "torch.nn", "Module") or is_instance(
        value, "torch.optim", "Optimizer"
    )


def _has_own_state(value: object) -> bool:
    return is_stateful(value) or is_instance(value, "mindspore.nn", "Cell")


def item_of(name: str, value: Any) -> Item:
    if generator := generator_of(value):
        return GeneratorItem(generator)
    if is_instance(value, "mindspore.nn", "Cell"):
        item: Item = importlib.import_module("gradbus.mindspore._state").CellItem(value)
        return item
    if is_instance(value, "torch.amp", "GradScaler"):
        return GradScalerItem(value)
    if is_stateful(value):
        return StatefulItem(value)
    if isinstance(value, (dict, list)):
        return ContainerItem(value)
    if kind_of(value) and not is_instance(value, "jax", "Array"):
        return ArraysItem([value])
    raise InvalidArgumentError(
        f"State: {name} is of type {type(value).__name__}, which cannot be restored in place; "
        "keep it in "
        "a dictionary of plain values and name that, or give it state_dict() and load_state_dict()"
    )
