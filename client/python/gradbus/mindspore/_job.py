"""The process's groups for MindSpore, and collectives that Python calls between its operators."""

import atexit
import contextlib
import functools
import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from mindspore.common.api import _pynative_executor  # runtime.synchronize() refuses the CPU.

from gradbus._errors import DeadlineExceededError, MismatchError, RankLostError
from gradbus._exit import leave_at_exit
from gradbus._hsdp.job import Job

# A rank that waits this long for the others to call a tool says what it is waiting for.
_NOTICE_SECONDS = 30


@functools.cache
def job() -> Job:
    created = Job("mindspore")
    for group in (created.gradients, created.parameters):
        group._drain_callbacks.add(_drain)
        group._handle.flush_callbacks.add(lambda _timeout: synchronize())
        # MindSpore's own exit handler frees its tensors, and runs after this one.
        atexit.register(leave_at_exit, group._handle, may_defer=False)
    return created


def synchronize() -> None:
    """Waits for the queued operators. MindSpore raises a failure of theirs only once."""
    _pynative_executor.sync()


def records_gradients() -> bool:
    return bool(_pynative_executor.requires_grad())


@contextlib.contextmanager
def on_every_rank(tool: str) -> Iterator[None]:
    """Surrounds the collectives of a tool that a script may well call on rank 0 alone."""
    rule = f"{tool} gathers the chunks that hsdp() has made, so call it on every rank"
    synchronize()
    try:
        arrival = job().parameters.barrier()
        try:
            arrival.wait(_NOTICE_SECONDS)
        except TimeoutError:
            print(f"gradbus: still waiting for other ranks; {rule}", file=sys.stderr)
            arrival.wait()
        yield
    except (DeadlineExceededError, MismatchError, RankLostError) as error:
        raise type(error)(f"{rule} ({error})", error.ranks, error.touched) from None


def exchange(value: Any) -> list[Any]:
    """Returns every rank's value, which JSON must be able to hold."""
    group, text = job().parameters, json.dumps(value).encode()
    longest = np.array([len(text)])
    group.all_reduce(longest, op="max").wait()
    texts = np.empty((group.world_size, longest[0]), np.uint8)
    group.all_gather(text.ljust(longest[0]), texts).wait()
    return [json.loads(row.tobytes()) for row in texts]


def _drain() -> None:
    with contextlib.suppress(RuntimeError):
        synchronize()
