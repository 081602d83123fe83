"""Importing this registers the `torch.distributed` backend "gradbus".

import gradbus.torch
torch.distributed.init_process_group("gradbus")
"""

import torch.distributed

from gradbus.torch._backend.process_group import BACKEND, ProcessGroup, create_process_group
from gradbus.torch._hsdp.norms import clip_grad_norm_, has_nonfinite_grads
from gradbus.torch._hsdp.state import (
    full_optimizer_state_dict,
    full_state_dict,
    load_full_optimizer_state_dict,
    load_full_state_dict,
)
from gradbus.torch._hsdp.unit import hsdp, hsdp_sync_stream
from gradbus.torch._patches import patch_pytorch
from gradbus.torch._tensors import empty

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
]

torch.distributed.Backend.register_backend(
    BACKEND, create_process_group, extended_api=True, devices=["cpu", "cuda"]
)
patch_pytorch(BACKEND, ProcessGroup)
