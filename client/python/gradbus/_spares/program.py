"""Runs a script, a module or a command in this process, as `python` itself would."""

import builtins
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


class Program:
    """Takes what follows the interpreter's options, and sets `sys.argv` and `sys.path` from it."""

    def __init__(self, words: list[str]) -> None:
        self._option = words[0] if words[0] in ("-c", "-m") else None
        self._target = words[1] if self._option else words[0]
        # The program's own top-level package, if it is run as a module.
        self.package = self._target.partition(".")[0] if self._option == "-m" else None
        sys.argv[:] = [words[0], *words[2:]] if self._option else words
        self._is_archive = not self._option and pkgutil.get_importer(self._target) is not None
        # Unless it was told not to, Python has put the working folder first, for its own -m.
        if self._option != "-m" and not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path[0] = "" if self._option else str(Path(self._target).resolve().parent)
            if self._is_archive:
                del sys.path[0]
        if self._is_archive:
            sys.path.insert(0, str(Path(self._target).absolute()))

    def run(self) -> None:
        # The module stays in place afterwards, for exit handlers and threads that pickle.
        main: Any = ModuleType("__main__")
        main.__builtins__ = builtins
        sys.modules["__main__"] = main
        if self._option == "-m" or self._is_archive:
            name = "__main__" if self._is_archive else self._target
            runpy._run_module_as_main(name, not self._is_archive)  # type: ignore[attr-defined]
        elif self._option == "-c":
            exec(compile(self._target, "<string>", "exec"), vars(main))
        else:
            path = Path(self._target).absolute()
            try:
                source = path.read_bytes()
            except OSError as error:
                sys.stderr.write(f"gradbus: cannot open {self._target!r}: {error.strerror}\n")
                sys.exit(2)
            main.__file__, main.__cached__ = str(path), None
            main.__loader__ = SourceFileLoader("__main__", str(path))
            exec(compile(source, str(path), "exec"), vars(main))
