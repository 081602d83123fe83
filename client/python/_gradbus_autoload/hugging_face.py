"""Adds "gradbus" to the fixed lists of backends in Accelerate and Transformers.

Neither has a hook for that. Nothing changes for a program that does not name this backend, and a
version that lacks what is patched here is left alone, to refuse the name with its own error.
"""

import functools
from types import ModuleType
from typing import Any

from _gradbus_autoload.import_hook import after_import


def accept_backend() -> None:
    after_import("accelerate.state", _patch_accelerate)
    # This is not the module that defines the arguments, which may be the one that imports torch.
    after_import("transformers.trainer", _patch_transformers)


def _patch_accelerate(module: ModuleType) -> None:
    """Keeps "gradbus" where Accelerate would insist on Gloo for CPUs."""
    state: Any = getattr(module, "PartialState", None)
    original = getattr(state, "_prepare_backend", None)
    if original is None:
        return

    @functools.wraps(original)
    def prepare_backend(*args: object, **kwargs: object) -> tuple[str | None, object]:
        backend, distributed_type = original(*args, **kwargs)
        if backend == "gloo" and "gradbus" in (*args, *kwargs.values()):
            backend = "gradbus"
        return backend, distributed_type

    state._prepare_backend = prepare_backend


def _patch_transformers(module: ModuleType) -> None:
    """Makes `HfArgumentParser` accept `--ddp_backend gradbus`."""
    fields = getattr(getattr(module, "TrainingArguments", None), "__dataclass_fields__", {})
    choices = fields["ddp_backend"].metadata.get("choices") if "ddp_backend" in fields else None
    if isinstance(choices, list) and "gradbus" not in choices:
        choices.append("gradbus")
