"""Destroying a process group reports the failures that nobody has waited for."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import gradbus
import gradbus.torch
from harness import eventually


def destroy_and_expect(error, match=None):
    with pytest.raises(error, match=match):
        dist.destroy_process_group()


def test_an_asynchronous_collective_that_failed_is_raised(run_ranks):
    def body(rank):
        work = dist.all_reduce(torch.ones(2 + rank), async_op=True)
        eventually(work.is_completed)
        if rank == 0:
            destroy_and_expect(gradbus.MismatchError)
        else:
            assert isinstance(work.exception(), gradbus.MismatchError)

    run_ranks(2, body)


@pytest.mark.every_torch
def test_a_future_counts_only_once_it_is_read(run_ranks):
    def body(rank):
        future = dist.all_reduce(torch.ones(2 + rank), async_op=True).get_future()
        eventually(future.done)
        if rank == 0:
            destroy_and_expect(gradbus.MismatchError)
        else:
            with pytest.raises(RuntimeError, match="disagree"):
                future.wait()

    run_ranks(2, body)


@pytest.mark.parametrize("tag", [0, 100])
def test_a_message_that_failed_is_raised(run_ranks, tag):
    def body(rank):
        if rank == 0:
            eventually(dist.isend(torch.ones(2), 1, tag=tag).is_completed)
            destroy_and_expect(gradbus.MismatchError)
        else:
            with pytest.raises(gradbus.MismatchError):
                dist.recv(torch.ones(3), 0, tag=tag)

    run_ranks(2, body)


@pytest.mark.parametrize("source", [0, None])
def test_messages_that_nobody_waits_for_still_arrive(run_ranks, source):
    def body(rank):
        data = torch.full((3, 2), float(rank)).t()
        if rank == 0:
            dist.isend(data, 1)
        else:
            dist.irecv(data, source)
        dist.group.WORLD.shutdown()
        return data.sum().item()

    assert run_ranks(2, body) == [0, 0]


def test_ranks_whose_receives_have_no_sends_do_not_wait_for_each_other(run_ranks):
    def body(rank):
        dist.irecv(torch.ones(1), 1 - rank)
        destroy_and_expect((gradbus.AbortedError, gradbus.RankLostError))

    run_ranks(2, body)


def test_a_gather_of_hsdp_that_failed_is_raised(run_ranks):
    def body(rank):
        layers = [
            gradbus.torch.hsdp(torch.nn.Linear(4, size), threshold=0, optimizer_level="level3")
            for size in (4, 8)
        ]
        layers[rank].prefetch()
        destroy_and_expect(gradbus.MismatchError)

    run_ranks(2, body)


@pytest.mark.parametrize(("elements", "code"), [("2", 0), ("2 + rank", 70)])
def test_a_script_that_ends_with_an_unfinished_collective_waits_for_it(
    daemon, folder, elements, code
):
    script = f"""
import sys, torch, torch.distributed as dist, gradbus.torch
rank = int(sys.argv[1])
dist.init_process_group("gradbus", "file://{folder}/store", rank=rank, world_size=2)
dist.all_reduce(torch.ones({elements}), async_op=True)
"""
    ranks = [subprocess.Popen([sys.executable, "-c", script, rank]) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [code, code]
