"""Runs operators that DTensor refuses on chunks, such as flattening uneven ones or fused SGD."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema, OutputSharding
from torch.utils._pytree import tree_leaves, tree_map_only

from gradbus.torch._hsdp.meshes import as_dtensor, distribute_like

# These take lists, and apply one operator to the tensors of each index.
_LIST_OPERATORS = ("_foreach_", "_fused_")


class InPlace(OutputSharding):
    """Tells DTensor to take its slow path, where `run` stands in for it."""


def sharding_for(operator: Any, args: Sequence[Any], info: Any) -> OutputSharding | None:
    """Returns another way to run an operator whose sharding has failed, if there is one."""
    if not operator._schema.is_mutable:
        return _on_replicas(info.schema)
    if not operator._opname.endswith("_") or torch.Tag.inplace_view in operator.tags:
        return None
    if operator._opname.startswith(_LIST_OPERATORS):
        return InPlace(None, info.schema, needs_redistribute=True)
    if isinstance(args[0], DTensor):
        return InPlace(args[0]._spec, info.schema, needs_redistribute=True)
    return None


def _on_replicas(schema: OpSchema) -> OutputSharding | None:
    def replicated(spec: DTensorSpec) -> DTensorSpec:
        return DTensorSpec(spec.mesh, (Replicate(),) * spec.mesh.ndim, spec.tensor_meta)

    arguments = tree_map_only(DTensorSpec, replicated, schema.args_schema)
    whole = OpSchema(schema.op, arguments, schema.kwargs_schema, schema.schema_info)
    try:
        found = DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding_non_cached(whole)
    except RuntimeError:
        return None
    return OutputSharding(found.output_spec, whole, needs_redistribute=True)


def run(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not operator._opname.startswith(_LIST_OPERATORS):
        _run_on_wholes(operator, args, kwargs)
        return args[0]._local_tensor
    count, together = len(args[0]), []

    def select(indices: Sequence[int]) -> list[Any]:
        return [
            [a[i] for i in indices] if isinstance(a, list) and len(a) == count else a for a in args
        ]

    for index in range(count):
        tensors = [each for each in tree_leaves(select([index])) if isinstance(each, DTensor)]
        placed = {(each.shape, each.device_mesh, each.placements) for each in tensors}
        if len(placed) <= 1:
            together.append(index)
        else:
            _run_on_wholes(operator, select([index]), kwargs)
    if together:
        operator(
            *tree_map_only(DTensor, lambda each: each._local_tensor, select(together)), **kwargs
        )
    return None


def _run_on_wholes(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    tensors = {id(each): each for each in tree_leaves(args) if isinstance(each, DTensor)}
    wholes = {
        key: as_dtensor(each._local_tensor, each._spec).full_tensor().clone()
        for key, each in tensors.items()
    }
    operator(*tree_map_only(DTensor, lambda each: wholes[id(each)], args), **kwargs)
    for argument, value in zip(operator._schema.arguments, args, strict=False):
        written = argument.alias_info and argument.alias_info.is_write
        for tensor in (each for each in tree_leaves(value) if written and id(each) in tensors):
            tensor._local_tensor.copy_(distribute_like(wholes[id(tensor)], tensor)._local_tensor)
