"""Expresses gather, scatter and the even all-to-all as the moves of `Group.scatter`."""

from collections.abc import Sequence

from torch import Tensor

from gradbus._errors import InvalidArgumentError
from gradbus._group import Group
from gradbus._tensor_args import Move
from gradbus.torch._tensors import TensorView


def check_one_for_each_rank(group: Group, tensors: Sequence[object]) -> None:
    if len(tensors) != group.world_size:
        raise InvalidArgumentError(
            f"the list has {len(tensors)} entries; pass one for each of {group.world_size} ranks"
        )


def rooted(group: Group, root: int, own: Tensor, many: list[Tensor], *, gather: bool) -> list[Move]:
    """Returns a gather's or scatter's moves between each rank's `own` and the root's `many`."""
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


def split(group: Group, tensor: Tensor, sizes: Sequence[int]) -> list[TensorView]:
    """Splits a tensor along its first dimension, evenly if there are no `sizes`."""
    return TensorView(tensor).split(_row_counts(group, tensor, sizes))


def even_all_to_all(group: Group, output: Tensor, tensor: Tensor) -> list[Move]:
    _row_counts(group, tensor, ())
    whole = TensorView(tensor)
    return [
        Move(source, None, whole.count, whole if source == group.rank else None, part)
        for source, part in enumerate(split(group, output, ()))
    ]
