"""Process groups: how they are made, split and changed, and what else c10d asks of them."""

import functools
import sys
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.fsdp import fully_shard

import gradbus.torch
from gradbus.torch._patches import target
from harness import run, run_processes, status
from torch_ranks import staged_bytes

pytestmark = [pytest.mark.every_torch, pytest.mark.filterwarnings("ignore::FutureWarning")]


def total(value, group=None):
    data = torch.tensor([float(value)])
    dist.all_reduce(data, group=group)
    return data.item()


def test_groups_split_and_split_again(run_ranks):
    def body(rank):
        dist.new_group([0])  # The ranks now have different numbers of groups.
        three = dist.split_group(split_ranks=[[1, 2, 3]], group_desc="three")
        halves = [dist.split_group(split_ranks=[[0, 2], [1, 3]]) for _ in range(2)]
        seen = [total(rank, half) for half in halves], dist.get_process_group_ranks(halves[0])
        if rank == 0:
            assert not isinstance(three, dist.ProcessGroup)
            return seen
        part = dist.split_group(three, [[0], [1, 2]], timedelta(seconds=77))
        assert (three.group_desc, part.timeout.seconds) == ("three", 77)
        functional = torch.ops._c10d_functional.all_reduce(torch.ones(1), "sum", three.group_name)
        assert torch.ops._c10d_functional.wait_tensor(functional) == 3
        seen += (total(rank, part),)
        dist.destroy_process_group(part)
        return seen

    evens, odds = ([2, 2], [0, 2]), ([4, 4], [1, 3])
    assert run_ranks(4, body) == [evens, (*odds, 1), (*evens, 5), (*odds, 5)]


def test_subgroups_that_c10d_gives_one_name_stay_apart(run_ranks):
    def body(rank):
        return total(rank, dist.new_group([rank % 2, rank % 2 + 2]))

    assert run_ranks(4, body) == [2, 4, 2, 4]


@pytest.mark.parametrize("how", ["function", "method"])
def test_a_timeout_that_is_changed_later_holds(run_ranks, how):
    def body(rank):
        group, unused = dist.new_group(), dist.new_group()
        if how == "function":
            change = functools.partial(c10d._set_pg_timeout, group=group)
        else:
            change = group.set_timeout
        change(timedelta(milliseconds=50))
        change(timedelta(seconds=60))
        if rank == 1:  # It is late by as long as this takes to fail.
            unused.set_timeout(timedelta(milliseconds=300))
            with pytest.raises(gradbus.DeadlineExceededError):
                total(1, unused)
        assert total(1, group) == 2
        if rank == 0:
            change(timedelta(milliseconds=50))
            with pytest.raises(gradbus.DeadlineExceededError, match="rank 1 did not arrive"):
                total(1, group)
        dist.barrier()

    run_ranks(2, body)


def test_a_monitored_barrier_names_the_missing_rank(run_ranks):
    def body(rank):
        side = dist.new_group()
        dist.monitored_barrier(side)
        if rank == 0:
            with pytest.raises(gradbus.DeadlineExceededError, match="rank 1 did not arrive"):
                dist.monitored_barrier(side, timedelta(milliseconds=50))
        dist.barrier()

    run_ranks(2, body)


@pytest.mark.parametrize("default", ["gradbus", "gloo"])
def test_a_group_with_its_own_store_spans_two_jobs(daemon, folder, default):
    def body(rank):
        dist.init_process_group(
            default, f"file://{folder}/{rank // 2}", rank=rank % 2, world_size=2
        )
        received = None
        if rank != 1:
            store = dist.FileStore(str(folder / "bridge"), 3)
            bridge, _ = c10d._new_process_group_helper(
                3, max(rank - 1, 0), [], "gradbus", store, "bridge", timeout=timedelta(seconds=60)
            )
            weights = torch.full((1,), 7.0 + rank)
            bridge.broadcast(weights, 0).wait()
            received = weights.item()
        return received, total(rank, dist.new_group())

    assert run_processes(4, body) == [(7, 1), (None, 1), (7, 5), (7, 5)]


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:gradbus", "cuda:gradbus,cpu:gloo"])
def test_each_device_gets_the_backend_that_is_named_for_it(run_ranks, backend):
    def body(rank):
        groups = [dist.group.WORLD, dist.new_group(), dist.split_group(split_ranks=[[0, 1]])]
        for group in groups:
            names = [group._get_backend(torch.device(each)).name() for each in ("cpu", "cuda")]
            assert names == ["gloo", "gradbus"]
            assert total(1 + rank, group) == 3
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, group)
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
        model(torch.tensor([[1.0 + rank]])).sum().backward()
        assert model.module.weight.grad == 1.5
        assert staged_bytes() == 0
        c10d._set_pg_timeout(timedelta(milliseconds=100), groups[1])
        if rank == 0:
            with pytest.raises(RuntimeError, match="Timed out waiting 100ms"):
                total(1, groups[1])
        count = len(status()["jobs"][0]["groups"])
        dist.barrier()
        return count

    assert run_ranks(2, body, backend=backend) == [3, 3]


def test_operations_appear_in_a_profile(run_ranks):
    def body(rank):
        data = torch.ones(2, 3)
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(data)
            dist.broadcast(data[0], 0, async_op=True).wait()
            dist.all_gather_into_tensor(torch.empty(4, 3), data, async_op=True).get_future().wait()
            (dist.recv if rank else dist.send)(data, 1 - rank)
            dist.barrier()
            dist.group.WORLD._wait_for_pending_works()
        events = [event for event in profile.events() if event.name.startswith("gradbus:")]
        assert all(event.time_range.elapsed_us() > 0 for event in events)
        return {event.name.removeprefix("gradbus:"): event.input_shapes for event in events}

    shared = {"all_reduce": [[2, 3]], "broadcast": [[3]], "all_gather": [[2, 3]], "barrier": []}
    assert run_ranks(2, body) == [shared | {"send": [[2, 3]]}, shared | {"recv": [[2, 3]]}]


def test_the_groups_own_methods_take_every_overload(run_ranks):
    def body(rank):
        group, data, minute = dist.group.WORLD, torch.tensor([1.0 + rank]), timedelta(seconds=60)
        group.allreduce(data, op=dist.ReduceOp.PRODUCT, timeout=minute).wait()
        group.reduce(data, 1, dist.ReduceOp.SUM).wait()
        both = [torch.zeros(1), torch.zeros(1)]
        group.allgather(input_tensor=data, output_tensors=both).wait()
        group.scatter(data, both[::-1] if rank == 0 else [], root=0).wait()
        group.barrier(minute).wait()
        with pytest.raises(TypeError, match="no argument 'colour'"):
            group.broadcast(data, colour=1)
        return data.item()

    assert run_ranks(2, body) == [4, 2]


def test_the_groups_own_methods_refuse_what_gloo_would_answer_differently(run_ranks):
    def body(_):
        group, pair = dist.group.WORLD, [torch.ones(1), torch.ones(1)]
        for call in (group.allreduce, group.broadcast, lambda pair: group.scatter(pair, [])):
            with pytest.raises(gradbus.UnsupportedError, match="one call for each tensor"):
                call(pair)
        blocking = dist.AllreduceOptions()
        blocking.asyncOp = False
        work = group.allreduce(pair[:1], blocking)
        for read in (work.result, work.get_future):
            with pytest.raises(gradbus.UnsupportedError, match="read its tensor"):
                read()
        return [tensor.item() for tensor in pair]

    assert run_ranks(2, body) == [[2, 1]] * 2


def test_no_inherited_method_is_silently_ignored(run_ranks):
    def body(_):
        group, work = dist.group.WORLD, dist.barrier(async_op=True)
        for call in (
            group._enable_collectives_timing,
            functools.partial(group._register_on_completion_hook, print),
            group.merge_remote_group,
            work._get_duration,
            work.get_future_result,
        ):
            with pytest.raises(gradbus.UnsupportedError, match="the gradbus backend has no"):
                call()
        return {
            name
            for instance, base in ((group, dist.ProcessGroup), (work, dist.Work))
            for name in vars(base)
            if name[0] != "_" and callable(getattr(base, name)) and name not in vars(type(instance))
        }

    assert run_ranks(1, body) == [{"BackendType", "boxed", "unbox", "name"}]


@pytest.mark.parametrize("own_memory", [False, True])
def test_fsdp2_takes_a_divide_factor_and_gradbus_memory(run_ranks, own_memory):
    def body(rank):
        torch.manual_seed(0)
        model, data = nn.Linear(200, 200, bias=False), torch.randn(2, 3, 200)
        (expected,) = torch.autograd.grad(model(data).square().sum() / 12, model.weight)
        fully_shard(model)
        model.set_gradient_divide_factor(12.0)
        model.set_allocate_memory_from_process_group_for_comm(own_memory)
        model(data[rank]).square().sum().backward()
        torch.testing.assert_close(model.weight.grad.full_tensor(), expected)
        before = staged_bytes()
        model.unshard()
        assert staged_bytes() == before

    run_ranks(2, body)


def test_every_patch_finds_its_target():
    script = """
import torch.distributed.fsdp, warnings
warnings.filterwarnings("error", module="gradbus")
from gradbus.torch._patches import futures, patch_fsdp
from gradbus.torch._tensors import TensorView, views_of
patch_fsdp()
futures.watch_futures(print)
print([type(view).__name__ for view in views_of([torch.ones(2), torch.ones(4)[::2]], False)])
"""
    outcome = run(sys.executable, "-c", script)
    assert outcome.stdout == "['View', 'TensorView']\n", outcome.stderr


def test_a_patch_whose_target_has_changed_says_so():
    module = types.SimpleNamespace(__name__="c10d", create=lambda size: size)
    assert target.find(module, "create", "size") is module.create
    with pytest.raises(gradbus.UnsupportedError, match=r"c10d.create of PyTorch .* upgrade"):
        target.wrap(module, "create", print, "rank")
    with (
        pytest.warns(RuntimeWarning, match="Until then, it is slow"),
        target.optional("it is slow"),
    ):
        target.find(module, "destroy")
