"""Recovers a whole process after a failure: rejoins its groups and resets the adapters' state."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from gradbus._errors import GradbusError
from gradbus._group import Group

Owner = TypeVar("Owner")

_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def track(group: Group) -> Group:
    _groups[next(_numbers)] = group
    return group


def reset_on_rejoin(owner: Owner, reset: Callable[[Owner], None]) -> None:
    """Has `rejoin` call `reset(owner)`. `reset` must not refer to `owner`, or it would leak."""
    _resets[owner] = reset


def rejoin(*, timeout: float | None = None) -> None:
    """Re-forms every group of this process after a failure. Every rank calls it.

    Models under DDP or `hsdp()` forget the step that failed. `timeout` bounds the wait of each
    group for a daemon and for its ranks.
    """
    groups = [group for group in list(_groups.values()) if group._handle.is_open]
    # Otherwise a rank that waits in a group which has not failed would never come.
    for group in groups:
        with contextlib.suppress(GradbusError):
            group.abort("another of its groups has failed; call gradbus.rejoin()")
    # What is queued for one group may go on to use another.
    for group in groups:
        group._drain_frameworks()
    for group in groups:
        group.rejoin(timeout=timeout)
    for owner, reset in list(_resets.items()):
        reset(owner)
