"""A small job beside a large one, many ranks, and long queues. See docs/performance.md."""

import os
import statistics
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

import gradbus
from cases import MIB, size_name
from jobs import GLOOS, GRADBUS, Backend, Job, check

_SMALL_OPERATIONS, _GAP_SECONDS = 3000, 0.001
_MAX_TENSORS = 1000
_ROUNDS = 3


def _percentiles(seconds: Sequence[float]) -> tuple[float, float]:
    cuts = statistics.quantiles(seconds, n=100)
    return 1000 * cuts[49], 1000 * cuts[98]


def _sleep_overshoot() -> tuple[float, float]:
    """The machine's own scheduling delay: how late a sleep ends."""
    delays = []
    for _ in range(_SMALL_OPERATIONS):
        due = time.monotonic() + _GAP_SECONDS
        time.sleep(_GAP_SECONDS)
        delays.append(time.monotonic() - due)
    return _percentiles(delays)


def _small_job(backend: Backend) -> tuple[float, float]:
    def body(_rank: int, _store: Any, pipe: Any) -> None:
        data, times = backend.ones(4096), []
        for _ in range(_SMALL_OPERATIONS):
            time.sleep(_GAP_SECONDS)
            data.fill_(1)
            began = time.monotonic()
            dist.all_reduce(data)
            times.append((began, time.monotonic()))
            check(data, 2)
        pipe.send(times)

    with Job(backend, 2, body) as job:
        pairs = zip(*job.receive(), strict=True)
    return _percentiles([max(a[1], b[1]) - max(a[0], b[0]) for a, b in pairs])


def _saturating_job(backend: Backend) -> Job:
    def body(_rank: int, _store: Any, pipe: Any) -> None:
        tensors = [backend.ones(128 * MIB).zero_() for _ in range(2)]
        pending = deque(dist.all_reduce(tensor, async_op=True) for tensor in tensors)
        pipe.send(None)
        while True:
            for tensor in tensors:
                pending.popleft().wait()
                pending.append(dist.all_reduce(tensor, async_op=True))

    job = Job(backend, 2, body)
    job.receive()
    return job


def neighbour_table() -> Iterator[str]:
    def row(name: str, figures: tuple[float, float]) -> str:
        return f"| {name} | {figures[0]:.2f} | {figures[1]:.2f} |"

    yield "| 4 KiB all-reduce, ms | median | 99th percentile (target 2) |"
    yield "|---" * 3 + "|"
    yield row("gradbus, alone", _small_job(GRADBUS))
    with _saturating_job(GRADBUS):
        yield row("gradbus, beside a saturating job", _small_job(GRADBUS))
        yield row("the machine's scheduling delay meanwhile", _sleep_overshoot())
    gloos = []
    for backend in GLOOS:
        with _saturating_job(backend):
            gloos.append(_small_job(backend))
    yield row("Gloo, beside a saturating job", min(gloos, key=lambda figures: figures[1]))


def _slowest(rows: Sequence[Sequence[float]]) -> float:
    slowest: list[float] = [max(sample) for sample in zip(*rows, strict=True)]
    return statistics.median(slowest)


def _on_gradbus(worker: Path, ranks: int, nbytes: int, queued: int, samples: int) -> float:
    ticket = gradbus.Client().ticket()
    with tempfile.NamedTemporaryFile("r") as report:
        processes = [
            subprocess.Popen(
                [worker, ticket, *map(str, (rank, ranks, nbytes, queued, samples))],
                env={**os.environ, "BENCH_REPORT": report.name},
            )
            for rank in range(ranks)
        ]
        if any([process.wait() for process in processes]):  # noqa: C419 - waits for them all
            raise RuntimeError("a worker failed")
        return _slowest([list(map(float, line.split())) for line in report])


def _on_gloo(backend: Backend, ranks: int, nbytes: int, queued: int, samples: int) -> float:
    def body(rank: int, _store: Any, pipe: Any) -> None:
        side, count = dist.new_group(), min(queued, _MAX_TENSORS)
        data, times = backend.ones(nbytes * count), []
        tensors = data.chunk(count) * (queued // count)
        for _ in range(samples + 1):
            data.fill_(1)
            dist.barrier(side)
            began = time.monotonic()
            if queued > 1 and rank != 0:
                dist.barrier(side)
            pending = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
            if queued > 1 and rank == 0:
                dist.barrier(side)
            for work in pending:
                work.wait()
            times.append(1e6 * (time.monotonic() - began))
            dist.barrier(side)
            check(data, ranks ** (queued // count))
        pipe.send(times[1:])

    with Job(backend, ranks, body) as job:
        return _slowest(job.receive())


def scale_table(worker: Path) -> Iterator[str]:
    yield (
        "| load | a tenth of it | ns a byte, at a tenth | at full load | growth (target 2) "
        "| Gloo at full load | its growth |"
    )
    yield "|---" * 7 + "|"
    loads = [
        (f"64 ranks of {size_name(nbytes)}", "6 ranks", [(6, nbytes, 1), (64, nbytes, 1)], samples)
        for nbytes, samples in ((4096, 200), (MIB, 30), (16 * MIB, 5))
    ]
    loads.append(("10,000 queued of 4 KiB", "1,000", [(2, 4096, 1000), (2, 4096, 10000)], 10))
    for name, tenth, cases, samples in loads:
        # Microseconds become nanoseconds for each byte that any rank hands in.
        scales = [1000 / (ranks * nbytes * queued) for ranks, nbytes, queued in cases]
        rounds = [[_on_gradbus(worker, *case, samples) for case in cases] for _ in range(_ROUNDS)]
        ours = map(statistics.median, zip(*rounds, strict=True))
        theirs = (min(_on_gloo(each, *case, 3) for each in GLOOS) for case in cases)
        (low, high), (their_low, their_high) = (
            [time * scale for time, scale in zip(times, scales, strict=True)]
            for times in (ours, theirs)
        )
        yield (
            f"| {name} | {tenth} | {low:.3f} | {high:.3f} | {high / low:.2f}x "
            f"| {their_high:.2f} | {their_high / their_low:.2f}x |"
        )
