"""Lends a sharded module its whole parameters for a while, and writes changes back."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.options import checked_flag, invalid_argument
from gradbus._hsdp.unit import unit_of
from gradbus.torch._hsdp.memory import await_fence, rows_of
from gradbus.torch._hsdp.shards import Shard, shard_of
from gradbus.torch._tensors import local_part, stream_of


@contextlib.contextmanager
def unsharded(module: nn.Module, *, write_back: bool = True) -> Iterator[None]:
    """Makes every parameter within `module` whole. Every rank must enter and leave the block.

    Inside it the module is an ordinary one, which any rank may run alone, though not train. With
    `write_back`, rank 0's values at the end become the parameters' values.
    """
    if not isinstance(module, nn.Module):
        raise invalid_argument("module", type(module), "a torch.nn.Module")
    checked_flag("write_back", write_back)
    for unit in filter(None, map(unit_of, module.modules())):
        unit.shard()
        unit.uses.follow_module()
    by_unit: dict[Any, list[Shard]] = {}
    for parameter in module.parameters():
        if (shard := shard_of(parameter)) and parameter is shard.parameter:
            by_unit.setdefault(shard.owner, []).append(shard)
    try:
        for unit, shards in by_unit.items():
            _gather(unit, shards)
        yield
        for unit, shards in by_unit.items() if write_back else ():
            _write_back(unit, shards)
    finally:
        for shard in (shard for shards in by_unit.values() for shard in shards):
            shard.install(shard.parameter)
            shard.set_tensor("borrowed", None)


def _refuse_gradient(_: Tensor) -> None:
    raise InvalidArgumentError(
        "hsdp(): the ranks do not sum the gradients of what ran within unsharded(); to train with "
        "another method than forward, use gradbus.torch.register_forward_method()"
    )


@torch.inference_mode(False)
def _gather(unit: Any, shards: list[Shard]) -> None:
    unit.weights.follow_parameters()
    unit.weights.drop()
    unit.weights.check_materialized()
    device, chunks = unit.weights.device, [shard.chunk for shard in shards]
    wholes = [shard.chunk.new_empty(shard.layout.shape) for shard in shards]
    layouts = [shard.layout for shard in shards]
    for fence in unit.schedule.job.gather(
        layouts, rows_of(chunks), rows_of(wholes), stream_of(device)
    ):
        await_fence(fence, device)
    for shard, gathered in zip(shards, wholes, strict=True):
        whole = shard.as_whole(gathered).requires_grad_(shard.parameter.requires_grad)
        if whole.requires_grad:
            whole.register_post_accumulate_grad_hook(_refuse_gradient)
        shard.set_tensor("borrowed", whole)
        shard.install(whole)


@torch.no_grad()
def _write_back(unit: Any, shards: list[Shard]) -> None:
    wholes = []
    for shard in shards:
        held = [module._parameters.get(name) for module, name in shard.uses]
        whole = next((each for each in held if each is not shard.borrowed), shard.borrowed)
        if whole is None or whole.shape != shard.parameter.shape:
            raise InvalidArgumentError(
                f"hsdp(): parameter {shard.layout.name!r} was removed or resized within "
                "unsharded(); do that before hsdp()"
            )
        wholes.append(local_part(whole).detach().to(shard.chunk).contiguous())
        shard.parameter.requires_grad_(whole.requires_grad)
    layouts, stream = [shard.layout for shard in shards], stream_of(unit.weights.device)
    unit.schedule.job.broadcast(layouts, rows_of(wholes), stream)
    for shard, whole in zip(shards, wholes, strict=True):
        shard.chunk.copy_(whole[shard.layout.rows] if shard.layout.sharded else whole)
