"""The package's exceptions: one for each gradbus_status."""

import enum


class Touched(enum.IntFlag):
    """What a failure may have left partly written. It is false if nothing."""

    NOTHING = 0
    OUTPUTS = 1
    ACCUMULATORS = 2
    EARLIER = 4  # Nothing of this operation, but of an earlier one that failed too.


class GradbusError(RuntimeError):
    """The base of all gradbus errors. `ranks` holds the lowest 16 ranks at fault, if any."""

    def __init__(
        self, message: str, ranks: tuple[int, ...] = (), touched: Touched = Touched.NOTHING
    ) -> None:
        super().__init__(message)
        self.ranks = ranks
        self.touched = touched


class InvalidArgumentError(GradbusError, ValueError):
    """The call was refused and had no effect."""


class OutOfRangeError(GradbusError):
    """A rank's tensor runs past the end of its allocation."""


class MismatchError(GradbusError):
    """Ranks disagree. No array was written."""


class RankLostError(GradbusError):
    """A rank died, exited or left."""


class DeadlineExceededError(GradbusError):
    """A rank did not arrive in time."""


class DaemonUnavailableError(GradbusError):
    """No daemon could be reached."""


class DaemonLostError(GradbusError):
    """The daemon exited or froze."""


class AbortedError(GradbusError):
    """A rank aborted the group."""


class ResourceExhaustedError(GradbusError):
    """A limit of gradbus or of the machine was reached."""


class UnsupportedError(GradbusError):
    """gradbus cannot do what was asked."""


class GpuFailedError(GradbusError):
    """CUDA or NCCL reported an error."""


_BY_STATUS: dict[int, type[GradbusError]] = {
    2: InvalidArgumentError,
    3: OutOfRangeError,
    4: MismatchError,
    5: RankLostError,
    6: DeadlineExceededError,
    7: DaemonUnavailableError,
    8: DaemonLostError,
    9: AbortedError,
    10: ResourceExhaustedError,
    11: UnsupportedError,
    13: GpuFailedError,
}


# The errors that a rejoin mends. All others would come again.
LOSSES = (RankLostError, DaemonLostError, DeadlineExceededError, GpuFailedError)


def status_of(kind: type[GradbusError]) -> int:
    return next(status for status, each in _BY_STATUS.items() if issubclass(kind, each))


def error_of(status: int, message: str, ranks: tuple[int, ...], touched: int) -> GradbusError:
    """Returns the exception for a gradbus_status. The compiled module calls this."""
    return _BY_STATUS.get(status, GradbusError)(message, ranks, Touched(touched))
