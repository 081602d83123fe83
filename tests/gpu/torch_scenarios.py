"""What PyTorch users do on GPUs, each checked against one process or Gloo. See run_scenario.py.

Every function here that takes (rank, device, folder) runs on two ranks under torch.distributed.
"""

import copy
import json
import os
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

import gradbus.torch

ROWS, RATE = 64, 0.01


def status():
    return json.loads(subprocess.check_output(["gradbus", "status", "--json"]))


def staged_bytes():
    groups = [group for job in status()["jobs"] for group in job["groups"]]
    return sum(int(rank["staged_bytes"]) for group in groups for rank in group["ranks"])


def await_file(path):
    while not path.exists():
        time.sleep(0.005)


def new_model(device):
    torch.manual_seed(1)
    layers = [nn.Linear(64, 700), nn.Tanh(), nn.Linear(700, 700), nn.Tanh(), nn.Linear(700, 2)]
    return nn.Sequential(*layers).to(device)


def loss_of(model, step, device, *, whole_batch=False):
    inputs = torch.randn(ROWS, 64, generator=torch.Generator().manual_seed(step)).to(device)
    if not whole_batch:
        inputs = inputs.chunk(dist.get_world_size())[dist.get_rank()]
    return (model(inputs).float() - inputs.sum(dim=1, keepdim=True)).square().mean()


def train(model, device, optimizer=None, *, whole_batch=False):
    """Returns the loss on the first batch, before and after training."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=RATE, foreach=False)
    with torch.no_grad():
        before = loss_of(model, 0, device, whole_batch=True)
    for step in range(20):
        optimizer.zero_grad()
        loss_of(model, step, device, whole_batch=whole_batch).backward()
        optimizer.step()
    with torch.no_grad():
        return before.item(), loss_of(model, 0, device, whole_batch=True).item()


def check_against_one_process(losses, device, tolerance=1e-4):
    expected = train(new_model(device), device, whole_batch=True)
    assert expected[1] < expected[0] / 2
    torch.testing.assert_close(losses, expected, rtol=tolerance, atol=0)


def collectives(rank, device, _folder):
    ranks, gloo = dist.get_world_size(), dist.new_group(backend="gloo")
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
    swapped = torch.empty_like(whole)
    dist.all_to_all_single(swapped, everyones[rank].to(device))
    assert torch.equal(swapped.cpu(), torch.cat([each.chunk(ranks)[rank] for each in everyones]))
    names = [None] * ranks
    dist.all_gather_object(names, rank)
    assert names == list(range(ranks))


def side_streams(_rank, device, _folder):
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


def replicated(device, group=None, **options):
    return DistributedDataParallel(
        new_model(device), process_group=group, bucket_cap_mb=1, **options
    )


def ddp(_rank, device, _folder):
    expected = train(replicated(device, dist.new_group(backend="gloo")), device)
    check_against_one_process(expected, device)
    hooked = replicated(device)
    hooked.register_comm_hook(None, default_hooks.allreduce_hook)
    for model in (replicated(device), hooked, replicated(device, find_unused_parameters=True)):
        assert train(model, device) == expected


def ddp_in_place(rank, device, folder):
    """The caching allocator's memory takes no copy."""
    ddp(rank, device, folder)
    model = replicated(device)
    train(model, device)
    before = staged_bytes()
    train(model, device)
    assert staged_bytes() - before < sum(each.nbytes for each in model.parameters())
    dist.barrier()


def zero(_rank, device, _folder):
    model = replicated(device)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=RATE)
    check_against_one_process(train(model, device, optimizer), device)


def hsdp(_rank, device, _folder):
    for level in ("level1", "level3"):
        model = new_model(device)
        for module in (model[2], model):
            gradbus.torch.hsdp(module, optimizer_level=level, grad_scale=1 / dist.get_world_size())
        check_against_one_process(train(model, device), device)


class SmallLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(256, 128)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
            for _ in range(2)
        )
        self.head = nn.Linear(128, 256)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return types.SimpleNamespace(logits=self.head(hidden))


def fine_tuning(_rank, device, folder):
    """The example's loop, from the meta device and with a restart, against one float32 process."""
    sys.path += [str(parent / "examples") for parent in Path(__file__).parents[1:3]]
    import fine_tune  # noqa: PLC0415

    def initialized(model):
        torch.manual_seed(0)
        for module in model.to_empty(device=device).modules():
            getattr(module, "reset_parameters", lambda: None)()
        return model

    def loss_on(model, sequences):
        logits = model(sequences[:, :-1]).logits.float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())

    tokens = torch.tensor(list(Path(fine_tune.__file__).read_bytes()), device=device)
    windows = tokens.unfold(0, fine_tune.LENGTH + 1, 1)
    for shard_size, steps in ((2, 2), (1, 4)):
        with torch.device("meta"):
            model = SmallLanguageModel()
        fine_tune.shard(model, shard_size)
        fine_tune.train(initialized(model), tokens, steps, folder / "checkpoint", 0.003)
    gradbus.torch.save_safetensors(model, folder / "model.safetensors")

    alone = initialized(SmallLanguageModel())
    optimizer, before = torch.optim.AdamW(alone.parameters(), 0.003), loss_on(alone, windows[::9])
    for step in range(4):
        optimizer.zero_grad()
        loss_on(alone, fine_tune.batch_of(windows, step)).backward()
        nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
        optimizer.step()
    after = loss_on(alone, windows[::9])
    assert after < 0.8 * before
    torch.testing.assert_close(loss_on(model, windows[::9]), after, rtol=0.01, atol=0)


def fully_sharded(device, **options):
    model, mesh = new_model(device), init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (model[2], model):
        fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True, **options)
    return model


def fsdp2(_rank, device, _folder):
    check_against_one_process(train(fully_sharded(device), device), device)


def fsdp2_bfloat16(_rank, device, _folder):
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    check_against_one_process(train(fully_sharded(device, mp_policy=policy), device), device, 0.02)


def fsdp1(_rank, device, _folder):
    model = fsdp.FullyShardedDataParallel(new_model(device), device_id=device)
    check_against_one_process(train(model, device), device)


def tensor_parallel(_rank, device, _folder):
    model = parallel.parallelize_module(
        new_model(device),
        init_device_mesh(device.type, (dist.get_world_size(),)),
        {"2": parallel.ColwiseParallel(), "4": parallel.RowwiseParallel()},
    )
    check_against_one_process(train(model, device, whole_batch=True), device)


def sync_batch_norm(rank, device, _folder):
    whole = torch.randn(ROWS, 5, generator=torch.Generator().manual_seed(0)).to(device)
    expected = ((whole - whole.mean(0)) / (whole.var(0, correction=0) + 1e-5).sqrt()).chunk(2)[rank]
    normalized = nn.SyncBatchNorm(5, device=device)(whole.chunk(2)[rank])
    torch.testing.assert_close(normalized, expected, rtol=1e-4, atol=1e-4)


def messages(rank, device, _folder):
    """Both ranks send first, and then both receive first, into tensors of both layouts."""
    for step in (1, -1):
        sent = [torch.full((300, 200), 10.0 * rank + i, device=device) for i in range(2)]
        received = [torch.zeros(300, 200, device=device), torch.zeros(200, 300, device=device).t()]
        sends = [dist.P2POp(dist.isend, tensor, 1 - rank) for tensor in sent]
        receives = [dist.P2POp(dist.irecv, tensor, 1 - rank) for tensor in received]
        first, second = (sends, receives)[::step]
        for work in dist.batch_isend_irecv(first + second):
            work.wait()
        for i, tensor in enumerate(received):
            assert tensor.eq(10 * (1 - rank) + i).all()


def two_nodes(rank, device, folder):
    for count in (1, 4099, 20_000_003):
        steps = torch.arange(count, device=device).remainder(1000).float()
        data = steps * (rank + 1)
        dist.all_reduce(data)
        assert torch.equal(data, 3 * steps)
    for scenario in (ddp, fsdp2, hsdp):
        scenario(rank, device, folder)


def cuda_graph(_rank, device, _folder):
    data, graph = torch.ones(8, device=device), torch.cuda.CUDAGraph()
    dist.all_reduce(data)
    with torch.cuda.graph(graph):
        data.add_(1)
        dist.all_reduce(data)
    for _ in range(3):
        graph.replay()
        dist.all_reduce(data, dist.ReduceOp.MAX)
    assert data.eq(30).all()


def compiled_graph(rank, device, _folder):
    """Inductor runs it twice, and then replays a CUDA graph."""

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step(values):
        return functional.all_reduce(values.sin(), "sum", dist.group.WORLD) + 1

    for index in range(6):
        inputs = [torch.full((1000,), float(index + each), device=device) for each in range(2)]
        torch.testing.assert_close(step(inputs[rank]), inputs[0].sin() + inputs[1].sin() + 1)
    assert any("graphs" in group["name"] for job in status()["jobs"] for group in job["groups"])


def out_of_memory(rank, device, _folder):
    """Rank 0 needs the memory that it has just reduced, in each way of freeing the cache."""
    alone = [dist.new_group([each]) for each in range(2)][rank]
    dist.all_reduce(torch.ones(1, device=device))
    dist.barrier()
    size = int(0.6 * torch.cuda.mem_get_info()[0]) if rank == 0 else 2**20
    # A block that another stream has cached serves this one only by being freed.
    streams = [torch.cuda.Stream(device) for _ in range(4)]
    frees = (lambda: None, torch.cuda.empty_cache, torch.accelerator.empty_cache, lambda: None)
    for stream, free in zip(streams, frees, strict=True):
        with torch.cuda.stream(stream):
            block = torch.empty(size, dtype=torch.uint8, device=device)
            # The daemon maps only the parts of an expandable segment that an operation names.
            dist.broadcast(block, rank, alone)
            ends = block[-4096:].fill_(1)
            dist.all_reduce(ends)
            total = ends.sum()
            del block, ends
            free()
            assert total.item() == 2 * 4096


def read_after(failure, call, rank, device, folder):
    """Rank 0 reads the result of `call` while rank 1 causes `failure`. It must not get to."""
    data = torch.ones(1, device=device)
    dist.all_reduce(data)
    assert data.item() == 2
    if rank == 1:
        await_file(folder / "waiting")
        return failure()
    call(data)
    (folder / "waiting").touch()
    raise AssertionError(f"read {data.item()} from an operation that failed")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lost_rank(*arguments):
    read_after(die, dist.all_reduce, *arguments)


def lost_sender(*arguments):
    read_after(die, lambda data: dist.recv(data, 1), *arguments)


def lost_daemon(*arguments):
    pid = status()["daemon"]["pid"]
    read_after(lambda: os.kill(pid, signal.SIGKILL), dist.all_reduce, *arguments)


def recovery(rank, device, folder):
    """A rank that has enabled recovery gets the error, and keeps its weights."""
    gradbus.enable_recovery()
    model = replicated(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    train(model, device, optimizer)
    weights = copy.deepcopy(list(model.parameters()))
    loss = loss_of(model, 0, device)
    if rank == 1:
        await_file(folder / "waiting")
        die()
    # This comes after the first bucket is submitted.
    model.module[0].weight.register_hook(lambda _: (folder / "waiting").touch())
    try:
        loss.backward()
        optimizer.step()
    except RuntimeError as error:
        assert "rank 1" in str(error)  # noqa: PT017 - the bundle has no pytest
    else:
        raise AssertionError("the optimizer stepped on a reduction that failed")
    assert all(map(torch.equal, weights, model.parameters()))
