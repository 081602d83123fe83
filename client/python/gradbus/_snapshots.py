"""Commits named arrays to shared memory that outlives the process, and restores them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradbus._errors import InvalidArgumentError
from gradbus._group import Group


class Buffer(NamedTuple):
    """A contiguous array on the host or a GPU, or bytes.

    A `replicated` one has the same bytes on all ranks that commit one of its name. A `background`
    one must stay unchanged until `wait_for_copies`, `wait`, `agree` or the next commit returns.
    """

    name: str
    array: Any
    replicated: bool = False
    background: bool = False


class Snapshots:
    """The snapshots of a group, which last until it is left. gradbus.h describes each call.

    Ctrl-C ends a collective call by aborting the group.
    """

    def __init__(self, group: Group) -> None:
        self._group = group  # Dropping it would leave the group.
        self._handle = group._handle

    def agree(self) -> int | None:
        """Returns the newest step that is whole for all ranks. Collective, after each join."""
        self.wait_for_copies()
        step = self._handle.snapshot_agree()
        return step if step >= 0 else None

    def commit(self, step: int, buffers: Sequence[Buffer]) -> None:
        """Collective. Once it returns, no rollback goes further back than the commit before it."""
        if not 0 <= step < 2**63:
            raise InvalidArgumentError(f"cannot commit step {step}; steps are 0 to 2**63 - 1")
        self.wait_for_copies()
        arrays: list[object] = []
        try:
            self._handle.snapshot_commit(step, list(buffers), arrays)
        finally:  # Ctrl-C may come just as it succeeds.
            self._handle.snapshot_arrays = arrays

    def wait(self) -> None:
        """Collective. Blocks until the last commit is whole on all ranks."""
        self.wait_for_copies()
        self._handle.snapshot_wait()

    def wait_for_copies(self) -> None:
        """Blocks until this rank's background buffers may change again."""
        if (arrays := self._handle.snapshot_arrays) and self._handle.is_open:
            self._handle.snapshot_wait_for_copies()
            if self._handle.snapshot_arrays is arrays:  # Another thread may have committed since.
                self._handle.snapshot_arrays = []

    def read(self, name: str) -> bytes:
        """Returns what this rank has committed under `name` in the agreed step."""
        contents = bytearray(self._handle.snapshot_size(name))
        self.restore([Buffer(name, contents)])
        return bytes(contents)

    def restore(self, buffers: Sequence[Buffer]) -> None:
        """Fills the arrays from the agreed step. It waits for no other rank."""
        self._handle.snapshot_restore(list(buffers))

    def close(self, *, discard: bool = False) -> None:
        """Stops reading the arrays. With `discard` it is collective, and frees the snapshots."""
        self.wait_for_copies()
        if discard:
            self._handle.snapshot_discard()
