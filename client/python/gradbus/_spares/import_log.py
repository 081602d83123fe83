"""The file in which a node's ranks list the libraries that they import, for the spares to follow.

Each line is a JSON list of a local rank, a module, and the variables that the rank had changed when
it began to import that module. A variable that it had removed is null.
"""

import itertools
import json
import os
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import PurePath
from typing import Any, NamedTuple

Changes = dict[str, str | None]

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# Other finders may lie between this one and the import.
_MAX_FINDER_FRAMES = 10


class ImportRecorder:
    """An entry of `sys.meta_path` that finds nothing, and lists the installed modules asked for.

    The program's own modules are left out, since importing those may do anything.
    """

    def __init__(self, log: int, own_package: str | None) -> None:
        self._log, self._pid = log, os.getpid()
        self._file = os.fstat(log)
        self._rank = int(os.environ["LOCAL_RANK"])
        self._first_path = list(sys.path)
        self._first_variables = dict(os.environ)
        self._raw_variables: dict[bytes, bytes] = {}
        self._changes: Changes = {}
        self._is_library = {own_package: False, "gradbus": True, "_gradbus_autoload": True}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        package = name.partition(".")[0]
        if package not in self._is_library:
            self._is_library[package] = self._is_installed(package)
        if self._is_library[package] and os.getpid() == self._pid and _is_importing(name):
            self._write(json.dumps([self._rank, name, self._changed_variables()]) + "\n")

    def _write(self, line: str) -> None:
        try:
            # The program may have closed the descriptor, and opened another file under its number.
            if os.path.samestat(os.fstat(self._log), self._file):
                os.write(self._log, line.encode())
        except OSError:
            pass  # A replacement then imports the module itself.

    def _is_installed(self, package: str) -> bool:
        """Returns whether it is an installed package, and the one that a spare would find."""
        spec = PathFinder.find_spec(package)
        if spec is None:
            return False
        places = list(spec.submodule_search_locations or [spec.origin or ""])
        first = PathFinder.find_spec(package, self._first_path)
        return (
            first is not None
            and first.origin == spec.origin
            and all(_LIBRARY_FOLDERS.intersection(PurePath(each).parts) for each in places)
        )

    def _changed_variables(self) -> Changes:
        # Decoding all variables for each of thousands of imports would slow the start.
        raw: Any = os.environ._data  # type: ignore[attr-defined]
        if raw != self._raw_variables:
            self._raw_variables = dict(raw)
            now, first = dict(os.environ), self._first_variables
            self._changes = {k: now.get(k) for k in now | first if now.get(k) != first.get(k)}
        return self._changes


def _is_importing(name: str) -> bool:
    """Tells an import from `importlib.util.find_spec`, which only asks whether a module exists."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), _MAX_FINDER_FRAMES)
    caller = next((f for f, _ in frames if f.f_code.co_name == "_find_and_load_unlocked"), None)
    return caller is not None and caller.f_locals.get("name") == name


class CommonImport(NamedTuple):
    module: str
    changes: Changes  # Those that all ranks had made.
    differing: set[str]  # The variables that they had changed in different ways.


class ImportReader:
    """Follows the file, and yields each module once all of the node's ranks have imported it."""

    def __init__(self, log: int) -> None:
        self._log, self._offset = log, 0
        self._ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        self._seen: dict[str, dict[int, Changes]] = {}

    def read_new(self) -> Iterator[CommonImport]:
        text = os.pread(self._log, os.fstat(self._log).st_size - self._offset, self._offset)
        for line in text.split(b"\n")[:-1]:
            self._offset += len(line) + 1
            rank, module, changes = json.loads(line)
            by_rank = self._seen.setdefault(module, {})
            if rank in by_rank:
                continue
            by_rank[rank] = changes
            if len(by_rank) == self._ranks:
                items = [set(each.items()) for each in by_rank.values()]
                common = set.intersection(*items)
                differing = {name for name, _ in set.union(*items) - common}
                yield CommonImport(module, dict(common), differing)
