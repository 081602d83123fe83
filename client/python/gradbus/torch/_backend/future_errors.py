"""Tells whether the program has read the error of a future that it asked for."""

import weakref

from gradbus._errors import GradbusError
from gradbus._fence import Fence
from gradbus._group_handle import GroupHandle
from gradbus._threads import unreported

_unread: weakref.WeakKeyDictionary[GroupHandle, list[str]] = weakref.WeakKeyDictionary()


def wait_for_future(fence: Fence) -> None:
    """Waits on behalf of a future. A failure counts as reported only once the future is read."""
    try:
        with unreported:
            fence.wait()
    except GradbusError as error:
        _unread.setdefault(fence._handle, []).append(str(error))
        raise


def note_error_read(error: RuntimeError) -> None:
    for handle, messages in list(_unread.items()):
        if any(message in str(error) for message in messages):
            del _unread[handle]
            handle.note_failure_reported()
