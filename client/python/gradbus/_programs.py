"""The entry points of the wheel's commands. Each executes the package's program of that name."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _exec(name: str) -> NoReturn:
    # Python ignores these, and so would the program and whatever it starts.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def gradbus() -> NoReturn:
    _exec("gradbus")


def gradbusd() -> NoReturn:
    _exec("gradbusd")
