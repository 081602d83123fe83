"""Runs the GPU bundle's steps against the clock, the most telling first: ROOT REPORT.

Each step is a process group of its own with a time limit, so that a failure or a hang costs only
that step. The report is written as they finish, and is whole however the run ends.
"""

import collections
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_SKIPPED = 77
_VERDICTS = ("passed", "skipped", "failed", "hung", "not run")
_SECONDS_TO_STOP = 2
# These tests measure how much of the GPU's memory is free.
_MEASURE_MEMORY = ("LetsGo", "TidyingUp")
_FIND_NCCL = """import torch
print(next((line.split()[-1] for line in open("/proc/self/maps") if "libnccl.so" in line), ""))"""


class Step(NamedTuple):
    name: str
    command: Sequence[object]
    seconds: float


@dataclass
class Phase:
    ends_at: float  # In seconds from the start, so that a quick phase leaves time to later ones.
    steps: Sequence[Step]
    at_once: int = 1
    shows_output: bool = False  # Even of the steps that pass.


def _run_step(step: Step, deadline: float) -> tuple[str, str, str]:
    """Returns the verdict, a title and the output."""
    start = time.monotonic()
    seconds = min(step.seconds, deadline - start)
    if seconds <= 0:
        return "not run", f"{step.name} (no time was left)", ""
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        command = list(map(str, step.command))
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        code = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = process.wait(seconds)
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_SECONDS_TO_STOP)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.poll()
        file.seek(0)
        output = file.read()
    if code == _SKIPPED or (code == 0 and "[  SKIPPED ]" in output):
        verdict = "skipped"
    elif code is None:
        verdict = "hung" if seconds == step.seconds else "not run"
    else:
        verdict = "failed" if code else "passed"
    return verdict, f"{step.name} ({time.monotonic() - start:.0f} s)", output


def run_phases(phases: Sequence[Phase], path: Path) -> bool:
    """Returns whether every step passed or skipped."""
    start = time.monotonic()
    counts: collections.Counter[str] = collections.Counter()
    with path.open("w", buffering=1) as report:
        for phase in phases:
            with ThreadPoolExecutor(phase.at_once) as pool:
                runs = [pool.submit(_run_step, step, start + phase.ends_at) for step in phase.steps]
                for run in as_completed(runs):
                    verdict, title, output = run.result()
                    counts[verdict] += 1
                    for file in (sys.stdout, report):
                        print(f"{verdict.upper():<8}{title}", file=file, flush=True)
                    if phase.shows_output or verdict not in ("passed", "skipped"):
                        report.writelines(f"    {line}\n" for line in output.splitlines()[-200:])
        summary = ", ".join(f"{counts[verdict]} {verdict}" for verdict in _VERDICTS)
        for file in (sys.stdout, report):
            print(f"\nafter {time.monotonic() - start:.0f} s: {summary}", file=file)
    return counts["passed"] + counts["skipped"] == sum(counts.values())


def _suite(program: Path) -> list[Step]:
    """A step for each test of a GoogleTest program."""
    steps, suite = [], ""
    for line in subprocess.check_output([program, "--gtest_list_tests"], text=True).splitlines():
        if line.startswith(" "):
            name = suite + line.split()[0]
            steps.append(Step(name, [program, f"--gtest_filter={name}"], 45))
        else:
            suite = line.split()[0]
    return steps


def plan(root: Path) -> list[Phase]:
    python, at_once = sys.executable, max(1, min(8, len(os.sched_getaffinity(0)) // 2))
    launcher = [python, root / "tests/run_scenario.py"]
    names = subprocess.check_output([*map(str, launcher), "--list"], text=True).split()
    scenarios = [Step(name, [*launcher, "cuda", name], 60) for name in names]
    tests = _suite(root / "bin/gpu_test")
    alone = [step for step in scenarios if step.name.endswith("alone")]
    alone += [step for step in tests if any(word in step.name for word in _MEASURE_MEMORY)]
    examples = [
        Step("demo.py", [python, root / "examples/demo.py", "--steps=30"], 45),
        Step("recover.py", [python, root / "examples/recover.py"], 45),
    ]
    machine = "nvidia-smi --query-gpu=name,driver_version --format=csv; gradbus doctor"

    def benchmark(what: str, seconds: float) -> list[Step]:
        command = [python, root / "bench/gpu_bench.py", root / "bin/gpu_worker", what]
        return [Step(f"benchmark: {what}", command, seconds)]

    return [
        Phase(30, [Step("gradbus doctor", ["sh", "-c", machine], 28)], shows_output=True),
        Phase(125, [step for step in scenarios if step not in alone], at_once),
        Phase(150, examples, len(examples), shows_output=True),
        Phase(230, benchmark("steps", 90), shows_output=True),
        Phase(330, [step for step in tests if step not in alone], at_once),
        Phase(375, alone),
        Phase(435, benchmark("operations", 60) + benchmark("mps", 60), shows_output=True),
    ]


def main() -> None:
    root, report = map(Path, sys.argv[1:])
    with contextlib.suppress(subprocess.SubprocessError):
        found = subprocess.check_output([sys.executable, "-c", _FIND_NCCL], text=True, timeout=15)
        os.environ.setdefault("GRADBUS_NCCL", found.strip() or "libnccl.so.2")
    # Steps that start no daemon of their own use the system's, or else a private one.
    os.environ.pop("GRADBUS_SOCKET", None)
    os.environ.update(
        GRADBUS_TEST_GPU="real", GRADBUS_TEST_DAEMON=f"{root}/bin/gradbusd", GLOO_SOCKET_IFNAME="lo"
    )
    passed = run_phases(plan(root), report)
    print(f"The report is in {report.resolve()}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
