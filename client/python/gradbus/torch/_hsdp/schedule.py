"""Decides when, during a step, parameters are gathered and freed and gradients are submitted.

Every rank must do each in the same order, even where their gradients differ. So it follows only the
order of the units' calls. Autograd runs its nodes from the newest to the oldest: when it reaches
the output of one call, it is done with every call that began after that one ended.
"""

import functools
import itertools
from array import array
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from gradbus._fence import Fence
from gradbus._hsdp.job import Job
from gradbus._recovery import reset_on_rejoin
from gradbus.torch._hsdp.eager import eager
from gradbus.torch._hsdp.gradients import Gradients, Reduction, has_hooks
from gradbus.torch._hsdp.memory import await_fence
from gradbus.torch._hsdp.weights import Weights


class Scheduled(Protocol):
    """What the schedule needs of a unit."""

    weights: Weights
    gradients: Gradients
    owners: list["Scheduled"]  # Itself, then those whose tied parameters it uses.
    syncs: bool
    comm_async: bool
    forward_prefetch: list["Scheduled"]
    backward_prefetch: list["Scheduled"]


@dataclass(eq=False)
class Call:
    """One forward pass of one unit."""

    unit: Scheduled
    begin: int
    step: int | None  # None if activation checkpointing made it during a backward pass.
    first_node: int = field(default_factory=torch._C._autograd._get_sequence_nr)
    end: int = 0
    has_children: bool = False
    opened_in: int = -1  # The step whose backward pass last reached it.


@dataclass
class FinishedPass:
    """A backward pass whose operations are all submitted, and whose gradients are yet to come."""

    reductions: list[Reduction]
    deliveries: list[Reduction]
    used: Sequence[int]  # For each parameter of `deliveries`, whether any rank had a gradient.
    used_fence: Fence | None


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(eager(callback))


class Schedule:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._clock = itertools.count()
        self._step = 0
        self._reset_all()
        reset_on_rejoin(self, Schedule._reset_all)

    def _reset_all(self) -> None:
        self._step += 1
        self._running: list[Call] = []  # Calls whose forward pass is running.
        self._open: list[Call] = []  # Calls whose backward pass is running.
        self._awaited: dict[Scheduled, int] = {}  # Calls that backward has yet to reach, by owner.
        self._eager: Scheduled | None = None  # Its buckets go as soon as they are ready.
        # These are dictionaries rather than sets, so that every rank has the same order.
        self._due: dict[Scheduled, None] = {}
        self._unsynced: dict[Scheduled, None] = {}
        self._flushed: dict[Scheduled, None] = {}
        self._prefetched: dict[Scheduled, None] = {}
        self._backward_began = False
        self._blocks = False  # Some unit of this step wants its gradients when backward returns.
        self._reductions: list[Reduction] = []
        self._flush_starts = [0, 0]  # Where the reductions of the last two flushes begin.
        self._finished: FinishedPass | None = None

    def begin_forward(self, unit: Scheduled) -> None:
        recomputes = _in_backward()
        if recomputes:
            self._begin_backward()
        elif self._backward_began:
            self._abandon_backward()
        for owner in unit.owners:
            owner.gradients.follow_requires_grad()
        self._hold(unit, [] if recomputes else unit.forward_prefetch, fresh=not recomputes)
        if self._running:
            self._running[-1].has_children = True
        self._running.append(Call(unit, next(self._clock), None if recomputes else self._step))

    def end_forward(self, unit: Scheduled, outputs: Sequence[Tensor] | None) -> None:
        """Releases the unit's parameters and hooks its outputs, which are None if it raised."""
        if not self._running or self._running[-1].unit is not unit:
            return
        call = self._running.pop()
        call.end = next(self._clock)
        newest = torch._C._autograd._get_sequence_nr() - 1
        # A view that is later changed in place loses its own node, but not its base's.
        nodes = {
            node: None
            for output in outputs or ()
            for node in (output.grad_fn, getattr(output._base, "grad_fn", None))
            if node is not None and torch.is_grad_enabled()
        }
        for node in nodes:
            node.register_prehook(functools.partial(self._open_call, call))
        # A loss that the module keeps aside, say, would be reached before any of these hooks.
        unseen = newest >= call.first_node and all(node._sequence_nr() < newest for node in nodes)
        for owner in unit.owners:
            owner.weights.keep_if_viewed_by(outputs or ())
            if unseen and outputs is not None and torch.is_grad_enabled():
                owner.weights.frees = False
            owner.weights.release()
            if nodes and call.step is not None:
                self._awaited[owner] = self._awaited.get(owner, 0) + 1

    @property
    def is_in_step(self) -> bool:
        """Whether a forward or backward pass is running."""
        return bool(self._running) or _in_backward()

    def on_gradient(self, unit: Scheduled) -> None:
        self._begin_backward()
        self._due[unit] = None
        if unit is self._eager:
            self._reductions += unit.gradients.submit_ready(sync=unit.syncs)

    def synchronize(self) -> None:
        """Waits for the last backward pass's reductions, and gives the parameters their gradients.

        It submits nothing, so one rank may call it alone.
        """
        finished, self._finished = self._finished, None
        if finished is None:
            return
        if finished.used_fence:
            finished.used_fence.wait()
        for reduction in finished.reductions:
            await_fence(reduction.fence, reduction.device)
        flags = iter(finished.used)
        with torch.inference_mode(False), torch.no_grad():
            for reduction in finished.deliveries:
                reduction.deliver([next(flags) for _ in reduction.bucket.shards])

    def drop_prefetches(self, units: Container[Scheduled] | None = None) -> None:
        """Forgets what was gathered ahead for these units or for all, since chunks may change."""
        for unit in [unit for unit in self._prefetched if units is None or unit in units]:
            del self._prefetched[unit]
            unit.weights.drop()

    def _hold(self, unit: Scheduled, ahead: Sequence[Scheduled], *, fresh: bool) -> None:
        for other in (unit, *ahead):
            for owner in other.owners:
                owner.weights.prefetch(fresh=fresh)
                self._prefetched[owner] = None
        for owner in unit.owners:
            owner.weights.hold(fresh=fresh)

    def _begin_backward(self) -> None:
        if not self._backward_began:
            self.synchronize()
            self._backward_began = True
            _after_this_backward(self._end_backward)

    @eager
    def _open_call(self, call: Call, _gradients: object) -> None:
        self._begin_backward()
        if call.opened_in == self._step:
            return
        call.opened_in = self._step
        for later in [other for other in reversed(self._open) if other.begin > call.end]:
            self._close_call(later)
        unit = call.unit
        self._hold(unit, unit.backward_prefetch, fresh=False)
        self._open.append(call)
        for owner in unit.owners:
            self._due[owner] = None
            if torch.is_grad_enabled():  # With create_graph, this pass saves the wholes in turn.
                owner.weights.frees = False
            if call.step == self._step:
                self._awaited[owner] -= 1
        # No other unit's buckets can come between those of one that has no children.
        if not call.has_children and not self._awaited.get(unit) and unit.weights.holders == 1:
            self._eager = unit
        if call.step is None:  # A reentrant checkpoint runs a backward pass of its own.
            _after_this_backward(lambda: self._close_call(call))

    def _close_call(self, call: Call) -> None:
        if call not in self._open:
            return
        self._open.remove(call)
        self._eager = None
        for owner in call.unit.owners:
            owner.weights.release()
            if not owner.weights.holders and not self._awaited.get(owner):
                self._flush(owner)

    def _flush(self, unit: Scheduled) -> None:
        self._due.pop(unit, None)
        self._flushed[unit] = None
        self._reductions += unit.gradients.submit_rest(sync=unit.syncs)
        self._blocks |= not unit.comm_async or any(map(has_hooks, unit.weights.shards))
        if unit.gradients.unsynced:
            self._unsynced[unit] = None
        # Whole gradients live until they are reduced, so only two units' may be under way.
        first, second = self._flush_starts
        for reduction in self._reductions[first:second]:
            await_fence(reduction.fence, reduction.device)
        self._flush_starts = [second, len(self._reductions)]

    def _end_backward(self) -> None:
        for call in reversed(self._open[:]):
            self._close_call(call)
        # A unit that this pass did not reach must still deliver what it accumulated before.
        owing = [unit for unit in self._unsynced if unit.syncs and unit.gradients.unsynced]
        self._unsynced = {unit: None for unit in self._unsynced if unit.gradients.unsynced}
        for unit in {**self._due, **dict.fromkeys(owing)}:
            self._flush(unit)
        blocks = self._blocks
        self._finish_pass()
        self._reset()
        if blocks:
            self.synchronize()

    def _finish_pass(self) -> None:
        synced = [reduction for reduction in self._reductions if reduction.chunks is not None]
        # A result that comes from an accumulator includes the bucket's earlier ones.
        last = {reduction.bucket: reduction for reduction in synced}
        deliveries = [each for each in synced if not each.accumulates or last[each.bucket] is each]
        used = array("B", [shard.used for each in deliveries for shard in each.bucket.shards])
        # What no rank has used keeps no gradient, as in one process. A rank that has used
        # everything knows the answer, and does not wait for it.
        certain = all(used)
        fence = (
            self.job.parameters.all_reduce(used[:] if certain else used, op="max") if used else None
        )
        self._finished = FinishedPass(
            self._reductions, deliveries, used, None if certain else fence
        )

    def _abandon_backward(self) -> None:
        """Cleans up after a backward pass that raised, and delivers none of its gradients."""
        while self._open:
            for owner in self._open.pop().unit.owners:
                owner.weights.release()
        reductions, units = self._reductions, [*self._due, *self._flushed]
        self._reset()
        for unit in units:
            unit.gradients.abandon()
        for reduction in reductions:
            await_fence(reduction.fence, reduction.device)

    def _reset(self) -> None:
        self._step += 1
        self._backward_began = self._blocks = False
        self._eager = None
        self._reductions, self._flush_starts = [], [0, 0]
        self._awaited.clear()
        self._due.clear()
        self._flushed.clear()
        self.drop_prefetches()
