"""Reads and sets the state of random number generators."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gradbus._state.arrays import is_instance


class Generator(NamedTuple):
    """The two functions of one generator. Its state can be pickled."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def generator_of(value: Any) -> Generator | None:
    """Returns the functions of a generator of Python, NumPy, PyTorch or MindSpore."""
    if isinstance(value, random.Random):
        return Generator(value.getstate, value.setstate)
    if is_instance(value, "numpy.random", "Generator"):
        bits = value.bit_generator
        return Generator(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if is_instance(value, "numpy.random", "RandomState"):
        return Generator(lambda: value.get_state(legacy=False), value.set_state)
    if is_instance(value, "torch", "Generator"):
        tensor = sys.modules["torch"].from_numpy
        return Generator(lambda: value.get_state().numpy(), lambda s: value.set_state(tensor(s)))
    if is_instance(value, "mindspore", "Generator"):
        tensor = sys.modules["mindspore"].Tensor
        return Generator(lambda: value.get_state().asnumpy(), lambda s: value.set_state(tensor(s)))
    return None


def global_generators() -> dict[str, Generator]:
    """Returns the default generators of the libraries that the program has imported."""
    found = {"random": Generator(random.getstate, random.setstate)}
    if numpy := sys.modules.get("numpy"):
        found["numpy"] = Generator(
            lambda: numpy.random.get_state(legacy=False), numpy.random.set_state
        )
    others = {}
    if torch := sys.modules.get("torch"):
        others["torch"] = torch.default_generator
        if torch.cuda.is_initialized():
            others |= {f"cuda:{i}": each for i, each in enumerate(torch.cuda.default_generators)}
    if mindspore := sys.modules.get("mindspore"):
        others["mindspore"] = mindspore.default_generator
    return found | _generators_among(others)


def loader_generators(loader: object) -> dict[str, Generator]:
    """Returns the generators with which a data loader, such as PyTorch's, shuffles."""
    batches = getattr(loader, "batch_sampler", None)
    owners = {
        "loader": loader,
        "sampler": getattr(loader, "sampler", None),
        "batch sampler": getattr(batches, "sampler", None),
    }
    return _generators_among({name: getattr(o, "generator", None) for name, o in owners.items()})


def _generators_among(values: dict[str, Any]) -> dict[str, Generator]:
    return {name: found for name, value in values.items() if (found := generator_of(value))}
