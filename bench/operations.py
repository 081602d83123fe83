"""Every operation of the backend on ordinary tensors, beside Gloo. See docs/performance.md."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from cases import MIB, size_name
from jobs import GLOOS, GRADBUS, Backend, Job, set_policy

_ROUNDS = 3
_SAMPLE_BYTES = 4 * MIB
_MAX_CALLS = 50


class _Call(NamedTuple):
    run: Callable[..., object]  # Takes the group.
    result: Tensor
    expected: Sequence[float]  # For each of as many equal parts of the result; none if it has none.


def _prepare(name: str, count: int, calls: int) -> _Call:
    """`count` is of a rank's largest tensor. Each rank hands in its number plus one."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    numbers, total = range(1, ranks + 1), ranks * (ranks + 1) // 2
    whole, part = (torch.full((size,), rank + 1.0) for size in (count, count // ranks))
    parts, at_root = list(whole.chunk(ranks)), rank == 0
    if name == "all_reduce":
        return _Call(partial(dist.all_reduce, whole), whole, [total * ranks ** (calls - 1)])
    if name == "reduce":
        # Gloo leaves partial sums with the other ranks, so each call has a tensor of its own.
        rows = whole.expand(calls, count).contiguous()
        unused = list(rows)
        return _Call(
            lambda group: dist.reduce(unused.pop(), 0, group=group), rows, [total] * at_root
        )
    if name == "broadcast":
        return _Call(partial(dist.broadcast, whole, 0), whole, [1])
    if name == "all_gather_single":
        return _Call(partial(dist.all_gather_single, whole, part), whole, numbers)
    if name == "all_gather":
        return _Call(partial(dist.all_gather, parts, part), whole, numbers)
    if name == "reduce_scatter_single":
        return _Call(partial(dist.reduce_scatter_single, part, whole), part, [total])
    if name == "gather":
        call = partial(dist.gather, part, parts if at_root else None, 0)
        return _Call(call, whole, numbers if at_root else [])
    if name == "scatter":
        return _Call(partial(dist.scatter, part, parts if at_root else None, 0), part, [1])
    output = torch.zeros(count)
    if name.startswith("all_to_all_single"):
        sizes = [count // ranks] * ranks if name.endswith("sizes") else None
        return _Call(partial(dist.all_to_all_single, output, whole, sizes, sizes), output, numbers)

    def round_trip(group: Any) -> None:
        for side in (0, 1):
            if rank % 2 == side:
                dist.send(whole, rank ^ 1, group)
            else:
                dist.recv(output, rank ^ 1, group)

    return _Call(round_trip, output, [(rank ^ 1) + 1])


_NAMES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather_single",
    "all_gather",
    "reduce_scatter_single",
    "gather",
    "scatter",
    "all_to_all_single",
    "all_to_all_single with sizes",
    "send and recv",
)


def _serve(_rank: int, _store: Any, pipe: Any) -> None:
    groups = {"gradbus": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    while True:
        backend, name, nbytes = pipe.recv()
        set_policy(backend.policy)
        calls = max(1, min(_MAX_CALLS, _SAMPLE_BYTES // nbytes))
        run, result, expected = _prepare(name, nbytes // 4, calls)
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            run(group=groups[backend.name])
        seconds = (time.perf_counter() - start) / calls
        dist.barrier()
        for piece, value in zip(result.chunk(len(expected) or 1), expected, strict=False):
            if not piece.min() == piece.max() == float(value):
                raise RuntimeError(f"{name} on {backend.name} gave a wrong result")
        del run, result
        pipe.send(seconds)


def _sample(job: Job, backend: Backend, name: str, nbytes: int) -> float:
    job.send((backend, name, nbytes))
    return float(max(job.receive()))


def _ratio(job: Job, name: str, nbytes: int, quick: bool) -> float:
    rounds = (1 if nbytes > 64 * MIB else 3) * (1 if quick else _ROUNDS)
    if nbytes <= MIB:
        rounds = 5 if quick else 3 * _ROUNDS
    times = [[_sample(job, b, name, nbytes) for b in (GRADBUS, *GLOOS)] for _ in range(rounds)]
    ours, *theirs = map(statistics.median, zip(*times, strict=True))
    return float(min(theirs) / ours)


def table(
    world_sizes: Sequence[int], sizes: Sequence[int], *, quick: bool = False, target: float = 0
) -> Iterator[str]:
    """`quick` takes fewer rounds. A ratio below `target` is marked."""
    yield f"| times as fast as Gloo | ranks | {' | '.join(map(size_name, sizes))} |"
    yield "|---" * (len(sizes) + 2) + "|"
    for ranks in world_sizes:
        with Job(GRADBUS, ranks, _serve) as job:
            for name in _NAMES:
                ratios = [_ratio(job, name, nbytes, quick) for nbytes in sizes]
                row = " | ".join(f"{r:.2f}{' MISSED' * (r < target)}" for r in ratios)
                print(name, ranks, row, file=sys.stderr)
                yield f"| `{name}` | {ranks} | {row} |"
