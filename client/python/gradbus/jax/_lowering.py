"""Lowers a collective to a call of the handler in client/xla.

A rank is a process, and gradbus uses one of its devices. In a program for several devices, each
holds the whole operands and calls the handler. The handler runs the collective on the first device
and gives all the same outcome, and XLA then copies the results to the others. Under `shard_map`,
the devices' blocks are stacked first, so that each meets the same block of the other ranks.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.config import _check_vma
from jax.core import ShapedArray, abstract_token
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec

from gradbus import _xla
from gradbus._dtypes import dtype_of
from gradbus._errors import UnsupportedError
from gradbus._group import _REDUCTIONS
from gradbus.jax._collective import Collective
from gradbus.jax._effects import ORDER

PLATFORMS = ("cpu", "cuda")
_TARGET = "gradbus_collective"

# The handler's call on one of several devices. Its operands are the inputs and then zeros in the
# results' memory, which stay zeros on all devices but the first.
_device_call = Primitive("gradbus_device_call")
_device_call.multiple_results = True


def lower(ctx: Any, *operands: Any, collective: Collective, rows: object) -> Any:
    context = ctx.module_context.axis_context
    in_shard_map = isinstance(context, mlir.SPMDAxisContext)
    devices = context.mesh.size if in_shard_map else context.num_devices
    if devices == 1:
        return _call_handler(ctx, *operands, collective=collective, devices=1)
    if jax.process_count() > 1 and devices > jax.local_device_count():
        raise UnsupportedError(
            f"this program runs on {devices} devices, some of which belong to other processes; "
            "call gradbus.jax only in programs for jax.local_devices()"
        )
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = AbstractMesh((devices,), ("gradbus",))
    if in_shard_map and not mesh.are_all_axes_manual:
        raise UnsupportedError(  # XLA cannot pass a token through such a function.
            f"this shard_map maps only the axes {mesh.manual_axes} of {mesh.axis_names}; map them "
            "all, or call gradbus.jax outside it"
        )
    varying = [
        tuple(
            axis
            for axis in mesh.manual_axes
            if axis in operand.manual_axis_type.varying or not _check_vma.value
        )
        for operand in ctx.avals_in
    ]
    shapes = [result.shape for result in ctx.avals_out]
    program: Any = functools.partial(_on_each_device, collective, mesh, varying, shapes)
    if not in_shard_map:
        whole = PartitionSpec()
        program = jax.shard_map(
            program, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
        )
    # The handler's results differ between devices, although their types cannot say so.
    with _check_vma(False):
        inner = ctx.replace(avals_in=[ShapedArray(each.shape, each.dtype) for each in ctx.avals_in])
        results = mlir.lower_fun(program)(inner, *operands)
    ctx.set_tokens_out(inner.tokens_out)
    return results


def _on_each_device(
    collective: Collective,
    mesh: Any,
    varying: Sequence[tuple[str, ...]],
    shapes: Sequence[tuple[int, ...]],
    *arrays: Any,
) -> list[Any]:
    """Runs a collective on arrays whose values differ along the `varying` axes of `mesh`."""
    dtype = arrays[0].dtype
    stacks = [
        lax.all_gather(array, axes, axis=array.ndim) if axes else array[..., None]
        for array, axes in zip(arrays, varying, strict=True)
    ]
    zeros = [
        jnp.zeros((*shape, stack.shape[-1]), dtype)
        for shape, stack in zip(shapes, stacks, strict=True)
    ]
    outputs = _device_call.bind(*stacks, *zeros, collective=collective, devices=mesh.size)
    results = []
    for output, axes in zip(outputs, varying, strict=True):
        # As integers, so that adding the other devices' zeros changes no bit.
        bits = lax.bitcast_convert_type(output, f"uint{8 * dtype.itemsize}")
        own = (
            lax.psum_scatter(bits, axes, scatter_dimension=bits.ndim - 1) if axes else bits[..., 0]
        )
        others = tuple(axis for axis in mesh.axis_names if axis not in axes)
        results.append(lax.bitcast_convert_type(lax.psum(own, others), dtype))
    return results


def _call_handler(ctx: Any, *operands: Any, collective: Collective, devices: int) -> Any:
    effects = (ORDER, collective.group.effect)
    inputs = len(ctx.avals_out)
    rule = jax.ffi.ffi_lowering(
        _TARGET,
        has_side_effect=True,
        operand_output_aliases={2 + at: 2 + at - inputs for at in range(inputs, len(operands))},
    )
    tokens = [abstract_token] * 2
    results = rule(
        ctx.replace(avals_in=[*tokens, *ctx.avals_in], avals_out=[*tokens, *ctx.avals_out]),
        *map(ctx.tokens_in.get, effects),
        *operands,
        group=np.int64(collective.group.id),
        devices=np.int32(devices),
        world_size=np.int32(collective.world_size),
        kind=np.int32(collective.kind),
        reduction=np.int32(_REDUCTIONS[collective.op]),
        type=np.int32(dtype_of(ctx.avals_in[0].dtype).code),
        reduce_type=np.int32(collective.reduce_dtype.code if collective.reduce_dtype else 0),
        root=np.int32(collective.root),
        scale=np.float64(collective.scale),
    )
    after = mlir.TokenSet(dict(zip(effects, results[:2], strict=True)))
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(after))
    return results[2:]


def _device_call_abstract_eval(*operands: Any, collective: Collective, devices: int) -> Any:
    return operands[len(operands) // 2 :], {ORDER, collective.group.effect}


_device_call.def_effectful_abstract_eval(_device_call_abstract_eval)
mlir.register_lowering(_device_call, _call_handler)
for _platform, _handler in _xla.handlers().items():
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)
