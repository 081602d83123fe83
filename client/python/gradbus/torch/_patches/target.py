"""Checks that what a patch replaces is there and looks as expected, and replaces it."""

import contextlib
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from gradbus._errors import UnsupportedError


def find(owner: object, name: str, *parameters: str) -> Any:
    """Returns an attribute of PyTorch's. It raises unless that exists and has these parameters."""
    found = getattr(owner, name, None)
    if found is None or not set(parameters) <= set(_parameters_of(found) if parameters else ()):
        raise UnsupportedError(
            f"{getattr(owner, '__name__', type(owner).__name__)}.{name} of PyTorch "
            f"{torch.__version__} is not what gradbus expects; upgrade gradbus"
        )
    return found


@contextlib.contextmanager
def optional(loss: str) -> Iterator[None]:
    """Surrounds a patch that gradbus can do without. `loss` says what happens then."""
    try:
        yield
    except UnsupportedError as error:
        warnings.warn(f"{error}. Until then, {loss}.", RuntimeWarning, stacklevel=1)


def wrap(module: object, name: str, replacement: Callable[..., Any], *needed: str) -> None:
    """Has calls of a module's function go to `replacement(original, **arguments)`."""
    original = find(module, name, *needed)
    parameters = _parameters_of(original)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> Any:
        positional = dict(zip(parameters, args, strict=False))
        if len(positional) < len(args):
            return original(*args, **kwargs)  # It raises Python's own TypeError.
        return replacement(original, **positional, **kwargs)

    # The script, and PyTorch's own modules, may have imported the function by its name.
    for each in list(sys.modules.values()):
        if issubclass(type(each), ModuleType):
            names = ModuleType.__getattribute__(each, "__dict__")  # This loads no lazy module.
            if names.get(name) is original:
                names[name] = wrapper


def _parameters_of(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # pybind11 puts the signature in the docstring.
        return re.findall(r"(\w+): ", function.__doc__ or "")
