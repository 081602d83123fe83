"""`./dev test`: runs the tests that select_tests.py chooses, and prints one count of them all."""

from __future__ import annotations

import functools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from outcomes import Outcomes, read_bazel, read_junit
from select_tests import USAGE, BazelRun, PytestRun, SelectionError, select

ROOT = Path(__file__).resolve().parents[2]
REPORTS = ROOT / "build/test-reports"
_PYTEST_COLLECTED_NOTHING = 5


@functools.cache
def _query(expression: str) -> list[str]:
    flags = ["--noimplicit_deps", "--notool_deps", "--noshow_progress", "--ui_event_filters=-info"]
    found = subprocess.run(
        [ROOT / "dev", "bazel", "query", *flags, expression],
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if found.returncode:
        raise SelectionError(f"Bazel could not list {expression}; its reason is above")
    return found.stdout.split()


def _run_bazel(run: BazelRun, report: Path) -> Outcomes:
    flags = ["--build_tests_only", "--keep_going", "--noshow_progress", "--show_result=0"]
    flags += [f"--build_event_json_file={report}"]
    if run.config != "cpp":
        flags += [f"--config={run.config}"]
    if len(run.targets) == 1 and any(o.startswith("--test_filter=") for o in run.options):
        # One GoogleTest program would keep only one core busy.
        flags += ["--test_sharding_strategy=forced=2"]
    status = subprocess.call([ROOT / "dev", "bazel", "test", *flags, *run.options, *run.targets])
    outcomes = read_bazel(report) if report.exists() else Outcomes()
    # A build error or a sanitizer's report at exit fails the run, but no test case.
    if status != 0 and not outcomes.failed:
        outcomes.failed.append(f"Bazel, which exited with {status}")
    return outcomes


def _run_pytest(run: PytestRun, report: Path, workers: int) -> Outcomes:
    flags = [f"--junitxml={report}"]
    # Workers would not say that a node id names no test.
    if len(run.paths) > 1 and not any("::" in path for path in run.paths):
        flags += [f"--numprocesses={workers}", "--dist=loadgroup"]
    script = ROOT / "tools/dev/pytest.sh"
    status = subprocess.call([script, ",".join(run.needs), *run.paths, *flags, *run.options])
    outcomes = read_junit(report) if report.exists() else Outcomes()
    # A name may match C++ tests alone. main() fails if it matches none at all.
    harmless = (0, _PYTEST_COLLECTED_NOTHING) if "-k" in run.options else (0,)
    if status not in harmless and not outcomes.failed:
        outcomes.failed.append(f"pytest, which exited with {status}")
    return outcomes


def main(arguments: list[str]) -> int:
    if arguments in (["-h"], ["--help"]):
        print(USAGE, end="")
        return 0
    try:
        selection = select(arguments, ROOT, Path.cwd(), _query)
    except SelectionError as error:
        print(f"dev: {error}", file=sys.stderr)
        return 2

    shutil.rmtree(REPORTS, ignore_errors=True)
    REPORTS.mkdir(parents=True)
    total = Outcomes()
    for number, run in enumerate(selection.bazel):
        print(f"== {run.config}", flush=True)
        total.add(run.config, _run_bazel(run, REPORTS / f"{run.config}-{number}.json"))
    python = {"python": selection.pytest} if selection.pytest else {}
    for suite, tests in (python | selection.torch_versions).items():
        print(f"== {suite}", flush=True)
        # A third worker takes the core of a test that waits. In a short suite, it only imports.
        workers = 3 if suite == "python" else 2
        total.add(suite, _run_pytest(tests, REPORTS / f"{suite}.xml", workers))

    if not total.passed and not total.failed:
        print("dev: no test ran, which is an error; check the name and the path", file=sys.stderr)
    print(total.summary())
    return 0 if total.passed and not total.failed else 1


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
