"""Saves and restores optimizers, whose tensors are copied while the next step computes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_GUARDED = "_gradbus_guarded_state"


class _GuardedState:
    """Stands for `Optimizer.state` from a commit until its first use, which waits for the copy.

    It has no `__set__`, so it acts only while an optimizer lacks that attribute.
    """

    def __get__(self, optimizer: object, _owner: object = None) -> Any:
        if _GUARDED not in getattr(optimizer, "__dict__", ()):
            raise AttributeError("state")
        state, wait_for_copies = vars(optimizer)[_GUARDED]
        wait_for_copies()
        del vars(optimizer)[_GUARDED]
        return vars(optimizer).setdefault("state", state)


Optimizer.state = _GuardedState()  # type: ignore[assignment]


def guard_state(optimizer: Optimizer, wait_for_copies: Callable[[], None]) -> None:
    if copies_in_background(optimizer):
        vars(optimizer)[_GUARDED] = optimizer.state, wait_for_copies
        del optimizer.state


def is_stock(optimizer: Optimizer) -> bool:
    """Whether it is PyTorch's own, whose state follows from the gradients alone."""
    return type(optimizer).__module__.startswith("torch.optim.")


def copies_in_background(optimizer: Optimizer) -> bool:
    # A CUDA graph writes to the state without going through Python.
    return is_stock(optimizer) and not any(g.get("capturable") for g in optimizer.param_groups)


def with_inner(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Yields an optimizer and those that it wraps."""
    yield optimizer
    for value in vars(optimizer).values():
        if isinstance(value, Optimizer):
            yield from with_inner(value)


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _has_own_format(optimizer: Optimizer) -> bool:
    wraps = any(isinstance(value, Optimizer) for value in vars(optimizer).values())
    return type(optimizer).state_dict is not Optimizer.state_dict and not wraps


def settings_of(optimizer: Optimizer) -> dict[str, Any]:
    """Returns all its state but that of each parameter."""
    groups = [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]
    own = optimizer.state_dict() if _has_own_format(optimizer) else None
    return {"groups": groups, "state_dict": own}


def load_optimizer(
    optimizer: Optimizer, settings: Mapping[str, Any], states: Mapping[Tensor, Any]
) -> None:
    """Unlike `load_state_dict`, it neither copies nor casts the tensors."""
    optimizer.state.clear()
    optimizer.state.update(states)
    for group, saved in zip(optimizer.param_groups, settings["groups"], strict=True):
        group.update(saved)
    if settings["state_dict"] is not None:
        optimizer.load_state_dict(settings["state_dict"])
