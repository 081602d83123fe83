"""The public functions, which check their arguments and bind the primitive for each type."""

import operator
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from gradbus._client import world
from gradbus._dtypes import dtype_of
from gradbus._errors import InvalidArgumentError
from gradbus._group import _REDUCTIONS, Group, chunk_of
from gradbus.jax._collective import Collective, Kind
from gradbus.jax._lent_group import lend
from gradbus.jax._primitive import bind

Tree = TypeVar("Tree")


def all_reduce(
    tree: Tree,
    *,
    op: str = "sum",
    scale: float = 1.0,
    reduce_dtype: object = None,
    group: Group | None = None,
) -> Tree:
    """Reduces each leaf over all ranks, by "sum", "average", "min" or "max"."""
    collective = _reducing(Kind.ALL_REDUCE, group, op, scale, reduce_dtype)
    return _run(tree, replace(collective, world_size=0))


def reduce_scatter(
    tree: Tree,
    *,
    op: str = "sum",
    scale: float = 1.0,
    reduce_dtype: object = None,
    group: Group | None = None,
) -> Tree:
    """Reduces, and returns this rank's rows of each leaf (see `gradbus.Group.chunk`)."""
    collective = _reducing(Kind.REDUCE_SCATTER, group, op, scale, reduce_dtype)
    return _run(tree, collective, [_own_rows(collective, shape[0]) for _, shape in _shapes(tree)])


def all_gather(tree: Tree, *, like: Any = None, group: Group | None = None) -> Tree:
    """Joins every rank's rows of each leaf.

    If ranks hold unequal numbers of rows, `like` is a pytree of whatever has the whole shapes.
    """
    collective, chunks = _collective(Kind.ALL_GATHER, group), _shapes(tree)
    if like is None:
        return _run(tree, collective, [shape[0] * collective.world_size for _, shape in chunks])
    given: Any = jax.tree.structure(like)
    if given != jax.tree.structure(tree):
        raise InvalidArgumentError(f"like is {given}; it must be {jax.tree.structure(tree)}")
    wholes = [shape for _, shape in _shapes(like)]
    for (name, shape), whole in zip(chunks, wholes, strict=True):
        if shape != (expected := (_own_rows(collective, whole[0]), *whole[1:])):
            raise InvalidArgumentError(
                f"leaf {name!r} has the shape {shape}, but rank {collective.rank}'s rows of "
                f"{whole} have the shape {expected}; see gradbus.Group.chunk"
            )
    return _run(tree, collective, [whole[0] for whole in wholes])


def broadcast(tree: Tree, *, root: int = 0, group: Group | None = None) -> Tree:
    """Returns the leaves of rank `root`. The other ranks pass leaves of the same shapes."""
    collective = _collective(Kind.BROADCAST, group)
    if not 0 <= (root := operator.index(root)) < collective.world_size:
        raise InvalidArgumentError(
            f"root is {root}; it must be a rank, from 0 to {collective.world_size - 1}"
        )
    return _run(tree, replace(collective, root=root))


def _collective(kind: Kind, group: Group | None) -> Collective:
    group = group or world()
    return Collective(kind, lend(group), group.rank, group.world_size)


def _reducing(
    kind: Kind, group: Group | None, op: str, scale: float, reduce_dtype: object
) -> Collective:
    if (name := str(op).lower()) not in _REDUCTIONS:
        raise InvalidArgumentError(f"op is {op!r}; use one of {', '.join(_REDUCTIONS)}")
    dtype = None if reduce_dtype is None else dtype_of(reduce_dtype)
    return replace(_collective(kind, group), op=name, scale=float(scale), reduce_dtype=dtype)


def _own_rows(collective: Collective, rows: int) -> int:
    return len(chunk_of(rows, collective.world_size, collective.rank))


def _shapes(tree: Any) -> list[tuple[str, tuple[int, ...]]]:
    """Returns the name and the shape of each leaf, which must have rows."""
    shapes = [
        (jax.tree_util.keystr(path), tuple(getattr(leaf, "shape", ())))
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
    for name, shape in shapes:
        if not shape:
            raise InvalidArgumentError(f"leaf {name!r} is a scalar and has no rows; use all_reduce")
    return shapes


def _run(tree: Tree, collective: Collective, rows: list[int] | None = None) -> Tree:
    """Runs one operation for each type. `rows` lists those of the results, if they change."""
    leaves, structure = jax.tree.flatten(tree)
    leaves = [jnp.asarray(leaf) for leaf in leaves]
    copies = collective.kind in (Kind.ALL_GATHER, Kind.BROADCAST)
    arrays = [_as_numbers(leaf) for leaf in leaves] if copies else leaves
    by_type: dict[object, list[int]] = {}
    for index, array in enumerate(arrays):
        by_type.setdefault(dtype_of(array.dtype), []).append(index)
    results: dict[int, Any] = {}
    for indices in by_type.values():
        own_rows = None if rows is None else [rows[index] for index in indices]
        outputs = bind(collective, [arrays[index] for index in indices], own_rows)
        results.update(zip(indices, outputs, strict=True))
    result: Tree = jax.tree.unflatten(
        structure, [_from_numbers(results[index], leaf) for index, leaf in enumerate(leaves)]
    )
    return result


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _as_numbers(leaf: Any) -> Any:
    """Turns random keys and booleans, which a training state often holds, into integers."""
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    return leaf.astype(jnp.uint8) if leaf.dtype == bool else leaf


def _from_numbers(array: Any, like: Any) -> Any:
    if _is_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return array.astype(bool) if like.dtype == bool else array
