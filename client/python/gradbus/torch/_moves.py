"""Gather, scatter and all-to-all, as the moves of `Group.scatter`."""

from array import array
from collections.abc import Sequence

from torch import Tensor

from gradbus._errors import InvalidArgumentError, MismatchError
from gradbus._group import Group
from gradbus._parts import Move
from gradbus.torch._tensors import TensorView


def check_one_for_each_rank(group: Group, tensors: Sequence[object]) -> None:
    if len(tensors) != group.world_size:
        raise InvalidArgumentError(
            f"the list has {len(tensors)} entries; pass one for each of {group.world_size} ranks"
        )


def rooted(group: Group, root: int, own: Tensor, many: list[Tensor], *, gather: bool) -> list[Move]:
    """Each rank has `own`, and the root has `many` too, all of one size."""
    rank, mine = group.rank, TensorView(own)
    if rank == root:
        check_one_for_each_rank(group, many)
    moves = []
    for other in range(group.world_size):
        at_root = TensorView(many[other]) if rank == root else None
        at_other = mine if rank == other else None
        if gather:
            moves.append(Move(other, root, mine.count, at_other, at_root))
        else:
            moves.append(Move(root, other, mine.count, at_root, at_other))
    return moves


def _row_counts(group: Group, tensor: Tensor, sizes: Sequence[int]) -> Sequence[int]:
    rows = tensor.size(0) if tensor.dim() else 1
    sizes = sizes or [rows // group.world_size] * group.world_size
    check_one_for_each_rank(group, sizes)
    if sum(sizes) != rows or min(sizes) < 0:
        raise InvalidArgumentError(
            f"cannot split {rows} rows into {list(sizes)}; pass sizes that add up to them"
        )
    return sizes


def split(group: Group, tensor: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Along the first dimension; evenly if there are no `sizes`."""
    sizes = _row_counts(group, tensor, sizes)
    return list(tensor.split_with_sizes(sizes)) if tensor.dim() else [tensor]


def even_all_to_all(group: Group, output: Tensor, tensor: Tensor) -> list[Move]:
    _row_counts(group, tensor, ())
    whole = TensorView(tensor)
    return [
        Move(source, None, whole.count, whole if source == group.rank else None, TensorView(part))
        for source, part in enumerate(split(group, output, ()))
    ]


def all_to_all(group: Group, outputs: list[Tensor], inputs: list[Tensor]) -> list[list[Move]]:
    """Returns each source's moves. It waits for the other ranks, whose sizes it needs."""
    check_one_for_each_rank(group, outputs)
    check_one_for_each_rank(group, inputs)
    sent, received = [TensorView(t) for t in inputs], [TensorView(t) for t in outputs]
    sizes = _agree_on_sizes(group, [view.count for view in (*sent, *received)])
    rank = group.rank
    rows = [
        [
            Move(s, d, count, sent[d] if s == rank else None, received[s] if d == rank else None)
            for d, count in enumerate(row)
        ]
        for s, row in enumerate(sizes)
    ]
    if sent[0].on_gpu:
        # A rank without any element would not count as being on a GPU.
        for source, row in enumerate(rows):
            for other in (r for r in range(len(rows)) if sizes[source][r] == 0):
                spare = TensorView(inputs[0].new_empty(1)) if other == rank else None
                per_element = inputs[0].itemsize // sent[0].dtype.size
                row[other] = Move(other, other, per_element, spare, spare)
    return rows


def _agree_on_sizes(group: Group, own: list[int]) -> list[array]:  # type: ignore[type-arg]
    """Takes what this rank sends to each, and then expects of each. Returns what each sends."""
    ranks = group.world_size
    every = array("q", bytes(8 * len(own) * ranks))
    group.all_gather(array("q", own), every).wait()
    rows = [every[2 * ranks * rank : 2 * ranks * (rank + 1)] for rank in range(ranks)]
    for source in range(ranks):
        for target in range(ranks):
            sent, expected = rows[source][target], rows[target][ranks + source]
            if sent != expected:
                raise MismatchError(
                    f"all-to-all of group {group.name!r}: rank {source} sends {sent} elements to "
                    f"rank {target}, which expects {expected}; make their sizes agree",
                    tuple(sorted({source, target})),
                )
    return [row[:ranks] for row in rows]
