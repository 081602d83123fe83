"""`./dev test`: runs the tests that select_tests.py chooses, and prints one count of them all."""

from __future__ import annotations

import functools
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

from count_tests import count_bazel, count_junit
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


def _run_bazel(run: BazelRun, report: Path) -> Counter[str]:
    flags = ["--build_tests_only", "--keep_going", "--noshow_progress", "--show_result=0"]
    flags += [f"--build_event_json_file={report}"]
    if run.config != "cpp":
        flags += [f"--config={run.config}"]
    if len(run.targets) == 1 and any(o.startswith("--test_filter=") for o in run.options):
        # One GoogleTest program would keep only one core busy.
        flags += ["--test_sharding_strategy=forced=2"]
    status = subprocess.call([ROOT / "dev", "bazel", "test", *flags, *run.options, *run.targets])
    counts = count_bazel(report) if report.exists() else Counter()
    # A build error or a sanitizer's report at exit fails the run, but no test case.
    return counts | Counter(failed=int(status != 0))


def _run_pytest(run: PytestRun, report: Path) -> Counter[str]:
    flags = [f"--junitxml={report}"]
    # Workers would not say that a node id names no test.
    if len(run.paths) > 1 and not any("::" in path for path in run.paths):
        flags += ["--numprocesses=2", "--dist=loadgroup"]
    script = ROOT / "tools/dev/pytest.sh"
    status = subprocess.call([script, ",".join(run.needs), *run.paths, *flags, *run.options])
    counts = count_junit(report) if report.exists() else Counter()
    # A name may match C++ tests alone. main() fails if it matches none at all.
    harmless = (0, _PYTEST_COLLECTED_NOTHING) if "-k" in run.options else (0,)
    return counts | Counter(failed=int(status not in harmless))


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
    counts: Counter[str] = Counter()
    for number, run in enumerate(selection.bazel):
        print(f"== {run.config}", flush=True)
        counts += _run_bazel(run, REPORTS / f"{run.config}-{number}.json")
    if selection.pytest:
        print("== python", flush=True)
        counts += _run_pytest(selection.pytest, REPORTS / "python.xml")
    for suite, tests in selection.torch_versions.items():
        print(f"== {suite}", flush=True)
        counts += _run_pytest(tests, REPORTS / f"{suite}.xml")

    if not counts["passed"] and not counts["failed"]:
        print("dev: no test ran, which is an error; check the name and the path", file=sys.stderr)
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return 0 if counts["passed"] and not counts["failed"] else 1


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
