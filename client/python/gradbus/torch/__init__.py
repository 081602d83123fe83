"""Importing this registers the `torch.distributed` backend "gradbus".

import gradbus.torch
torch.distributed.init_process_group("gradbus")
"""

import importlib
from typing import TYPE_CHECKING, Any

import torch.distributed

from gradbus.torch._backend.cuda import CudaWork
from gradbus.torch._backend.process_group import BACKEND, ProcessGroup, create_process_group
from gradbus.torch._backend.work import AllOf, Work
from gradbus.torch._patches import patch_pytorch
from gradbus.torch._tensors import empty

if TYPE_CHECKING:
    from gradbus.torch._hsdp import (
        clip_grad_norm_,
        full_optimizer_state_dict,
        full_state_dict,
        has_nonfinite_grads,
        hsdp,
        hsdp_sync_stream,
        load_full_optimizer_state_dict,
        load_full_state_dict,
        load_pretrained,
        register_forward_method,
        save_safetensors,
        unsharded,
    )

__all__ = [
    "ProcessGroup",
    "clip_grad_norm_",
    "empty",
    "full_optimizer_state_dict",
    "full_state_dict",
    "has_nonfinite_grads",
    "hsdp",
    "hsdp_sync_stream",
    "load_full_optimizer_state_dict",
    "load_full_state_dict",
    "load_pretrained",
    "register_forward_method",
    "save_safetensors",
    "unsharded",
]


def __getattr__(name: str) -> Any:
    """Imports sharded training on first use, since DTensor takes a second to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("gradbus.torch._hsdp"), name)


torch.distributed.Backend.register_backend(
    BACKEND, create_process_group, extended_api=True, devices=["cpu", "cuda"]
)
patch_pytorch(ProcessGroup, (Work, CudaWork, AllOf))
