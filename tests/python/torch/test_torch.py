"""The torch.distributed backend. Results are compared with Gloo's, in the same processes."""

import os
import re
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import gradbus.torch
from harness import ROOT, die, eventually, run, run_processes, status
from torch_ranks import staged_bytes

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.every_torch
def test_does_what_gloo_does_not(run_ranks):
    def body(rank):
        average = torch.tensor([1.0 + rank], requires_grad=True)
        dist.all_reduce(average, dist.ReduceOp.AVG)
        assert average.item() == 1.5

        uneven = [torch.zeros(1), torch.zeros(3)]
        dist.all_gather(uneven, torch.full((1 + 2 * rank,), 1.0 + rank))
        assert [part.tolist() for part in uneven] == [[1], [2, 2, 2]]
        own = torch.zeros(1 + 2 * rank)
        dist.group.WORLD.allgather(uneven, uneven[rank]).wait()
        dist.reduce_scatter(own, uneven)
        assert own.tolist() == [[2], [4, 4, 4]][rank]

    run_ranks(2, body)


@pytest.mark.every_torch
def test_tensors_that_are_not_contiguous(run_ranks):
    def body(rank):
        base = torch.arange(24.0).view(4, 6)
        data = base.clone()
        dist.all_reduce(data[:, ::2], async_op=True)
        dist.all_reduce(data.t(), async_op=True).get_future().wait()
        assert torch.equal(data, base * torch.tensor([4, 2] * 3))

        dist.all_gather(list(data.chunk(2, dim=1)), torch.full((1, 1), 1.0 + rank).expand(4, 3))
        assert data.tolist() == [[1, 1, 1, 2, 2, 2]] * 4
        with torch.inference_mode():
            frozen = torch.ones(2, 3)
            dist.all_reduce(frozen.t(), async_op=True).get_future().wait()
        assert frozen.sum() == 12

    run_ranks(2, body)


def test_objects_and_subgroups_belong_to_one_job(run_ranks):
    def body(rank):
        objects = [None] * 3
        dist.all_gather_object(objects, {"rank": "x" * rank})
        assert objects == [{"rank": "x" * r} for r in range(3)]
        pair, data = dist.new_group([0, 2]), torch.tensor([rank])
        if rank != 1:
            dist.broadcast(data, src=2, group=pair)
        dist.barrier()
        jobs = status()["jobs"]
        dist.barrier()
        return data.item(), [[group["world_size"] for group in job["groups"]] for job in jobs]

    assert run_ranks(3, body) == [(2, [[3, 2]]), (1, [[3, 2]]), (2, [[3, 2]])]


def test_the_trainer_computes_while_an_operation_is_pending(run_ranks):
    def body(rank):
        side = dist.new_group(backend="gloo")
        data = torch.ones(2_000_000)
        if rank == 1:
            dist.barrier(side)
            dist.all_reduce(data)
            dist.barrier(side)
            return
        work = dist.all_reduce(data, async_op=True)
        assert not work.is_completed()
        # Rank 1 joins in only now, and finishes while this rank is busy in Gloo.
        dist.barrier(side)
        dist.barrier(side)
        work.wait()
        assert work.is_completed()
        assert work.result()[0].sum() == 4_000_000

    run_ranks(2, body)


@pytest.mark.every_torch
def test_a_callback_may_wait_for_another_operation(run_ranks):
    def body(_):
        def reduce(tensor):
            return dist.all_reduce(tensor, async_op=True).get_future()

        return reduce(torch.ones(1)).then(lambda f: reduce(f.value()[0]).wait()[0]).wait().item()

    assert run_ranks(2, body) == [4, 4]


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 600), nn.BatchNorm1d(600), nn.ReLU(), nn.Linear(600, 600))
    torch.manual_seed(1 + dist.get_rank())
    return model


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.every_torch),
        {"gradient_as_bucket_view": True},
        {"static_graph": True},
        {"bucket_cap_mb": 0.1},
    ],
    ids=str,
)
def test_ddp_trains_as_on_gloo_and_its_buckets_are_never_staged(run_ranks, options):
    def body(_):
        gloo = dist.new_group(backend="gloo")
        options["broadcast_buffers"] = False
        expected = train(DistributedDataParallel(make_model(), process_group=gloo, **options), 5)
        model = DistributedDataParallel(make_model(), **options)
        before = staged_bytes()
        torch.testing.assert_close(train(model, 5), expected, rtol=0, atol=0)
        # DDP also exchanges a few integers, once.
        assert staged_bytes() - before < 1000

    run_ranks(2, body)


@pytest.mark.parametrize("hook", [None, default_hooks.fp16_compress_hook])
def test_ddp_with_unused_parameters_buffers_and_hooks(run_ranks, hook):
    def body(_):
        outcomes = []
        for group in (dist.new_group(backend="gloo"), None):
            model = make_model()
            model.unused = nn.Parameter(torch.ones(3))
            ddp = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
            if hook:
                ddp.register_comm_hook(group, hook)
            outcomes.append((train(ddp, 3), list(model.buffers())))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)

    run_ranks(2, body)


def test_empty_gives_an_ordinary_tensor_that_needs_no_staging(run_ranks):
    def body(_):
        weight = nn.Parameter(gradbus.torch.empty((3, 5), torch.bfloat16).fill_(1))
        weight.sum().backward()
        dist.all_reduce(weight)
        assert (weight.shape, weight.sum(), weight.grad.sum()) == ((3, 5), 30, 15)
        assert gradbus.torch.empty((0, 2)).shape == (0, 2)
        assert gradbus.torch.empty(()).dim() == 0
        assert staged_bytes() == 0

    run_ranks(2, body)


@pytest.mark.every_torch
def test_backward_names_a_rank_that_died(run_ranks):
    def body(rank):
        model = DistributedDataParallel(make_model(), broadcast_buffers=False)
        train(model, 2)
        if rank == 1:
            eventually(lambda: status()["jobs"][0]["groups"][0]["ranks"][0]["waiting"])
            die()
        with pytest.raises(RuntimeError, match=r"all-reduce.* rank 1 \(pid \d+\) died"):
            train(model, 1)
        return "told"

    assert run_ranks(2, body) == ["told", None]


def test_ranks_that_disagree_are_told(run_ranks):
    def body(rank):
        work = dist.all_reduce(torch.ones(2 + rank), async_op=True)
        with pytest.raises(gradbus.MismatchError, match="rank 0 passed 2 but rank 1 passed 3"):
            work.wait()
        assert work.is_completed()
        assert not work.is_success()

    run_ranks(2, body)


def test_a_timeout_names_the_missing_rank(run_ranks):
    def body(rank):
        side = dist.new_group()
        if rank == 0:
            options = dist.BarrierOptions()
            options.timeout = timedelta(milliseconds=50)
            with pytest.raises(gradbus.DeadlineExceededError, match="rank 1 did not arrive"):
                dist.group.WORLD.barrier(options).wait()
        dist.barrier(side)

    run_ranks(2, body)


def test_names_what_it_cannot_do(run_ranks):
    def body(_):
        data, premultiplied = torch.ones(2), dist._make_nccl_premul_sum(2.0)
        for call, text in (
            (lambda: dist.all_reduce(data, dist.ReduceOp.BXOR), "is bitwise, but got float32"),
            (lambda: dist.all_reduce(data.int(), premultiplied), "no PREMUL_SUM of torch.int32"),
            (lambda: dist.all_reduce(data.to(torch.float8_e5m2fnuz)), "no SUM of torch.float8"),
            (lambda: dist.broadcast(data.to_sparse(), 0), "dense CPU and CUDA tensors only"),
            (lambda: dist.all_reduce(data.to("meta")), "dense CPU and CUDA tensors only"),
            (lambda: dist.all_reduce(data.expand(2, 2)), "read-only or expanded"),
            (lambda: dist.all_reduce(data.to_sparse(), dist.ReduceOp.MAX), "have no max"),
            (lambda: dist.all_to_all_single(data, data, [1], [1]), "cannot split 2 rows"),
            (lambda: dist.gather(data, [torch.ones(3)]), "has 3 elements, but must have 2"),
            (lambda: dist.group.WORLD.send([data], 1, 0), "peer is 1"),
            (lambda: dist.all_gather([data, data], data), "one for each of 1 ranks"),
            (lambda: dist.all_gather_into_tensor(torch.ones(3), data), "has 3 elements"),
        ):
            with pytest.raises(gradbus.GradbusError, match=text):
                call()
        dist.barrier()

    run_ranks(1, body)


def test_can_be_destroyed_and_initialized_again(daemon, folder):
    def body(rank):
        store = dist.FileStore(str(folder / "store"), 2)
        data = torch.ones(1)
        for _ in range(3):
            dist.init_process_group("gradbus", store=store, rank=rank, world_size=2)
            dist.all_reduce(data, async_op=True).get_future()
            dist.destroy_process_group()
        eventually(lambda: threading.active_count() == 1)
        return data.item()

    assert run_processes(2, body) == [8, 8]


def test_the_example_runs_under_torchrun_with_no_daemon(no_daemon):
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", ROOT / "examples/ddp.py"]
    outcome = run(sys.executable, "-m", "torch.distributed.run", *launch)
    assert outcome.stdout == "final loss 0.0000\n", outcome.stderr


def test_a_script_that_never_destroys_its_group_exits_cleanly(daemon, folder):
    script = """
import sys, torch, torch.distributed as dist, gradbus.torch
dist.init_process_group("gradbus", sys.argv[1], rank=0, world_size=1)
for _ in range(20):
    dist.all_reduce(torch.ones(5_000_000), async_op=True).get_future()
"""
    outcome = run(sys.executable, "-c", script, f"file://{folder}/store")
    assert (outcome.returncode, outcome.stderr) == (0, "")


def test_the_demo_agrees_with_gloo(daemon):
    outcome = run(sys.executable, ROOT / "examples/demo.py", ROOT / "LICENSE", "--steps", "10")
    assert "identical to the bit over 10 steps" in outcome.stdout, outcome.stderr
    first, last = map(float, re.findall(r"/10 +([\d.]+)", outcome.stdout))
    assert last < first
    missing = run(sys.executable, ROOT / "examples/demo.py", os.devnull)
    assert "has 0 bytes" in missing.stderr
