"""Importing this registers the `torch.distributed` backend "gradbus".

import gradbus.torch
torch.distributed.init_process_group("gradbus")
"""

import torch.distributed

from gradbus.torch._backend import BACKEND, ProcessGroup, create_process_group
from gradbus.torch._buckets import allocate_buckets_in_gradbus_memory
from gradbus.torch._tensors import empty

__all__ = ["ProcessGroup", "empty"]

torch.distributed.Backend.register_backend(
    BACKEND, create_process_group, extended_api=True, devices=["cpu", "cuda"]
)
allocate_buckets_in_gradbus_memory()
