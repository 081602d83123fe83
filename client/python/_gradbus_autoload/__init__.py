"""The `torch.backends` entry point, which makes the backend "gradbus" known without an import.

Every `import torch` runs this, so it lies outside the package `gradbus`, and imports that only
when the first process group needs it or when `gradbus run` may ask for it.
"""

import os
from typing import Any

from _gradbus_autoload import hugging_face


def _create_process_group(options: Any, backend_options: object) -> Any:
    from gradbus.torch._backend.process_group import create_process_group  # noqa: PLC0415

    return create_process_group(options, backend_options)


def register() -> None:
    import torch.distributed as dist  # noqa: PLC0415 - PyTorch is the caller

    if not dist.is_available():
        return
    dist.Backend.register_backend(
        "gradbus", _create_process_group, extended_api=True, devices=["cpu", "cuda"]
    )
    hugging_face.accept_backend()
    if os.environ.get("GRADBUS_REDIRECT", "") not in ("", "0") or "GRADBUS_RECOVERY" in os.environ:
        import gradbus.torch  # noqa: F401, PLC0415 - it patches PyTorch
