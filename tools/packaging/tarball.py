"""Packs the product into an archive that can be unpacked anywhere, such as over /usr/local."""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from relocate import ROOT, lay_out, version

_FILES = {
    "lib/systemd/system": ("deploy/systemd/gradbusd.service", "deploy/systemd/gradbusd.socket"),
    "share/gradbus": (
        "deploy/gradbusd.yaml",
        "deploy/monitoring/alerts.yml",
        "deploy/monitoring/dashboard.json",
        "proto/control.proto",
    ),
    "share/gradbus/examples": ("examples/all_reduce.c", "examples/ddp.py"),
}
_TEMPLATES = {
    "lib/pkgconfig": ("gradbus.pc",),
    "lib/cmake/gradbus": ("gradbus-config.cmake", "gradbus-config-version.cmake"),
}


def _fill(folder: Path) -> None:
    lay_out(folder)
    for place, sources in _FILES.items():
        (folder / place).mkdir(parents=True)
        for source in sources:
            shutil.copy(ROOT / source, folder / place)
    for place, names in _TEMPLATES.items():
        (folder / place).mkdir(parents=True)
        for name in names:
            template = Path(__file__).with_name(f"{name}.in").read_text()
            (folder / place / name).write_text(template.replace("@VERSION@", version()))


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Makes root the owner, since whoever packed the file must not own what root unpacks."""
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member


def main(output: Path) -> None:
    name = f"gradbus-{version()}-linux-x86_64"
    with tempfile.TemporaryDirectory() as scratch:
        _fill(Path(scratch))
        with tarfile.open(output / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
            archive.add(scratch, name, filter=_owned_by_root)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
