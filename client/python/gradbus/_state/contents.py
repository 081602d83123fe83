"""All that a snapshot holds of a rank: the named objects and the random number generators."""

import importlib
import math
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gradbus._errors import InvalidArgumentError
from gradbus._snapshots import Buffer
from gradbus._state.generators import global_generators, loader_generators
from gradbus._state.items import GeneratorItem, Item, flattened, is_model_or_optimizer, item_of
from gradbus._state.trees import Reader, Writer

# The pickled skeleton of each item, by its name.
Skeletons = dict[str, bytes]
_OF_TORCH = "a model or an optimizer"
_PARTS_OF_A_LOADER = ("dataset", "sampler", "batch_sampler")
_SMALL_BYTES = 1 << 20


def pickled(name: str, skeleton: Any) -> bytes:
    try:
        return pickle.dumps(skeleton, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InvalidArgumentError(
            f"State: {name} holds something that is no array and cannot be pickled ({error}); "
            "keep that out of it"
        ) from error


class Contents:
    def __init__(self, named: Mapping[str, object]) -> None:
        self._objects = flattened(named)
        self._named = {
            name: item_of(name, value)
            for name, value in self._objects.items()
            if not is_model_or_optimizer(value)
        }
        self._large: set[str] = set()  # The items that `save_small` leaves out.
        self._torch: Any = None
        self._data: object = None  # What the loop iterates over, which keeps its position itself.

    def begin(
        self, models: Sequence[object], wait_for_copies: Callable[[], None], *, check: bool
    ) -> None:
        """Adds the models that belong to the state without being named.

        With `check`, it raises if the program has left out something that evidently belongs to it.
        """
        unnamed = [each for each in models if not any(each is o for o in self._objects.values())]
        for number, model in enumerate(unnamed):
            self._objects[name := f"model {number}"] = model
            if not is_model_or_optimizer(model):
                self._named[name] = item_of(name, model)
        if "torch" in sys.modules:
            module = importlib.import_module("gradbus.torch._state.training")
            self._torch = module.TrainingItem(self._objects, wait_for_copies)
            if check:
                self._torch.check_nothing_is_left_out()

    def obstacle(self) -> str | None:
        """Says why these objects cannot go on in this process after a failure, if they cannot."""
        return None if self._torch is None else self._torch.obstacle()

    def follow(self, data: object) -> None:
        self._data = data

    def save(self, *, replicate: bool) -> tuple[Skeletons, list[Buffer]]:
        writer = Writer(replicate=replicate)
        skeletons = {name: pickled(name, item.save(writer, name)) for name, item in self._items()}
        return skeletons, writer.buffers

    def after_commit(self) -> None:
        if self._torch is not None:
            self._torch.guard_background_copies()

    def restore(self, skeletons: Skeletons, fill: Callable[[list[Buffer]], None]) -> None:
        """Restores everything, on all ranks at once. `fill` reads the arrays from the snapshot."""
        if self._torch is not None:
            self._torch.forget_step()
        self._load(skeletons, fill)

    def restore_named(self, skeletons: Skeletons, fill: Callable[[list[Buffer]], None]) -> None:
        """Restores the objects that are not PyTorch's models or optimizers, on this rank alone."""
        if self._torch is not None:
            self._torch.note_meshes()
        self._load({name: each for name, each in skeletons.items() if name in self._named}, fill)

    def _load(self, skeletons: Skeletons, fill: Callable[[list[Buffer]], None]) -> None:
        reader = Reader()
        saved = [
            (item, pickle.loads(skeletons[name]))
            for name, item in self._items()
            if name in skeletons
        ]
        for item, skeleton in saved:
            item.prepare(reader, skeleton)
        fill(reader.buffers)
        for item, skeleton in saved:
            item.load(reader.build(skeleton))

    def save_generators(self) -> Skeletons:
        return {name: pickled(name, item.save(Writer(), name)) for name, item in self._generators()}

    def save_small(self) -> Skeletons:
        """Saves the named objects that fetching a batch might advance, such as a sampler."""
        found = {}
        parts = [getattr(self._data, name, None) for name in _PARTS_OF_A_LOADER]
        for name, item in self._named.items():
            if name in self._large or item.is_of(self._data):
                continue
            limit = math.inf if any(map(item.is_of, parts)) else _SMALL_BYTES
            if (whole := item.whole(limit)) is None or len(saved := pickled(name, whole)) > limit:
                self._large.add(name)
            else:
                found[name] = saved
        return found

    def load_small(self, skeletons: Skeletons) -> None:
        self._load(skeletons, lambda _: None)

    def _generators(self) -> Iterator[tuple[str, Item]]:
        for name, generator in (global_generators() | loader_generators(self._data)).items():
            yield f"generator of {name}", GeneratorItem(generator)

    def _items(self) -> Iterator[tuple[str, Item]]:
        if self._torch is not None:
            yield _OF_TORCH, self._torch
        yield from (each for each in self._named.items() if not each[1].is_of(self._data))
        if self._torch is not None:
            yield "gradients", self._torch.gradients  # Of the tensors in all the items above.
        yield from self._generators()  # Last, since loading the others may draw numbers.
