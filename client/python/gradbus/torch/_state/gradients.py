"""Saves the gradients that a later step will add to, and clears those of a spoiled step."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradbus._state.arrays import is_instance
from gradbus._state.items import Item, accumulation_error
from gradbus._state.trees import Writer
from gradbus.torch._tensors import local_part

_APPLIED = "_gradbus_applied_at"


def _version(gradient: Tensor) -> tuple[int, int]:
    return gradient._version, local_part(gradient)._version


def note_applied(optimizer: Optimizer) -> None:
    """Marks an optimizer's gradients as used up, until something changes them."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                vars(gradient)[_APPLIED] = _version(gradient)


class GradientsItem(Item):
    """The gradients of all the tensors that the writer has stored before it."""

    def save(self, writer: Writer, name: str) -> Any:
        pairs = []
        for stored, tensor in writer.arrays():
            if isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf:
                gradient = tensor.grad
                if is_instance(
                    gradient, "gradbus.torch._hsdp.grad_attribute", "AccumulatingGradient"
                ):
                    raise accumulation_error()
                if gradient is not None and vars(gradient).get(_APPLIED) == _version(gradient):
                    gradient = None
                pairs.append((stored, writer.store(gradient, f"gradient of {stored.name}")))
        return pairs

    def load(self, saved: Any) -> None:
        for tensor, gradient in saved:
            tensor.grad = gradient
