"""Collectives on pytrees of JAX arrays, inside `jit` and outside.

    gradients = gradbus.jax.all_reduce(gradients, op="average")

They run in program order. `group` is a `gradbus.Group`; by default `gradbus.world()`. Leaves of one
type travel in one operation.
"""

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src.dispatch import runtime_tokens
from jax.experimental import io_callback

from gradbus._client import world
from gradbus._errors import GradbusError, InvalidArgumentError
from gradbus._exit import leave_at_exit
from gradbus._fence import Fence
from gradbus._group import Group
from gradbus._group_handle import GroupHandle
from gradbus._threads import unreported

__all__ = ["all_gather", "all_reduce", "reduce_scatter"]

Tree = TypeVar("Tree")
_Shape = tuple[int, ...]
_Submit = Callable[[list[Any], list[Any]], Fence]

_handles: weakref.WeakSet[GroupHandle] = weakref.WeakSet()
# JAX keeps the tokens of queued effects for each thread. These are the threads' states, by id().
_token_sets: dict[int, dict[str, Any]] = {}


def all_reduce(
    tree: Tree,
    *,
    op: str = "sum",
    scale: float = 1.0,
    reduce_dtype: object = None,
    group: Group | None = None,
) -> Tree:
    """Reduces each leaf over all ranks, by "sum", "average", "min" or "max"."""
    ranks = _resolve_group(group)
    submit = functools.partial(ranks.all_reduce, op=op, scale=scale, reduce_dtype=reduce_dtype)
    return _run(tree, ranks, [np.shape(leaf) for leaf in jax.tree.leaves(tree)], submit)


def reduce_scatter(
    tree: Tree,
    *,
    op: str = "sum",
    scale: float = 1.0,
    reduce_dtype: object = None,
    group: Group | None = None,
) -> Tree:
    """Reduces, and returns this rank's rows of each leaf (see `gradbus.Group.chunk`)."""
    ranks = _resolve_group(group)
    submit = functools.partial(ranks.reduce_scatter, op=op, scale=scale, reduce_dtype=reduce_dtype)
    shapes = []
    for rows, *rest in _shapes_with_rows(tree):
        mine = ranks.chunk(rows)
        shapes.append((mine.stop - mine.start, *rest))
    return _run(tree, ranks, shapes, submit)


def all_gather(tree: Tree, *, like: Any = None, group: Group | None = None) -> Tree:
    """Joins every rank's rows of each leaf.

    If ranks hold unequal numbers of rows, `like` is a pytree of whatever has the whole shapes.
    """
    ranks = _resolve_group(group)
    shapes = [(rows * ranks.world_size, *rest) for rows, *rest in _shapes_with_rows(tree)]
    if like is not None:
        given: Any = jax.tree.structure(like)
        if given != jax.tree.structure(tree):
            raise InvalidArgumentError(f"like is {given}; it must be {jax.tree.structure(tree)}")
        shapes = _shapes_with_rows(like)
    return _run(tree, ranks, shapes, ranks.all_gather)


def _resolve_group(group: Group | None) -> Group:
    group = group or world()
    group._drain_callbacks.add(_drain)
    group._handle.flush_callbacks.add(_flush)
    _handles.add(group._handle)
    _token_sets[id(vars(runtime_tokens))] = vars(runtime_tokens)
    return group


def _flush(_timeout: float | None = None) -> None:
    """Waits for the collectives that any thread has queued. Their groups keep their failures."""
    for state in (vars(runtime_tokens), *_token_sets.copy().values()):
        for token in list(state["current_tokens"].values()):
            with unreported, contextlib.suppress(RuntimeError):
                token.block_until_ready()


@atexit.register
def _leave_before_jax_ends() -> None:
    for handle in list(_handles):
        leave_at_exit(handle)
    # JAX's own exit handler would print a failure again.
    if _watch_runtime_errors.cache_info().currsize:
        _drain()


@functools.cache
def _watch_runtime_errors() -> None:
    """Notes when JAX raises a callback's failure in the program, for which it offers no hook."""
    error_class: Any = jax.errors.JaxRuntimeError
    build = error_class.__init__

    def build_and_note(error: BaseException, *arguments: object) -> None:
        build(error, *arguments)
        for handle in list(_handles):
            if handle.undelivered and str(handle.undelivered) in str(error):
                handle.note_error_delivered()

    error_class.__init__ = build_and_note


def _drain() -> None:
    """Waits for queued collectives. Unlike `jax.effects_barrier()`, it clears their failures."""
    for token in runtime_tokens.current_tokens.values():
        with unreported, contextlib.suppress(RuntimeError):
            token.block_until_ready()
    runtime_tokens.clear()


def _shapes_with_rows(tree: Any) -> list[_Shape]:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not np.shape(leaf):
            raise InvalidArgumentError(
                f"leaf {jax.tree_util.keystr(path)!r} is a scalar and has no rows; use all_reduce"
            )
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _run(tree: Tree, group: Group, shapes: Sequence[_Shape], submit: _Submit) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    leaves = [jax.numpy.asarray(leaf) for leaf in leaves]

    def exchange(*arrays: Any) -> list[Any]:
        inputs = [np.asarray(array) for array in arrays]
        outputs = [
            np.empty(shape, array.dtype) for shape, array in zip(shapes, inputs, strict=True)
        ]
        fences = [
            submit(
                *([array for array in side if array.dtype == dtype] for side in (inputs, outputs))
            )
            for dtype in dict.fromkeys(array.dtype for array in inputs)
        ]
        for fence in fences:
            fence.wait()
        return outputs

    def exchange_in_callback(*arrays: Any) -> list[Any]:
        try:
            with unreported:
                return exchange(*arrays)
        except GradbusError as error:
            # The program hears of it only if it reads a result.
            group._handle.undelivered = group._handle.undelivered or error
            _watch_runtime_errors()
            raise

    # Under jit even a constant is traced, or it would be exchanged only once, at compile time.
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (*leaves, jax.numpy.zeros(()))):
        types = [
            jax.ShapeDtypeStruct(s, leaf.dtype) for s, leaf in zip(shapes, leaves, strict=True)
        ]
        results = io_callback(exchange_in_callback, types, *leaves, ordered=True)
    else:
        # Compiled functions run ahead of Python, and their collectives come first.
        jax.effects_barrier()
        results = jax.device_put(exchange(*leaves))
    result: Tree = jax.tree.unflatten(structure, results)
    return result
