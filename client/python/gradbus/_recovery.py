"""Recovers a whole process after a failure: rejoins its groups and resets the adapters' state.

A replacement joins its groups one after another, so the survivors rejoin theirs in the same order.
Whoever waits for a group watches the earlier ones, since a further replacement begins with those.
If one fails, it aborts all its groups, which tells the ranks that wait elsewhere, and starts over.
"""

import collections
import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gradbus._arguments import to_milliseconds
from gradbus._errors import LOSSES, AbortedError, DaemonLostError, GradbusError, UnsupportedError
from gradbus._group import Group
from gradbus._group_handle import GroupHandle
from gradbus._launcher import launcher_recovers
from gradbus._location import publish_location

Owner = TypeVar("Owner")

# A wait for one group looks at the others this often.
_WATCH_MS = 10
# The reasons with which this module aborts groups although nothing was lost.
_REJOINS = "another of its groups has failed; call gradbus.rejoin()"
_OWN_ERROR = "it has failed although nothing was lost"

_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_replaced: weakref.WeakSet[Group] = weakref.WeakSet()  # This process took a lost rank's place.
_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_shrink_checks: weakref.WeakKeyDictionary[Any, Callable[[], str | None]] = (
    weakref.WeakKeyDictionary()
)
# How many operations had been submitted at the last few calls of `rejoin` that followed no loss.
_rejoined_at: collections.deque[int] = collections.deque(maxlen=16)


class RejoinInterrupted(GradbusError):  # noqa: N818 - it asks for another try, and reports no error
    """A further failure, `cause`, has come during a rejoin. Abort the groups and start over."""

    def __init__(self, cause: GradbusError) -> None:
        super().__init__(str(cause), cause.ranks)
        self.cause = cause


def open_groups() -> list[Group]:
    """Returns the groups of this process, in the order in which it joined them."""
    return [group for group in list(_groups.values()) if group._handle.is_open]


def reset_on_rejoin(owner: Owner, reset: Callable[[Owner], None]) -> None:
    """Has `rejoin` call `reset(owner)`. `reset` must not refer to `owner`, or it would leak."""
    _resets[owner] = reset


def check_before_shrinking(owner: object, find_obstacle: Callable[[], str | None]) -> None:
    """While `owner` lives, shrinking is refused if `find_obstacle()` names what would go wrong."""
    _shrink_checks[owner] = find_obstacle


def reset_adapters() -> None:
    """Has models under DDP or `hsdp()` forget the step that failed."""
    for owner, reset in list(_resets.items()):
        reset(owner)


def abort_groups(cause: GradbusError | None = None) -> list[Group]:
    """Ends every group and unfinished rejoin of this process, and returns the groups.

    Otherwise a rank that waits in a group which has not failed would never come. If `cause` or any
    group's failure is a loss, the other ranks get an error of the same type.
    """
    groups = open_groups()
    loss = loss_among([cause, *failures_of(groups)])
    for group in groups:
        _abort(group._handle, loss)
    # What is queued for one group may go on to use another.
    for group in groups:
        group._drain_frameworks()
    return groups


class Rejoining:
    """One try at re-forming `groups`, which come from `abort_groups`.

    Its methods raise RejoinInterrupted if it is worth starting over. Other errors are final.
    """

    def __init__(
        self, groups: Sequence[Group], *, shrink: bool = False, timeout: float | None = None
    ) -> None:
        for find_obstacle in list(_shrink_checks.values()) if shrink else ():
            if obstacle := find_obstacle():
                raise UnsupportedError(
                    f"the job cannot go on with fewer ranks, because {obstacle}; replace lost "
                    "ranks instead, as `gradbus run --max-restarts N` does"
                )
        self._groups = list(groups)
        self._shrink = shrink
        self._timeout_ms = to_milliseconds(timeout)
        self._finished = 0

    def finish(self, group: Group) -> None:
        """Waits until this group and all earlier ones have re-formed."""
        for each in self._groups[self._finished : self._groups.index(group) + 1]:
            try:
                self._rejoin(each._handle)
            finally:
                each._read_assignment()
            self._finished += 1

    def finish_all(self) -> None:
        if self._groups:
            self.finish(self._groups[-1])

    def check(self) -> None:
        """Raises if a group that has re-formed has failed again."""
        failures = failures_of(self._groups[: self._finished])
        if final := [failure for failure in failures if not _is_mendable(failure)]:
            raise final[0]
        if failures:
            raise RejoinInterrupted(loss_among(failures) or failures[0])

    def _rejoin(self, handle: GroupHandle) -> None:
        # An earlier try has aborted its attempt, perhaps just after the group had formed.
        if handle.rejoining:
            try:
                self._wait(handle)
                if handle.failure() is None:  # The library has begun anew, with a new daemon.
                    return
            except RejoinInterrupted:
                if handle.rejoining:
                    raise
        self._wait(handle)

    def _wait(self, handle: GroupHandle) -> None:
        def formed(wait_ms: int) -> bool:
            try:
                return handle.rejoin(self._shrink, self._timeout_ms, wait_ms)
            except GradbusError as error:
                if _comes_from_abort(error):
                    raise RejoinInterrupted(error) from None
                raise

        while not formed(_WATCH_MS):
            try:
                self.check()
            except RejoinInterrupted:
                # A rank may have seen all its groups form, and have left them since.
                if formed(0):
                    return
                raise


def rejoin(*, shrink: bool = False, timeout: float | None = None) -> None:
    """Re-forms every group of this process after a failure. Every rank calls it.

    It waits for a new process in each lost rank's place, or with `shrink` goes on without them. It
    starts over if a further rank or a daemon is lost meanwhile. `timeout` bounds each wait of a
    group for a daemon and for its ranks. Models under DDP or `hsdp()` forget the step that failed.

    Called in an `except` block although nothing was lost or aborted, it raises that block's
    exception again, since repeating the step would only repeat the error.
    """
    to_milliseconds(timeout)  # A call that is refused aborts nothing.
    _refuse_own_error(open_groups())
    cause = None
    while True:
        _reform(cause, shrink=shrink, timeout=timeout)
        try:
            reset_adapters()
            return
        except GradbusError as error:  # An adapter has used a group, which has failed again.
            if not _is_mendable(error):
                raise
            cause = error


def join_group(begin: Callable[[], tuple[GroupHandle, int]]) -> Group:
    """Joins a group. `begin` starts that, and returns a handle and the fence of its forming."""
    while True:
        handle, formed = begin()
        try:
            _wait_for_join(handle, formed)
            break
        except RejoinInterrupted as interruption:
            cause = interruption.cause
            _abort(handle, loss_among([cause]))
            handle.close()
        except BaseException:
            handle.close()
            raise
        groups = open_groups()
        # The other ranks start over, which this one can follow only if it has done nothing yet.
        used = any(each._handle.submitted() or each._handle.is_lent for each in groups)
        if used or not all(each in _replaced for each in groups):
            abort_groups(cause)
            raise cause
        _reform(cause)
    group = _groups[next(_numbers)] = Group(handle, handle.name)
    if handle.is_replacement():
        _replaced.add(group)
    publish_location(handle)
    return group


def _wait_for_join(handle: GroupHandle, formed: int) -> None:
    """Waits for a new group. In a job that replaces ranks, it watches the earlier ones as well."""
    groups = open_groups()
    replaces = launcher_recovers() or any(g in _replaced for g in groups)
    if not groups or not replaces or any(group._handle.failure_reported for group in groups):
        handle.wait(formed)
        return
    try:
        while not handle.wait_briefly(formed, _WATCH_MS):
            loss = loss_among(failures_of(groups))
            if loss is not None and not handle.wait_briefly(formed, 0):
                raise RejoinInterrupted(loss)
    except (*LOSSES, AbortedError) as error:
        lost_too = loss_among(failures_of(groups)) is not None
        if lost_too or isinstance(error, DaemonLostError) or _comes_from_abort(error):
            raise RejoinInterrupted(error) from None
        raise


def _reform(
    cause: GradbusError | None, *, shrink: bool = False, timeout: float | None = None
) -> None:
    while True:
        try:
            Rejoining(abort_groups(cause), shrink=shrink, timeout=timeout).finish_all()
            return
        except RejoinInterrupted as interruption:
            cause = interruption.cause
        except GradbusError as error:
            abort_groups(error)  # Those that have re-formed may hold a rank that is lost.
            raise


def _refuse_own_error(groups: list[Group]) -> None:
    """Raises on every rank if the failure is one of the program, which would come again."""
    failures = failures_of(groups)
    error: BaseException | None = next((each for each in failures if _OWN_ERROR in str(each)), None)
    if error is None:
        if loss_among(failures) is not None:
            _rejoined_at.clear()
            return
        if failures and all(map(_is_mendable, failures)):
            return
        error = sys.exc_info()[1] or _repetition(groups)
    if error is None:
        return
    for group in groups:
        with contextlib.suppress(GradbusError):
            group.abort(f"{_OWN_ERROR}: {error!r}")
    raise error


def _repetition(groups: list[Group]) -> GradbusError | None:
    """Notes a rejoin that follows no loss, and returns an error if those have become a loop."""
    _rejoined_at.append(sum(group._handle.submitted() for group in groups))
    progress = {after - before for before, after in itertools.pairwise(_rejoined_at)}
    if len(_rejoined_at) != _rejoined_at.maxlen or len(progress) > 1:
        return None
    _rejoined_at.clear()
    return AbortedError(
        f"gradbus.rejoin() was called {_rejoined_at.maxlen} times at the same point, and no rank "
        "or daemon was lost; mend the error that leads to the call"
    )


def _abort(handle: GroupHandle, loss: GradbusError | None) -> None:
    with contextlib.suppress(GradbusError):  # Without a daemon, it has failed already.
        if loss is None:
            handle.abort(_REJOINS.encode())
        else:
            handle.abort(str(loss).encode(errors="replace"), type(loss))
    handle.note_failure_reported()


def failures_of(groups: Sequence[Group]) -> list[GradbusError]:
    failures = (group._handle.failure() for group in groups if group._handle.is_open)
    return [failure for failure in failures if failure is not None]


def loss_among(errors: Sequence[GradbusError | None]) -> GradbusError | None:
    """Returns the first loss, preferring one that names its ranks to one that was passed on."""
    losses = [error for error in errors if isinstance(error, LOSSES)]
    return min(losses, key=lambda loss: not loss.ranks, default=None)


def _is_mendable(failure: GradbusError) -> bool:
    return isinstance(failure, (*LOSSES, AbortedError)) and _OWN_ERROR not in str(failure)


def _comes_from_abort(error: GradbusError) -> bool:
    """Whether a join has failed because another rank has called `abort_groups`."""
    if isinstance(error, AbortedError):
        return _REJOINS in str(error)
    # The library goes on trying after a DaemonLostError, until the time has run out.
    return isinstance(error, LOSSES) and not isinstance(error, DaemonLostError) and not error.ranks
