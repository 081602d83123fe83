"""Submits each of c10d's operations to a group.

Every function takes the group, the timeout in milliseconds and the stream, and then the arguments
of c10d's method in their full form. It returns the number of the operation's fence.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradbus import _C
from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus._group import Group
from gradbus.torch._backend import sparse
from gradbus.torch._backend.all_to_all import agree_on_routes
from gradbus.torch._backend.reductions import PREMUL_SUM, SUM, factor_of, reduction_of
from gradbus.torch._patches import patch_fsdp
from gradbus.torch._tensors import AliasedView, ScaledView, count_of, views_of

Tensors = list[Tensor]
_Side = Sequence[Tensor | None]


def all_reduce(group: Group, timeout: int, stream: int, tensors: Tensors, opts: Any) -> int:
    first, submit = tensors[0], group._handle.all_reduce
    reduction = reduction_of(opts.reduceOp, first.dtype)
    if first.is_sparse:
        return _sum_sparse(group, timeout, stream, tensors, opts)
    if reduction == PREMUL_SUM:
        return _submit(submit, _scaled(tensors, opts), tensors, timeout, stream, SUM, 0, 1.0)
    return _submit(submit, tensors, None, timeout, stream, reduction, 0, 1.0)


def reduce(group: Group, timeout: int, stream: int, tensors: Tensors, opts: Any) -> int:
    root = opts.rootRank
    outputs = tensors if root == group.rank else [None] * len(tensors)
    return _reduce_scatter(group, timeout, stream, outputs, tensors, opts, [root] * len(tensors))


def reduce_scatter(
    group: Group, timeout: int, stream: int, outputs: Tensors, inputs: list[Tensors], opts: Any
) -> int:
    wholes, own, owners = _by_owner(group, inputs, outputs)
    return _reduce_scatter(group, timeout, stream, own, wholes, opts, owners)


def reduce_scatter_coalesced(
    group: Group, timeout: int, stream: int, outputs: Tensors, inputs: Tensors, opts: Any
) -> int:
    patch_fsdp()
    _check_equal_chunks(group, inputs, outputs)
    return _reduce_scatter(group, timeout, stream, outputs, inputs, opts, None)


def reduce_scatter_single(
    group: Group, timeout: int, stream: int, output: Tensor, tensor: Tensor, opts: Any
) -> int:
    return reduce_scatter_coalesced(group, timeout, stream, [output], [tensor], opts)


def broadcast(group: Group, timeout: int, stream: int, tensors: Tensors, opts: Any) -> int:
    return _submit(group._handle.broadcast, tensors, None, timeout, stream, opts.rootRank)


def all_gather(
    group: Group, timeout: int, stream: int, outputs: list[Tensors], inputs: Tensors, _opts: Any
) -> int:
    wholes, own, owners = _by_owner(group, outputs, inputs)
    return _submit(group._handle.all_gather, own, wholes, timeout, stream, owners, None)


def all_gather_by_rank(
    group: Group, timeout: int, stream: int, outputs: list[Tensors], inputs: Tensors, opts: Any
) -> int:
    """Gathers like `all_gather`, but `outputs` has one list for each rank."""
    for tensors in outputs:
        if len(tensors) != len(inputs):
            raise InvalidArgumentError(
                f"a rank's list has {len(tensors)} tensors; pass one for each of the "
                f"{len(inputs)} inputs"
            )
    by_input = [list(each) for each in zip(*outputs, strict=True)]
    return all_gather(group, timeout, stream, by_input, inputs, opts)


def all_gather_coalesced(
    group: Group, timeout: int, stream: int, outputs: Tensors, inputs: Tensors, _opts: Any
) -> int:
    patch_fsdp()
    _check_equal_chunks(group, outputs, inputs)
    return _submit(group._handle.all_gather, inputs, outputs, timeout, stream, None, None)


def all_gather_single(
    group: Group, timeout: int, stream: int, output: Tensor, tensor: Tensor, opts: Any
) -> int:
    return all_gather_coalesced(group, timeout, stream, [output], [tensor], opts)


def gather(
    group: Group, timeout: int, stream: int, outputs: list[Tensors], inputs: Tensors, opts: Any
) -> int:
    root, count = opts.rootRank, count_of(inputs[0])
    own, at_root = _only_own(group, inputs), _at_root(group, root, outputs, inputs[0])
    routes = [(rank, root, count) for rank in range(group.world_size)]
    return _submit(group._handle.scatter, own, at_root, timeout, stream, routes)


def gather_single(
    group: Group, timeout: int, stream: int, output: Tensor, tensor: Tensor, opts: Any
) -> int:
    parts = [_split(group, output, ())] if group.rank == opts.rootRank else []
    return gather(group, timeout, stream, parts, [tensor], opts)


def scatter(
    group: Group, timeout: int, stream: int, outputs: Tensors, inputs: list[Tensors], opts: Any
) -> int:
    root, count = opts.rootRank, count_of(outputs[0])
    own, at_root = _only_own(group, outputs), _at_root(group, root, inputs, outputs[0])
    routes = [(root, rank, count) for rank in range(group.world_size)]
    return _submit(group._handle.scatter, at_root, own, timeout, stream, routes)


def all_to_all(
    group: Group, timeout: int, stream: int, outputs: Tensors, inputs: Tensors, _opts: Any
) -> int:
    for tensors in (outputs, inputs):
        _check_one_for_each_rank(group, tensors)
    _check_one_type(inputs[0], [*inputs, *outputs])
    for sent, received, routes in agree_on_routes(group, timeout, inputs, outputs):
        fence = _submit(group._handle.scatter, sent, received, timeout, stream, routes)
    return fence


def all_to_all_single(
    group: Group,
    timeout: int,
    stream: int,
    output: Tensor,
    tensor: Tensor,
    output_sizes: list[int],
    input_sizes: list[int],
    opts: Any,
) -> int:
    outputs = _split(group, output, output_sizes)
    if output_sizes or input_sizes:
        return all_to_all(group, timeout, stream, outputs, _split(group, tensor, input_sizes), opts)
    _row_counts(group, tensor, ())
    _check_one_type(tensor, [output])
    count = count_of(tensor)
    routes = [(rank, None, count) for rank in range(group.world_size)]
    own = _only_own(group, [tensor])
    return _submit(group._handle.scatter, own, outputs, timeout, stream, routes)


def send(group: Group, timeout: int, stream: int, tensors: Tensors, peer: int, tag: int) -> int:
    return group._handle.send(views_of(tensors, False), timeout, stream, peer, tag)


def recv(group: Group, timeout: int, stream: int, tensors: Tensors, peer: int, tag: int) -> int:
    return group._handle.recv(views_of(tensors, False), timeout, stream, peer, tag)


def recv_any_source(group: Group, timeout: int, stream: int, tensors: Tensors, tag: int) -> int:
    return recv(group, timeout, stream, tensors, _C.ANY_SOURCE, tag)


def _submit(
    submit: Callable[..., int], inputs: Sequence[Any], outputs: _Side | None, *settings: object
) -> int:
    """Submits tensors, in place if there are no `outputs`. They may share memory, as on Gloo."""
    sources = views_of(inputs, False)
    try:
        return submit(sources, None if outputs is None else views_of(outputs, False), *settings)
    except InvalidArgumentError:
        pass  # If they overlap, copies will do. Any other refusal comes again.
    return submit(_aliased(inputs), None if outputs is None else _aliased(outputs), *settings)


def _aliased(tensors: Sequence[Any]) -> list[Any]:
    return [AliasedView(each) if isinstance(each, Tensor) else each for each in tensors]


def _scaled(tensors: Tensors, opts: Any) -> list[ScaledView]:
    return [ScaledView(tensor, factor_of(opts.reduceOp)) for tensor in tensors]


def _reduce_scatter(
    group: Group,
    timeout: int,
    stream: int,
    outputs: _Side,
    wholes: Tensors,
    opts: Any,
    owners: list[int] | None,
) -> int:
    reduction, inputs = reduction_of(opts.reduceOp, wholes[0].dtype), list[Any](wholes)
    if reduction == PREMUL_SUM:
        reduction, inputs = SUM, _scaled(wholes, opts)
    submit = group._handle.reduce_scatter
    return _submit(submit, inputs, outputs, timeout, stream, reduction, 0, 1.0, owners)


def _sum_sparse(group: Group, timeout: int, stream: int, tensors: Tensors, opts: Any) -> int:
    if (kind := opts.reduceOp.op.name) != "SUM":
        raise UnsupportedError(
            f"sparse tensors have no {kind.lower()}; use SUM, or make them dense"
        )

    def gather_now(parts: Tensors, own: Tensor) -> None:
        group._handle.wait(
            all_gather(group, timeout, stream if own.is_cuda else 0, [parts], [own], opts)
        )

    for tensor in tensors:
        sparse.sum_in_place(tensor, group.world_size, gather_now)
    return group._handle.all_reduce([], None, timeout, 0, SUM, 0, 1.0)


def _by_owner(group: Group, lists: list[Tensors], own: Tensors) -> tuple[Tensors, _Side, list[int]]:
    """Converts c10d's lists, which hold a tensor for each rank, to tensors with owners."""
    wholes: Tensors = []
    for tensors in lists:
        _check_one_for_each_rank(group, tensors)
        wholes += tensors
    _check_one_type(own[0], wholes)
    return wholes, _only_own(group, own), list(range(group.world_size)) * len(lists)


def _only_own(group: Group, own: Tensors) -> _Side:
    """Returns a place for each rank and tensor, of which only this rank's are filled."""
    places: list[Tensor | None] = [None] * (group.world_size * len(own))
    places[group.rank :: group.world_size] = own
    return places


def _at_root(group: Group, root: int, lists: list[Tensors], own: Tensor) -> _Side:
    if group.rank != root:
        return [None] * group.world_size
    tensors = lists[0] if lists else []
    _check_one_for_each_rank(group, tensors)
    _check_one_type(own, tensors)
    return tensors


def _split(group: Group, tensor: Tensor, sizes: Sequence[int]) -> Tensors:
    """Splits a tensor along its first dimension, evenly if there are no `sizes`."""
    rows = tensor if tensor.dim() else tensor[None]
    return list(rows.split_with_sizes(_row_counts(group, tensor, sizes)))


def _row_counts(group: Group, tensor: Tensor, sizes: Sequence[int]) -> Sequence[int]:
    rows = (tensor.shape or (1,))[0]
    sizes = sizes or [rows // group.world_size] * group.world_size
    _check_one_for_each_rank(group, sizes)
    if sum(sizes) != rows or min(sizes) < 0:
        raise InvalidArgumentError(
            f"cannot split {rows} rows into {list(sizes)}; pass sizes that add up to them"
        )
    return sizes


def _check_one_for_each_rank(group: Group, entries: Sequence[object]) -> None:
    if len(entries) != group.world_size:
        raise InvalidArgumentError(
            f"the list has {len(entries)} entries; pass one for each of {group.world_size} ranks"
        )


def _check_one_type(first: Tensor, others: Tensors) -> None:
    """Refuses what Gloo and NCCL do. The library would cast it, or copy its bytes."""
    for other in others:
        if other.dtype is not first.dtype:
            raise InvalidArgumentError(
                f"the call mixes {first.dtype} and {other.dtype}; cast its tensors to one type"
            )


def _check_equal_chunks(group: Group, wholes: Tensors, chunks: Tensors) -> None:
    for whole, chunk in zip(wholes, chunks, strict=True):
        _check_one_type(chunk, [whole])
        if whole.numel() != chunk.numel() * group.world_size:
            raise InvalidArgumentError(
                f"the whole tensor has {whole.numel()} elements, but {group.world_size} "
                f"chunks of {chunk.numel()} make {chunk.numel() * group.world_size}"
            )
