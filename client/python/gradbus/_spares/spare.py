"""Imports what the ranks have imported, until the launcher says which rank this process is.

A module that reads a variable such as RANK while it is imported would keep a wrong value. If one
does, the spare starts afresh and leaves that module, and those that were importing it, to the rank.
"""

import contextlib
import importlib
import json
import os
import select
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from gradbus._spares.import_log import Changes, CommonImport, ImportReader

# The launcher sets these only when the spare becomes a rank.
_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT"),
    *("GRADBUS_RANK", "GRADBUS_RESTART_COUNT", "GRADBUS_REPLACEMENT"),
)
# Passes the modules to leave out, one list for each fresh start, to the next.
_SKIPPED = "GRADBUS_SPARE_SKIPS"
# After so many fresh starts, it imports nothing from the last such module on.
_MAX_FRESH_STARTS = 4
_POLL_SECONDS = 0.5


class _WatchedVariables(dict[bytes, bytes]):
    """Stands in for the table behind `os.environ`, and notes who asks for a variable that it hides.

    Code that merely goes through all variables, as several libraries do, never meets those.
    """

    def __init__(self, table: dict[bytes, bytes]) -> None:
        super().__init__(table)
        self._hidden: dict[bytes, bytes | None] = {}
        self.first_read = ""
        self.readers: list[str] = []  # The modules that were being imported at that read.

    def hide(self, names: Iterable[str]) -> None:
        for name in map(os.fsencode, names):
            self._hidden.setdefault(name, self.pop(name, None))

    def with_hidden(self) -> dict[bytes, bytes]:
        return {name: value for name, value in self._hidden.items() if value is not None} | self

    def __missing__(self, name: bytes) -> NoReturn:
        if name in self._hidden and not self.readers:
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            names = [f.f_globals.get("__name__") for f in frames if f.f_code.co_name == "<module>"]
            self.first_read = os.fsdecode(name)
            self.readers = [each for each in names if each and each != "__main__"]
        raise KeyError(name)


class Spare:
    def __init__(self, log: int, launcher: int) -> None:
        self._reader, self._launcher = ImportReader(log), launcher
        self._skipped: list[list[str]] = json.loads(os.environ.pop(_SKIPPED, "[]"))
        self._first_variables = dict(os.environ)
        self._variables = _WatchedVariables(os.environ._data)  # type: ignore[attr-defined]
        self._variables.hide(_RANK_VARIABLES)
        self._imports = 0

    def wait_for_rank(self) -> None:
        """Returns once the process has a rank's variables. It exits if the launcher does."""
        with _batch_priority():
            _use_variables(self._variables)
            self._follow_ranks()
            _use_variables(self._variables.with_hidden())
        with os.fdopen(self._launcher, "rb") as socket:
            entries = socket.read().split(b"\0")[:-1]
        if not entries:
            sys.exit()
        os.environb.update(entry.partition(b"=")[::2] for entry in entries)

    def _follow_ranks(self) -> None:
        announced, following = False, True
        while True:
            before = self._imports
            for each in self._reader.read_new() if following else ():
                if self._is_called(0):
                    return
                if not self._is_skipped(each.module):
                    self._import(each)
                elif len(self._skipped) == _MAX_FRESH_STARTS + 1:
                    following = False
                    break
            if not announced and self._imports == before and before:
                announced = True
                _say(f"a spare is ready (pid {os.getpid()})")
            if self._is_called(_POLL_SECONDS):
                return

    def _is_called(self, timeout: float) -> bool:
        return bool(select.select([self._launcher], [], [], timeout)[0])

    def _is_skipped(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for each in self._skipped for name in each)

    def _import(self, wanted: CommonImport) -> None:
        self._imports += 1
        if wanted.module in sys.modules:
            return
        earlier = {name: os.environ.get(name) for name in wanted.changes}
        _change_variables(wanted.changes)
        self._variables.hide(wanted.differing)
        problem = None
        try:
            importlib.import_module(wanted.module)
        except ImportError:
            pass  # The ranks have tried an optional module too.
        except (Exception, SystemExit) as error:
            problem = f"raises {error!r}"
        if self._variables.readers:
            problem = f"reads {self._variables.first_read} in {self._variables.readers[0]}"
        elif _has_chosen_gpu():
            problem = "starts CUDA"
        if problem:
            _say(f"a spare leaves {wanted.module} to the rank, because importing it {problem}")
            self._start_afresh([wanted.module, *self._variables.readers])
        # The program will make these changes itself, and may build on the earlier values.
        _change_variables(
            {k: v for k, v in earlier.items() if os.environ.get(k) == wanted.changes[k]}
        )

    def _start_afresh(self, skipped: list[str]) -> NoReturn:
        variables = self._first_variables | {_SKIPPED: json.dumps([*self._skipped, skipped])}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"gradbus: {line}\n".encode(errors="replace"))


def _has_chosen_gpu() -> bool:
    cuda: Any = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def _use_variables(table: dict[bytes, bytes]) -> None:
    os.environ._data = os.environb._data = table  # type: ignore[attr-defined]


def _change_variables(changes: Changes) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def _batch_priority() -> Iterator[None]:
    """Keeps this process from preempting the ranks. A higher nice value could not be undone."""
    ordinary = os.sched_getscheduler(0) in (os.SCHED_OTHER, os.SCHED_BATCH)
    if ordinary:
        _set_scheduler(os.SCHED_BATCH)
    yield
    if ordinary:
        _set_scheduler(os.sched_getscheduler(os.getppid()))


def _set_scheduler(policy: int) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            os.sched_setscheduler(int(thread.name), policy, os.sched_param(0))
