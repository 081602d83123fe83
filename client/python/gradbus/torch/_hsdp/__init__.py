"""Hybrid sharded data parallelism for PyTorch."""

from gradbus.torch._hsdp.api import hsdp, hsdp_sync_stream, register_forward_method
from gradbus.torch._hsdp.export import save_safetensors
from gradbus.torch._hsdp.hugging_face import load_pretrained
from gradbus.torch._hsdp.norms import clip_grad_norm_, has_nonfinite_grads
from gradbus.torch._hsdp.state import (
    full_optimizer_state_dict,
    full_state_dict,
    load_full_optimizer_state_dict,
    load_full_state_dict,
)
from gradbus.torch._hsdp.whole_parameters import unsharded

__all__ = [
    "clip_grad_norm_",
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
