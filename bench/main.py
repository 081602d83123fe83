"""Measures gradbus beside Gloo, Open MPI, FSDP2 and others in one run. See docs/performance.md."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import failure
import footprint
import hsdp
import load
import nodes
import operations
import recovery
import report
import scaling
import startup
import steps
import targets
from cases import SIZES, Case, Times, size_name
from contenders import Contenders, Placement
from jobs import daemon_status
from rounds import measure

_MAX_TRAINING_ROUNDS = 2
_STEP_SECONDS_A_ROUND = 30


def _size(text: str) -> int:
    sizes = {size_name(nbytes).replace(" ", "").lower(): nbytes for nbytes in SIZES}
    if (nbytes := sizes.get(text.replace(" ", "").lower())) is None:
        raise argparse.ArgumentTypeError(f"choose from {', '.join(map(size_name, SIZES))}")
    return nbytes


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    for name in ("--programs", "--mpirun"):
        parser.add_argument(name, type=Path, required=True, help=argparse.SUPPRESS)
    types = ["float32", "bfloat16"]
    parser.add_argument("--output", type=Path, required=True, help="default: build/bench")
    parts = ["targets", "steps", "operations", "startup", "all-reduce", "hsdp"]
    parts += ["failure", "recovery", "neighbour", "scale", "nodes", "many-nodes", "simulation"]
    parser.add_argument("--parts", type=str.lower, nargs="+", default=parts, choices=parts)
    parser.add_argument("--sizes", type=_size, nargs="+", default=SIZES, help="such as 25MiB")
    ranks = [2, 4, *(count for count in (8, 16) if count <= len(os.sched_getaffinity(0)))]
    parser.add_argument(
        "--ranks",
        type=int,
        nargs="+",
        default=ranks,
        choices=[2, 4, 8, 16],
        help="default: 2 and 4, and 8 and 16 where there are as many cores",
    )
    parser.add_argument("--types", type=str.lower, nargs="+", default=types, choices=types)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument(
        "--baseline", type=Path, help="another version's build folder, to compare many-nodes with"
    )
    return parser.parse_args()


@contextmanager
def _daemon(scratch: Path) -> Iterator[dict[str, Any]]:
    os.environ["GRADBUS_SOCKET"] = str(scratch / "gradbusd.sock")
    with subprocess.Popen(["gradbusd", "--interface", "lo"], stderr=subprocess.PIPE) as daemon:
        try:
            assert daemon.stderr
            daemon.stderr.readline()  # It says that it is listening.
            yield daemon_status()
        finally:
            daemon.send_signal(signal.SIGINT)


def _machine(daemon: dict[str, Any]) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "a CPU")
    return f"{len(os.sched_getaffinity(0))} cores of {model} ({daemon['simd']})"


def _cases(ranks: int, types: Sequence[str], sizes: Sequence[int]) -> list[Case]:
    return [Case(ranks, dtype, nbytes) for dtype in types for nbytes in sizes]


def _all_reduce(arguments: argparse.Namespace) -> None:
    details: dict[Case, dict[str, dict[str, Any]]] = {}
    with tempfile.TemporaryDirectory() as folder, _daemon(Path(folder)) as daemon:
        costs = footprint.measure(daemon["pid"], Path(folder))
        for ranks in arguments.ranks:
            with Contenders(
                arguments.programs,
                arguments.mpirun,
                Path(folder),
                ranks,
                daemon["threads"],
                Placement(),
            ) as contenders:
                for case in _cases(ranks, arguments.types, arguments.sizes):
                    print(f"{ranks} ranks, {case.dtype}, {size_name(case.nbytes)}", file=sys.stderr)
                    details[case] = measure(contenders, case, arguments.rounds)

    times: Times = {
        case: {name: result["median_us"] for name, result in row.items()}
        for case, row in details.items()
    }
    verdicts = list(report.targets(times, costs))
    machine, tables = _machine(daemon), report.markdown(times, verdicts)
    results = {
        "machine": machine,
        "cases": [{**case._asdict(), "contenders": row} for case, row in details.items()],
        "footprint": costs._asdict(),
        "targets": [verdict._asdict() for verdict in verdicts],
    }
    (arguments.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (arguments.output / "results.md").write_text(tables, encoding="utf-8")
    report.chart(times, machine, arguments.output / "chart.svg")
    print(f"\nAll-reduce on {machine}\n\n{tables}")
    print(f"results.json, results.md and chart.svg are in {arguments.output}")


def _tabulate(part: str, output: Path, lines: Iterable[str]) -> None:
    """Consumes `lines` while a daemon runs, and reports them as one table."""
    with tempfile.TemporaryDirectory() as folder, _daemon(Path(folder)) as daemon:
        tables = "".join(f"{line}\n" for line in lines)
    (output / f"{part}.md").write_text(tables, encoding="utf-8")
    print(f"\n{part} on {_machine(daemon)}\n\n{tables}\n{part}.md is in {output}")


def main() -> None:
    arguments = _arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    if "all-reduce" in arguments.parts:
        _all_reduce(arguments)
    simulate = arguments.programs.parent / "tests/scale/simulate"
    for part, lines in {
        "targets": targets.tables(
            arguments.programs, arguments.mpirun, arguments.output, arguments.ranks
        ),
        "steps": steps.table(arguments.ranks, _STEP_SECONDS_A_ROUND * arguments.rounds),
        "operations": operations.table(arguments.ranks, arguments.sizes),
        "startup": startup.table(arguments.ranks),
        "hsdp": hsdp.tables(min(arguments.rounds, _MAX_TRAINING_ROUNDS)),
        "failure": failure.table(),
        "recovery": recovery.tables(),
        "neighbour": load.neighbour_table(),
        "scale": load.scale_table(arguments.programs / "load_worker"),
        "nodes": nodes.tables(arguments.programs, arguments.mpirun, arguments.rounds),
        "many-nodes": scaling.real_tables(simulate, arguments.baseline, arguments.rounds),
        "simulation": scaling.simulated_tables(simulate),
    }.items():
        if part in arguments.parts:
            _tabulate(part, arguments.output, lines)


if __name__ == "__main__":
    main()
