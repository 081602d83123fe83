"""Holds PyTorch's ordinary tensors against the fastest peer. See docs/performance.md."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import operations
import peers
from cases import KIB, MIB, Case, size_name
from contenders import Contenders, Placement
from rounds import measure

_ROUNDS = 3
# How many times as fast as the fastest peer an all-reduce is to be, by size.
_SPEEDUPS = {MIB: 1.0, 25 * MIB: 2.0, 256 * MIB: 3.5}
# At this size it is to add at most so many times the time from C to a backend that does nothing.
_SMALL, _MAX_OVERHEAD = 4 * KIB, 2.0
_SIZES = (_SMALL, *_SPEEDUPS)
_OVER_GLOO = 2.0

_PEERS = {"mpi": "Open MPI", "oneccl": "oneCCL", "deepspeed": "DeepSpeed"}
# Starting Open MPI takes half a second, so the pilot tries only the settings that win most often.
_MPI_SETTINGS = [
    f"{algorithm}, {copies}"
    for algorithm in ("default", "ring", "segmented ring")
    for copies in ("large eager limit", "bounce buffers")
]
_COLUMNS = {"torch-ordinary": "gradbus", "gradbus": "from C", "null": "null backend", **_PEERS}


def _verdict(case: Case, times: dict[str, float]) -> str:
    ours = times["torch-ordinary"]
    if case.nbytes == _SMALL:
        ratio = (ours - times["null"]) / times["gradbus"]
        met, text = ratio <= _MAX_OVERHEAD, f"adds {ratio:.2f}x C | at most {_MAX_OVERHEAD:g}"
    else:
        best = min(times.keys() & _PEERS, key=times.__getitem__)
        ratio, goal = times[best] / ours, _SPEEDUPS[case.nbytes]
        met, text = ratio >= goal, f"{ratio:.2f}x {_PEERS[best]} | {goal:g}"
    return f"{text} | {'met' if met else 'MISSED'}"


def _all_reduce(contenders: Contenders, ranks: int) -> Iterator[str]:
    settings = contenders.settings
    for name in settings.keys() - _COLUMNS:
        del settings[name]
    settings["mpi"] = {name: settings["mpi"][name] for name in _MPI_SETTINGS}
    for nbytes in _SIZES:
        case = Case(ranks, "float32", nbytes)
        row = measure(contenders, case, _ROUNDS)
        times = {name: result["median_us"] for name, result in row.items()}
        cells = " | ".join(f"{times[name]:,.1f}" if name in times else "" for name in _COLUMNS)
        print(ranks, size_name(nbytes), row, file=sys.stderr)
        yield f"| {ranks} | {size_name(nbytes)} | {cells} | {_verdict(case, times)} |"
        for name in ("null", "gradbus"):  # Only the smallest size's target needs them.
            settings.pop(name, None)
        # Trying every setting on the largest size would take minutes.
        if nbytes == 25 * MIB:
            for name, result in row.items():
                settings[name] = {best: settings[name][best] for best in result["finalists"]}


def tables(programs: Path, mpirun: Path, folder: Path, world_sizes: Sequence[int]) -> Iterator[str]:
    optional = peers.install(folder / "peers", Path(__file__).parent.parent / "build/toolchain")
    yield from optional.failures
    yield f"| ranks | all-reduce, µs | {' | '.join(_COLUMNS.values())} | measured | target | |"
    yield "|---" * (len(_COLUMNS) + 5) + "|"
    for ranks in world_sizes:
        with (
            tempfile.TemporaryDirectory() as scratch,
            Contenders(programs, mpirun, Path(scratch), ranks, 0, Placement()) as contenders,
        ):
            contenders.add_peers(optional)
            yield from _all_reduce(contenders, ranks)
    yield ""
    yield from operations.table(world_sizes, _SIZES, quick=True, target=_OVER_GLOO)
