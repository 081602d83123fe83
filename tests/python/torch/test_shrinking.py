"""PyTorch's process groups and DDP after `gradbus.rejoin(shrink=True)`."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gradbus
import gradbus.torch
from harness import die


def test_ddp_averages_over_the_ranks_that_are_left(run_ranks):
    def body(first):
        model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        steps = []
        while len(steps) < 4:
            if (first, len(steps)) in ((0, 1), (2, 3)):
                die()
            try:
                model.zero_grad()
                model(torch.tensor([3.0 * first])).sum().backward()
                dist.barrier()
            except RuntimeError:
                gradbus.rejoin(shrink=True)
                continue
            steps.append((dist.get_rank(), dist.get_world_size(), model.module.weight.grad.item()))
        return steps

    assert run_ranks(4, body) == [
        None,
        [(1, 4, 4.5), (0, 3, 6), (0, 3, 6), (0, 2, 6)],
        None,
        [(3, 4, 4.5), (2, 3, 6), (2, 3, 6), (1, 2, 6)],
    ]


def test_subgroups_follow_the_new_numbers(run_ranks):
    def body(first):
        odd, even = dist.new_group([1, 3]), dist.new_group([0, 2])
        own = odd if first % 2 else even
        dist.barrier()
        if first == 0:
            die()
        with pytest.raises(RuntimeError):
            dist.barrier()
        gradbus.rejoin(shrink=True)
        members, data = dist.get_process_group_ranks(own), torch.tensor([first])
        dist.broadcast(data, members[-1], group=own)
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, first, group=dist.new_group())
        return members, dist.get_rank(own), data.item(), everyone

    assert run_ranks(4, body) == [
        None,
        ([0, 2], 0, 3, [1, 2, 3]),
        ([1], 0, 2, [1, 2, 3]),
        ([0, 2], 1, 3, [1, 2, 3]),
    ]


OBSTACLES = {
    "hsdp|DeviceMesh": lambda model: gradbus.torch.hsdp(model, threshold=0),
    "a DeviceMesh": fully_shard,
    "a ZeroRedundancyOptimizer": lambda model: ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, lr=1
    ),
    "a process group on .*gloo": lambda _: dist.new_group(backend="gloo"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_what_is_laid_out_over_the_ranks_cannot_shrink(run_ranks, obstacle):
    def body(rank):
        model = torch.nn.Linear(2, 2)
        kept = OBSTACLES[obstacle](model)
        dist.barrier()
        if rank == 1:
            die()
        with pytest.raises(RuntimeError):
            dist.barrier()
        with pytest.raises(gradbus.UnsupportedError, match=obstacle) as caught:
            gradbus.rejoin(shrink=True)
        assert "--max-restarts" in str(caught.value)
        del kept
        return dist.get_world_size()

    assert run_ranks(2, body) == [2, None]
