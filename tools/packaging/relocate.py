"""Lays the built product out in a folder that runs anywhere, with the libraries that it needs."""

import json
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILT = ROOT / "build"

# The daemon loads these by name. RDMA's own libraries belong to the machine's drivers.
_UCX = "lib/libucp.so.0"
_UCX_MODULES = ("libuct_ib.so.0", "libuct_ib_mlx5.so.0", "libuct_ib_efa.so.0")


def version() -> str:
    return str(re.findall(r'kVersion = "(.+)"', (ROOT / "base/version.h").read_text())[0])


class _Toolchain:
    def __init__(self) -> None:
        self.folder = (BUILT / "toolchain").resolve()

    def libraries_of(self, program: Path) -> dict[str, Path]:
        """Returns the toolchain's libraries that `program` needs, by name, except the C library."""
        listing = subprocess.check_output(["ldd", program], text=True)
        found = {name: Path(path) for name, path in re.findall(r"(\S+) => (/.+) \(0x", listing)}
        return {name: path for name, path in found.items() if path.is_relative_to(self.folder)}

    def install(self, source: Path, target: Path, search: str) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        strip = self.folder / "x86_64-conda-linux-gnu/bin/strip"
        subprocess.run([strip, "-o", target, source], check=True)
        target.chmod(0o755)
        # Unlike a RUNPATH, an RPATH comes before a framework's LD_LIBRARY_PATH.
        change = ["--force-rpath", "--set-rpath", search] if search else ["--remove-rpath"]
        subprocess.run([self.folder / "bin/patchelf", *change, target], check=True)

    def copy_licences(self, libraries: Sequence[Path], target: Path) -> None:
        shipped = {str(path.resolve().relative_to(self.folder)) for path in libraries}
        compiled_in = {"cli11", "libboost-headers"}
        for path in (self.folder / "conda-meta").glob("*.json"):
            package = json.loads(path.read_text())
            if package["name"] not in compiled_in and shipped.isdisjoint(package["files"]):
                continue
            folder = target / package["name"]
            folder.mkdir(parents=True)
            (folder / "PACKAGE").write_text(
                f"{package['name']} {package['version']} from conda-forge: {package['license']}\n"
            )
            texts = Path(package["extracted_package_dir"], "info/licenses")
            if texts.exists():
                shutil.copytree(texts, folder, dirs_exist_ok=True)


def add_modules(package: Path, folder: Path) -> None:
    """Puts the compiled modules in the Python package, whose `lay_out` went to `folder`."""
    toolchain = _Toolchain()
    for module in BUILT.glob("python/gradbus/*.abi3.so"):
        toolchain.install(module, package / module.name, "$ORIGIN/lib")
    (folder / "share/licenses/gradbus/HEADERS").write_text(
        "The compiled modules include headers of DLPack and of OpenXLA: Apache-2.0, as in LICENSE\n"
    )


def lay_out(folder: Path, more_programs: Sequence[Path] = ()) -> None:
    """Fills bin, lib, include and share. Others' libraries go where no linker finds them."""
    toolchain, private = _Toolchain(), folder / "lib/gradbus"
    ucx = toolchain.folder / _UCX
    libraries = {ucx.name: ucx} | toolchain.libraries_of(ucx)
    for program in (BUILT / "bin/gradbusd", BUILT / "bin/gradbus", *more_programs):
        toolchain.install(program, folder / "bin" / program.name, "$ORIGIN/../lib/gradbus")
        libraries |= toolchain.libraries_of(program)
    for name, path in libraries.items():
        toolchain.install(path, private / name, "$ORIGIN")
    for name in _UCX_MODULES:
        toolchain.install(ucx.parent / "ucx" / name, private / "ucx" / name, "$ORIGIN:$ORIGIN/..")
    toolchain.install(BUILT / "lib/libgradbus.so", folder / "lib/libgradbus.so", "")
    shutil.copytree(ROOT / "client/include", folder / "include")
    licences = folder / "share/licenses/gradbus"
    toolchain.copy_licences(list(libraries.values()), licences)
    shutil.copy(ROOT / "LICENSE", licences)
