"""The public `State`, with its loops over epochs and steps."""

import gc
import itertools
import weakref
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, Generic, TypeVar, overload

from gradbus._errors import GradbusError, InvalidArgumentError
from gradbus._launcher import is_restarted, recovery_mode
from gradbus._state.batches import END, Batches, counts_up
from gradbus._state.contents import Contents
from gradbus._state.coordinator import Coordinator

Value = TypeVar("Value")

# These count or consume something for each attempt, and start anew in a replacement.
_COUNTERS = (enumerate, zip, itertools.islice)


class Step(Generic[Value]):
    """One attempt at a training step. `with step as batch:` surrounds all of the step's code.

    `number` counts the job's steps from 0, and `index` those of this epoch.
    """

    def __init__(
        self, batch: Value, number: int, index: int, coordinator: Coordinator | None
    ) -> None:
        self.number, self.index = number, index
        self._batch, self._coordinator = batch, coordinator
        self._entered = False
        self._loss: GradbusError | None = None

    def __enter__(self) -> Value:
        self._entered = True
        return self._batch

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if error is not None and self._coordinator is not None:
            self._loss = self._coordinator.loss_behind(error)
        return self._loss is not None

    def _check_entered(self) -> None:
        if not self._entered:
            raise InvalidArgumentError(
                "State: a step was not entered; put all the code of the loop within "
                "`with step as batch:`, and do not collect the steps ahead of time"
            )


class State:
    """Names what a training step changes, so that the job can outlive a lost rank or daemon.

        state = gradbus.State(model, optimizer, scheduler)
        for step in state.steps(loader):
            with step as batch:
                ...

    It takes anything with `state_dict` and `load_state_dict`, dictionaries and lists, mutable
    arrays, MindSpore cells and random number generators. It acts under `gradbus run` with
    `--max-restarts` or `--min-ranks`. Elsewhere its loops only iterate.
    """

    def __init__(self, *objects: object, **named: object) -> None:
        numbered = {f"argument {number}": each for number, each in enumerate(objects, start=1)}
        self._contents = Contents(numbered | named)
        self._coordinator: Coordinator | None = None
        self._began = False
        self._may_step = True
        self._steps = 0  # Without a coordinator.

    @overload
    def epochs(self, epochs: int) -> Iterator[int]: ...
    @overload
    def epochs(self, epochs: Iterable[Value]) -> Iterator[Value]: ...
    def epochs(self, epochs: Any) -> Iterator[Any]:
        """Iterates over epochs, each of which calls `steps` once. A number stands for its range.

        A process that resumes a job begins with the epoch that the job is in.
        """
        if self._began:
            raise InvalidArgumentError(
                "State: epochs() was called after the loop began; call it once, around steps()"
            )
        return self._refusing_counters(self._epochs(_iterable("epochs", epochs)))

    @overload
    def steps(self, data: int) -> Iterator[Step[int]]: ...
    @overload
    def steps(self, data: Iterable[Value]) -> Iterator[Step[Value]]: ...
    def steps(self, data: Any) -> Iterator[Step[Any]]:
        """Gives a step for each batch, and gives it again if a failure has spoiled it.

        Every rank must take the same number of steps. A number stands for its range.
        """
        if not self._may_step:
            raise InvalidArgumentError(
                "State: steps() was called a second time; make the outer loop "
                "`for epoch in state.epochs(N):`, and call steps() once in each epoch"
            )
        self._may_step = False
        data = _iterable("data", data)
        loop = self._committed_steps(data) if recovery_mode() else self._plain_steps(data)
        return self._refusing_counters(loop)

    def _begin(self) -> None:
        if not self._began and recovery_mode():
            self._coordinator = Coordinator(self._contents)
        self._began = True

    def _epochs(self, epochs: Iterable[Value]) -> Iterator[Value]:
        self._begin()
        for epoch in self._coordinator.epochs(epochs) if self._coordinator else epochs:
            self._may_step = True
            yield epoch
            self._may_step = False

    def _plain_steps(self, data: Iterable[Value]) -> Iterator[Step[Value]]:
        self._begin()
        for index, batch in enumerate(data, data.start if counts_up(data) else 0):
            step = Step(batch, self._steps, index, None)
            self._steps += 1
            yield step
            step._check_entered()

    def _committed_steps(self, data: Iterable[Value]) -> Iterator[Step[Value]]:
        self._begin()
        coordinator = self._coordinator
        assert coordinator is not None
        batches = Batches(data, self._contents)
        coordinator.begin_steps(batches)
        while not batches.place.at_end:
            index = batches.place.number
            if (batch := batches.next()) is END:
                coordinator.commit(wait=True)
                continue
            step = Step(batch, coordinator.steps, index, coordinator)
            coordinator.steps += 1
            try:
                yield step
            except GeneratorExit:
                if step._loss is not None:
                    coordinator.leave_spoiled_step(step._loss)
                raise
            step._check_entered()
            if step._loss is None:
                coordinator.commit()
            else:
                coordinator.recover(step._loss)

    def _refusing_counters(self, loop: Iterator[Value]) -> Iterator[Value]:
        def checked() -> Iterator[Value]:
            # The search takes time, which only the job's first epoch has to spare.
            if recovery_mode() and self._is_in_first_epoch():
                holders = gc.get_referrers(reference())
                holders += gc.get_referrers(*(each for each in holders if type(each) is tuple))
                if counter := next((h for h in holders if isinstance(h, _COUNTERS)), None):
                    raise InvalidArgumentError(
                        f"State: {type(counter).__name__}() around its loop would lose count after "
                        "a failure; apply it to the data instead, or use step.number or step.index"
                    )
            yield from loop

        result = checked()
        reference = weakref.ref(result)  # A `break` must close the loop at once.
        return result

    def _is_in_first_epoch(self) -> bool:
        return not is_restarted() and not (self._coordinator and self._coordinator.steps)


def _iterable(name: str, value: Any) -> Iterable[Any]:
    if isinstance(value, int):
        return range(value)
    if not isinstance(value, Iterable) and not hasattr(value, "__getitem__"):
        raise InvalidArgumentError(
            f"State: {name} is a {type(value).__name__}; pass a number or something to iterate over"
        )
    iterable: Iterable[Any] = value
    return iterable
