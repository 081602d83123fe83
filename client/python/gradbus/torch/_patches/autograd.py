"""Has autograd's `inputs` mean the whole parameters, which `hsdp()` puts into the graph.

The graph never reaches the DTensors that the program holds, so they would get no gradient.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradbus._errors import InvalidArgumentError
from gradbus.torch._hsdp.shards import shard_of
from gradbus.torch._patches.dynamo import hide_from_dynamo
from gradbus.torch._patches.target import find


@functools.cache
def patch_autograd() -> None:
    original = find(torch.autograd, "_engine_run_backward", "t_outputs")
    hide_from_dynamo([_run_backward])
    vars(torch.autograd)["_engine_run_backward"] = functools.partial(_run_backward, original)


def _run_backward(
    original: Any,
    outputs: Sequence[Any],
    gradients: object,
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *others: object,
    **named: object,
) -> Any:
    shards = [
        shard
        for each in inputs
        if (shard := shard_of(each)) and each is not shard.whole and each is not shard.borrowed
    ]
    wholes = [s.whole for s in shards if s.whole is not None and s.whole.requires_grad]
    if named.get("accumulate_grad"):
        inputs = (*inputs, *wholes)
    elif wholes and _depends_on(outputs, wholes):
        raise InvalidArgumentError(
            "hsdp(): torch.autograd.grad() cannot return the gradients of sharded parameters; call "
            "backward(), with inputs= if you like, and read their .grad"
        )
    return original(outputs, gradients, retain_graph, create_graph, inputs, *others, **named)


def _depends_on(outputs: Sequence[Any], leaves: Sequence[Tensor]) -> bool:
    wanted = set(map(id, leaves))
    nodes: list[Any] = [each.grad_fn if isinstance(each, Tensor) else each.node for each in outputs]
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            if id(getattr(node, "variable", None)) in wanted:
                return True
            nodes += [following for following, _ in node.next_functions]
    return False
