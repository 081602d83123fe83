"""What a rank knows of the `gradbus run` that replaces or drops failed ranks."""

import contextlib
import multiprocessing
import os
import sys
from typing import NoReturn

from gradbus._errors import InvalidArgumentError

_EXIT_RESTART_ALONE, _EXIT_RESTART_ALL = 75, 76


def recovery_mode() -> str:
    """Returns what the launcher does about a lost rank: "replace", "shrink", or "" for nothing."""
    text = os.environ.get("GRADBUS_RECOVERY", "")
    if (mode := text.strip().lower()) not in ("", "replace", "shrink"):
        raise InvalidArgumentError(
            f"GRADBUS_RECOVERY is {text!r}; set it to replace or shrink, or unset it"
        )
    return mode


def launcher_recovers() -> bool:
    """Returns whether the job runs with --max-restarts or --min-ranks."""
    return bool(recovery_mode())


def is_replaceable(rank: int, world_size: int) -> bool:
    """Returns whether this process is that rank of such a job, and is no child of the rank."""
    launched = os.environ.get("GRADBUS_RANK"), os.environ.get("GRADBUS_WORLD_SIZE")
    return (
        launcher_recovers()
        and launched == (str(rank), str(world_size))
        and multiprocessing.parent_process() is None
    )


def is_replacement() -> bool:
    """Returns whether this process was started after the other ranks, in a lost one's place."""
    return os.environ.get("GRADBUS_REPLACEMENT") == "1"


def is_restarted() -> bool:
    """Returns whether this rank has had an earlier process."""
    return os.environ.get("GRADBUS_RESTART_COUNT", "0") != "0"


def report(line: str) -> None:
    """Prints a line in one write, so that those of several ranks do not mix."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.write(f"gradbus: {line}\n")
        sys.stderr.flush()


def restart_all_ranks(reason: str) -> NoReturn:
    """Ends this process, and has the launcher kill the other ranks and start all again."""
    report(f"{reason}, so all ranks start again")
    os._exit(_EXIT_RESTART_ALL)


def restart_this_rank(reason: str) -> NoReturn:
    """Ends this process, and has the launcher replace it without counting that as a failure."""
    report(f"{reason}, so this rank starts again")
    os._exit(_EXIT_RESTART_ALONE)
