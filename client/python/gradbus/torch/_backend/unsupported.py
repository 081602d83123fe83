"""Makes the methods raise that a class only inherits from c10d, whose own would do nothing."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn, TypeVar

from gradbus._errors import UnsupportedError

Class = TypeVar("Class", bound=type)

_PLUMBING = ("boxed", "_pybind11_conduit_v1_")


def refuse_inherited(base: type, usable: Collection[str] = ()) -> Callable[[Class], Class]:
    """Decorates a subclass of `base`, which keeps only the `usable` ones of that's methods."""

    def decorate(subclass: Class) -> Class:
        for name, member in vars(base).items():
            # pybind11's methods, and those that a later PyTorch adds, are all of this type.
            inherited = type(member).__name__ == "instancemethod" and name not in vars(subclass)
            if inherited and not name.startswith("__") and name not in (*usable, *_PLUMBING):
                setattr(subclass, name, _refusal(f"{base.__name__}.{name}"))
        return subclass

    return decorate


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_keywords: Any) -> NoReturn:
        raise UnsupportedError(
            f"the gradbus backend has no {name}(); call it on a group of another backend"
        )

    return refuse
