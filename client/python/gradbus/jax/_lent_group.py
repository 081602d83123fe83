"""Lends groups to XLA's handlers, and sees to it that their failures reach the program."""

import atexit
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import jax

from gradbus import _xla
from gradbus._C import check
from gradbus._errors import GradbusError, InvalidArgumentError
from gradbus._exit import leave_at_exit
from gradbus._group import Group
from gradbus.jax._effects import ORDER, CollectiveEffect

_lending = threading.Lock()
_groups: dict[int, "LentGroup"] = {}  # By their ids.
_abandoned: list[CollectiveEffect] = []  # Of groups that left while JAX had collectives queued.


class LentGroup:
    """A group as compiled programs know it. It does not keep the `Group` from being collected."""

    def __init__(self, group: Group) -> None:
        self.handle = group._handle
        self.effect = CollectiveEffect(f"gradbus {group.name!r}")
        self._name = group.name
        self._last_failure: GradbusError | None = None
        self.id = _xla.lend(self.handle.lend(self._leave, self._before_submit))
        self.handle.flush_callbacks.add(lambda _timeout: self.effect.wait())
        group._drain_callbacks.add(self.effect.reset)

    def __repr__(self) -> str:
        return repr(self._name)

    @contextlib.contextmanager
    def running_eagerly(self) -> Iterator[None]:
        """Surrounds a collective that the block waits for, and raises gradbus's own errors."""
        ORDER.wait_in_this_thread()
        self.effect.wait_in_this_thread()
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if self._last_failure is None or str(self._last_failure) not in str(error):
                raise
            self.effect.reset()  # Nothing was queued behind it, so nothing was skipped.
            raise self._last_failure.with_traceback(None) from None
        except (KeyboardInterrupt, SystemExit):
            # It may still be waiting on a thread of XLA's, which would hold up the exit.
            with contextlib.suppress(GradbusError):
                self.handle.abort(b"it was interrupted")
            self.handle.note_failure_reported()
            raise

    def note_failure(self, status: int, message: str) -> None:
        """Keeps a handler's failure, of which the program hears only if it reads a result."""
        try:
            if message:
                raise InvalidArgumentError(message)
            check(status)
        except GradbusError as error:
            self._last_failure = error
            self.handle.undelivered = self.handle.undelivered or error
            _watch_runtime_errors()

    def _before_submit(self) -> None:
        """Has what this thread has queued in JAX go before an operation of the `Group` itself."""
        try:
            self.effect.wait_in_this_thread()
        except jax.errors.JaxRuntimeError:
            self.handle.check()  # Its error has the right class.
            raise

    def _leave(self) -> None:
        _xla.leave(self.id)
        del _groups[self.id]
        if self.effect.is_idle():
            self.effect.reset()
        else:  # Leaving must not wait.
            _abandoned.append(self.effect)


def lend(group: Group) -> LentGroup:
    with _lending:
        for lent in list(_groups.values()):
            if lent.handle is group._handle:
                return lent
        _reset_abandoned()
        lent = LentGroup(group)
        _groups[lent.id] = lent
        return lent


def _reset_abandoned() -> None:
    while _abandoned:
        _abandoned.pop().reset()


def _note_failure(group: int, status: int, message: str) -> None:
    if lent := _groups.get(group):
        lent.note_failure(status, message)


@functools.cache
def _watch_runtime_errors() -> None:
    """Notes when JAX raises a handler's failure in the program, for which it offers no hook."""
    error_class: Any = jax.errors.JaxRuntimeError
    build = error_class.__init__

    def build_and_note(error: BaseException, *arguments: object) -> None:
        build(error, *arguments)
        for lent in list(_groups.values()):
            if lent.handle.undelivered and str(lent.handle.undelivered) in str(error):
                lent.handle.note_error_delivered()

    error_class.__init__ = build_and_note


@atexit.register
def _leave_before_jax_ends() -> None:
    """Also clears the failures, which JAX's own exit handler would print again."""
    groups = list(_groups.values())
    for lent in groups:
        leave_at_exit(lent.handle)
    for lent in groups:
        lent.effect.reset()
    _reset_abandoned()


_xla.on_failure(_note_failure)
