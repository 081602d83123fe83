"""libgradbus.so and its headers, as a user's compiler and loader see them."""

import re
import shutil
from pathlib import Path

import pytest

import gradbus
from harness import ROOT, run

LIBRARY = Path(gradbus.__file__).parent / "lib/libgradbus.so"


def test_exports_the_header_and_nothing_else():
    header = (ROOT / "client/include/gradbus.h").read_text()
    declared = set(re.findall(r"^\w[\w *]+ (gradbus_\w+)\(", header, re.MULTILINE))
    symbols = run("nm", "-D", "--defined-only", "--just-symbols", LIBRARY).stdout.split()
    assert set(symbols) == declared


def test_needs_only_the_c_runtime():
    needed = re.findall(r"\(NEEDED\).*\[(lib\w+)", run("readelf", "-d", LIBRARY).stdout)
    assert "libc" in needed
    assert set(needed) <= {"libc", "libm", "libdl", "libpthread", "librt"}


def test_is_small(tmp_path):
    assert run("strip", "-o", tmp_path / "stripped", LIBRARY).returncode == 0
    assert (tmp_path / "stripped").stat().st_size < 2**20


@pytest.mark.skipif(not shutil.which("cc"), reason="needs the system's C compiler")
def test_the_c_example_builds_and_runs(no_daemon):
    program, flags = no_daemon / "example", ["-std=gnu99", "-Wall", "-Wpedantic", "-Werror"]
    build = run("cc", *flags, ROOT / "examples/all_reduce.c", "-lgradbus", "-o", program)
    assert build.returncode == 0, build.stderr
    assert sorted(run(program).stdout.splitlines()) == [
        f"rank {rank}: average 1.5, sum of squares 2250" for rank in range(2)
    ]
