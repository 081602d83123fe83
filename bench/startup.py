"""Times the start of a job, up to the first all-reduce's result. See docs/performance.md."""

import os
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from jobs import GLOOS, GRADBUS, Backend, Job, check, daemon_status

_STARTS = 9


def _start(backend: Backend, ranks: int) -> float:
    def body(rank: int, store: Any, pipe: Any) -> None:
        data = torch.ones(1024)
        pipe.send(None)
        pipe.recv()
        dist.init_process_group(backend.name, store=store, rank=rank, world_size=ranks)
        dist.all_reduce(data)
        pipe.send(time.monotonic())
        check(data, ranks)
        pipe.send(None)

    with Job(backend, ranks, body, initialize=False) as job:
        job.receive()
        start = time.monotonic()
        job.send(None)
        end = max(job.receive())
        job.receive()
    return float(1e3 * (end - start))


@contextmanager
def _no_daemon() -> Iterator[None]:
    if Path("/run/gradbus/gradbusd.sock").exists():
        raise SystemExit("a system daemon runs here, so no rank would start a private one")
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TMPDIR=folder):
        del os.environ["GRADBUS_SOCKET"]
        yield
        os.kill(daemon_status()["pid"], signal.SIGKILL)


def table(world_sizes: Sequence[int]) -> Iterator[str]:
    yield "| ranks | Gloo, ms | gradbus, with a daemon running | without |"
    yield "|---" * 4 + "|"
    for ranks in world_sizes:
        rounds = []
        for _ in range(_STARTS):
            rounds.append([_start(backend, ranks) for backend in (*GLOOS, GRADBUS)])
            with _no_daemon():
                rounds[-1].append(_start(GRADBUS, ranks))
        *gloos, warm, cold = map(statistics.median, zip(*rounds, strict=True))
        yield f"| {ranks} | {min(gloos):.1f} | {warm:.1f} | {cold:.1f} |"
