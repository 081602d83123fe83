"""Lets a program survive a failed GPU operation, and check for one before it uses results."""

import os
from collections.abc import Callable

from gradbus import _C

_enabled = False
_on_enabling: list[Callable[[], object]] = []
# The fences that streams were told to wait for, with how a thread waits for each. The key is the
# group and, for a message, its fence. Of a group's collectives only the last is kept.
_unconfirmed: dict[tuple[object, int], tuple[int, Callable[[], object]]] = {}
os.register_at_fork(after_in_child=_unconfirmed.clear)


def enable_recovery() -> None:
    """Keeps this process alive when an operation fails that a CUDA stream waits for.

    The stream then goes on with undefined outputs, so call `confirm` before using any result.
    """
    global _enabled
    _enabled = True
    _C.enable_recovery()
    while _on_enabling:
        _on_enabling.pop()()


def once_recovery_is_enabled(action: Callable[[], object]) -> None:
    if _enabled:
        action()
    else:
        _on_enabling.append(action)


def confirm() -> None:
    """Waits for every operation that a CUDA stream was told to wait for, and raises if one failed.

    It goes on raising until that operation's group has rejoined or left. Without `enable_recovery`
    it returns at once, since such a failure ends the process.
    """
    for key, entry in _unconfirmed.copy().items():
        entry[1]()
        if _unconfirmed.get(key) is entry:
            _unconfirmed.pop(key, None)


def note_stream_wait(group: object, fence: int, wait: Callable[[], object], message: bool) -> None:
    key = group, fence if message else 0
    if _enabled and fence > _unconfirmed.get(key, (0,))[0]:
        _unconfirmed[key] = fence, wait


def forget_stream_waits(group: object) -> None:
    for key in _unconfirmed.copy():
        if key[0] is group:
            _unconfirmed.pop(key, None)
