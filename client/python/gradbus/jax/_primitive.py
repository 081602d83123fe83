"""The JAX primitive of all collectives, with its rules for running, batching and derivatives.

Its operands are arrays of one type. `rows` lists the rows of each result, if they differ from the
operand's. A derivative is that of the sum of all ranks' functions, so each backward pass is a
collective too. No rule skips a zero, since another rank's value may be no zero.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.dispatch import apply_primitive
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradbus._errors import UnsupportedError
from gradbus.jax._collective import Collective, Kind
from gradbus.jax._effects import ORDER
from gradbus.jax._lowering import PLATFORMS, lower

Rows = tuple[int, ...] | None

_primitive = Primitive("gradbus_collective")
_primitive.multiple_results = True


def bind(collective: Collective, arrays: Sequence[Any], rows: Sequence[int] | None = None) -> Any:
    return _primitive.bind(*arrays, collective=collective, rows=rows and tuple(rows))


def _run_eagerly(*arrays: Any, collective: Collective, rows: Rows) -> Any:
    placed = [array for array in arrays if getattr(array, "committed", False)]
    if len({frozenset(array.devices()) for array in placed}) > 1:  # No one program reads them all.
        arrays = tuple(map(np.asarray, arrays))
    with collective.group.running_eagerly():
        results = apply_primitive(_primitive, *arrays, collective=collective, rows=rows)
        collective.group.effect.wait_in_this_thread()
    return results


def _abstract_eval(*operands: Any, collective: Collective, rows: Rows) -> Any:
    results = [
        operand.update(
            shape=operand.shape if rows is None else (rows[index], *operand.shape[1:]),
            weak_type=False,
        )
        for index, operand in enumerate(operands)
    ]
    return results, {ORDER, collective.group.effect}


def _batch(arrays: Any, axes: Any, *, collective: Collective, rows: Rows) -> Any:
    """Makes one collective of a batch. The batch's axis goes last, so that the rows stay first."""
    if rows is not None:
        pairs = list(zip(arrays, axes, strict=True))
        arrays = [array if axis is None else jnp.moveaxis(array, axis, -1) for array, axis in pairs]
        axes = [None if axis is None else array.ndim - 1 for array, axis in pairs]
    return bind(collective, arrays, rows), axes


def _jvp(primals: Any, tangents: Any, *, collective: Collective, rows: Rows) -> Any:
    results = bind(collective, primals, rows)
    if not jnp.issubdtype(results[0].dtype, jnp.floating):
        return results, [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    if collective.op in ("min", "max"):
        shares = _shares_of_extremum(collective, primals)
        tangents = [tangent * share for tangent, share in zip(tangents, shares, strict=True)]
        collective = replace(collective, op="sum")
    elif collective.op not in ("sum", "average"):
        raise UnsupportedError(
            f"op {collective.op!r} has no derivative; apply jax.lax.stop_gradient to its operands, "
            "or use all_gather and reduce the result"
        )
    return results, bind(collective, tangents, rows)


def _shares_of_extremum(collective: Collective, primals: Any) -> list[Any]:
    """Returns 1/n where this rank is one of n that hold the extremum, and 0 elsewhere."""
    exact = replace(collective, kind=Kind.ALL_REDUCE, scale=1.0, reduce_dtype=None)
    primals = jax.lax.stop_gradient(primals)
    holds = [own == best for own, best in zip(primals, bind(exact, primals), strict=True)]
    counts = bind(replace(exact, op="sum"), [each.astype(jnp.int32) for each in holds])
    return [
        (own / count).astype(primals[0].dtype) for own, count in zip(holds, counts, strict=True)
    ]


def _transpose(cotangents: Any, *operands: Any, collective: Collective, rows: Rows) -> Any:
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    linear = [ad.is_undefined_primal(operand) for operand in operands]
    if rows is not None:
        rows = tuple(
            (operand.aval if undefined else operand).shape[0]
            for operand, undefined in zip(operands, linear, strict=True)
        )
    match collective.kind:
        case Kind.ALL_REDUCE:
            results = bind(collective, cotangents)
        case Kind.ALL_GATHER:
            results = bind(replace(collective, kind=Kind.REDUCE_SCATTER), cotangents, rows)
        case Kind.REDUCE_SCATTER:
            ranks = collective.world_size if collective.op == "average" else 1
            gather = replace(collective, kind=Kind.ALL_GATHER, op="sum", scale=1, reduce_dtype=None)
            scaled = [cotangent * (collective.scale / ranks) for cotangent in cotangents]
            results = bind(gather, scaled, rows)
        case Kind.BROADCAST:
            results = bind(replace(collective, kind=Kind.ALL_REDUCE, root=0), cotangents)
            if collective.rank != collective.root:
                results = [jnp.zeros_like(result) for result in results]
    return [result if wanted else None for result, wanted in zip(results, linear, strict=True)]


_primitive.def_impl(_run_eagerly)
_primitive.def_effectful_abstract_eval(_abstract_eval)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
for _platform in PLATFORMS:
    mlir.register_lowering(_primitive, lower, platform=_platform)
