"""Leaves the groups that the program has not left, and lets none of their failures go unreported.

Neither an exit handler nor a finalizer can raise, so such a failure changes the exit code.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import traceback
import weakref

from gradbus import _C
from gradbus._group_handle import GroupHandle
from gradbus._threads import start_thread, unreported

# Python's exit handlers cannot see the exit code, and must not hold up a process that has failed.
# So they wait only this long, for the operations that the library cannot wait for after them.
GRACE_SECONDS = 5.0

_handles: weakref.WeakKeyDictionary[GroupHandle, None] = weakref.WeakKeyDictionary()
_failures: list[str] = []
os.register_at_fork(after_in_child=_failures.clear)


def leave_when_dropped(group: object, handle: GroupHandle) -> None:
    """Has the handle leave when `group` is collected, or else at exit."""
    _hook_multiprocessing(os.getpid())
    _handles[handle] = None
    weakref.finalize(group, _leave_collected, handle).atexit = False  # type: ignore[misc]


def leave_at_exit(
    handle: GroupHandle, *, may_defer: bool = True, timeout: float | None = GRACE_SECONDS
) -> None:
    """Leaves from an exit handler. With `may_defer`, the library may wait after Python has gone."""
    crashed = _has_crashed()
    try:
        with unreported:
            if not handle.is_open:
                return
            if not crashed:
                handle.flush(timeout)
            if handle.drain(0) or handle.given_up or handle.failure_reported:
                return
            if not crashed and may_defer and handle.may_outlive_python:
                handle.close_at_exit()
            elif crashed or not handle.drain(timeout):
                _failures.append(f"group {handle.name!r} has an unfinished operation at exit")
    except RuntimeError as error:
        _failures.append(str(error))
    finally:
        handle.close()


def leave_without_raising(handle: GroupHandle) -> None:
    """Gives the unfinished operations up. A failure so far changes the exit code."""
    _leave_if_finished(handle, 0)
    handle.close()


def _has_crashed() -> bool:
    """Returns whether an exception has ended the program. Notebooks set `last_traceback` too."""
    last = getattr(sys, "last_traceback", None)
    return last is not None and last.tb_frame.f_back is None and not hasattr(sys, "ps1")


def _leave_collected(handle: GroupHandle) -> None:
    if handle.is_lent or not _leave_if_finished(handle, 0):
        start_thread(_leave_if_finished, handle, None)


def _leave_if_finished(handle: GroupHandle, timeout: float | None) -> bool:
    try:
        with unreported:
            if timeout is None and handle.is_lent:
                handle.flush()
            if not handle.drain(timeout) and not handle.given_up:
                return False
    except RuntimeError as error:
        _failures.append(str(error))
    handle.close()
    return True


def _open_handles() -> list[GroupHandle]:
    """Lists the idle groups first, since another rank may be waiting at its exit in one of them."""
    handles = [reference() for reference in _handles.keyrefs()]
    return sorted((each for each in handles if each and each.is_open), key=GroupHandle.is_busy)


@atexit.register
def _leave_all() -> None:
    for handle in _open_handles():
        leave_at_exit(handle)
    if _failures:
        _C.fail_at_exit(_failures[0].encode(errors="replace"))


@functools.cache
def _hook_multiprocessing(_pid: int) -> None:
    """Hooks the end of a process that multiprocessing has forked, which runs no exit handlers."""
    module = sys.modules.get("multiprocessing")
    if module and module.parent_process() and module.get_start_method(allow_none=True) != "spawn":
        from multiprocessing.util import Finalize  # noqa: PLC0415 - it is loaded already

        Finalize(None, _end_forked_process, exitpriority=-1000)


def _end_forked_process() -> None:
    error = sys.exc_info()[1]
    if error is not None and (not isinstance(error, SystemExit) or error.code):
        return
    # Some versions of Python call this from an exit handler, which cannot see a failure.
    in_sight = any(
        frame.f_code.co_name == "_bootstrap" for frame, _ in traceback.walk_stack(sys._getframe())
    )
    timeout = None if in_sight else GRACE_SECONDS
    threading._shutdown()  # type: ignore[attr-defined]  # Its threads may still use the groups.
    for handle in _open_handles():
        leave_at_exit(handle, may_defer=False, timeout=timeout)
    if _failures:
        with contextlib.suppress(OSError, ValueError):
            print(f"gradbus: nobody has heard of this failure: {_failures[0]}", file=sys.stderr)
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(_C.EXIT_UNREPORTED_FAILURE)
