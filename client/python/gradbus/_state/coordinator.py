"""Commits each step together with the other ranks, and takes them all back to one after a loss.

A recovery has the same phases on every rank. A replacement runs the script's start-up and the code
at the top of the epoch, while the survivors replay the operations of both. After each, the ranks
vote on whether they can go on together. If they cannot, all start again from the snapshot.
"""

import os
import pickle
import sys
import time
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from gradbus import _C, _recovery
from gradbus._arguments import to_milliseconds
from gradbus._client import connect, world
from gradbus._confirmation import confirm, enable_recovery
from gradbus._copies import Unfinished
from gradbus._errors import (
    LOSSES,
    AbortedError,
    DeadlineExceededError,
    GradbusError,
    InvalidArgumentError,
    MismatchError,
)
from gradbus._launcher import recovery_mode, report, restart_all_ranks
from gradbus._snapshots import Buffer, Snapshots
from gradbus._state import failures, startup
from gradbus._state.batches import Batches, Place, counts_up
from gradbus._state.contents import Contents, Skeletons
from gradbus._state.replay import Recording

_MANIFEST = "manifest"
# After so many recoveries with no step and no new process between them, the loss is no accident.
_MAX_FRUITLESS_RECOVERIES = 5
# For so many steps, a replacement may submit what the others did only in their first steps.
_WARM_UP_STEPS = 3


class Epoch(NamedTuple):
    position: int
    name: int | str | None  # What the script sees of it, if that is simple.


class Manifest(NamedTuple):
    """Describes one rank's snapshot."""

    command: list[str]
    steps: int
    epoch: Epoch | None
    epoch_start: Skeletons  # The generators and small objects as the epoch began.
    place: Place
    startup_digest: bytes
    epoch_digest: bytes
    replicas_are_equal: bool
    skeletons: Skeletons


class Coordinator:
    """Making one ends the start-up, and finds out from the other ranks where the job is."""

    def __init__(self, contents: Contents) -> None:
        self.steps = 0  # How many have begun, and have not been rolled back.
        self._contents = contents
        self._command = list(sys.argv)
        self._epoch: Epoch | None = None
        self._epoch_start: Skeletons = {}
        self._epoch_top = Recording()  # The operations between an epoch's start and its steps.
        self._epoch_began = time.monotonic()
        self._batches: Batches | None = None
        self._next_commit = 0
        self._replicas_are_equal = True
        self._replaced_at: int | None = None  # The step at which ranks were last replaced.
        self._mixed = False  # The last recovery had both survivors and replacements.
        self._reports = False  # This rank was its first survivor.
        self._fruitless = (0, 0)  # A step, and how many recoveries have come back to it.

        enable_recovery()
        if startup.current() is None:
            world()
        self._startup = startup.end()
        self._group = connect().join(name="state", timeout=self._patience())
        self._snapshots = Snapshots(self._group)
        self._resumed = self._agree(is_new=True)  # What this process has yet to restore.
        contents.begin(
            self._startup.models(), self._snapshots.wait_for_copies, check=self._resumed is None
        )

    def epochs(self, epochs: Iterable[Any]) -> Iterator[Any]:
        """Yields the epochs from the one that the job is in."""
        resumed, first = self._resumed, 0
        if counts_up(epochs):
            first = resumed.epoch.position if resumed and resumed.epoch else epochs.start
            epochs = range(first, epochs.stop)
        for index, value in enumerate(epochs, first):
            epoch = Epoch(index, value if isinstance(value, (int, str)) else None)
            if self._resumed is None:
                start = self._contents.save_generators() | self._contents.save_small()
            elif epoch == self._resumed.epoch:
                self._contents.load_small(start := self._resumed.epoch_start)
            else:
                continue
            self._begin_epoch(epoch, start)
            yield value
        if self._resumed is not None:
            raise InvalidArgumentError(
                f"State: this process has not come to step {self._resumed.steps}, where the job "
                "is; have the script run the same epochs each time it starts"
            )

    def begin_steps(self, batches: Batches) -> None:
        self._batches = batches
        self._epoch_top.end()
        if self._resumed is None:
            self.commit(wait=True)
        else:
            self._restore(self._resumed, is_new=True)
            self._resumed = None
        self._startup.catching_up = False

    def commit(self, *, wait: bool = False) -> None:
        """Commits the state as it is, or recovers. With `wait`, it waits for the other ranks."""
        assert self._batches is not None
        try:
            self._check_operations()
            if self._group._handle.changed_timeout != self._startup.timeout:
                self._group.set_timeout(self._startup.timeout)
            try:
                self._submit_commit()
            except MismatchError:
                if not self._replicas_are_equal or failures.has_mismatch():
                    raise
                self._replicas_are_equal = False  # As when each rank changes its own DDP model.
                self._submit_commit()
            self._next_commit += 1
            self._contents.after_commit()
            self._batches.forget_committed()
            if wait:
                self._snapshots.wait()
            return
        except RuntimeError as error:
            if (loss := self.loss_behind(error)) is None:
                raise
        self.recover(loss)

    def loss_behind(self, error: BaseException) -> GradbusError | None:
        """Returns the loss to recover from, or None if the exception is the program's own."""
        warming_up = (
            self._replaced_at is not None and self.steps <= self._replaced_at + _WARM_UP_STEPS
        )
        if warming_up and failures.has_mismatch():
            failures.restart_all("a replacement's first steps differ from the others' steps")
        return failures.loss_behind(error)

    def recover(self, loss: GradbusError) -> None:
        began = time.monotonic()
        cause, timeouts = loss, 0
        while True:
            attempt_began = time.monotonic()
            try:
                self._roll_back(cause)
                break
            except _recovery.RejoinInterrupted as interruption:
                cause = interruption.cause
            except RuntimeError as error:
                if failures.has_mismatch():
                    failures.restart_all("a replacement's start-up differs from the others'")
                further = error if isinstance(error, LOSSES) else failures.loss_behind(error)
                timeouts += isinstance(error, DeadlineExceededError)
                if further is None or timeouts > _MAX_FRUITLESS_RECOVERIES:
                    raise
                cause = further
            self._epoch_began += time.monotonic() - attempt_began  # Waiting draws no batches.
        if self._reports:
            seconds = time.monotonic() - began
            report(f"resuming at step {self.steps}, {seconds:.2f} s after this: {loss}")

    def leave_spoiled_step(self, loss: GradbusError) -> NoReturn:
        """Ends a process whose loop has ended with a step that must be repeated."""
        reason = f"the loop was left after a step that had failed ({loss})"
        if recovery_mode() == "replace":
            restart_all_ranks(reason)
        report(f"{reason}; put the `break` within `with step:`")
        os._exit(_C.EXIT_UNREPORTED_FAILURE)  # Python ignores what a closing generator raises.

    def _begin_epoch(self, epoch: Epoch, start: Skeletons) -> None:
        self._epoch, self._epoch_start, self._epoch_began = epoch, start, time.monotonic()
        self._epoch_top.stop()
        self._epoch_top = Recording()
        if recovery_mode() == "replace":
            for group in _recovery.open_groups():
                if group is not self._group:
                    self._epoch_top.watch(group._handle)
            self._epoch_top.mark()

    def _submit_commit(self) -> None:
        assert self._batches is not None
        skeletons, buffers = self._contents.save(replicate=self._replicas_are_equal)
        manifest = Manifest(
            self._command,
            self.steps,
            self._epoch,
            self._epoch_start,
            self._batches.place,
            self._startup.recording.digest,
            self._epoch_top.digest,
            self._replicas_are_equal,
            skeletons,
        )
        self._snapshots.commit(
            self._next_commit, [Buffer(_MANIFEST, pickle.dumps(manifest)), *buffers]
        )

    def _roll_back(self, loss: GradbusError) -> None:
        replaces = recovery_mode() == "replace"
        if replaces and (obstacle := self._obstacle()):
            failures.restart_all(f"{obstacle} ({loss})")
        groups = _recovery.abort_groups(loss)
        rejoining = _recovery.Rejoining(groups, shrink=not replaces, timeout=self._patience())
        by_handle = {group._handle: group for group in groups}
        timeout = to_milliseconds(self._patience())
        replay = self._startup.recording.replay(lambda h: rejoining.finish(by_handle[h]), timeout)
        rejoining.finish(self._group)
        replay.wait()
        manifest = self._agree(is_new=False)
        assert manifest is not None
        rejoining.finish_all()
        if self._fruitless[1] > _MAX_FRUITLESS_RECOVERIES:
            raise AbortedError(
                f"step {manifest.steps} has failed {self._fruitless[1]} times although no process "
                f"was lost; the last cause was: {loss}"
            )
        self._epoch_top.replay(lambda _: None, timeout).wait()
        self._restore(manifest, is_new=False)

    def _obstacle(self) -> str | None:
        """Says why this process cannot go on after a loss, if it cannot."""
        for code, recording in (("script", self._startup.recording), ("epoch", self._epoch_top)):
            if recording.obstacle:
                return f"the code at the top of the {code} {recording.obstacle}"
        return self._contents.obstacle()

    def _agree(self, *, is_new: bool) -> Manifest | None:
        """Finds the last commit that all ranks have, and restarts unless all can resume there."""
        commit = self._snapshots.agree()
        manifest: Manifest | None = None
        if commit is not None:
            manifest, self._next_commit = pickle.loads(self._snapshots.read(_MANIFEST)), commit + 1
        rank, size = self._group.rank, self._group.world_size
        any_new, survivor, same_script, differs, late_groups, other_epoch = self._vote(
            is_new,
            0 if is_new else size - rank,
            manifest is not None and (not is_new or manifest.command == self._command),
            manifest is not None and manifest.startup_digest != self._startup.recording.digest,
            _recovery.open_groups()[-1] is not self._group,
            not is_new and manifest is not None and manifest.epoch != self._epoch,
        )
        if not same_script:  # One launch may run several scripts in turn.
            manifest = None
        self._mixed = bool(any_new and survivor)
        self._reports = survivor == size - rank
        if survivor and manifest is None:
            failures.restart_all("no step has been committed on all ranks")
        if other_epoch:
            failures.restart_all("the loss came between two epochs")
        if self._mixed and differs:
            failures.restart_all("a replacement has shared other data during its start-up")
        if self._mixed and late_groups:
            failures.restart_all("a group was made after the loop began")
        if manifest is not None:
            step, count = self._fruitless
            repeated = step == manifest.steps and not any_new
            self._fruitless = manifest.steps, count + 1 if repeated else 1
        return manifest

    def _restore(self, manifest: Manifest, *, is_new: bool) -> None:
        assert self._batches is not None
        if is_new:  # The data may be among them.
            self._contents.restore_named(manifest.skeletons, self._snapshots.restore)
        self._batches.go_to(manifest.place)
        (differs,) = self._vote(manifest.epoch_digest != self._epoch_top.digest)
        if self._mixed and differs:
            failures.restart_all("a replacement has shared other data as the epoch began")
        _recovery.reset_adapters()
        self._contents.restore(manifest.skeletons, self._snapshots.restore)
        self.steps, self._replicas_are_equal = manifest.steps, manifest.replicas_are_equal
        if self._mixed:
            self._replaced_at = self.steps
        elif is_new and self._group.rank == 0:
            report(f"resuming at step {self.steps}, with all ranks started again")

    def _vote(self, *values: int) -> list[int]:
        """Returns the greatest that any rank has of each value."""
        votes = array("i", values)
        self._group.all_reduce(votes, op="max", timeout=self._patience()).wait()
        return list(votes)

    def _patience(self) -> float:
        """How long to wait for a replacement, which starts up and may draw the epoch's batches."""
        in_epoch = time.monotonic() - self._epoch_began
        return self._startup.timeout + 2 * self._startup.seconds + in_epoch

    def _check_operations(self) -> None:
        """Raises unless the step's collectives have succeeded, whatever the program has caught."""
        confirm()
        for group in _recovery.open_groups():
            if group is not self._group:
                group._handle.flush()
                for collective in group._handle._collectives(0)[-1:]:
                    group._handle.wait(Unfinished._make(collective).fence)
                group._handle.check()
