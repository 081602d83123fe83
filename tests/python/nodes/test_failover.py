"""A job outlives the daemon that is its rendezvous server."""

import re
import signal
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

import gradbus


@pytest.fixture
def start_node(start_daemon, folder):
    def start(number, *flags):
        path = str(folder / f"{number}.sock")
        node = start_daemon("--socket", path, "--node-name", f"n{number}", "--threads", "1", *flags)
        node.client = gradbus.Client(path)
        return node

    return start


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def joining(node, ticket, rank, size):
    return lambda: node.client.join(ticket, rank, size, timeout=30)


def start_job(nodes):
    """This process is every rank, one on each node."""
    ticket = nodes[0].client.ticket()
    groups = at_once(*(joining(node, ticket, r, len(nodes)) for r, node in enumerate(nodes)))
    assert count_ranks(groups) == len(nodes)
    return ticket, groups


def count_ranks(groups):
    data = [array("f", [1]) for _ in groups]
    for fence in [group.all_reduce(own) for group, own in zip(groups, data, strict=True)]:
        fence.wait()
    (count,) = {own[0] for own in data}
    return count


def lose(node, survivors, how=signal.SIGKILL):
    node.process.send_signal(how)
    for group in survivors:
        with pytest.raises(gradbus.RankLostError):
            group.barrier().wait()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_job_shrinks_by_its_server_and_then_by_another_node(start_node, how):
    nodes = [start_node(number, "--peer-timeout", "2") for number in range(4)]
    _, groups = start_job(nodes)
    try:
        for lost in (0, 1):
            survivors = groups[lost + 1 :]
            lose(nodes[lost], survivors, how if lost == 0 else signal.SIGKILL)
            at_once(*(lambda group=group: group.rejoin(shrink=True) for group in survivors))
            assert count_ranks(survivors) == 3 - lost
    finally:
        nodes[0].process.kill()


@pytest.mark.parametrize("where", ["a surviving node", "a new node"])
def test_the_rank_of_a_lost_server_is_replaced(start_node, monkeypatch, where):
    nodes = [start_node(0), start_node(1)]
    ticket, (_, survivor) = start_job(nodes)
    lose(nodes[0], [survivor])
    with ThreadPoolExecutor() as pool:
        rejoined = pool.submit(survivor.rejoin)
        line = nodes[1].wait_for_log("GRADBUS_RENDEZVOUS")
        if where == "a new node":
            port = re.search(r"GRADBUS_RENDEZVOUS=127.0.0.1:(\d+)", line)[1]
            monkeypatch.setenv("GRADBUS_RENDEZVOUS", f" localhost:{port},")
        replacement = joining(start_node(2) if where == "a new node" else nodes[1], ticket, 0, 2)()
        rejoined.result()
    assert count_ranks([replacement, survivor]) == 2


def test_a_daemon_that_restarts_finds_the_standby_through_its_ranks(start_node):
    nodes = [start_node(number) for number in range(3)]
    _, (_, *survivors) = start_job(nodes)
    lose(nodes[0], survivors)
    at_once(*(lambda group=group: group.rejoin(shrink=True) for group in survivors))
    lose(nodes[1], survivors[1:])
    nodes[1].stop()
    start_node(1)
    at_once(*(group.rejoin for group in survivors))
    assert count_ranks(survivors) == 2


@pytest.mark.parametrize("text", ["somewhere", "127.0.0.1:http", "127.0.0.1:2000," * 5])
def test_a_bad_list_of_standbys_is_refused(daemon, monkeypatch, text):
    monkeypatch.setenv("GRADBUS_RENDEZVOUS", text)
    with pytest.raises(gradbus.InvalidArgumentError, match="set it to at most 4 of HOST:PORT"):
        gradbus.connect().join()
