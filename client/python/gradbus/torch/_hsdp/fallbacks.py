"""Runs operators on whole tensors, where DTensor refuses their chunks or gets them wrong."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema, OutputSharding
from torch.utils._pytree import tree_leaves, tree_map_only

from gradbus.torch._hsdp.meshes import as_dtensor

# These take lists, and apply one operator to the tensors of each index.
_LIST_OPERATORS = ("_foreach_", "_fused_")


class InPlace(OutputSharding):
    """Tells DTensor to take its slow path, where `run` stands in for it."""


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def is_wrong_on_chunks(schema: OpSchema, sharding: OutputSharding) -> bool:
    """Whether the way that DTensor has chosen would differ from one process."""
    operator = schema.op
    if is_random(operator):  # Chunks would repeat each other's values, or replicas would differ.
        return True
    if operator._opname.startswith(_LIST_OPERATORS):
        return False
    results = _specs(sharding.output_spec)
    if outs := _specs(schema.kwargs_schema):  # DTensor would resize the chunk of `out`.
        placed_alike = [each.placements for each in outs] == [each.placements for each in results]
        return not (placed_alike and _specs(schema.args_schema))
    names = [argument.name for argument in operator._schema.arguments]
    if "reduction" in names:
        return True  # A loss would divide by the size of a chunk, in backward too.
    if dict(zip(names, schema.args_schema, strict=False)).get("dim") in ([], ()):
        return not operator.is_view  # It means all dimensions, but DTensor takes it for none.
    averages = any(placement.is_partial("avg") for each in results for placement in each.placements)
    return averages and any(map(_is_uneven, _specs(schema.args_schema)))


def sharding_for(schema: OpSchema) -> OutputSharding | None:
    """Returns a way to run an operator on whole tensors, if there is one."""
    operator = schema.op
    if not operator._schema.is_mutable:
        return _on_replicas(schema)
    if not operator._opname.endswith("_") or torch.Tag.inplace_view in operator.tags:
        return None
    if operator._opname.startswith(_LIST_OPERATORS):
        return InPlace(None, schema, needs_redistribute=True)
    if isinstance(schema.args_schema[0], DTensorSpec):
        return InPlace(schema.args_schema[0], schema, needs_redistribute=True)
    return None


def _is_uneven(spec: DTensorSpec) -> bool:
    return any(size % parts for size, parts in zip(spec.shape, spec.num_shards_map, strict=True))


def _specs(tree: object) -> list[DTensorSpec]:
    return [each for each in tree_leaves(tree) if isinstance(each, DTensorSpec)]


def _on_replicas(schema: OpSchema) -> OutputSharding | None:
    def replicated(mesh: Any, meta: TensorMeta | None) -> DTensorSpec:
        return DTensorSpec(mesh, (Replicate(),) * mesh.ndim, meta)

    arguments = tree_map_only(
        DTensorSpec, lambda spec: replicated(spec.mesh, spec.tensor_meta), schema.args_schema
    )
    whole = OpSchema(schema.op, arguments, schema.kwargs_schema, schema.schema_info)
    try:
        metas = DTensor._op_dispatcher.sharding_propagator._propagate_tensor_meta_non_cached(whole)
    except RuntimeError:  # The result's shape depends on the values.
        return None
    mesh = _specs(arguments)[0].mesh
    if metas is None or isinstance(metas, TensorMeta):
        results: Any = metas and replicated(mesh, metas)
    else:
        results = tuple(meta and replicated(mesh, meta) for meta in metas)
    return OutputSharding(results, whole, needs_redistribute=True)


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
    source = 0 if is_random(operator) else None
    for argument, value in zip(operator._schema.arguments, args, strict=False):
        written = argument.alias_info and argument.alias_info.is_write
        for tensor in (each for each in tree_leaves(value) if written and id(each) in tensors):
            own = distribute_tensor(
                wholes[id(tensor)], tensor.device_mesh, tensor.placements, src_data_rank=source
            )
            tensor._local_tensor.copy_(own._local_tensor)
