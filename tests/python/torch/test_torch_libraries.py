"""What is built on torch.distributed gives the same on gradbus as on Gloo."""

import math
import os
import tempfile
from datetime import timedelta

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.nn.parallel import DistributedDataParallel

from torch_ranks import staged_bytes

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture
def same_on_both(run_ranks):
    """No sum here has more than two terms, or any rounding, so the bits must be equal."""

    def compare(world_size, body, **options):
        def plain(rank):
            outcome = torch.utils._pytree.tree_map_only(DTensor, DTensor.full_tensor, body(rank))
            return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, outcome)

        def without_gloo(rank):
            dist.distributed_c10d.ProcessGroupGloo = type("Absent", (), {})
            return plain(rank)

        ours = run_ranks(world_size, without_gloo, **options)
        assert ours == run_ranks(world_size, plain, backend="gloo")
        assert all(ours)

    return compare


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 700), nn.Tanh(), nn.Linear(700, 30))
    torch.manual_seed(1 + dist.get_rank())
    return model


def train(model, optimizer=None, steps=4):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 30)).float().square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def padding_hook(_, bucket):
    """Pads in place as batched PowerSGD does, which itself fails on any backend in PyTorch 2.13."""
    data = bucket.buffer()
    count = len(data)
    data.resize_((math.isqrt(count) + 1) ** 2)[count:] = 0
    future = dist.all_reduce(data, async_op=True).get_future()
    return future.then(lambda _: data.resize_(count))


@pytest.mark.parametrize(
    ("state", "hook"),
    [
        (lambda: None, default_hooks.allreduce_hook),
        (lambda: None, default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)),
        (lambda: powerSGD_hook.PowerSGDState(None, 2, 2), powerSGD_hook.powerSGD_hook),
        (lambda: None, padding_hook),
        (
            lambda: post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2),
            post_localSGD_hook.post_localSGD_hook,
        ),
    ],
    ids=["all-reduce", "fp16", "PowerSGD", "padding", "local SGD"],
)
def test_ddp_with_communication_hooks(same_on_both, state, hook):
    def body(_):
        model = DistributedDataParallel(make_model())
        model.register_comm_hook(state(), hook)
        # Gloo aborts if a hook's callback, on Gloo's own thread, is the group's last user.
        kept.append(model)
        return train(model)

    kept = []
    same_on_both(2, body)


def test_ddp_with_uneven_inputs_no_sync_and_sparse_gradients(same_on_both):
    def body(rank):
        model = DistributedDataParallel(make_model())
        with model.no_sync():
            train(model, steps=1)
        with model.join():
            train(model, steps=2 + 2 * rank)
        embedding = DistributedDataParallel(nn.Embedding(50, 4, sparse=True))
        embedding(torch.randperm(50)[: 5 + rank]).square().sum().backward()
        return [*model.parameters(), embedding.module.weight.grad.to_dense()]

    same_on_both(2, body)


def test_zero_redundancy_optimizer(same_on_both):
    def body(rank):
        model = DistributedDataParallel(make_model())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        parameters = train(model, optimizer)
        optimizer.consolidate_state_dict(0)
        return parameters, optimizer.state_dict()["state"] if rank == 0 else None

    same_on_both(2, body)


def shard(model, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, **options)
    return model


@pytest.mark.parametrize("nodes", [1, 2])
def test_fsdp2_on_a_hybrid_mesh_with_mixed_precision(same_on_both, nodes):
    def body(_):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = shard(make_model(), mesh=mesh, mp_policy=policy)
        return train(model), nn.utils.clip_grad_norm_(model.parameters(), 1)

    same_on_both(4, body, nodes=nodes)


def test_fsdp2s_large_buffers_are_not_staged_and_are_reused(run_ranks):
    def body(_):
        model = shard(nn.Sequential(nn.Linear(30, 2000), nn.Tanh(), nn.Linear(2000, 30)))
        train(model)
        before, files = staged_bytes(), sorted(os.listdir("/proc/self/fd"))  # noqa: PTH208
        train(model, steps=10)
        assert (staged_bytes(), sorted(os.listdir("/proc/self/fd"))) == (before, files)  # noqa: PTH208

    run_ranks(2, body)


def test_fsdp2s_prefetch_does_not_wait_for_the_other_ranks(run_ranks):
    def body(rank):
        model, side = shard(make_model()), dist.new_group(timeout=timedelta(seconds=20))
        train(model, steps=1)
        model[0].set_modules_to_forward_prefetch([model[2]])
        model[0].unshard()
        # Rank 0 passes the barrier after FSDP2's hook has prefetched, and rank 1 before.
        model[0].register_forward_pre_hook(lambda *_: dist.barrier(side), prepend=rank == 1)
        train(model, steps=1)
        return model[2].weight.full_tensor().tolist()

    first, second = run_ranks(2, body)
    assert first == second


def test_dtensors_and_tensor_parallelism(same_on_both):
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        whole = distribute_tensor(torch.arange(35.0).view(5, 7) + rank, mesh, [Shard(0), Shard(1)])
        partial = DTensor.from_local(torch.full((4, 6), 1.0 + rank), mesh, [Partial(), Partial()])
        layouts = [Shard(1), Shard(0)], [Replicate(), Shard(0)], [Replicate(), Replicate()]
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        model = parallel.parallelize_module(make_model(), mesh["tensor"], plan)
        moved = [
            t.redistribute(mesh, layout).to_local() for t in (whole, partial) for layout in layouts
        ]
        return moved, train(model)

    same_on_both(4, body)


@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_functional_collectives(same_on_both, compiler, folder, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))

    def body(rank):
        group = dist.group.WORLD

        def collectives(data):
            return (
                functional.all_reduce(data, "sum", group),
                *functional.all_reduce_coalesced([data, data[0]], "max", group),
                functional.all_gather_tensor(data, 0, group),
                *functional.all_gather_into_tensor_coalesced([data, data[0]], group),
                functional.reduce_scatter_tensor(data, "sum", 0, group),
                functional.all_to_all_single(data, [2, 2], [2, 2], group),
                functional.broadcast(data, 1, group),
            )

        # Compiling a kernel takes half a minute, so the copies between collectives run eagerly.
        options = {"fallback_by_default": True, "compile_threads": 1}
        call = (
            torch.compile(collectives, fullgraph=True, options=options) if compiler else collectives
        )
        return [result + 0 for result in call(torch.arange(12.0).view(4, 3) + 100 * rank)]

    same_on_both(2, body)


def test_a_distributed_checkpoint_loads_under_another_sharding(same_on_both, folder):
    def body(rank):
        places = [tempfile.mkdtemp(dir=folder) for _ in range(2)]
        dist.broadcast_object_list(places)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        trained = shard(make_model(), mesh=mesh)
        expected = [parameter.full_tensor() for parameter in train(trained)]
        dcp.save(trained.state_dict(), checkpoint_id=places[0])
        dcp.async_save(trained.state_dict(), checkpoint_id=places[1]).result()
        for place in places:
            state = shard(make_model()).state_dict()
            dcp.load(state, checkpoint_id=place)
            loaded = [tensor.full_tensor() for tensor in state.values()]
            torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
        return loaded

    same_on_both(4, body)


def test_accelerate(same_on_both):
    def body(rank):
        backend = dist.get_backend()
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2"
        )
        accelerator, model = (
            accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2),
            make_model(),
        )
        torch.manual_seed(0)
        batches = torch.utils.data.DataLoader(torch.randn(30, 30), 4, shuffle=True)
        model, optimizer, batches = accelerator.prepare(
            model, torch.optim.Adam(model.parameters()), batches
        )
        assert (model.process_group.name(), accelerator.num_processes) == (backend, 2)
        seen = []
        for batch in batches:
            with accelerator.accumulate(model):
                losses = model(batch).square().mean(1)
                accelerator.backward(losses.mean())
                optimizer.step()
                optimizer.zero_grad()
            seen.append(accelerator.gather_for_metrics(losses.detach()))
        accelerator.wait_for_everyone()
        return seen, accelerator.reduce(losses.detach(), "mean"), list(model.parameters())

    same_on_both(2, body)


@pytest.mark.every_torch
def test_a_compiled_ddp_model_broadcasts_its_buffers(run_ranks):
    def body(rank):
        norm = torch.nn.BatchNorm1d(4)
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(norm), backend="eager")
        model(torch.randn(4, 4)).sum().backward()
        with torch.no_grad():
            model.eval()(torch.randn(4, 4))
        return norm.running_mean.tolist()

    first, second = run_ranks(2, body)
    assert first == second != [0] * 4
