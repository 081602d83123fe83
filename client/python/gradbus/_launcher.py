"""What a rank knows of the `gradbus run` that replaces or drops failed ranks."""

import contextlib
import multiprocessing
import os
import sys
from typing import NoReturn

_EXIT_RESTART_ALL = 76


def launcher_recovers() -> bool:
    """Returns whether the job runs with --max-restarts or --min-ranks."""
    return bool(os.environ.get("GRADBUS_RECOVERY"))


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


def restart_all_ranks(reason: str) -> NoReturn:
    """Ends this process, and has the launcher kill the other ranks and start all again."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.write(f"gradbus: {reason}, so all ranks start again\n")
        sys.stderr.flush()
    os._exit(_EXIT_RESTART_ALL)
