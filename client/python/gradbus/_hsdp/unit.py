"""The methods that `hsdp()` gives a module, whatever the framework."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.options import checked_flag, invalid_argument
from gradbus._recovery import check_before_shrinking, reset_on_rejoin

_ATTRIBUTE = "_gradbus_unit"
_METHODS = (
    "prefetch",
    "set_backward_prefetch_cells",
    "set_forward_prefetch_cells",
    "set_requires_grad_sync",
    "shard",
    "unshard",
    "zero_grads",
)


def unit_of(module: object) -> Any:
    return getattr(module, "__dict__", {}).get(_ATTRIBUTE)


def tensors_in(value: Any, tensor: type, module: type, seen: set[int]) -> Iterator[Any]:
    """Yields the instances of `tensor` in a forward pass's output, without entering a `module`."""
    if isinstance(value, tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, (module, type)):
        seen.add(id(value))
        if isinstance(value, Mapping):
            parts: Iterable[Any] = value.values()
        elif isinstance(value, (list, tuple)):
            parts = value
        else:  # A dataclass, or any other object.
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())]
            parts = [getattr(value, name, None) for name in dict.fromkeys(names)]
        for part in parts:
            yield from tensors_in(part, tensor, module, seen)


def has_own_attribute(module: object, name: str) -> bool:
    """Whether it has one that is not a nested unit's, which wrappers such as PEFT's pass on."""
    return hasattr(module, name) and not isinstance(
        getattr(getattr(module, name), "__self__", None), Unit
    )


def check_unmanaged(module: object, base: type) -> None:
    """Raises if `hsdp()` was applied already, or would hide an attribute that `base` lacks."""
    kind = type(module).__name__
    if unit_of(module) is not None:
        raise InvalidArgumentError(f"hsdp() was already applied to this {kind}; apply it once")
    for name in _METHODS:
        if has_own_attribute(module, name) and not hasattr(base, name):
            raise InvalidArgumentError(
                f"this {kind} has an attribute {name!r}, which hsdp() would hide; rename it"
            )


class Unit(ABC):
    """One module that `hsdp()` was applied to."""

    def __init__(self, module: object) -> None:
        self.syncs = False  # Without accumulation every step syncs, whatever this says.
        self.forward_prefetch: list[Any] = []
        self.backward_prefetch: list[Any] = []
        vars(module).update({_ATTRIBUTE: self}, **{name: getattr(self, name) for name in _METHODS})
        reset_on_rejoin(self, type(self)._forget_step)
        check_before_shrinking(self, lambda: "hsdp() has sharded a model over its ranks")

    def set_requires_grad_sync(self, requires_grad_sync: bool) -> None:
        """With accumulation, says whether the next backward passes deliver gradients."""
        checked_flag("requires_grad_sync", requires_grad_sync)
        for unit in self._with_nested():
            unit.syncs = requires_grad_sync

    def zero_grads(self) -> None:
        """Clears gradients and accumulators, here and in nested modules."""
        for unit in self._with_nested():
            unit._zero_own_grads()

    def set_forward_prefetch_cells(self, cells: list[Any]) -> None:
        """Names the modules that start to gather when this module's forward pass begins."""
        self.forward_prefetch = self._units(cells)

    def set_backward_prefetch_cells(self, cells: list[Any]) -> None:
        """Names the modules that start to gather when this module's backward pass begins."""
        self.backward_prefetch = self._units(cells)

    @abstractmethod
    def prefetch(self) -> None:
        """Starts to gather this module's own parameters, and does not wait."""

    @abstractmethod
    def unshard(self) -> None:
        """Makes this module's own parameters whole, to be read, until `shard` or forward."""

    @abstractmethod
    def shard(self) -> None:
        """Undoes `unshard` and `prefetch`."""

    @abstractmethod
    def _modules(self) -> Iterable[object]:
        """Returns this module and all within it."""

    @abstractmethod
    def _zero_own_grads(self) -> None: ...

    @abstractmethod
    def _forget_step(self) -> None:
        """Drops the whole parameters without waiting, since their gathers may have failed."""

    def _with_nested(self) -> list["Unit"]:
        return [unit for unit in map(unit_of, self._modules()) if unit is not None]

    @staticmethod
    def _units(cells: Any) -> list[Any]:
        if not isinstance(cells, Iterable) or isinstance(cells, str):
            raise invalid_argument("cells", type(cells), "a list of modules")
        units = []
        for index, cell in enumerate(cells):
            if unit_of(cell) is None:
                raise invalid_argument(
                    f"cells[{index}]", type(cell), "a module that hsdp() was applied to"
                )
            units.append(unit_of(cell))
        return units
