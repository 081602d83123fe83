"""Tells a lost rank or daemon from the program's own errors."""

from typing import NoReturn

from gradbus import _recovery
from gradbus._errors import LOSSES, GradbusError, MismatchError, UnsupportedError
from gradbus._launcher import recovery_mode, restart_all_ranks


def _group_failures() -> list[GradbusError]:
    return _recovery.failures_of(_recovery.open_groups())


def has_mismatch() -> bool:
    return any(isinstance(failure, MismatchError) for failure in _group_failures())


def loss_behind(error: BaseException) -> GradbusError | None:
    """Returns the loss that may have caused an exception, if nothing else has failed a group.

    The exception's own type says little: frameworks wrap errors, and on a GPU the program computes
    with a failed operation's outputs. If the error is the program's own, it comes again.
    """
    failures = _group_failures() if isinstance(error, Exception) else []
    only_losses = all(isinstance(failure, LOSSES) for failure in failures)
    return _recovery.loss_among(failures) if only_losses else None


def restart_all(reason: str) -> NoReturn:
    """Has the launcher start all ranks again, which then resume from the snapshot."""
    if recovery_mode() != "replace":
        raise UnsupportedError(
            f"the job cannot go on in these processes, because {reason}; run it with "
            "`gradbus run --max-restarts N`"
        )
    restart_all_ranks(reason)
