"""Packs the product, the GPU tests and the GPU benchmark into a folder that runs anywhere."""

import shutil
import tarfile
import tempfile
from pathlib import Path

from relocate import BUILT, ROOT, add_modules, lay_out

_PROGRAMS = ("tests/gpu/gpu_test", "bench/gpu/gpu_worker")
_SCRIPTS = {
    "tools/packaging/run_gpu_bundle.sh": "run",
    "tools/packaging/gpu_bundle_steps.py": "tests/gpu_bundle_steps.py",
    "tests/gpu/run_scenario.py": "tests/run_scenario.py",
    "tests/gpu/torch_scenarios.py": "tests/torch_scenarios.py",
    "examples/demo.py": "examples/demo.py",
    "examples/fine_tune.py": "examples/fine_tune.py",
    "examples/recover.py": "examples/recover.py",
    "bench/gpu/gpu_bench.py": "bench/gpu_bench.py",
    "bench/gpu/gpu_step_worker.py": "bench/gpu_step_worker.py",
    "bench/gpu/gpu_torch_worker.py": "bench/gpu_torch_worker.py",
}
_MAX_BYTES = 50 * 2**20


def _fill(folder: Path) -> None:
    lay_out(folder, [BUILT / "bazel-bin" / name for name in _PROGRAMS])
    ignored = shutil.ignore_patterns("__pycache__")
    for name in ("gradbus", "_gradbus_autoload"):
        shutil.copytree(ROOT / "client/python" / name, folder / "python" / name, ignore=ignored)
    shutil.copytree(BUILT / "python/gradbus.dist-info", folder / "python/gradbus.dist-info")
    add_modules(folder / "python/gradbus", folder)
    for name in ("bin", "lib"):
        (folder / "python/gradbus" / name).symlink_to(f"../../{name}")
    for source, name in _SCRIPTS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / source, folder / name)


def main() -> None:
    target = BUILT / "gradbus-gpu.tar.gz"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "gradbus-gpu")
        _fill(folder)
        unpacked = sum(path.lstat().st_size for path in folder.rglob("*"))
        with tarfile.open(target, "w:gz", compresslevel=6) as archive:
            archive.add(folder, folder.name)
    packed = target.stat().st_size
    print(f"{target}: {packed / 2**20:.1f} MiB, {unpacked / 2**20:.1f} MiB unpacked")
    if packed >= _MAX_BYTES:
        raise SystemExit(f"the bundle must stay under {_MAX_BYTES // 2**20} MiB")


if __name__ == "__main__":
    main()
