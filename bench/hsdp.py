"""Sharded training on gradbus beside PyTorch's own on Gloo. See docs/performance.md."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Ranks, shard size, and tokens to a rank.
_TRAININGS = ((2, 2, 64), (2, 2, 512), (4, 4, 64), (4, 2, 64), (4, 1, 64))
_STEPS = 4


def _run(ranks: int, *arguments: object) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        worker = [
            sys.executable,
            Path(__file__).with_name("hsdp_worker.py"),
            *arguments,
            f"{folder}/store",
        ]
        output = subprocess.check_output(
            ["gradbus", "run", "-n", str(ranks), *map(str, worker)],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"},
        )
    return json.loads(output.splitlines()[-1])


def _gradient_table() -> Iterator[str]:
    times = _run(4, "gradient", "all", 2, 0, 15)
    steps, best = times.pop("Gloo"), times.pop("Gloo, all-reducing in place of reduce-scatter")
    yield "| 25 MiB of bfloat16, 2 x 2 | ms | against the same steps | against Gloo's best |"
    yield "|---|---|---|---|"
    yield f"| the same steps in PyTorch, on Gloo | {steps:.1f} | | |"
    yield f"| those with an all-reduce for the reduce-scatter | {best:.1f} | | |"
    for name, time in times.items():
        yield f"| {name} | {time:.1f} | {steps / time:.1f}x | {min(steps, best) / time:.1f}x |"


def _training_table(rounds: int) -> Iterator[str]:
    yield (
        "| ranks | shard size | tokens | FSDP2, ms | of which communication | gradbus, ms | ratio "
        "| FSDP2's peak, MiB | gradbus's |"
    )
    yield "|---" * 9 + "|"
    for ranks, shard_size, tokens in _TRAININGS:
        print(f"{ranks} ranks, shard size {shard_size}, {tokens} tokens", file=sys.stderr)
        runs: dict[str, list[Any]] = {"fsdp2": [], "gradbus": [], "silent": []}
        # The contenders take turns, so that a slow spell of the machine hits them all.
        for contender in list(runs) * rounds:
            runs[contender].append(_run(ranks, "training", contender, shard_size, tokens, _STEPS))
        curves = zip(runs["fsdp2"][0]["losses"], runs["gradbus"][0]["losses"], strict=True)
        if not all(math.isclose(theirs, ours, rel_tol=1e-4) for theirs, ours in curves):
            raise SystemExit("gradbus and FSDP2 trained to different losses")
        theirs, ours, silent = (
            statistics.median(run["ms"] for run in row) for row in runs.values()
        )
        peaks = (
            statistics.median(run["peak_mib"] for run in runs[name])
            for name in ("fsdp2", "gradbus")
        )
        yield (
            f"| {ranks} | {shard_size} | {tokens} | {theirs:.0f} | {1 - silent / theirs:.0%} "
            f"| {ours:.0f} | {theirs / ours:.2f}x | {' | '.join(f'{peak:.0f}' for peak in peaks)} |"
        )


def tables(rounds: int) -> Iterator[str]:
    yield from _gradient_table()
    yield ""
    yield from _training_table(rounds)
