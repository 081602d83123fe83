"""PyTorch on a device, against Gloo: torchrun --nproc-per-node 2 torch_training.py DEVICE_TYPE.

It needs nothing but PyTorch, so that the GPU bundle can run it.
"""

import copy
import json
import os
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import gradbus.torch


def staged_bytes():
    status = json.loads(subprocess.check_output(["gradbus", "status", "--json"]))
    groups = [group for job in status["jobs"] for group in job["groups"]]
    return sum(int(rank["staged_bytes"]) for group in groups for rank in group["ranks"])


def check_collectives(device, gloo):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mine = torch.randn(ranks * 30, 7, device=device)
    everyones = [torch.empty(mine.shape) for _ in range(ranks)]
    dist.all_gather(everyones, mine.cpu(), group=gloo)
    total = sum(everyones)

    for data, expected in ((mine.clone(), total), (mine.clone().t(), total.t())):
        dist.all_reduce(data)
        assert torch.equal(data.cpu(), expected)
    chunk = torch.empty(30, 7, device=device)
    dist.reduce_scatter_tensor(chunk, mine)
    whole = torch.empty_like(mine)
    dist.all_gather_into_tensor(whole, chunk)
    assert torch.equal(whole.cpu(), total)
    future = dist.broadcast(mine, 1, async_op=True).get_future()
    assert torch.equal(future.then(lambda done: done.value()[0] * 2).wait().cpu(), everyones[1] * 2)
    dist.all_reduce(torch.empty(0, device=device))
    names = [None] * ranks
    dist.all_gather_object(names, rank)
    assert names == list(range(ranks))


def check_streams_and_allocator(device):
    """Inputs come late, from a side stream, and their memory is handed back at once."""
    ranks = dist.get_world_size()
    with torch.cuda.stream(torch.cuda.Stream(device)):
        for step in range(6):
            torch.cuda._sleep(20_000_000)
            gradient = torch.full((ranks * 6_000_000,), step + 1.0, device=device)
            chunk = torch.empty(6_000_000, device=device)
            work = dist.reduce_scatter_tensor(chunk, gradient, async_op=True)
            del gradient
            scribble = torch.full((ranks * 6_000_000,), -1.0, device=device)
            work.wait()
            assert chunk.eq(ranks * (step + 1)).all()
            del scribble, chunk, work
            if step % 2:
                torch.cuda.empty_cache()


def replicated(model, group, hook=None):
    wrapped = DistributedDataParallel(copy.deepcopy(model), process_group=group, bucket_cap_mb=1)
    if hook:
        wrapped.register_comm_hook(group, hook)
    return wrapped


def sharded(model, level):
    model = copy.deepcopy(model)
    for module in (model[2], model):
        gradbus.torch.hsdp(module, optimizer_level=level, grad_scale=1 / dist.get_world_size())
    return model


def train(wrapped, device):
    optimizer = torch.optim.Adam(wrapped.parameters(), lr=1e-3)
    generator = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for _ in range(30):
        inputs = torch.randn(32, 64, generator=generator).to(device)
        loss = (wrapped(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def main():
    on_gpu = sys.argv[1] == "cuda"
    device = torch.device("cpu")
    if on_gpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("gradbus", device_id=device if on_gpu else None)
    gloo = dist.new_group(backend="gloo")
    torch.manual_seed(dist.get_rank())
    check_collectives(device, gloo)
    if on_gpu:
        check_streams_and_allocator(device)

    layers = [nn.Linear(64, 700), nn.ReLU(), nn.Linear(700, 700), nn.ReLU(), nn.Linear(700, 1)]
    model = nn.Sequential(*layers).to(device)
    expected = train(replicated(model, gloo), device)
    before = staged_bytes()
    assert train(replicated(model, None), device) == expected
    assert train(replicated(model, None, default_hooks.allreduce_hook), device) == expected
    for level in ("level1", "level3"):
        torch.testing.assert_close(
            train(sharded(model, level), device), expected, rtol=1e-4, atol=0
        )
    assert expected[-1] < expected[0] / 4
    if dist.get_rank() == 0:
        print(f"DDP and hsdp() equal Gloo: loss {expected[0]:.2f} to {expected[-1]:.2f}")
        print(f"{staged_bytes() - before} bytes were staged")
    dist.barrier()
    dist.destroy_process_group()


main()
