"""Finishes a reduction over chunks at once, where DTensor would return each rank's partial result.

`item()` and `bool()` of a partial result give this rank's part, with no error.
"""

from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import Replicate
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OutputSharding

from gradbus.torch._hsdp.meshes import as_dtensor


class Reduced(OutputSharding):
    """Tells DTensor to take its slow path, where `run` completes what `partial` describes."""

    partial: OutputSharding


def sharding_for(sharding: OutputSharding) -> OutputSharding:
    """Returns a sharding with no partial output."""
    specs: Any = sharding.output_spec
    many = isinstance(specs, (list, tuple))
    if not any(map(_is_partial, specs if many else [specs])):
        return sharding
    whole = tuple(map(_reduced, specs)) if many else _reduced(specs)
    reduced = Reduced(whole, sharding.redistribute_schema, needs_redistribute=True)
    reduced.partial = sharding
    return reduced


def run(compute: Callable[[], Any], info: Any) -> Any:
    reduced = info.output_sharding
    info.output_sharding, specs = reduced.partial, reduced.partial.output_spec
    results = compute()
    info.output_sharding = reduced
    if isinstance(specs, DTensorSpec):
        return _reduce(results, specs)
    return type(results)(map(_reduce, results, specs))


def _is_partial(spec: DTensorSpec | None) -> bool:
    return spec is not None and any(placement.is_partial() for placement in spec.placements)


def _reduced(spec: Any) -> Any:
    if not _is_partial(spec):
        return spec
    placements = tuple(Replicate() if each.is_partial() else each for each in spec.placements)
    return DTensorSpec(spec.mesh, placements, spec.tensor_meta)


def _reduce(local: Any, spec: Any) -> Any:
    if not _is_partial(spec):
        return local
    return as_dtensor(local, spec).redistribute(placements=_reduced(spec).placements)._local_tensor
