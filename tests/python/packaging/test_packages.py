"""The wheel and the tarball, where neither the checkout nor the toolchain can be seen."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import gradbus
from harness import ROOT, run

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs the system's C compiler")
needs_cxx = pytest.mark.skipif(not shutil.which("c++"), reason="needs the system's C++ compiler")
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


def test_the_wheel_runs_a_script_that_knows_nothing_of_gradbus(elsewhere, python):
    script = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
dist.all_reduce(total := torch.ones(1))
print(f"{dist.group.WORLD.name()} {total.item()}\\n", end="")
dist.destroy_process_group()
"""
    launch = ["venv/bin/gradbus", "run", "-n", "2", python, "-c", script]
    assert elsewhere(*launch) == "gradbus 2.0\n" * 2


def test_the_wheel_loads_gradbus_only_when_a_group_needs_it(elsewhere, python):
    script = """
import sys, torch.distributed as dist
print("gradbus" in sys.modules)
dist.init_process_group("gradbus", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name())
"""
    assert elsewhere(python, "-c", script) == "False\ngradbus\n"


def test_the_wheel_has_its_module_for_jax(elsewhere, python):
    script = "import gradbus.jax, jax; print(gradbus.jax.all_reduce(jax.numpy.arange(2.0)))"
    assert elsewhere(python, "-c", script, JAX_PLATFORMS="cpu") == "[0. 1.]\n"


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


@needs_cxx
def test_cmake_asks_for_cxx20_unless_a_program_takes_the_c_target(elsewhere, installed, folder):
    (folder / "new.cc").write_text(
        "#include <gradbus.hpp>\nint main() { gradbus::Client().Join().Barrier().Wait(); }"
    )
    (folder / "old.cc").write_text(
        '#include <gradbus.h>\nstatic_assert(__cplusplus == 201402L, "");\nint main() {}'
    )
    (folder / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.16)
        project(example CXX)
        set(CMAKE_CXX_STANDARD 14)
        find_package(gradbus REQUIRED)
        add_executable(new new.cc)
        target_link_libraries(new gradbus::gradbus)
        add_executable(old old.cc)
        target_link_libraries(old gradbus::c)""")
    cmake = shutil.which("cmake")
    elsewhere(cmake, "-B", "out", f"-DCMAKE_PREFIX_PATH={installed}")
    elsewhere(cmake, "--build", "out")
    elsewhere("out/new")


@needs_cxx
def test_the_cxx_header_says_that_it_needs_cxx20(installed):
    header = installed / "include/gradbus.hpp"
    (error,) = re.findall("error: .*", run("c++", "-std=c++17", "-fsyntax-only", header).stderr)
    assert "gradbus.hpp needs C++20" in error


def test_the_tarball_has_its_libraries_licences(installed):
    for package in ("libgrpc", "openssl", "ucx", "spdlog"):
        files = {path.name for path in (installed / "share/licenses/gradbus" / package).iterdir()}
        assert files > {"PACKAGE"}
