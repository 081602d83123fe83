"""Corrects DTensor, and PyTorch's tools on it, where they would be wrong on `hsdp()`'s meshes.

DTensors on other meshes behave as before.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.tensor import DTensor, Partial, distribute_tensor
from torch.distributed.tensor._op_schema import OutputSharding
from torch.nn.utils import clip_grad
from torch.optim import _muon
from torch.utils._pytree import tree_leaves, tree_map_only

from gradbus._errors import InvalidArgumentError, UnsupportedError
from gradbus.torch._hsdp import fallbacks, reductions
from gradbus.torch._hsdp.eager import eager
from gradbus.torch._hsdp.grad_attribute import get_grad, set_grad
from gradbus.torch._hsdp.meshes import (
    distribute_like,
    is_from_hsdp,
    is_hsdp_mesh,
    sharded_dimensions,
)
from gradbus.torch._hsdp.norms import total_norm
from gradbus.torch._hsdp.state import gather_to_cpu
from gradbus.torch._hsdp.write_through import GatheredCopy, WriteThroughView
from gradbus.torch._patches.target import find, optional, wrap
from gradbus.torch._tensors import local_part

_DATA: Any = torch._C.TensorBase.data
_RANDOM = {"bernoulli_", "normal_", "rand_like", "randint_like", "randn_like", "uniform_"}
_ADVICE = (
    "Between steps, the parameters and gradients of a model under hsdp() are DTensors. They are "
    "whole within the forward pass of the module that hsdp() was applied to, within a method given "
    "to gradbus.torch.register_forward_method(), and within `with gradbus.torch.unsharded(model):`."
    " Elsewhere, full_tensor() turns one, or a result such as a penalty, into a plain tensor."
)


@functools.cache
def patch_dtensor() -> None:
    setter = eager(set_grad)
    DTensor.grad = property(eager(get_grad), setter, setter)  # type: ignore[assignment]
    DTensor.data = property(_DATA.__get__, eager(_set_data))  # type: ignore[assignment]
    for name in ("__format__", "numpy", "tolist"):
        setattr(DTensor, name, _reading_the_whole(name))
    for name in ("__dlpack__", "share_memory_"):
        setattr(DTensor, name, _refusing_chunks(name))
    DTensor.full_tensor = _averaging_gradients(  # type: ignore[method-assign]
        find(DTensor, "full_tensor", "grad_placements")
    )
    dispatcher = DTensor._op_dispatcher
    for name, replacement, parameters in (
        ("_dispatch_get_local_results_slow_path", _compute_locally, ("args", "op_info")),
        ("_propagate_op_sharding_dispatch_slow_path", _propagate, ("args", "kwargs", "op_info")),
    ):
        setattr(
            dispatcher, name, functools.partial(replacement, find(dispatcher, name, *parameters))
        )
    unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    handlers = find(dispatcher, "_custom_op_handlers")
    handlers[unscale] = functools.partial(_unscale, handlers[unscale])
    wrap(clip_grad, "_get_total_norm", _get_total_norm, "tensors", "norm_type")
    wrap(torch.nn.utils, "get_total_norm", _get_total_norm, "tensors", "norm_type")
    for name in ("eye_", "sparse_"):
        wrap(torch.nn.init, name, _initialize_whole, "tensor")
    with optional("a checkpoint that one rank saves alone lacks the other ranks' chunks"):
        wrap(state_dict_saver, "_save_state_dict", _save, "state_dict", "no_dist")
    with optional("Muon rounds differently under hsdp() than in one process"):
        wrap(_muon, "_zeropower_via_newtonschulz", _orthogonalize, "grad")


def _is_ours(value: object) -> bool:
    return isinstance(value, DTensor) and is_hsdp_mesh(value.device_mesh)


def _reading_the_whole(name: str) -> Any:
    """Returns a method that turns a tensor into Python's values, which DTensor refuses to."""
    original = find(DTensor, name)

    def read(tensor: DTensor, *args: object, **kwargs: object) -> Any:
        if not _is_ours(tensor) or tensor.is_meta or (name == "__format__" and tensor.ndim):
            return original(tensor, *args, **kwargs)
        result = getattr(gather_to_cpu(tensor), name)(*args, **kwargs)
        if name == "numpy":  # It is a copy, so a write would be lost.
            result.setflags(write=False)
        return result

    return read


def _refusing_chunks(name: str) -> Any:
    """Returns a method that needs the tensor's memory, for which DTensor has a null pointer."""
    original = find(DTensor, name)

    def refuse(tensor: DTensor, *args: object, **kwargs: object) -> Any:
        if _is_ours(tensor):
            raise UnsupportedError(f"{name}() needs a plain tensor. {_ADVICE}")
        return original(tensor, *args, **kwargs)

    return refuse


def _averaging_gradients(original: Any) -> Any:
    """Returns a `full_tensor` whose gradient is the ranks' mean. DTensor takes them to be equal."""

    @functools.wraps(original)
    def full_tensor(tensor: DTensor, *, grad_placements: object = None) -> Any:
        records = tensor.requires_grad and torch.is_grad_enabled()
        if grad_placements is not None or not records or not _is_ours(tensor):
            return original(tensor, grad_placements=grad_placements)
        mesh = tensor.device_mesh
        whole = original(tensor, grad_placements=[Partial()] * mesh.ndim)
        whole.grad_fn.register_prehook(lambda gradients: (gradients[0] / mesh.size(),))
        return whole

    return full_tensor


def _set_data(tensor: Any, value: Any) -> None:
    """Makes `parameter.data = value` take the values, where DTensor takes only the shape."""
    if not _is_ours(tensor):
        _DATA.__set__(tensor, value)
        return
    if value.shape != tensor.shape:
        raise InvalidArgumentError(
            f"hsdp(): .data of shape {list(tensor.shape)} cannot become {list(value.shape)}; "
            "resize parameters before hsdp()"
        )
    with torch.no_grad():
        if isinstance(value, DTensor):
            new: Any = value.redistribute(placements=tensor.placements).contiguous().detach()
        else:
            new = distribute_like(value, tensor)
    _DATA.__set__(tensor, new)
    local = new._local_tensor
    tensor._local_tensor = local if type(local) is Tensor else local.clone()
    if new.dtype != tensor._spec.tensor_meta.dtype:
        tensor._spec = new._spec


def _compute_locally(original: Any, operator: Any, args: Sequence[Any], info: Any) -> Any:
    """Makes random operators draw as one process does, and keeps writes through views."""
    if isinstance(info.output_sharding, fallbacks.InPlace):
        return fallbacks.run(operator, args, info.local_kwargs)
    if isinstance(info.output_sharding, reductions.Reduced):
        return reductions.run(lambda: original(operator, args, info), info)
    first = args[0] if args else None
    if not isinstance(first, DTensor) or not _is_ours(first) or torch.compiler.is_compiling():
        return original(operator, args, info)
    if _only_draws(operator, args):
        # On the CPU, equal seeds would give every chunk the same values, and others would give
        # replicas different ones.
        if first.is_meta:
            return first._local_tensor
        whole = operator(first._local_tensor.new_empty(first.shape), *args[1:], **info.local_kwargs)
        placements = info.output_sharding.output_spec.placements
        own = distribute_tensor(whole, first.device_mesh, placements)._local_tensor
        return first._local_tensor.copy_(own) if operator._schema.is_mutable else own
    results = original(operator, args, info)
    if fallbacks.is_random(operator):  # It ran on replicas, whose seeds may differ.
        return tree_map_only(
            Tensor, lambda each: distribute_tensor(each, first.device_mesh)._local_tensor, results
        )
    if operator.is_view and (gathered := info.local_args[0]) is not first._local_tensor:
        copy = GatheredCopy(
            first, gathered, info.output_sharding.redistribute_schema.args_schema[0]
        )
        return tree_map_only(Tensor, lambda view: WriteThroughView(view, copy), results)
    return results


def _only_draws(operator: Any, args: Sequence[Any]) -> bool:
    """Whether it is a random operator that reads no tensor's values."""
    return operator._opname in _RANDOM and not any(isinstance(each, Tensor) for each in args[1:])


def _propagate(
    original: Any, operator: Any, args: Any, kwargs: Any, info: Any, *others: Any, **named: Any
) -> Any:
    """Decides how an operator runs, the first time that it meets arguments like these."""
    if (
        not is_hsdp_mesh(info.compute_mesh)
        or operator in DTensor._op_dispatcher._custom_op_handlers
    ):
        return original(operator, args, kwargs, info, *others, **named)
    try:
        sharding = original(operator, args, kwargs, info, *others, **named)
    except RuntimeError as error:
        if fallback := fallbacks.sharding_for(info.schema):
            return fallback
        error.args = (f"{error}\n{_ADVICE}",)
        raise
    if not isinstance(sharding, OutputSharding):
        return sharding  # In inference mode, it may have decomposed the operator and run it.
    if _only_draws(operator, args) or not fallbacks.is_wrong_on_chunks(info.schema, sharding):
        return reductions.sharding_for(sharding)
    if fallback := fallbacks.sharding_for(info.schema):
        return fallback
    raise UnsupportedError(f"{operator} would be wrong on chunks. {_ADVICE}")


def _initialize_whole(original: Any, tensor: Tensor, **others: Any) -> Any:
    """Runs a function of `nn.init` that cannot take chunks on a whole tensor. Rank 0's counts."""
    if not _is_ours(tensor) or not isinstance(tensor, DTensor):
        return original(tensor, **others)
    if tensor.is_meta:
        return tensor
    whole = original(local_part(tensor).new_empty(tensor.shape), **others)
    with torch.no_grad():
        return tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements))


def _unscale(original: Any, operator: Any, args: Sequence[Any], kwargs: Any) -> None:
    """Finds an overflow in any chunk. DTensor looks only at how the first gradient is placed."""
    gradients, found, *others = args
    if not any(map(_is_ours, gradients)):
        original(operator, args, kwargs)
        return
    operator([local_part(each) for each in gradients], found, *others, **kwargs)
    sharded = (each for each in gradients if isinstance(each, DTensor))
    for mesh, dimension in {(g.device_mesh, d): 0 for g in sharded for d in sharded_dimensions(g)}:
        dist.all_reduce(found, dist.ReduceOp.MAX, mesh.get_group(dimension))


def _get_total_norm(
    original: Any,
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not any(map(is_from_hsdp, listed)):
        return original(listed, norm_type, error_if_nonfinite, foreach)
    norm = total_norm(listed, float(norm_type))
    # PyTorch raises its own error for a tensor whose norm is not finite.
    return original([norm], norm_type, True) if error_if_nonfinite and not norm.isfinite() else norm


def _save(original: Any, state_dict: Any, no_dist: bool = False, **others: Any) -> Any:
    """Refuses a checkpoint of one rank's chunks, which would load with the other rows unset."""
    if no_dist and any(_is_ours(x) and sharded_dimensions(x) for x in tree_leaves(state_dict)):
        raise InvalidArgumentError(
            "hsdp(): with no_dist=True, the checkpoint would hold only this rank's chunks; save it "
            "on every rank without no_dist, or save gradbus.torch.full_state_dict(model)"
        )
    return original(state_dict=state_dict, no_dist=no_dist, **others)


def _orthogonalize(original: Any, grad: Any, **others: Any) -> Any:
    """Runs Muon's iteration on the whole matrix. On chunks, it would round every partial sum."""
    if not _is_ours(grad):
        return original(grad, **others)
    return distribute_like(original(grad.bfloat16().full_tensor(), **others), grad)
