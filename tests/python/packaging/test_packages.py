"""The wheel and the tarball, where neither the checkout nor the toolchain can be seen."""

import json
import shutil
import subprocess
import sys

import pytest

import gradbus
from harness import ROOT, run

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs the system's C compiler")
RESULT = [f"rank {rank}: average 1.5, sum of squares 2250" for rank in range(2)]


@pytest.fixture
def elsewhere(no_daemon):
    """Runs a command as on another machine, and returns its output."""
    hidden = ["--tmpfs", ROOT, "--tmpfs", (ROOT / "build/toolchain").resolve()]
    sandbox = [shutil.which("bwrap"), "--dev-bind", "/", "/", *hidden, "--chdir", no_daemon]
    if run(*sandbox, "true").returncode != 0:
        pytest.skip("cannot make a mount namespace")
    plain = {"PATH": "/usr/bin:/bin", "TMPDIR": no_daemon, "GRADBUS_INTERFACE": "lo"}

    def call(*command, **variables):
        outcome = run(*sandbox, *command, env=plain | variables)
        assert outcome.returncode == 0, outcome.stdout + outcome.stderr
        return outcome.stdout

    return call


@pytest.fixture
def python(elsewhere, packages, folder):
    """Of a virtual environment that has the wheel, and is not on PATH."""
    # PyTorch comes from the tests' Python, which has no gradbus.
    elsewhere(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", "venv")
    python = folder / "venv/bin/python"
    elsewhere(
        python,
        "-m",
        "pip",
        "install",
        "--no-index",
        shutil.copy(next(packages.glob("*.whl")), folder),
    )
    return python


def test_the_wheel_runs_ddp(elsewhere, python, folder):
    script = shutil.copy(ROOT / "examples/ddp.py", folder)
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    assert "final loss 0.0000" in elsewhere(*torchrun, script)


@pytest.mark.usefixtures("python")
def test_the_wheels_commands_start_its_own_daemon(elsewhere):
    assert elsewhere("venv/bin/gradbusd", "--version") == f"{gradbus.__version__}\n"
    checks = json.loads(elsewhere("venv/bin/gradbus", "doctor", "--json"))["checks"]
    assert {check["name"] for check in checks if check["verdict"] == "OK"} >= {"ucx", "reduction"}


def test_a_link_to_the_tarballs_command_starts_its_own_daemon(elsewhere, installed, folder):
    (folder / "links").mkdir()
    (folder / "links/gradbus").symlink_to(installed / "bin/gradbus")
    launch = ["env", f"PATH={folder}/links:/usr/bin", "gradbus", "run", "-n", "1", "echo", "ran"]
    assert elsewhere(*launch) == "ran\n"


@needs_cc
def test_a_c_program_builds_with_pkg_config(elsewhere, installed):
    query = [ROOT / "build/toolchain/bin/pkg-config", "--cflags", "--libs", "gradbus"]
    flags = subprocess.check_output(
        query,
        env={"PKG_CONFIG_PATH": installed / "lib/pkgconfig", "PATH": "/usr/bin:/bin"},
        text=True,
    )
    elsewhere("cc", installed / "share/gradbus/examples/all_reduce.c", *flags.split())
    assert sorted(elsewhere("./a.out").splitlines()) == RESULT


@needs_cc
def test_a_c_program_builds_with_cmake(elsewhere, installed, folder):
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(example C)
        find_package(gradbus 99 QUIET)
        if(gradbus_FOUND)
          message(FATAL_ERROR "it claims a version that it has not")
        endif()
        find_package(gradbus 0.1 REQUIRED)
        add_executable(example {installed}/share/gradbus/examples/all_reduce.c)
        target_link_libraries(example gradbus::gradbus)""")
    cmake = shutil.which("cmake")
    elsewhere(cmake, "-B", "out", f"-DCMAKE_PREFIX_PATH={installed}")
    elsewhere(cmake, "--build", "out")
    assert sorted(elsewhere("out/example").splitlines()) == RESULT


def test_the_tarball_has_its_libraries_licences(installed):
    for package in ("libgrpc", "openssl", "ucx", "spdlog"):
        files = {path.name for path in (installed / "share/licenses/gradbus" / package).iterdir()}
        assert files > {"PACKAGE"}
