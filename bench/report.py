"""Formats the all-reduce benchmark's tables, targets and chart."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from cases import KIB, MIB, Times, size_name
from contenders import LABELS
from footprint import Footprint


class Target(NamedTuple):
    what: str
    goal: str
    measured: str
    met: bool


# Size, ranks (or any), our contender, the peer, and how many times faster we are to be.
_SPEED_TARGETS = (
    (25 * MIB, None, "gradbus", "gloo", 10),
    (25 * MIB, None, "gradbus", "mpi", 4),
    (256 * MIB, None, "gradbus", "limit", 1 / 1.3),
    (25 * MIB, None, "torch-ordinary", "gloo", 3),
    *((nbytes, None, "torch-ordinary", "mpi", 1) for nbytes in (MIB, 25 * MIB, 256 * MIB)),
    (4 * KIB, 2, "gradbus", "mpi", 1 / 2),
    (4 * KIB, 2, "torch-ordinary", "gloo", 5),
)


def targets(times: Times, footprint: Footprint) -> Iterator[Target]:
    for nbytes, ranks, ours, peer, goal in _SPEED_TARGETS:
        for case, row in times.items():
            if case.nbytes != nbytes or ranks not in (None, case.ranks):
                continue
            what = f"{size_name(nbytes)}, {case.ranks} ranks, {case.dtype}: {LABELS[ours]}"
            speedup, met = row[peer] / row[ours], row[peer] / row[ours] >= goal
            if goal >= 1:
                # Where the limit itself falls short, no implementation could meet the target.
                ceiling = row[peer] / row["limit"]
                note = f" (the limit is {ceiling:.1f}x)" if ceiling < goal else ""
                yield Target(what, f"{goal}x {LABELS[peer]}", f"{speedup:.1f}x{note}", met)
            else:
                yield Target(
                    what, f"within {1 / goal:g}x of {LABELS[peer]}", f"{1 / speedup:.2f}x", met
                )
    growth = footprint.own_mib_after_256_mib - footprint.own_mib_after_1_mib
    for what, value, limit, unit in (
        ("idle daemon, CPU", footprint.idle_cpu_percent, 1, "% of a core"),
        ("idle daemon, resident", footprint.idle_resident_mib, 50, " MiB"),
        ("daemon's own memory, from 1 MiB tensors to 256 MiB", growth, 1, " MiB more"),
        ("libgradbus.so, stripped", footprint.library_stripped_mib, 1, " MiB"),
    ):
        yield Target(what, f"under {limit}{unit}", f"{value:.2f}{unit}", value < limit)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _duration(microseconds: float) -> str:
    value, unit = (microseconds, "µs") if microseconds < 999.5 else (microseconds / 1000, "ms")
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f} {unit}"


def markdown(times: Times, verdicts: Sequence[Target]) -> str:
    time_rows = [
        [str(case.ranks), case.dtype, size_name(case.nbytes), *(_duration(row[c]) for c in LABELS)]
        for case, row in times.items()
    ]
    target_rows = [[t.what, t.goal, t.measured, "met" if t.met else "MISSED"] for t in verdicts]
    return "\n".join(
        (
            _table([["ranks", "type", "size", *LABELS.values()], *time_rows]),
            _table([["case", "target", "measured", "verdict"], *target_rows]),
        )
    )


def chart(times: Times, machine: str, path: Path) -> None:
    colors = dict(
        zip(LABELS, ("#0b4f9e", "#3d8fe0", "#8fc1f0", "#d9541e", "#e6a817", ""), strict=True)
    )
    panels = sorted(
        {(case.ranks, case.dtype) for case in times}, key=lambda p: (p[1] != "float32", p)
    )
    columns = len({ranks for ranks, _ in panels})
    rows = len(panels) // columns
    figure = Figure(figsize=(max(8, 5 * columns), 1 + 2.6 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False).flat
    shown = [name for name in LABELS if name not in ("gloo", "limit")]
    for axes, (ranks, dtype) in zip(grid, panels, strict=True):
        cases = [case for case in times if (case.ranks, case.dtype) == (ranks, dtype)]
        for slot, name in enumerate(shown):
            speedups = [times[case]["gloo"] / times[case][name] for case in cases]
            places = [index + (slot - 1.5) * 0.21 for index in range(len(cases))]
            bars = axes.bar(places, speedups, 0.2, color=colors[name], label=LABELS[name])
            axes.bar_label(bars, [f"{s:.{0 if s >= 9.95 else 1}f}" for s in speedups], fontsize=7)
        axes.axhline(1, color=colors["gloo"], linewidth=1.2, label="Gloo")
        axes.set(title=f"{ranks} ranks, {dtype}", yscale="log", ylabel="times faster than Gloo")
        axes.set_ylim(min(0.5, axes.get_ylim()[0]), 1.5 * axes.get_ylim()[1])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xticks(range(len(cases)), [size_name(case.nbytes) for case in cases])
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(f"All-reduce on {machine}")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradbus"}):
        figure.savefig(path, metadata={"Date": None})
