"""Models for the tests of hsdp(), and the single process that they are compared with."""

import copy
from dataclasses import dataclass

import torch
import torch._dynamo  # Optimizers import it. Here that takes seconds once, not in every rank.
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from gradbus.torch import full_state_dict, hsdp


class Mixed(nn.Module):
    """Every placement at once. Its gradients are its input's, so sums are known to the bit."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        shapes = {
            "even": (12, 40),
            "uneven": (7, 50),
            "short": (1, 300),
            "small": (5,),
            "scalar": (),
        }
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape, generator=generator)))

    def forward(self, gradients):
        return sum((value * gradients[name]).sum() for name, value in self.named_parameters())


def gradients_for(model, rank, step):
    generator = torch.Generator().manual_seed(100 * rank + step)
    return {
        name: torch.randn(value.shape, generator=generator)
        for name, value in model.named_parameters()
    }


@dataclass
class Output:
    hidden: torch.Tensor
    note: str = ""


class Block(nn.Module):
    def __init__(self, wrap=lambda hidden: hidden, inner_checkpoint=None):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 13), nn.Linear(13, 8)
        self.wrap, self.inner_checkpoint = wrap, inner_checkpoint

    def mlp(self, hidden):
        return self.down(self.up(self.norm(hidden)).tanh())

    def forward(self, hidden):
        if self.inner_checkpoint is None:
            return self.wrap(hidden + self.mlp(hidden))
        return self.wrap(hidden + checkpoint(self.mlp, hidden, use_reentrant=self.inner_checkpoint))


class Language(nn.Module):
    """`call` runs a block, and `route` says which."""

    def __init__(self, blocks=None, call=lambda block, hidden: block(hidden), route=(0, 1, 2)):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.blocks = nn.ModuleList(blocks or [Block() for _ in range(3)])
        self.head = nn.Linear(8, 11, bias=False)
        self.call, self.route = call, route

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for index in self.route:
            hidden = self.call(self.blocks[index], hidden)
        return nn.functional.cross_entropy(
            self.head(hidden).flatten(0, 1).float(), tokens.roll(1).flatten()
        )


def tokens_for(rank, step):
    return torch.randint(11, (2, 5), generator=torch.Generator().manual_seed(100 * rank + step))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def seeded(make=Language, seed=0):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    return make()


def sharded_pair(world_size, make=Language, **options):
    """Returns a model under hsdp(), some of it replicated, and the same in one process."""
    model, reference = seeded(make), seeded(make)
    for parameter in model.parameters():
        if parameter.shape == (8,):
            parameter.hsdp_shard_size = 1
    defaults = {"threshold": 0, "optimizer_level": "level3", "grad_scale": 1 / world_size}
    return hsdp(model, **{**defaults, "blocks": "auto", **options}), reference


def backward(model, step, rank=None, world_size=None, scale=lambda loss: loss):
    """Runs one rank's part of a step, or without a rank, all of it."""
    if rank is not None:
        scale(model(tokens_for(rank, step))).backward()
    for other in range(world_size if rank is None else 0):
        scale(model(tokens_for(other, step)) / world_size).backward()


def assert_same(model, reference, **tolerance):
    """Every rank compares what its own shard group holds, so this covers the replicas too."""
    torch.testing.assert_close(full_state_dict(model), reference.state_dict(), **tolerance)


def assert_same_gradients(model, reference):
    torch.testing.assert_close(
        {name: whole(each.grad) for name, each in model.named_parameters()},
        {name: each.grad for name, each in reference.named_parameters()},
    )


def assert_trains_like_one_process(
    model, shard, rank, world_size, shard_size, run=None, **tolerance
):
    """`shard(model)` applies hsdp() with a scale of 1 / world_size."""
    run = run or (lambda net, rank, step: net(tokens_for(rank, step)))
    reference = copy.deepcopy(model)
    shard(model)
    optimizers = [
        torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1) for net in (model, reference)
    ]
    for step in range(3):
        run(model, rank, step).backward()
        for other in range(world_size):
            (run(reference, other, step) / world_size).backward()
        for (name, mine), theirs in zip(
            model.named_parameters(), reference.parameters(), strict=True
        ):
            assert (mine.grad is None) == (theirs.grad is None), name
            if theirs.grad is not None:
                assert mine.grad.device_mesh["shard"].size() == shard_size
                torch.testing.assert_close(
                    whole(mine.grad), theirs.grad, **tolerance, msg=lambda m, n=name: f"{n}: {m}"
                )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return reference
