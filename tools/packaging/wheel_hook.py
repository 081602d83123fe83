"""Has Hatchling build the native parts, and put them inside the Python package."""

import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeParts(BuildHookInterface):  # type: ignore[type-arg]  # Its versions differ in those.
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("there is no editable install; put build/python on PYTHONPATH")
        root = Path(self.root)
        # pip builds in a clone that it deletes, and Bazel's outputs would outlive that.
        throwaway = not (root / "build").exists()
        self._folder = Path(tempfile.mkdtemp())
        subprocess.run([root / "dev", "build"], check=True)
        # Hatchling loads this file by its path, so its neighbours cannot be imported.
        relocate = runpy.run_path(str(root / "tools/packaging/relocate.py"))
        relocate["lay_out"](self._folder)
        relocate["add_modules"](self._folder, self._folder)
        if throwaway:
            subprocess.run([root / "dev", "bazel", "clean", "--expunge"], check=True)
        build_data["force_include"][str(self._folder)] = "gradbus"
        build_data["pure_python"] = False
        build_data["tag"] = "cp310-abi3-manylinux_2_28_x86_64"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)
