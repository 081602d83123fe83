"""Follows errors through PyTorch's futures, which keep only their text."""

import collections
import weakref

from gradbus._errors import GradbusError, Touched
from gradbus._fence import Fence
from gradbus._group_handle import GroupHandle
from gradbus._threads import unreported

_unread: weakref.WeakKeyDictionary[GroupHandle, list[str]] = weakref.WeakKeyDictionary()
# The latest errors that have gone into futures, without the tracebacks that would hold tensors.
_Parts = tuple[type[GradbusError], str, tuple[int, ...], Touched]
_passed: collections.deque[_Parts] = collections.deque(maxlen=64)


def wait_for_pytorch(fence: Fence) -> None:
    """Waits on behalf of a future of PyTorch's own, which it always reads."""
    try:
        fence.wait()
    except GradbusError as error:
        if (parts := (type(error), str(error), error.ranks, error.touched)) not in list(_passed):
            _passed.append(parts)
        raise


def wait_for_future(fence: Fence) -> None:
    """Waits on behalf of a future. A failure counts as reported only once the future is read."""
    try:
        with unreported:
            wait_for_pytorch(fence)
    except GradbusError as error:
        _unread.setdefault(fence._handle, []).append(str(error))
        raise


def restore_error(error: RuntimeError) -> RuntimeError:
    """Notes that the program gets this error, and returns it as it was before any future."""
    text = str(error)
    for handle, messages in list(_unread.items()):
        if any(message in text for message in messages):
            del _unread[handle]
            handle.note_failure_reported()
    if type(error) is RuntimeError:
        for kind, message, ranks, touched in reversed(list(_passed)):
            if f"{kind.__name__}: {message}" in text:
                return kind(message, ranks, touched)
    return error
