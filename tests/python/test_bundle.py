"""The GPU bundle, unpacked elsewhere and run with an empty environment."""

import tarfile

import pytest

from harness import ROOT, run
from simulated_gpu import DRIVER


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
    assert "[  PASSED  ] 4 tests" in done.stdout
