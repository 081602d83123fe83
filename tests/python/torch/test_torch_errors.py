"""A failure keeps its type and its ranks on the way through PyTorch."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradbus
import gradbus.torch
from harness import die, eventually, status


def with_hook(model):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    return wrapped


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp with a hook": with_hook,
    "fsdp2": lambda model: fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,))),
    "hsdp": lambda model: gradbus.torch.hsdp(model, threshold=0, optimizer_level="level3"),
}


def meet_and_lose_rank_1(rank, then):
    """Rank 1 dies once `then` has submitted an operation, so that only the wait for it can fail."""
    if rank == 1:
        eventually(
            lambda: any(
                each["waiting"]
                for group in status()["jobs"][0]["groups"]
                for each in group["ranks"]
            )
        )
        die()
    with pytest.raises(gradbus.RankLostError, match=r"rank 1 \(pid \d+\) died") as caught:
        then()
    return caught.value.ranks


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_backward_raises_the_typed_error(run_ranks, wrapper):
    def body(rank):
        model = WRAPPERS[wrapper](torch.nn.Linear(4, 4))
        return meet_and_lose_rank_1(rank, model(torch.ones(4)).sum().backward)

    assert run_ranks(2, body) == [(1,), None]


def reduce():
    return dist.all_reduce(torch.ones(1), async_op=True)


WAITS = {
    "work": lambda: reduce().wait(),
    "future": lambda: reduce().get_future().then(lambda done: done.value()).wait(),
    "functional": lambda: functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait(),
    "ddp's start": lambda: DistributedDataParallel(torch.nn.Linear(4, 4)),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_raises_the_typed_error(run_ranks, wait):
    assert run_ranks(2, lambda rank: meet_and_lose_rank_1(rank, WAITS[wait])) == [(1,), None]
