"""Packs the product, the GPU tests and the GPU benchmark into a folder that runs anywhere."""

import argparse
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_PROGRAMS = ("daemon/gradbusd", "cli/gradbus", "tests/gpu/gpu_test", "bench/gpu/gpu_worker")
_SCRIPTS = {
    "tools/run_gpu_bundle.sh": "run",
    "tests/gpu/torch_training.py": "tests/torch_training.py",
    "bench/gpu/gpu_bench.py": "bench/gpu_bench.py",
    "bench/gpu/gpu_torch_worker.py": "bench/gpu_torch_worker.py",
    "LICENSE": "LICENSE",
}
_MOST_BYTES = 50 * 2**20


def _libraries_of(program: Path, environment: Path) -> dict[str, Path]:
    """The toolchain's libraries that `program` needs, by name. The C library is the machine's."""
    listing = subprocess.check_output(["ldd", program], text=True)
    found = {name: Path(path) for name, path in re.findall(r"(\S+) => (/.+) \(0x", listing)}
    return {name: path for name, path in found.items() if path.is_relative_to(environment)}


def _install(source: Path, target: Path, environment: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    subprocess.run(["strip", "-o", target, source], check=True)
    target.chmod(0o755)
    patchelf = environment / "bin/patchelf"
    subprocess.run([patchelf, "--set-rpath", "$ORIGIN/../lib", target], check=True)


def _lay_out(folder: Path, built: Path, environment: Path) -> None:
    libraries = {"libgradbus.so": built / "client/libgradbus.so"}
    for program in (built / name for name in _PROGRAMS):
        _install(program, folder / "bin" / program.name, environment)
        libraries |= _libraries_of(program, environment)
    for name, path in libraries.items():
        _install(path, folder / "lib" / name, environment)
    package = folder / "python/gradbus"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(_ROOT / "client/python/gradbus", package, ignore=ignored)
    (package / "libgradbus.so").symlink_to("../../lib/libgradbus.so")
    for source, name in _SCRIPTS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(_ROOT / source, folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("built", "environment", "archive"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "gradbus-gpu")
        folder.mkdir()
        _lay_out(folder, arguments.built, arguments.environment)
        unpacked = sum(path.lstat().st_size for path in folder.rglob("*"))
        with tarfile.open(arguments.archive, "w:gz", compresslevel=6) as archive:
            archive.add(folder, folder.name)
    packed = arguments.archive.stat().st_size
    print(f"{arguments.archive}: {packed / 2**20:.1f} MiB, {unpacked / 2**20:.1f} MiB unpacked")
    if packed >= _MOST_BYTES:
        raise SystemExit(f"the bundle must stay under {_MOST_BYTES // 2**20} MiB")


if __name__ == "__main__":
    main()
