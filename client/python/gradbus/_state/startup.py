"""Follows a script's start-up, which lasts from its first join until its first step or epoch."""

import contextlib
import os
import sys
import time
import weakref
from array import array
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from gradbus._errors import LOSSES, InvalidArgumentError
from gradbus._group import _REDUCTIONS, Group
from gradbus._launcher import is_replacement, recovery_mode, restart_this_rank
from gradbus._state import failures
from gradbus._state.replay import Recording

_DEFAULT_TIMEOUT = 30 * 60


class Startup:
    """What a replacement of another rank will need from this one."""

    def __init__(self, first: Group, timeout: float | None) -> None:
        self.recording = Recording()
        self._first, self._timeout = first._handle, timeout or _DEFAULT_TIMEOUT
        # Whether it is a replacement that has yet to take a step.
        self.catching_up = is_replacement()
        self.is_over = False
        self.seconds = 0.0  # About how long it took.
        self._began = time.monotonic()
        self._models: list[weakref.ref[Any]] = []

    @property
    def timeout(self) -> float:
        """That of the first group, as it is now."""
        return self._first.changed_timeout or self._timeout

    def models(self) -> list[Any]:
        """Returns those that began with rank 0's values, which a replacement does not get."""
        return [model for reference in self._models if (model := reference()) is not None]


_startups: dict[int, Startup] = {}  # By process, so that a forked child has none.


def current() -> Startup | None:
    """Returns this process's start-up, once it has joined a group of a job that recovers."""
    return _startups.get(os.getpid())


def note_join(group: Group, timeout: float | None) -> None:
    if not (mode := recovery_mode()):
        return
    if (startup := current()) is None:
        startup = _startups[os.getpid()] = Startup(group, timeout)
        if mode == "replace":
            _restart_after_uncaught_loss(startup)
    if mode == "replace" and not startup.is_over:
        startup.recording.watch(group._handle)


def end() -> Startup:
    startup = _startups[os.getpid()]
    if startup.is_over:
        raise InvalidArgumentError(
            "State: this process has run the loop of another State; name everything in one, and "
            "make each phase of the training one of its epochs"
        )
    startup.recording.end()
    # The CPU time stands for the imports. A spare's age would include its wait.
    startup.is_over = True
    startup.seconds = time.monotonic() - startup._began + time.process_time()
    return startup


@contextlib.contextmanager
def initial_broadcast(group: Group, model: object) -> Iterator[bool]:
    """Surrounds the broadcast of a model's initial values, and yields whether to make it.

    The survivors keep no copy of those values. Their replay tells a replacement to do without.
    """
    startup = current()
    if startup is not None and not startup.is_over:
        startup._models.append(weakref.ref(model))
    if startup is None or startup.is_over or recovery_mode() != "replace":
        yield True
        return
    vote = (None, 0, 0, _REDUCTIONS["max"], 0, 1.0)
    startup.recording.add(group._handle, "all_reduce", array("B", [1]), *vote)
    with startup.recording.paused():
        replayed = array("B", [0])
        group._handle.wait(group._handle.all_reduce(replayed, *vote))
        yield not replayed[0]


def _restart_after_uncaught_loss(startup: Startup) -> None:
    """Has a process that ends only because another was lost say so in its exit code."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        loss = failures.loss_behind(error)
        if loss is None or not isinstance(error, LOSSES):
            show(kind, error, trace)
        if startup.catching_up and failures.has_mismatch():
            failures.restart_all("a replacement's start-up differs from the others'")
        if loss is not None and startup.catching_up:
            restart_this_rank(f"a further failure has spoiled its start-up ({loss})")
        if loss is not None:
            failures.restart_all(f"a failure came outside a step ({loss})")

    sys.excepthook = hook
