"""Stores plain tensors and DTensors in a snapshot, and restores them in place."""

import functools
import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradbus._errors import InvalidArgumentError
from gradbus._state.arrays import Kind, Source, Target
from gradbus.torch._tensors import is_plain, local_part, views_of


class _Split(NamedTuple):
    """How a DTensor is split."""

    mesh: str
    placements: tuple[Any, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# The shape, type and device of this rank's part, the order of its dimensions in memory if that is
# not the usual one, its split, and whether it requires a gradient. Plain tuples pickle fastest.
_Layout = tuple[tuple[int, ...], torch.dtype, torch.device, tuple[int, ...] | None, Any, bool]

_meshes: dict[str, Any] = {}  # Those of the tensors that it has seen, by their descriptions.
_descriptions: dict[int, tuple[str, Any]] = {}  # By the mesh's id, which the entry keeps its own.


def note_mesh(mesh: Any) -> str:
    """Returns a description that another process understands once it has noted an equal mesh."""
    if id(mesh) not in _descriptions:
        description = repr((mesh.device_type, mesh.mesh_dim_names, mesh.mesh.tolist()))
        _descriptions[id(mesh)] = description, mesh
        _meshes.setdefault(description, mesh)
    return _descriptions[id(mesh)][0]


@functools.cache
def _replicas(description: str, placements: tuple[Any, ...]) -> str | None:
    mesh = _meshes[description]
    own = mesh.get_coordinate() or ()
    at = [slice(None) if p.is_replicate() else i for p, i in zip(placements, own, strict=False)]
    ranks = mesh.mesh[tuple(at)]
    return f"rank {int(ranks.min())}" if own and ranks.numel() > 1 else None


def _order(tensor: Tensor) -> tuple[int, ...] | None:
    """Returns the permutation that makes a tensor contiguous, if it needs one and has one."""
    if tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


def _in_memory_order(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    return tensor if order is None else tensor.detach().permute(order)


def _layout_of(tensor: Any) -> _Layout | None:
    local, split = local_part(tensor), None
    ordinary = type(local) in (Tensor, nn.Parameter) and local.layout is torch.strided
    if not ordinary or local.is_quantized or not (local.is_cpu or local.is_cuda):
        return None
    if local is not tensor:
        spec = tensor._spec
        split = _Split(note_mesh(spec.mesh), spec.placements, tuple(spec.shape), spec.stride)
    trained = tensor.requires_grad and tensor.is_leaf
    return tuple(local.shape), local.dtype, local.device, _order(local), split, trained


def _empty(layout: _Layout) -> Any:
    shape, dtype, device, order, split, _ = layout
    order = order or tuple(range(len(shape)))
    local = torch.empty_permuted(shape, order, dtype=dtype, device=device)
    if split is None:
        return local
    if split.mesh not in _meshes:
        raise InvalidArgumentError(
            f"State: a DTensor was on the mesh {split.mesh}, on which this process has none; name "
            "the model that it belongs to"
        )
    return importlib.import_module("torch.distributed.tensor").DTensor.from_local(
        local, _meshes[split.mesh], split.placements, shape=split.shape, stride=split.strides
    )


class TorchTensors(Kind):
    def source(self, value: Any) -> Source | None:
        if (layout := _layout_of(value)) is None:
            return None
        local, split = local_part(value), layout[4]
        dense = _in_memory_order(local, layout[3])
        if not is_plain(dense):
            dense = dense.detach().resolve_conj().resolve_neg().contiguous()
        identity = (local.data_ptr(), local.stride(), *layout[:5]) if local.numel() else id(value)
        replicas = split and _replicas(split.mesh, split.placements)
        return Source(views_of([dense], False)[0], layout, identity, replicas)

    def target(self, layout: _Layout, live: Any) -> Target:
        found = _layout_of(live) if isinstance(live, Tensor) else None
        # The result of a computation may be another one's input too.
        reused = found is not None and found[:5] == layout[:5] and live.is_leaf
        tensor = live if reused else _empty(layout)
        memory = _in_memory_order(local_part(tensor), layout[3]).detach()
        dense = memory if is_plain(memory) else memory.new_empty(memory.shape)

        def finish() -> Any:
            if dense is not memory:
                # An expanded tensor cannot be written to as a whole.
                once = [slice(0, 1) if not stride else slice(None) for stride in memory.stride()]
                memory[tuple(once)] = dense[tuple(once)]
            return tensor if tensor.requires_grad == layout[5] else tensor.requires_grad_(layout[5])

        return Target(views_of([dense], False)[0], finish)

    def copy(self, value: Any) -> Any:
        copy = value.detach().clone()
        return copy.requires_grad_() if value.requires_grad else copy
