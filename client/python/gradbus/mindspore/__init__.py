"""Hybrid sharded data parallel for MindSpore on the CPU, in PyNative mode and in graph mode.

import gradbus.mindspore
net = gradbus.mindspore.hsdp(net, optimizer_level="level2")
"""

from gradbus.mindspore._checkpoints import full_state_dict
from gradbus.mindspore._hsdp import hsdp, hsdp_sync_stream
from gradbus.mindspore._norms import Norms

__all__ = ["Norms", "full_state_dict", "hsdp", "hsdp_sync_stream"]
