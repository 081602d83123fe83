"""Destroying a process group reports the failures that nobody has waited for."""

import pytest
import torch
import torch.distributed as dist

import gradbus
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
