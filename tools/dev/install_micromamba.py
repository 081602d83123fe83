"""Installs micromamba from conda-forge into the folder that the argument names.

It needs only Python's standard library. pip fetches py-rattler, a conda client, into a temporary
folder, and py-rattler fetches micromamba. The machine's Python is left as it was.
"""

from __future__ import annotations

import asyncio
import importlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_RATTLER = "py-rattler<=0.28.0"  # An old Python gets the last release that runs on it.
_MICROMAMBA = "micromamba=2.9.0"
_ALTERNATIVE = "or put micromamba on PATH, and run the command again."


def _succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def _find_pip(scratch: Path) -> list[str | Path]:
    """Returns a command that runs pip."""
    if _succeeds(sys.executable, "-m", "pip", "--version"):
        return [sys.executable, "-m", "pip"]
    if _succeeds(sys.executable, "-m", "venv", scratch / "venv"):
        return [scratch / "venv/bin/python", "-m", "pip"]
    # Debian and Ubuntu ship Python with neither, but any user can unpack their package of pip.
    unpack = Path(__file__).with_name("unpack_debian_package.sh")
    if shutil.which("apt-get"):
        subprocess.run([unpack, "python3-pip-whl", scratch / "debian"], check=False)
    for wheel in scratch.glob("debian/usr/share/python-wheels/pip-*.whl"):
        return [sys.executable, wheel / "pip"]
    sys.exit(f"dev: {sys.executable} has no pip to fetch micromamba. Install pip {_ALTERNATIVE}")


async def _install(prefix: Path, scratch: Path) -> None:
    rattler = importlib.import_module("rattler")
    records = await rattler.solve(
        ["conda-forge"],
        [_MICROMAMBA],
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=scratch / "packages", show_progress=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        library = scratch / "library"
        flags = ["--quiet", "--no-cache-dir", "--only-binary=:all:", f"--target={library}"]
        pip = subprocess.run(
            [*_find_pip(scratch), "install", *flags, _RATTLER],
            capture_output=True,
            text=True,
            check=False,
        )
        if pip.returncode:
            sys.exit(
                f"{pip.stderr}dev: pip could not fetch {_RATTLER}. "
                f"Check that it reaches PyPI, {_ALTERNATIVE}"
            )
        sys.path.insert(0, str(library))
        try:
            asyncio.run(_install(Path(sys.argv[1]), scratch))
        except Exception as error:  # py-rattler's errors have no narrower base class.
            sys.exit(
                f"dev: could not fetch {_MICROMAMBA}: {error}\n"
                f"Check that this machine reaches conda-forge, {_ALTERNATIVE}"
            )


if __name__ == "__main__":
    main()
