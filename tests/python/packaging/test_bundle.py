"""The GPU bundle, unpacked elsewhere and run with an empty environment."""

import importlib
import signal
import sys
import tarfile

import pytest
import torch

from harness import ROOT, eventually, is_running, run
from simulated_gpu import DRIVER

SCENARIOS = ROOT / "tests/gpu/run_scenario.py"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    built = run(ROOT / "dev", "bundle")
    assert built.returncode == 0, built.stderr
    folder = tmp_path_factory.mktemp("with space")
    with tarfile.open(ROOT / "build/gradbus-gpu.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "gradbus-gpu"


def test_takes_nothing_from_outside_but_the_c_library(bundle):
    programs = [*(bundle / "bin").iterdir(), bundle / "lib/libgradbus.so"]
    paths = {
        line.partition(" => ")[2]
        for line in run("ldd", *programs, env={}).stdout.splitlines()
        if " => " in line and str(bundle) not in line
    }
    names = {path.rpartition("/")[2].partition(".so")[0] for path in paths}
    assert "libc" in names
    assert names <= {"libc", "libm", "libdl", "libpthread", "librt", "libresolv"}


def test_pytorch_finds_its_backend(bundle, no_daemon):
    script = """
import sys, torch.distributed as dist
dist.init_process_group("gradbus", store=dist.HashStore(), rank=0, world_size=1)
print(sys.modules["gradbus"].__file__)
"""
    variables = {"PYTHONPATH": bundle / "python", "TMPDIR": no_daemon, "GRADBUS_INTERFACE": "lo"}
    done = run(sys.executable, "-c", script, env=variables)
    assert done.stdout == f"{bundle}/python/gradbus/__init__.py\n", done.stderr


def test_starts_and_says_when_there_is_no_gpu(bundle):
    if run(bundle / "bin/gpu_worker", "count", env={}).returncode == 0:
        pytest.skip("this machine has a GPU; run the bundle by hand")
    done = run(bundle / "run", cwd="/", env={})
    assert done.returncode == 77, done.stderr
    assert "is listening" in done.stdout
    assert "NOTHING WAS TESTED" in done.stderr


def test_its_suite_passes_where_a_driver_is_installed(bundle, tmp_path):
    """The simulation stands in for the machine's driver, which the suite finds as it would one."""
    environment = {
        "GRADBUS_TEST_GPU": "real",
        "GRADBUS_TEST_DAEMON": bundle / "bin/gradbusd",
        "GRADBUS_SIM_DIR": tmp_path,
        "LD_LIBRARY_PATH": f"{DRIVER.parent}:{DRIVER.parent}/framework",
    }
    done = run(bundle / "bin/gpu_test", "--gtest_filter=*AKilled*:*Warm*", cwd="/", env=environment)
    assert done.returncode == 0, done.stdout
    assert "[  PASSED  ] 8 tests" in done.stdout


def test_its_steps_go_on_after_a_failure_or_a_hang_and_leave_one_report(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "tools/packaging")
    runner = importlib.import_module("gpu_bundle_steps")

    def step(name, script, seconds=60):
        return runner.Step(name, ["sh", "-c", script], seconds)

    hang = f"trap '' {signal.SIGTERM:d}; sleep 600 & echo $! >{tmp_path}/child; echo so far; wait"
    phases = [
        runner.Phase(200, [step("fails", "echo why; exit 3"), step("hangs", hang, 2)], at_once=2),
        runner.Phase(200, [step("skips", "exit 77"), step("passes", "echo noise")], at_once=2),
        runner.Phase(200, [step("measures", "echo 12 ms")], shows_output=True),
        runner.Phase(0, [step("is late", "true")]),
    ]
    assert not runner.run_phases(phases, tmp_path / "report")
    report = (tmp_path / "report").read_text()
    for text in ("FAILED  fails", "why", "HUNG    hangs", "so far", "12 ms", "NOT RUN is late"):
        assert text in report
    assert "noise" not in report
    assert report.endswith("2 passed, 1 skipped, 1 failed, 1 hung, 1 not run\n")
    eventually(lambda: not is_running(int((tmp_path / "child").read_text())))
    assert runner.run_phases(phases[1:3], tmp_path / "report")


def test_its_plan_has_every_test_once_and_ends_within_eight_minutes(bundle, monkeypatch):
    monkeypatch.syspath_prepend(bundle / "tests")
    phases = importlib.import_module("gpu_bundle_steps").plan(bundle)
    assert max(phase.ends_at for phase in phases) < 8 * 60 - 30
    names = [step.name for phase in phases for step in phase.steps]
    assert len(set(names)) == len(names)
    listed = run(bundle / "bin/gpu_test", "--gtest_list_tests").stdout.splitlines()
    assert sum("Test." in name for name in names) == sum(line[0] == " " for line in listed)
    assert set(scenarios()) <= set(names)


def scenarios():
    return run(sys.executable, SCENARIOS, "--list").stdout.split()


@pytest.mark.parametrize("name", scenarios())
def test_a_scenario_of_the_bundle(folder, name):
    done = run(sys.executable, SCENARIOS, "cuda" if torch.cuda.is_available() else "cpu", name)
    if done.returncode == 77:
        pytest.skip(done.stdout)
    assert done.returncode == 0, done.stderr
