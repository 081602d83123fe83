"""Lets a PyTorch wheel from PyPI run on the CPU without most of NVIDIA's libraries.

That wheel links to cuBLAS, cuDNN, NCCL and others, which are several times its own size. This puts
one small library in their place, which has their symbols and aborts if any of them is called.
"""

import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

_LIBRARY = re.compile(r"\(NEEDED\).*\[(lib(?:cu|nv|nccl)[^\]]+)\]")
_SYMBOL = re.compile(r" UND ((?:cu|nv|nccl)\w+)(?:@(\S+))?")
_PROLOGUE = """
#include <stdio.h>
#include <stdlib.h>
#define STUB(name) void name(void) { fputs(#name " is only a stub here\\n", stderr); abort(); }
"""


def main(layer: Path, compiler: str) -> None:
    folder = layer / "torch/lib"
    readelf = compiler.removesuffix("gcc") + "readelf"
    listing = subprocess.check_output(
        [readelf, "--wide", "--dynamic", "--dyn-syms", *folder.glob("*.so")], text=True
    )
    present = {path.name for path in layer.rglob("lib*.so*")}
    symbols: defaultdict[str, set[str]] = defaultdict(set)
    for name, version in _SYMBOL.findall(listing):
        # NVIDIA names a symbol's version after its library.
        if version not in present:
            symbols[version].add(name)

    stubs = folder / "libnvidia_stubs.so"
    with tempfile.NamedTemporaryFile("w") as script:
        for version, names in symbols.items():
            if version:
                print(f"{version} {{ {'; '.join(names)}; }};", file=script, flush=True)
        subprocess.run(
            [
                compiler,
                "-shared",
                "-fPIC",
                f"-Wl,--version-script={script.name}",
                "-o",
                stubs,
                "-xc",
                "-",
            ],
            input=_PROLOGUE + "".join(f"STUB({name})\n" for name in set().union(*symbols.values())),
            text=True,
            check=True,
        )
    for name in set(_LIBRARY.findall(listing)) - present:
        (folder / name).symlink_to(stubs.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
