"""The compiled module of client/xla, which holds the handlers of gradbus.jax."""

from collections.abc import Callable

def handlers() -> dict[str, object]:
    """Returns the capsule of the collective's handler for each of XLA's platforms."""

def lend(address: int) -> int:
    """Lets the handlers use a gradbus_group, and returns the id by which programs name it."""

def leave(group: int) -> None:
    """Calls gradbus_finish on a lent group, once no handler is inside a call on it."""

def on_failure(callback: Callable[[int, int, str], None]) -> None:
    """Has a handler that fails call `callback(group, status, message)` on its own thread."""
