"""Keeps Dynamo out of gradbus's hooks, whose state changes in every call."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Returns `function`, which `torch.compile` then neither traces nor guards."""
    return cast(Function, torch.compiler.disable(function))
