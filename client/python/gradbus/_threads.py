"""Starts the package's background threads, and tells which threads report to the program."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Owner = TypeVar("Owner")


def start_thread(target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Runs `target` on a new thread, which never keeps the process from exiting."""
    thread = threading.Thread(target=target, args=arguments, name="gradbus", daemon=True)
    thread.start()
    return thread


class _Unreported(threading.local):
    """Marks a block whose errors may not reach the program, and so do not count as reported."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


unreported = _Unreported()

_fork_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def reset_after_fork(owner: Owner, reset: Callable[[Owner], None]) -> None:
    """Has a forked child call `reset(owner)`, to replace locks that threads it lacks may hold."""
    _fork_resets[owner] = reset


def _reset_all() -> None:
    for owner, reset in list(_fork_resets.items()):
        reset(owner)


os.register_at_fork(after_in_child=_reset_all)
