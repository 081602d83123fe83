"""Keeps a loop's place in its data, so that it can go back a step or resume in a new process."""

import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeGuard

from gradbus._errors import InvalidArgumentError
from gradbus._launcher import report
from gradbus._state.arrays import is_instance
from gradbus._state.contents import Contents, Skeletons, pickled
from gradbus._state.items import is_stateful
from gradbus._state.trees import copy_tree, fingerprint

END = Ellipsis  # Copying keeps its identity.


def counts_up(values: object) -> TypeGuard[range]:
    """Whether it is a range of consecutive numbers, which are then their own positions.

    A script that resumes from a checkpoint on disk begins such a range later each time it starts.
    """
    return isinstance(values, range) and values.step == 1


class Place(NamedTuple):
    """What a new process needs to go on with batch number `number`."""

    number: int
    at_end: bool
    data: bytes | None  # The data's own `state_dict`, if it has one.
    start: Skeletons  # Otherwise, what the first batch was drawn with.
    first: bytes = b""  # The fingerprint of that batch.
    length: int | None = None  # Of the data.


class _Fetched(NamedTuple):
    batch: Any  # A copy, since a step may change its batch.
    effects: Skeletons  # The generators after it was fetched, and the objects that it advanced.
    place: Place  # Of the next batch.


class Batches:
    """One pass over the data. It keeps the batches of the steps that may have to be repeated."""

    def __init__(self, data: Iterable[Any], contents: Contents) -> None:
        self._data, self._contents = data, contents
        self._iterator: Iterator[Any] | None = None
        self._fetched: dict[int, _Fetched] = {}
        contents.follow(data)
        start = {} if is_stateful(data) else contents.save_generators() | contents.save_small()
        self.place = Place(data.start if counts_up(data) else 0, False, self._data_state(), start)

    def next(self) -> Any:
        """Returns the batch at `place`, or END, and moves on."""
        if self.place.at_end:
            return END
        number = self.place.number
        if fetched := self._fetched.get(number):
            self._contents.load_small(fetched.effects)
            batch = copy_tree(fetched.batch)
        else:
            before = self._contents.save_small()
            if self._iterator is None:
                self._iterator = iter(self._data)
            batch = next(self._iterator, END)
            effects = dict(self._contents.save_small().items() - before.items())
            place = self.place._replace(
                number=number + 1, at_end=batch is END, data=self._data_state()
            )
            if not number:
                place = place._replace(first=fingerprint(batch), length=self._length())
            fetched = _Fetched(copy_tree(batch), effects | self._contents.save_generators(), place)
            self._fetched[number] = fetched
        self.place = fetched.place
        return batch

    def forget_committed(self) -> None:
        """Drops what no rollback can need once the step before `place` is committed."""
        for number in [number for number in self._fetched if number < self.place.number - 1]:
            del self._fetched[number]

    def go_to(self, place: Place) -> None:
        """Goes back to a batch that it has kept, or in a new process forward to any."""
        if self._iterator is None and counts_up(self._data):
            self._iterator = iter(range(place.number, self._data.stop))
        elif self._iterator is None and place.data is not None:
            self._data.load_state_dict(pickle.loads(place.data))  # type: ignore[attr-defined]
        elif self._iterator is None and place.number and not place.at_end:
            self._skip(place)
        self.place = place

    def _skip(self, place: Place) -> None:
        self._contents.load_small(place.start)
        self._iterator = iter(self._data)
        first = next(self._iterator, END)
        rest = itertools.chain([] if first is END else [None], _cheapest(self._iterator))
        reaches = list(itertools.islice(rest, place.number - 1, place.number))
        if not reaches or self._length() != place.length:
            raise InvalidArgumentError(
                f"State: the job had trained on {place.number} batches of data that had another "
                "length than this process's; have the script make the same data each time it starts"
            )
        if fingerprint(first) != place.first:
            report(
                "this process's first batch of the epoch is not its predecessor's, so the job will "
                "differ from an undisturbed run; give State whatever the data depends on, and do "
                "not keep iterators or a loader's workers from one epoch to the next"
            )

    def _length(self) -> int | None:
        try:
            return len(self._data)  # type: ignore[arg-type]
        except TypeError:
            return None

    def _data_state(self) -> bytes | None:
        data: Any = self._data
        return pickled("the data's state", data.state_dict()) if is_stateful(data) else None


def _cheapest(iterator: Any) -> Iterator[Any]:
    """Returns what to advance in order to skip batches. PyTorch's loader need not load them."""
    of_torch = is_instance(iterator, "torch.utils.data.dataloader", "_SingleProcessDataLoaderIter")
    indexed = of_torch and not is_instance(iterator._dataset, "torch.utils.data", "IterableDataset")
    cheapest: Iterator[Any] = iterator._sampler_iter if indexed else iterator
    return cheapest
