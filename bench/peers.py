"""Installs and builds the optional peers, oneCCL and DeepSpeed, on first use."""

import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch.utils import cpp_extension

_ROOT = Path(__file__).parent.parent
# The wheel of oneCCL 2022.2 for CPUs lacks libccl.so.2, which it needs.
_ONECCL = ("oneccl-cpu==2021.16.2", "oneccl-cpu-devel==2021.16.2", "impi-rt==2021.16.2")
_DEEPSPEED = ("deepspeed==0.20.4",)


class Peers(NamedTuple):
    oneccl: Path | None  # The prefix, whose bin/ has mpiexec and oneccl_worker.
    deepspeed: Path | None  # The compiled module.
    failures: list[str]


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)


def _pip(prefix: Path, packages: tuple[str, ...]) -> None:
    flags = ["--no-deps", "--no-compile", "--ignore-installed", "--prefix", prefix]
    _run(sys.executable, "-m", "pip", "install", *flags, *packages)


def _build_oneccl(prefix: Path, compiler: Path, product: Path) -> None:
    _pip(prefix, _ONECCL)
    flags = ["-std=c++20", "-O3", f"-I{_ROOT}", f"-I{prefix}/include", f"-L{prefix}/lib", "-lccl"]
    _run(compiler, _ROOT / "bench/oneccl_worker.cpp", *flags, "-o", product)


def _build_deepspeed(prefix: Path, compiler: Path, product: Path) -> None:
    _pip(prefix, _DEEPSPEED)
    (folder,) = prefix.glob("lib/*/site-packages/deepspeed/ops/csrc/cpu/comm")
    # These are the flags of DeepSpeed's own builder.
    flags = ["-std=c++20", "-O2", "-fopenmp", "-shared", "-fPIC"]
    flags.append(f"-DTORCH_EXTENSION_NAME={product.stem}")
    flags += [
        f"-I{path}" for path in (*cpp_extension.include_paths(), sysconfig.get_path("include"))
    ]
    flags += [f"-I{sys.prefix}/include", f"-L{sys.prefix}/lib"]
    flags += [f"-L{path}" for path in cpp_extension.library_paths()]
    flags += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    _run(compiler, folder / "shm_interface.cpp", folder / "shm.cpp", *flags, "-o", product)


def install(folder: Path, toolchain: Path) -> Peers:
    """Returns the peers that build, and says of each other one why it does not."""
    compiler, failures = toolchain / "bin/x86_64-conda-linux-gnu-g++", []

    def built(name: str, build: Callable[[Path, Path, Path], None], product: str) -> Path | None:
        prefix = folder / name.lower()
        try:
            if not (prefix / product).exists():
                print(f"installing {name} into {prefix} (first use only)", file=sys.stderr)
                build(prefix, compiler, prefix / product)
        except subprocess.CalledProcessError as error:
            failures.append(f"{name} is left out, since it does not install: {error.stderr[-500:]}")
            return None
        return prefix / product

    worker = built("oneCCL", _build_oneccl, "bin/oneccl_worker")
    module = built("DeepSpeed", _build_deepspeed, "deepspeed_shm_comm.so")
    return Peers(worker.parent.parent if worker else None, module, failures)
