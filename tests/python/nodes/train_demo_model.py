"""Trains the demo's model with DDP and with hsdp(), and has rank 0 save the losses."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import gradbus.torch

sys.path.append(str(Path(__file__).parents[3] / "examples"))
import demo

demo.LAYERS = 2


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def sharded(**options):
    def wrap(model):
        for module in (*model.layers, model):
            gradbus.torch.hsdp(module, grad_scale=1 / dist.get_world_size(), **options)
        return model

    return wrap


def train(wrap):
    torch.manual_seed(0)
    model = wrap(demo.Transformer())
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-4), []
    text = torch.frombuffer(bytearray(Path(demo.__file__).read_bytes()), dtype=torch.uint8)
    windows, dice = text.unfold(0, demo.CONTEXT + 1, 1), torch.Generator()
    dice.manual_seed(dist.get_rank())
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(windows[torch.randint(len(windows), (demo.BATCH,), generator=dice)].long())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


dist.init_process_group("gradbus")
curves = {
    "DDP": train(ddp),
    "shards within a node": train(sharded(optimizer_level="level2", shard_size=2)),
    "shards across nodes": train(sharded(optimizer_level="level3")),
}
if dist.get_rank() == 0:
    Path(sys.argv[1]).write_text(json.dumps(curves))
dist.destroy_process_group()
