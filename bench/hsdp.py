"""Sharded training on gradbus beside FSDP2. See docs/performance.md."""

import itertools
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
_STEPS = 8


def _run(ranks: int, kind: str, **options: object) -> Any:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    worker = [sys.executable, str(Path(__file__).with_name("hsdp_worker.py")), kind, *flags]
    output = subprocess.check_output(
        ["gradbus", "run", "--no-redirect", "-n", str(ranks), *worker],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"},
    )
    return json.loads(output.splitlines()[-1])


def _gradient_table() -> Iterator[str]:
    times = _run(4, "gradient", samples=15)
    steps, best = times.pop("Gloo"), times.pop("Gloo, all-reducing in place of reduce-scatter")
    yield "| 25 MiB of bfloat16, 2 x 2 | ms | against the same steps | against Gloo's best |"
    yield "|---|---|---|---|"
    yield f"| the same steps in PyTorch, on Gloo | {steps:.1f} | | |"
    yield f"| those with an all-reduce for the reduce-scatter | {best:.1f} | | |"
    for name, time in times.items():
        yield f"| {name} | {time:.1f} | {steps / time:.1f}x | {min(steps, best) / time:.1f}x |"


def _training_tables(rounds: int, checkpoint: str) -> Iterator[str]:
    _run(1, "save", checkpoint=checkpoint)
    yield "| ranks | shard size | tokens | FSDP2 on Gloo, ms | FSDP2 on gradbus | hsdp() | ratios |"
    yield "|---" * 7 + "|"
    peaks = []
    for ranks, shard_size, tokens in _TRAININGS:
        print(f"{ranks} ranks, shard size {shard_size}, {tokens} tokens", file=sys.stderr)
        runs: dict[str, list[Any]] = {"gloo": [], "gradbus": [], "hsdp": []}
        # The contenders take turns, so that a slow spell of the machine hits them all. Every other
        # round starts from the meta device.
        for number, contender in itertools.product(range(max(rounds, 2)), runs):
            options = {"shard_size": shard_size, "tokens": tokens, "samples": _STEPS}
            start = {"checkpoint": checkpoint} if number % 2 else {}
            runs[contender].append(_run(ranks, "training", contender=contender, **options, **start))
        for run in itertools.chain(*runs.values()):
            curves = zip(runs["gloo"][0]["losses"], run["losses"], strict=True)
            if not all(math.isclose(theirs, ours, rel_tol=1e-4) for theirs, ours in curves):
                raise SystemExit("the contenders trained to different losses")
        gloo, backend, ours = (
            statistics.median(time for run in row for time in run["ms"]) for row in runs.values()
        )
        case = f"| {ranks} | {shard_size} | {tokens} |"
        ratios = f"{gloo / ours:.2f}x, {backend / ours:.2f}x"
        yield f"{case} {gloo:.0f} | {backend:.0f} | {ours:.0f} | {ratios} |"
        columns = (
            " / ".join(f"{max(run[key] for run in row[which]):.0f}" for row in runs.values())
            for key, which in (
                ("start_up", slice(0, None, 2)),
                ("start_up", slice(1, None, 2)),
                ("peak", slice(None)),
            )
        )
        peaks.append(f"{case} {' | '.join(columns)} |")
    yield "\nPeaks in MiB, for FSDP2 on Gloo / FSDP2 on gradbus / hsdp():\n"
    yield "| ranks | shard size | tokens | start from whole weights | from meta | training |"
    yield "|---" * 6 + "|"
    yield from peaks


def tables(rounds: int) -> Iterator[str]:
    yield from _gradient_table()
    yield ""
    with tempfile.TemporaryDirectory() as folder:
        yield from _training_tables(rounds, folder)
