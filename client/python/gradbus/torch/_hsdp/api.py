"""`hsdp()` itself, which checks its arguments and makes the units."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.layout import Layout, lay_out, parameter_dtype
from gradbus._hsdp.options import Options, invalid_argument, parse_options
from gradbus._hsdp.unit import check_unmanaged, unit_of
from gradbus._state.startup import initial_broadcast
from gradbus.torch._hsdp import hugging_face, state
from gradbus.torch._hsdp.global_hooks import register_global_hooks
from gradbus.torch._hsdp.jobs import job_for, schedules
from gradbus.torch._hsdp.memory import rows_of
from gradbus.torch._hsdp.meshes import Meshes
from gradbus.torch._hsdp.schedule import Schedule
from gradbus.torch._hsdp.shards import Shard, as_parameter, replace_parameter, shard_of
from gradbus.torch._hsdp.unit import ForwardMethod, TorchUnit
from gradbus.torch._hsdp.weights import check_one_device, mesh_shard_size
from gradbus.torch._patches.autograd import patch_autograd
from gradbus.torch._patches.dtensor import patch_dtensor
from gradbus.torch._tensors import local_part, stream_of

Module = TypeVar("Module", bound=nn.Module)
Blocks = Literal["auto"] | type[nn.Module] | Iterable[nn.Module | type[nn.Module]]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_COMPUTE_TYPES = (None, torch.bfloat16, torch.float16, torch.float32)


def hsdp(
    module: Module,
    shard_size: int = -1,
    threshold: int = 64,
    optimizer_level: str = "level1",
    enable_grad_accumulation: bool = False,
    grad_scale: float = 1.0,
    reduce_dtype: torch.dtype | None = None,
    comm_async: bool | None = None,
    comm_fusion: bool | None = None,
    bucket_size: int = -1,
    *,
    blocks: Blocks | None = None,
    param_dtype: torch.dtype | None = None,
    mesh: DeviceMesh | None = None,
) -> Module:
    """Shards the parameters that no nested `hsdp()` has, from rank 0's values. Returns `module`.

    Every rank must call it. docs/sharded-training.md describes the arguments and the new methods.
    """
    if not isinstance(module, nn.Module):
        raise invalid_argument("module", type(module), "a torch.nn.Module")
    check_unmanaged(module, nn.Module)
    if param_dtype not in _COMPUTE_TYPES:
        raise invalid_argument("param_dtype", param_dtype, "None, bfloat16, float16 or float32")
    chosen = [] if blocks is None else _find_blocks(module, blocks)
    comm_async = bool(chosen) if comm_async is None else comm_async
    comm_fusion = bool(chosen) if comm_fusion is None else comm_fusion
    schedule, meshes = job_for(mesh)
    if mesh is not None:
        if shard_size not in (-1, mesh.shape[-1]):
            raise invalid_argument("shard_size", shard_size, f"-1 or the mesh's, {mesh.shape[-1]}")
        shard_size = mesh.shape[-1]
    options = parse_options(schedule.job.world_size, **locals())
    patch_autograd()
    patch_dtensor()
    register_global_hooks()

    paths = {each: path for path, each in module.named_modules()}
    inside_out: list[nn.Module] = [*reversed(chosen), module]
    for each in inside_out:
        if unit_of(each) is None:
            check_unmanaged(each, nn.Module)
            shards = _split(each, paths[each], options, param_dtype, schedule, meshes, mesh)
            unit = TorchUnit(each, options, param_dtype, schedule, meshes, shards)
            unit.attach()
            state.register_load_hooks(each)
            hugging_face.adapt(unit)
    if chosen:
        _prefetch_in_order(module, chosen)
    return module


def hsdp_sync_stream() -> None:
    """Waits for the gradients of `comm_async=True`. Reading a `.grad` does the same."""
    for schedule in schedules():
        schedule.synchronize()


def register_forward_method(module: nn.Module, name: str) -> None:
    """Has a method of a sharded module gather the parameters, and train them, as `forward` does."""
    if (unit := unit_of(module)) is None:
        raise invalid_argument("module", type(module), "a module that hsdp() was applied to")
    if not isinstance(name, str) or not callable(method := getattr(module, name, None)):
        raise invalid_argument("name", name, f"a method of {type(module).__name__}")
    vars(module)[name] = ForwardMethod(unit, method)


def _find_blocks(module: nn.Module, blocks: Any) -> list[nn.Module]:
    """Returns the modules within `module` that `blocks` means, in the order of `modules()`."""
    allowed = "'auto', a class of modules, or a list of such classes or of modules in the model"
    inner = list(module.modules())[1:]
    if isinstance(blocks, str) and blocks.lower() == "auto":
        wanted: list[Any] = list(_repeated_modules(module))
    elif isinstance(blocks, type):
        wanted = [blocks]
    elif isinstance(blocks, Iterable) and not isinstance(blocks, str):
        wanted = list(blocks.values() if isinstance(blocks, nn.ModuleDict) else blocks)
    else:
        raise invalid_argument("blocks", blocks, allowed)
    classes = tuple(each for each in wanted if isinstance(each, type))
    for each in wanted:
        if not isinstance(each, type) and (each not in inner or isinstance(each, _CONTAINERS)):
            raise invalid_argument("an element of blocks", type(each), allowed)
    found = [each for each in inner if isinstance(each, classes) or each in wanted]
    if not found:
        raise InvalidArgumentError(
            f"hsdp(): blocks matches nothing in this {type(module).__name__}; pass the repeated "
            "modules or their class, or leave blocks out"
        )
    return found


def _repeated_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the elements of the outermost lists and sequences of modules that have parameters."""
    for child in module.children():
        if isinstance(child, _CONTAINERS) or not isinstance(module, (*_CONTAINERS, nn.Sequential)):
            yield from _repeated_modules(child)
        elif any(True for _ in child.parameters()):
            yield child


def _prefetch_in_order(root: nn.Module, blocks: list[nn.Module]) -> None:
    nested = {inner for block in blocks for inner in list(block.modules())[1:]}
    units = [unit_of(block) for block in blocks if block not in nested]
    for unit, following in itertools.pairwise([unit_of(root), *units]):
        unit.forward_prefetch = [following]
    for unit, following in itertools.pairwise([unit_of(root), *reversed(units)]):
        unit.backward_prefetch = [following]


def _layout(
    name: str, parameter: Tensor, options: Options, schedule: Schedule, mesh: DeviceMesh | None
) -> Layout:
    dtype = parameter_dtype(name, parameter.dtype)
    if nn.parameter.is_lazy(parameter):
        raise InvalidArgumentError(
            f"parameter {name!r} has no values yet; give it some before hsdp()"
        )
    if isinstance(parameter, DTensor):
        ranks = None if mesh is None else set(mesh.mesh.flatten().tolist())
        if ranks is None or len(ranks & set(parameter.device_mesh.mesh.flatten().tolist())) > 1:
            raise InvalidArgumentError(
                f"parameter {name!r} is a DTensor already; with tensor parallelism, pass the other "
                "dimensions of its mesh as hsdp(mesh=...), and do not combine hsdp() with FSDP"
            )
    shape, group = local_part(parameter).shape, schedule.job.gradients
    layout = lay_out(name, parameter, shape, dtype, options, group, count=parameter.numel())
    if mesh is not None and layout.shard_size not in (1, options.shard_size):
        allowed = f"1 or the mesh's, {options.shard_size}"
        raise invalid_argument(f"hsdp_shard_size of {name!r}", layout.shard_size, allowed)
    return layout


def _split(
    module: nn.Module,
    path: str,
    options: Options,
    param_dtype: torch.dtype | None,
    schedule: Schedule,
    meshes: Meshes,
    mesh: DeviceMesh | None,
) -> list[Shard]:
    """Replaces the parameters that no unit has by DTensors of this rank's chunks of rank 0's."""
    own = {name: each for name, each in module.named_parameters(path) if shard_of(each) is None}
    layouts = [_layout(name, each, options, schedule, mesh) for name, each in own.items()]
    wholes = [local_part(each).detach() for each in own.values()]
    check_one_device(wholes)
    on_meta = any(whole.is_meta for whole in wholes)
    schedule.job.check_ranks_agree(
        options,
        [(layout, each.requires_grad) for layout, each in zip(layouts, own.values(), strict=True)],
        {"param_dtype": str(param_dtype), "whether the module is on the meta device": str(on_meta)},
    )
    with initial_broadcast(schedule.job.parameters, module) as wanted:
        if wanted and wholes and not on_meta:
            schedule.job.broadcast(layouts, rows_of(wholes), stream_of(wholes[0].device))

    shards = []
    for layout, old, whole in zip(layouts, own.values(), wholes, strict=True):
        inner = old._spec if isinstance(old, DTensor) else None
        size = mesh_shard_size(layout.shard_size, options)
        shard = Shard(layout, meshes.spec(old, size, inner, sharded=layout.sharded), inner, None)
        chunk = whole[layout.rows] if layout.sharded else whole
        if (
            not layout.sharded or chunk.is_meta or not chunk.is_contiguous()
        ):  # The unit moves the rest.
            chunk = chunk.clone(memory_format=torch.contiguous_format)
        new = as_parameter(chunk, shard.spec, requires_grad=old.requires_grad)
        vars(new).update(vars(old))
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
        shard.set_tensor("parameter", new)
        replace_parameter(old, shard)
        shards.append(shard)
    return shards
