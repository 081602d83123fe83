"""Splits nested containers into buffers and a skeleton, and joins them again."""

import collections
import copy
import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from gradbus._snapshots import Buffer
from gradbus._state.arrays import Kind, Target, bytes_of, kind_of
from gradbus._views import view_of

_ATOMS = frozenset((int, float, bool, str, bytes, type(None)))


@dataclass(slots=True)
class Stored:
    """Stands for an array in a skeleton."""

    name: str
    kind: Kind
    layout: Any
    replicated: bool


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, (dict, collections.UserDict)):
        return value.items()
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return enumerate(value)
    return None


def map_tree(function: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    """Returns containers like those of `value`, with `function(leaf, path)` for each leaf."""
    if (children := _children(value)) is None:
        return function(value, path)
    mapped = {
        key: child if type(child) in _ATOMS else map_tree(function, child, f"{path}/{key}")
        for key, child in children
    }
    if type(value) is dict:
        return mapped
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(mapped.values())
    twin = copy.copy(value)
    for key, child in mapped.items():
        twin[key] = child
    return twin


def copy_tree(value: Any) -> Any:
    """Copies deeply, but of an array only its elements, and not all the storage that it views."""
    return map_tree(_copy_leaf, value)


def _copy_leaf(leaf: Any, _path: str) -> Any:
    if kind := kind_of(leaf):
        return kind.copy(leaf)
    try:
        return copy.deepcopy(leaf)
    except (TypeError, RuntimeError):  # Such as an open file.
        return leaf


def leaves_of(value: Any) -> list[Any]:
    if (children := _children(value)) is None:
        return [value]
    return [leaf for _, child in children for leaf in leaves_of(child)]


def fingerprint(value: Any) -> bytes:
    """Identifies a tree's numbers and text, and its arrays in host memory."""
    digest = hashlib.sha256()
    for leaf in leaves_of(value):
        if type(leaf) in _ATOMS:
            digest.update(repr(leaf).encode())
        elif (kind := kind_of(leaf)) and (source := kind.source(leaf)):
            view = view_of(source.memory)
            digest.update(b"" if view.on_gpu else bytes_of(view))
    return digest.digest()


class Writer:
    """Collects the buffers of one snapshot. An array that occurs twice is stored once.

    With `replicate`, ranks that hold the same array share one copy of it.
    """

    def __init__(self, *, replicate: bool = False) -> None:
        self._replicate = replicate
        self.buffers: list[Buffer] = []
        self._stored: dict[Hashable, tuple[Stored, object]] = {}  # The array keeps its id.
        self._names: set[str] = set()

    def store(
        self, value: Any, path: str, *, replicas: str | None = None, background: bool = False
    ) -> Any:
        """Returns the skeleton of a tree. `replicas` names ranks that hold the same tree."""
        return map_tree(lambda leaf, at: self._store(leaf, at, replicas, background), value, path)

    def arrays(self) -> list[tuple[Stored, object]]:
        """Returns what it has stored so far."""
        return list(self._stored.values())

    def _store(self, value: Any, name: str, replicas: str | None, background: bool) -> Any:
        if (kind := kind_of(value)) is None or (source := kind.source(value)) is None:
            return value
        if source.identity not in self._stored:
            if replicas := (source.replicas or replicas) if self._replicate else None:
                name = f"{name} of {replicas}"
            while name in self._names:  # The keys 1 and "1" give one path.
                name += "'"
            self._names.add(name)
            self.buffers.append(Buffer(name, source.memory, bool(replicas), background))
            self._stored[source.identity] = Stored(name, kind, source.layout, bool(replicas)), value
        return self._stored[source.identity][0]


class Reader:
    """Restores trees: `prepare` each, have the snapshot fill `buffers`, and then `build` each."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._targets: dict[str, Target] = {}
        self._built: dict[str, Any] = {}
        self._taken: dict[int, object] = {}

    def prepare(self, skeleton: Any, live: Any = None) -> None:
        """Chooses the memory of each array. It reuses the one at the same place in `live`."""
        if isinstance(skeleton, Stored):
            if skeleton.name not in self._targets:
                target = skeleton.kind.target(
                    skeleton.layout, None if id(live) in self._taken else live
                )
                self._targets[skeleton.name], self._taken[id(live)] = target, live
                self.buffers.append(Buffer(skeleton.name, target.memory, skeleton.replicated))
        elif (children := _children(skeleton)) is not None:
            present = dict(_children(live) or ())
            for key, child in children:
                self.prepare(child, present.get(key))

    def build(self, skeleton: Any) -> Any:
        return map_tree(self._build, skeleton)

    def _build(self, leaf: Any, _path: str) -> Any:
        if not isinstance(leaf, Stored):
            return leaf
        if leaf.name not in self._built:
            self._built[leaf.name] = self._targets[leaf.name].finish()
        return self._built[leaf.name]
