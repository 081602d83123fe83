"""How soon survivors hear of a killed rank, and how soon they go on. See docs/performance.md."""

import mmap
import signal
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

import gradbus.torch
from cases import MIB
from jobs import GLOOS, GRADBUS, Backend, Job, check

_RANKS, _VICTIM, _KILLS = 4, 3, 15
_ERROR_TARGET_MS, _RESUME_TARGET_MS = 50, 100
# Long enough for the ranks and the daemon to have gone to sleep.
_SETTLE_SECONDS = 0.1


def _kill_once(backend: Backend, victim_mib: int) -> tuple[float, float]:
    """Returns milliseconds to the last survivor's error, and from then to the last result."""

    def body(rank: int, store: Any, pipe: Any) -> None:
        data = backend.ones(4096)
        if rank == _VICTIM:
            ballast = mmap.mmap(-1, victim_mib * MIB + 1, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        dist.barrier()
        pipe.send(None)
        if rank == _VICTIM:
            with ballast:
                signal.pause()
        try:
            dist.all_reduce(data)
        except RuntimeError as error:
            heard, named = time.monotonic(), getattr(error, "ranks", None)
        data.fill_(1)
        if isinstance(world := dist.group.WORLD, gradbus.torch.ProcessGroup):
            if named != (_VICTIM,):
                raise RuntimeError(f"the error named {named}")
            world.group.rejoin(shrink=True)
            world.group.all_reduce(data).wait()
        else:
            # Gloo's ranks are told here who is left, which a real job would have to find out.
            del world
            dist.destroy_process_group()
            again = dist.PrefixStore("again", store)  # type: ignore[attr-defined]
            dist.init_process_group("gloo", store=again, rank=rank, world_size=_RANKS - 1)
            dist.all_reduce(data)
        resumed = time.monotonic()
        check(data, _RANKS - 1)
        pipe.send((heard, resumed))

    with Job(backend, _RANKS, body) as job:
        job.receive()
        time.sleep(_SETTLE_SECONDS)
        killed = time.monotonic()
        job.processes[_VICTIM].kill()
        heard, resumed = map(max, zip(*job.receive(_VICTIM), strict=True))
    return 1000 * (heard - killed), 1000 * (resumed - heard)


def table() -> Iterator[str]:
    yield "| ms, median (worst) | target | gradbus | Gloo | ratio |"
    yield "|---" * 5 + "|"
    for victim_mib, victim in ((0, "rank"), (2048, "rank with 2 GiB")):
        backends = (GRADBUS, *GLOOS)
        runs = [[_kill_once(backend, victim_mib) for backend in backends] for _ in range(_KILLS)]
        for stage, (name, target) in enumerate(
            (
                (f"{victim} killed, to the last survivor's error", _ERROR_TARGET_MS),
                ("from then to the next all-reduce", _RESUME_TARGET_MS),
            )
        ):
            ours, *gloos = ([run[index][stage] for run in runs] for index in range(len(backends)))
            theirs = min(gloos, key=statistics.median)
            cells = (f"{statistics.median(row):.1f} ({max(row):.1f})" for row in (ours, theirs))
            ratio = statistics.median(theirs) / statistics.median(ours)
            yield f"| {name} | {target} | {' | '.join(cells)} | {ratio:.1f}x |"
