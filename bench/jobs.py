"""Jobs of forked PyTorch ranks, the same on gradbus and on Gloo."""

import json
import multiprocessing
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import gradbus.torch

_FORK = multiprocessing.get_context("fork")


class Backend(NamedTuple):
    name: str
    policy: int = os.SCHED_OTHER

    def ones(self, nbytes: int) -> torch.Tensor:
        allocate = gradbus.torch.empty if self.name == "gradbus" else torch.empty
        return allocate(nbytes // 4).fill_(1)


GRADBUS = Backend("gradbus")
# Each figure takes the better of these. contenders.py says why the second can be.
GLOOS = (Backend("gloo"), Backend("gloo", os.SCHED_BATCH))


def check(data: torch.Tensor, expected: float) -> None:
    if not data.min() == data.max() == expected:
        raise RuntimeError("the all-reduce gave a wrong result")


def set_policy(policy: int) -> None:
    if os.sched_getscheduler(0) != policy:
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setscheduler(int(thread.name), policy, os.sched_param(0))


def daemon_status() -> Any:
    return json.loads(subprocess.check_output(["gradbus", "status", "--json"]))["daemon"]


def fork_ranks(
    stack: ExitStack, ranks: int, main: Callable[[int, Connection], None]
) -> tuple[list[BaseProcess], list[Connection]]:
    """Forks ranks that each call `main(rank, pipe)`. Leaving `stack` kills them."""
    processes: list[BaseProcess] = []
    pipes = []
    for rank in range(ranks):
        ours, theirs = _FORK.Pipe()
        process = _FORK.Process(target=main, args=(rank, theirs))
        process.start()
        theirs.close()
        stack.callback(process.join)
        stack.callback(process.kill)
        processes.append(process)
        pipes.append(stack.enter_context(ours))
    return processes, pipes


def _stop(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)


class Job(ExitStack):
    """Forks ranks that each call `body(rank, store, pipe)`. Leaving the job kills them."""

    def __init__(
        self,
        backend: Backend,
        ranks: int,
        body: Callable[[int, Any, Any], None],
        *,
        initialize: bool = True,
    ) -> None:
        super().__init__()
        folder = self.enter_context(tempfile.TemporaryDirectory())

        def main(rank: int, pipe: Connection) -> None:
            torch.set_num_threads(1)
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            set_policy(backend.policy)
            store = dist.FileStore(f"{folder}/store")  # type: ignore[attr-defined]
            if initialize:
                dist.init_process_group(backend.name, store=store, rank=rank, world_size=ranks)
            body(rank, store, pipe)
            pipe.recv()  # A rank that exits would take a core from those that are still timed.

        self.processes, self.pipes = fork_ranks(self, ranks, main)
        # First, or those that are killed later would report the deaths.
        for process in self.processes:
            assert process.pid
            self.callback(_stop, process.pid)

    def send(self, message: object) -> None:
        for pipe in self.pipes:
            pipe.send(message)

    def receive(self, ranks: int | None = None) -> list[Any]:
        """Returns the next message from each of the first `ranks` ranks."""
        return [pipe.recv() for pipe in self.pipes[:ranks]]
