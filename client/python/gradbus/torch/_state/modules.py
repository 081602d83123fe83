"""Saves and restores one module's own state, and not that of the modules within it.

A `state_dict` would not do. It leaves out some buffers, and wrappers hook it to gather or rename.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.unit import unit_of

_PLAIN_VALUES = (bool, int, float)


def _overrides(module: nn.Module, name: str) -> bool:
    return getattr(type(module), name) is not getattr(nn.Module, name)


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Returns its public flags, counters and tensors, such as `training`."""
    return {
        name: value
        for name, value in vars(module).items()
        if name[0] != "_"
        and (type(value) in _PLAIN_VALUES or (type(value) is Tensor and not value.requires_grad))
    }


def own_state(module: nn.Module) -> dict[str, Any]:
    """Returns all but its parameters."""
    state: dict[str, Any] = {"attributes": _attributes(module)}
    if module._buffers:
        state["buffers"] = dict(module._buffers)
    if _overrides(module, "state_dict") or _overrides(module, "_save_to_state_dict"):
        state["state_dict"] = module.state_dict()
    elif _overrides(module, "get_extra_state"):
        state["extra"] = module.get_extra_state()
    if (unit := unit_of(module)) is not None:
        state["syncs"] = unit.syncs
    return state


def load_own_state(module: nn.Module, state: dict[str, Any]) -> None:
    vars(module).update(state["attributes"])
    module._buffers.update(state.get("buffers", {}))
    if "state_dict" in state:
        module.load_state_dict(state["state_dict"])
    if "extra" in state:
        module.set_extra_state(state["extra"])
    if "syncs" in state:
        unit_of(module).syncs = state["syncs"]


def check_parameter(name: str, parameter: Tensor) -> None:
    if nn.parameter.is_lazy(parameter):
        raise InvalidArgumentError(
            f"State: the parameter {name!r} has no values yet; run the model once before the loop"
        )


def load_parameter(parameter: Tensor, saved: Tensor) -> None:
    """Finishes the restoring of a parameter, which has usually happened in place."""
    if saved is parameter:
        return
    with torch.no_grad():
        if (saved.shape, saved.dtype) == (parameter.shape, parameter.dtype):
            parameter.copy_(saved)
        else:
            parameter.data = saved.detach()
    parameter.requires_grad_(saved.requires_grad).grad = None
