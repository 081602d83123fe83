"""Measures how costs grow with the nodes, on real daemons and in the simulation.

As a program, it prints the seconds of a small all-reduce on so many nodes, with the gradbus that
its environment finds.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import namespaces
from cases import MIB
from clusters import Cluster, Ranks, bytes_for, lose_last_node, time_all_reduce

_REAL_NODES = (2, 4, 16, 48)
_SMALL_BYTES = 256
_OPERATIONS = 200
_SCHEDULES = 1000


def _simulate(program: Path, *arguments: object) -> Any:
    return json.loads(subprocess.check_output([program, *map(str, arguments)]))


def _small_seconds(count: int, build: Path | None) -> float:
    environment = dict(os.environ)
    for name, part in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib"), ("PYTHONPATH", "python")):
        if build:
            environment[name] = f"{build.resolve() / part}:{environment.get(name, '')}"
    return float(subprocess.check_output([sys.executable, __file__, str(count)], env=environment))


def real_tables(simulate: Path, baseline: Path | None, rounds: int) -> Iterator[str]:
    """Measures one rank on each node. `baseline` is the build folder of another version."""
    if reason := namespaces.why_unavailable():
        yield f"SKIPPED: cannot make network namespaces: {reason}"
        return
    yield (
        "| nodes | messages a node, 256 B (simulated) | bytes a node, 16 MiB (model) "
        "| first join, ms | later joins, ms | lost daemon named, ms |"
    )
    yield "|---" * 6 + "|"
    for count in _REAL_NODES:
        with Cluster(count, 1) as cluster:
            cluster.shape(10**11)
            first, ranks = Ranks(cluster), Ranks(cluster)
            before = cluster.nodes[-1].sent_segments()
            ranks.call(time_all_reduce, _SMALL_BYTES, "float32", _OPERATIONS - 1)
            messages = (cluster.nodes[-1].sent_segments() - before) / _OPERATIONS
            volume = bytes_for(cluster, ranks, 16 * MIB, "float32")
            heard = lose_last_node(cluster, ranks, cut=False)
        simulated = _simulate(simulate, "traffic", count, _SMALL_BYTES // 4, 1)["messages"][-1]
        # A full frame carries 1,448 bytes in 1,514.
        model = 2 * (count - 1) / count * 1514 / 1448
        yield (
            f"| {count} | {messages:.1f} ({simulated}) | {volume:.2f} N ({model:.2f}) "
            f"| {1000 * first.join_seconds:.0f} | {1000 * ranks.join_seconds:.0f} "
            f"| {1000 * heard:.0f} |"
        )

    builds = [None, baseline] if baseline else [None]
    yield ""
    yield "| nodes | 256 B, ms |" + (" baseline, ms | ratio |" if baseline else "")
    yield "|---" * 2 * len(builds) + "|"
    for count in _REAL_NODES:
        tries = [[_small_seconds(count, build) for build in builds] for _ in range(rounds)]
        cells = [1000 * statistics.median(each) for each in zip(*tries, strict=True)]
        cells += [cells[0] / cells[1]] if baseline else []
        yield f"| {count} | {' | '.join(f'{cell:.3g}' for cell in cells)} |"


def simulated_tables(simulate: Path) -> Iterator[str]:
    yield (
        "| nodes of 8 ranks | streams | messages | small operation, ms | join, s "
        "| trips to name a leaf, a relay, the server | shrinking after each, s |"
    )
    yield "|---" * 7 + "|"
    for count in (32, 256, 2048):
        row = _simulate(simulate, "scale", count, 8)
        yield (
            f"| {count} | {row['streams']} | {row['messages']} | {1000 * row['small']:.2f} "
            f"| {row['join']:.2f} | {', '.join(f'{trips:.1f}' for trips in row['trips'])} "
            f"| {', '.join(f'{seconds:.2f}' for seconds in row['shrinks'])} |"
        )
    row = _simulate(simulate, "faults", 1, _SCHEDULES)
    yield ""
    yield (
        f"Of {row['schedules']} fault schedules, {row['faulty']} hung, split a group or gave a "
        f"wrong result. In {row['reformed']}, a smaller group went on."
    )


if __name__ == "__main__":
    with Cluster(int(sys.argv[1]), 1) as timed:
        job = Ranks(timed)
        times = [job.call(time_all_reduce, _SMALL_BYTES, "float32", 50) for _ in range(5)]
    print(statistics.median(times))
