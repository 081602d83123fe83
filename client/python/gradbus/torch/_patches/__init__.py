"""Every change that gradbus makes to PyTorch, and every use of c10d's internal state.

Each patch stands in for a hook that PyTorch lacks, and first checks its target with `target.py`.
Models and groups on other backends behave as before.
"""

from collections.abc import Sequence

from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradbus._confirmation import confirm, once_recovery_is_enabled
from gradbus.torch._patches.c10d import patch_c10d
from gradbus.torch._patches.cuda_allocator import watch_allocator
from gradbus.torch._patches.ddp import patch_ddp, patch_initial_broadcast
from gradbus.torch._patches.dynamo import hide_from_dynamo
from gradbus.torch._patches.fsdp import patch_fsdp
from gradbus.torch._patches.redirect import redirect_if_asked
from gradbus.torch._patches.store import patch_store

__all__ = ["patch_fsdp", "patch_pytorch", "watch_allocator"]


def patch_pytorch(group_class: type, work_classes: Sequence[type]) -> None:
    """Applies the patches that `gradbus.torch` needs from its import on."""
    patch_c10d(group_class)
    patch_ddp(group_class)
    for each in (group_class, *work_classes):
        hide_from_dynamo(vars(each).values())
    patch_store()
    patch_initial_broadcast(group_class)
    watch_allocator()
    # A program that has enabled recovery must never step on a failed reduction.
    once_recovery_is_enabled(lambda: register_optimizer_step_pre_hook(lambda *_: confirm()))
    redirect_if_asked()
