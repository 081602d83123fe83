"""Hands arrays to the node's gradbus daemon, which reduces them while you compute.

    client = gradbus.connect()
    with client.join(ticket, rank, world_size) as group:
        fence = group.all_reduce(gradients, op="average")
        ...
        fence.wait()

It takes any DLPack or buffer-protocol array and imports no framework. For PyTorch's
`torch.distributed`, import `gradbus.torch`.
"""

from gradbus import _C
from gradbus._client import Client, connect, world
from gradbus._confirmation import confirm, enable_recovery
from gradbus._errors import (
    AbortedError,
    DaemonLostError,
    DaemonUnavailableError,
    DeadlineExceededError,
    GpuFailedError,
    GradbusError,
    InvalidArgumentError,
    MismatchError,
    OutOfRangeError,
    RankLostError,
    ResourceExhaustedError,
    Touched,
    UnsupportedError,
)
from gradbus._fence import Fence, Result
from gradbus._group import Group, Move
from gradbus._recovery import rejoin
from gradbus._state.state import State, Step

__version__: str = _C.VERSION

__all__ = [
    "AbortedError",
    "Client",
    "DaemonLostError",
    "DaemonUnavailableError",
    "DeadlineExceededError",
    "Fence",
    "GpuFailedError",
    "GradbusError",
    "Group",
    "InvalidArgumentError",
    "MismatchError",
    "Move",
    "OutOfRangeError",
    "RankLostError",
    "ResourceExhaustedError",
    "Result",
    "State",
    "Step",
    "Touched",
    "UnsupportedError",
    "__version__",
    "confirm",
    "connect",
    "enable_recovery",
    "rejoin",
    "world",
]
