"""Plans an all-to-all with uneven sizes, whose ranks must first gather each other's sizes."""

from array import array
from collections.abc import Iterator

from torch import Tensor

from gradbus._errors import MismatchError, UnsupportedError
from gradbus._group import MAX_TENSORS, Group
from gradbus.torch._tensors import count_of, views_of

_Route = tuple[int, int, int]  # The source, the destination and the elements.
_Side = list[Tensor | None]


def agree_on_routes(
    group: Group, timeout: int, inputs: list[Tensor], outputs: list[Tensor]
) -> Iterator[tuple[_Side, _Side, list[_Route]]]:
    """Waits for every rank, and yields the inputs, outputs and routes of one or more scatters."""
    rank, ranks = group.rank, group.world_size
    at_once = MAX_TENSORS // ranks - 1
    if at_once < 1:
        raise UnsupportedError(
            f"an all-to-all with uneven sizes takes at most {MAX_TENSORS // 2} ranks, but group "
            f"{group.name!r} has {ranks}; use smaller groups"
        )
    sizes = _gather_sizes(
        group, timeout, [view.count for view in views_of(inputs + outputs, False)]
    )
    for first in range(0, ranks, at_once):
        routes = [
            (source, target, count)
            for source in range(first, min(first + at_once, ranks))
            for target in range(ranks)
            if (count := sizes[2 * ranks * source + target])
        ]
        sent: _Side = [inputs[target] if source == rank else None for source, target, _ in routes]
        received: _Side = [outputs[source] if to == rank else None for source, to, _ in routes]
        # A rank with no part would have no type, and on GPUs would count as on the host. So it
        # copies an element to itself.
        for idle in sorted(set(range(ranks)).difference(*(route[:2] for route in routes))):
            spare = inputs[0].new_empty(1)
            routes.append((idle, idle, count_of(spare)))
            sent.append(spare if idle == rank else None)
            received.append(sent[-1])
        yield sent, received, routes


def _gather_sizes(group: Group, timeout: int, own: list[int]) -> "array[int]":
    """Returns what each rank sends to each, followed by what it expects of each."""
    handle, ranks, mine = group._handle, group.world_size, array("q", own)
    sizes = mine * ranks
    handle.wait(handle.all_gather(mine, sizes, timeout, 0, None, None))
    for source in range(ranks):
        sent = sizes[2 * ranks * source : 2 * ranks * source + ranks]
        expected = sizes[ranks + source :: 2 * ranks]
        if sent != expected:
            target = next(rank for rank in range(ranks) if sent[rank] != expected[rank])
            raise MismatchError(
                f"all-to-all of group {group.name!r}: rank {source} sends {sent[target]} elements "
                f"to rank {target}, which expects {expected[target]}; make their sizes agree",
                tuple(sorted({source, target})),
            )
    return sizes
