"""The kinds of arrays that a snapshot stores as buffers. Everything else is pickled."""

import array
import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from gradbus import _C
from gradbus._dtypes import ITEM_SIZES
from gradbus._errors import InvalidArgumentError
from gradbus._views import view_of


class Source(NamedTuple):
    """An array on its way into a snapshot."""

    memory: Any  # Contiguous.
    layout: Any  # What `Kind.target` needs to know. It can be pickled.
    identity: Hashable  # Equal for arrays that are the same elements.
    replicas: str | None = None  # Names the ranks that hold the same values, if there are others.


class Target(NamedTuple):
    """Where an array is restored to."""

    memory: Any  # Contiguous.
    finish: Callable[[], Any]  # Returns the array, once `memory` is filled.


class Kind(ABC):
    """The arrays of one library."""

    @abstractmethod
    def source(self, value: Any) -> Source | None:
        """Describes an array, or returns None if this one is to be pickled."""

    @abstractmethod
    def target(self, layout: Any, live: Any) -> Target:
        """Restores into `live` if that is a mutable array of this layout, or into a new one."""

    def copy(self, value: Any) -> Any:
        """Returns an array that later writes to `value` do not reach."""
        return value


def size_of(view: _C.View) -> int:
    return view.count * ITEM_SIZES[view.dtype]


def bytes_of(view: _C.View) -> memoryview:
    """Returns the memory of a contiguous view on the host. The view must outlive the result."""
    return memoryview(_C.Memory(view.address, size_of(view)) if view.count else b"")


def _as_bytes(values: Any) -> Any:
    return values.reshape(-1).view("uint8")


class NumPyArrays(Kind):
    def source(self, value: Any) -> Source | None:
        if value.dtype.hasobject or not value.dtype.itemsize:
            return None
        dense = sys.modules["numpy"].asarray(value, order="C")
        return Source(_as_bytes(dense), (value.shape, value.dtype), id(value))

    def target(self, layout: Any, live: Any) -> Target:
        numpy = importlib.import_module("numpy")
        fits = type(live) is numpy.ndarray and (live.shape, live.dtype) == layout
        if not fits or not live.flags.writeable:
            live = numpy.empty(*layout)
        dense = numpy.asarray(live, order="C")

        def finish() -> Any:
            if dense is not live:
                live[...] = dense
            return live

        return Target(_as_bytes(dense), finish)

    def copy(self, value: Any) -> Any:
        return value.copy(order="K")


class JaxArrays(Kind):
    def source(self, value: Any) -> Source | None:
        if sys.modules["jax"].dtypes.issubdtype(value.dtype, sys.modules["jax"].dtypes.prng_key):
            return None
        if value.weak_type:  # Only pickling keeps that.
            return None
        dense = sys.modules["numpy"].asarray(value, order="C")
        return Source(_as_bytes(dense), (dense.shape, dense.dtype), id(value))

    def target(self, layout: Any, live: Any) -> Target:
        jax, dense = importlib.import_module("jax"), sys.modules["numpy"].empty(*layout)
        placed = isinstance(live, jax.Array) and live.shape == dense.shape and live.committed
        sharding = live.sharding if placed else None
        return Target(_as_bytes(dense), lambda: jax.device_put(dense, sharding))


class MindSporeTensors(Kind):
    def source(self, value: Any) -> Source | None:
        values = value.asnumpy()
        dense = sys.modules["numpy"].asarray(values, order="C")
        return Source(_as_bytes(dense), (dense.shape, dense.dtype), id(value))

    def target(self, layout: Any, live: Any) -> Target:
        mindspore, dense = importlib.import_module("mindspore"), sys.modules["numpy"].empty(*layout)

        def finish() -> Any:
            tensor = mindspore.Tensor(dense)
            if not isinstance(live, mindspore.Parameter):
                return tensor
            live.copy_(tensor)
            return live

        return Target(_as_bytes(dense), finish)

    def copy(self, value: Any) -> Any:
        return value.copy()


class PlainBuffers(Kind):
    """Any other array that gradbus takes, on the host or a GPU. It cannot make new ones."""

    def source(self, value: Any) -> Source | None:
        view = view_of(value)
        if not view.contiguous:
            raise InvalidArgumentError(
                f"State: a {type(value).__name__} is not contiguous; name a contiguous array"
            )
        return Source(view, (view.dtype, view.count), id(value))

    def target(self, layout: Any, live: Any) -> Target:
        source = self.source(live) if isinstance(kind_of(live), PlainBuffers) else None
        if source is None or source.layout != layout:
            raise InvalidArgumentError(
                f"State: an array of {layout[1]} elements must be restored in place, but there is "
                "none like it; allocate it before the first step, and keep it"
            )
        return Target(source.memory, lambda: live)


_kinds: dict[type, Kind | None] = {}


def kind_of(value: object) -> Kind | None:
    if type(value) not in _kinds:
        _kinds[type(value)] = _find_kind(value)
    return _kinds[type(value)]


def is_instance(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, for a class of a library that the program may not have imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _find_kind(value: object) -> Kind | None:
    if is_instance(value, "torch", "Tensor"):
        kind: Kind = importlib.import_module("gradbus.torch._state.tensors").TorchTensors()
        return kind
    if is_instance(value, "numpy", "ndarray"):
        return NumPyArrays() if type(value) is sys.modules["numpy"].ndarray else None
    if is_instance(value, "jax", "Array"):
        return JaxArrays()
    if is_instance(value, "mindspore", "Tensor"):
        return MindSporeTensors()
    if isinstance(value, (array.array, bytearray, memoryview)) or hasattr(value, "__dlpack__"):
        return PlainBuffers()
    return None
