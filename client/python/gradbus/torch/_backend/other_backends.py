"""The backends that a group has for some devices, as under "cpu:gloo,cuda:gradbus".

c10d lets a process group in Python replace the whole group, so this holds the others' part.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from gradbus.torch._patches.c10d import create_unlisted_group


class OtherBackends:
    """`names` has each device type's backend, and `group` serves them all."""

    def __init__(
        self, names: dict[str, str], store: Any, name: str, rank: int, size: int, timeout: timedelta
    ) -> None:
        self.names = names
        self.group: dist.ProcessGroup = create_unlisted_group(
            names, PrefixStore("others", store), f"{name}/others", rank, size, timeout
        )

    def set_timeout(self, timeout: timedelta) -> None:
        for device in self.group._device_types:
            backend: Any = self.group._get_backend(device)
            # Older versions' backends ignore the public method.
            getattr(backend, "_set_default_timeout", backend.set_timeout)(timeout)
