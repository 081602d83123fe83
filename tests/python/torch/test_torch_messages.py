"""send and recv."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import gradbus
from harness import die, eventually, status


def ring(rank, group):
    received = []
    after, before = (rank + 1) % 3, (rank - 1) % 3
    for shape in ((), (0,), (5, 2), (300_001,)):
        data, into = torch.full(shape, 1.0 + rank), torch.zeros(shape)
        both = [
            dist.P2POp(dist.irecv, into, before, group),
            dist.P2POp(dist.isend, data, after, group),
        ]
        for work in dist.batch_isend_irecv(both):
            work.wait()
        received.append(into.sum().item())
    return received


def tags_out_of_order(rank, group):
    tags = (0, 1, 99, 99, 0, 2**31 - 1)
    if rank == 0:
        works = [dist.isend(torch.tensor([n]), 2, group, tag) for n, tag in enumerate(tags)]
        return [work.wait() for work in works]
    into = torch.zeros(len(tags), 1, dtype=torch.int64)
    for row, tag in zip(into, reversed(tags) if rank == 2 else (), strict=False):
        dist.recv(row, 0, group, tag)
    return into.tolist()


def from_any_rank(rank, group):
    if rank != 0:
        for number in range(3):
            dist.send(torch.tensor([rank, number]), 0, group, 20 * (number % 2))
        return None
    into, heard = torch.zeros(2, dtype=torch.int64), []
    for tag in (0, 0, 20, 20, 0):
        heard.append((dist.recv(into, group=group, tag=tag), *into.tolist()))
    dist.recv(into, 3 - heard[-1][0], group)
    return sorted([*heard, (into[0].item(), *into.tolist())])


def objects(rank, group):
    things = ["x" * 1000, {"rank": rank}]
    if rank == 1:
        dist.send_object_list(things, 2, group)
    elif rank == 2:
        dist.recv_object_list(things, 1, group)
    return things


@pytest.mark.parametrize("nodes", [pytest.param(1, marks=pytest.mark.every_torch), 2])
def test_messages_arrive_as_on_gloo(run_ranks, nodes):
    def body(rank):
        gloo = dist.new_group(backend="gloo")
        for exchange in (ring, tags_out_of_order, from_any_rank, objects):
            assert exchange(rank, None) == exchange(rank, gloo), exchange

    run_ranks(3, body, nodes=nodes)


def test_a_receive_from_any_rank_goes_on_while_the_trainer_is_elsewhere(run_ranks):
    def body(rank):
        data = torch.zeros(2, 3).t()
        if rank == 1:
            dist.send(data + 7, 0)
            dist.barrier()
            return
        work = dist.irecv(data)
        dist.barrier()
        eventually(work.is_completed)
        assert (work._source_rank(), work.get_future().wait()[0].sum()) == (1, 42)

    run_ranks(2, body)


def test_ten_thousand_messages_may_be_open_and_leave_nothing_behind(run_ranks):
    def body(rank):
        data = torch.arange(10_000) * rank
        if rank == 0:
            works = [dist.irecv(data[tag : tag + 1], 1, tag=tag) for tag in range(10_000)]
        dist.barrier()
        if rank == 1:
            works = [dist.isend(data[tag : tag + 1], 0, tag=tag) for tag in range(9_999, -1, -1)]
        for work in works:
            work.wait()
        assert torch.equal(data, torch.arange(10_000))
        dist.barrier()
        groups = status()["jobs"][0]["groups"]
        dist.barrier()
        return [int(group["open_messages"]) for group in groups]

    assert run_ranks(2, body) == [[0], [0]]


def test_an_early_receive_outlasts_the_timeout_and_holds_up_no_future(run_ranks):
    def body(rank):
        patient, data = dist.new_group(), torch.full((1,), 7.0 * rank)
        future = dist.irecv(data, 1).get_future() if rank == 0 else None
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        if rank == 0:
            dist.group.WORLD.set_timeout(timedelta(milliseconds=100))
            late = dist.irecv(torch.zeros(1), 1, tag=1)
            with pytest.raises(RuntimeError, match="still running"):
                dist.irecv(torch.zeros(1), 1, patient).wait(timedelta(milliseconds=400))
            dist.group.WORLD.set_timeout(timedelta(seconds=60))
        dist.barrier(patient)
        if rank == 1:
            return [dist.send(data, 0, tag=tag) for tag in (0, 1)]
        late.wait()
        return future.wait()[0].item(), late.result()[0].item()

    assert run_ranks(2, body)[0] == (7, 7)


@pytest.mark.parametrize("has_sent", [False, True])
@pytest.mark.parametrize("source", [2, None])
def test_a_sender_that_dies_is_named(run_ranks, has_sent, source):
    def body(rank):
        data = torch.ones(1)
        if has_sent and rank != 0:
            (dist.send if rank == 2 else dist.recv)(data, 3 - rank)
        dist.barrier()
        if rank == 2:
            die()
        with pytest.raises(gradbus.RankLostError, match="died") as raised:
            dist.recv(data, source if rank == 1 else 1)
        return raised.value.ranks

    assert run_ranks(3, body) == [(2,), (2,), None]


def test_two_ranks_go_on_after_a_third_has_left_but_wait_for_it_no_more(run_ranks):
    def body(rank):
        if rank == 2:
            return None
        eventually(lambda: status()["jobs"][0]["groups"][0]["state"] == "CLOSING")
        data = torch.tensor([rank])
        dist.send(data, 0) if rank else dist.recv(data)
        with pytest.raises(gradbus.RankLostError, match="rank 2"):
            dist.recv(data, 2)
        return data.item()

    assert run_ranks(3, body) == [1, 1, None]


def test_a_wrong_size_or_tag_is_named_and_the_job_can_rejoin(run_ranks):
    def body(rank):
        side, short = dist.new_group(), dist.new_group(timeout=timedelta(seconds=2))
        if rank != 0:
            exchange, peer = dist.recv if rank == 1 else dist.send, 3 - rank
            with pytest.raises(gradbus.MismatchError, match="from rank 2 to rank 1") as raised:
                exchange(torch.ones(rank), peer)
            assert set(raised.value.ranks) == {1, 2}
            with pytest.raises(gradbus.DeadlineExceededError) as raised:
                exchange(torch.ones(1), peer if rank == 2 else None, short, tag=rank)
            assert peer in raised.value.ranks
        dist.barrier(side)
        gradbus.rejoin()
        return ring(rank, None)[0]

    assert run_ranks(3, body) == [3, 1, 2]


@pytest.mark.parametrize("source", [1, None])
def test_a_receive_from_before_a_rejoin_fails_and_takes_no_later_message(run_ranks, source):
    def body(rank):
        old, new = torch.zeros(1), torch.full((1,), 7.0 * rank)
        earlier = dist.irecv(old, source) if rank == 0 else None
        eventually(lambda: int(status()["jobs"][0]["groups"][0]["open_messages"]) == 1)
        dist.barrier()
        gradbus.rejoin()
        if rank == 1:
            return dist.send(new, 0)
        with pytest.raises(gradbus.AbortedError, match="rejoin"):
            earlier.wait(timedelta(seconds=20))
        dist.recv(new, 1)
        return old.item(), new.item()

    assert run_ranks(2, body)[0] == (0, 7)


def test_a_sender_that_rejoins_is_not_taken_for_lost(run_ranks):
    def body(rank):
        data = torch.ones(1)
        (dist.recv if rank else dist.send)(data, 1 - rank)
        waiting = dist.irecv(data, 0) if rank else None
        dist.barrier()
        if rank == 1:
            eventually(lambda: "FORMING" in str(status()["jobs"][0]["groups"]))
            with pytest.raises(gradbus.AbortedError, match="rank 0"):
                waiting.wait()
        gradbus.rejoin()

    run_ranks(2, body)


def test_both_ranks_may_first_receive_into_two_columns_of_one_matrix(run_ranks):
    def body(rank):
        matrix, peer = torch.zeros(2, 3), 1 - rank
        operations = [dist.P2POp(dist.irecv, matrix[:, column], peer) for column in (0, 2)]
        operations += [dist.P2POp(dist.isend, torch.full((2,), rank + i), peer) for i in (1.0, 3.0)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        return matrix.tolist()

    assert run_ranks(2, body, timeout=timedelta(seconds=20)) == [[[2, 0, 4]] * 2, [[1, 0, 3]] * 2]
