"""Jobs across network namespaces, where interfaces are real and links can be cut."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradbus
from harness import ROOT, Daemon, eventually, is_running, run
from node_groups import on_every


@pytest.fixture
def groups(network, connect):
    clients = [connect(node, "--peer-timeout", "2") for node in network.nodes]
    ticket = clients[0].ticket()
    joined = on_every(range(3), lambda rank: clients[rank].join(ticket, rank, 3))
    assert on_every(joined, count_ranks) == [3, 3, 3]
    return joined


def count_ranks(group):
    data = np.ones(500_000, "float32")
    group.all_reduce(data).wait()
    (count,) = set(np.unique(data))
    return count


def failure(group):
    with pytest.raises(gradbus.RankLostError) as raised:
        count_ranks(group)
    return raised.value


def test_a_cut_link_is_named_on_both_sides_and_the_group_reforms(network, groups):
    network.cut(network.nodes[2])
    *connected, cut_off = on_every(groups, failure)
    for error in connected:
        assert error.ranks == (2,)
        assert 'lost rank 2 on node "node2" (10.77.0.3)' in str(error)
    assert 'lost rank 0 on node "node0" (10.77.0.1)' in str(cut_off)
    network.reconnect(network.nodes[2])
    on_every(groups, lambda group: group.rejoin())
    assert on_every(groups, count_ranks) == [3, 3, 3]


def test_only_one_side_of_a_cut_can_go_on(network, groups):
    network.cut(network.nodes[2])
    on_every(groups, failure)
    on_every(groups[:2], lambda group: group.rejoin(shrink=True))
    with pytest.raises(gradbus.DaemonUnavailableError, match="cannot reach the job's first daemon"):
        groups[2].rejoin(shrink=True, timeout=0.5)
    assert on_every(groups[:2], count_ranks) == [2, 2]


def test_the_majority_goes_on_if_the_rendezvous_server_is_cut_off(network, groups):
    network.cut(network.nodes[0])
    on_every(groups, failure)
    with ThreadPoolExecutor() as pool:
        alone = pool.submit(groups[0].rejoin, shrink=True, timeout=1)
        on_every(groups[1:], lambda group: group.rejoin(shrink=True))
        with pytest.raises(gradbus.DeadlineExceededError, match="no majority"):
            alone.result()
    assert on_every(groups[1:], count_ranks) == [2, 2]


def test_a_cut_between_two_clients_is_found_too(network, groups):
    network.partition(*network.nodes[1:])
    for error in on_every(groups, failure):
        assert error.ranks in ((1,), (2,))
        assert "no data from there reaches node" in str(error)
        assert '"node1"' in str(error)
        assert '"node2"' in str(error)


def test_traffic_does_not_grow_with_the_ranks_on_a_node(network, connect):
    network.shape(10**11)
    clients = [connect(node) for node in network.nodes[:2]]
    ticket, count = clients[0].ticket(), 2**21
    joined = on_every(range(7), lambda rank: clients[rank // 4].join(ticket, rank, 7))
    for wire, size in (("float32", 4), ("bfloat16", 2)):
        data = [np.ones(count, "float32") for _ in joined]
        before = [node.sent_bytes() for node in network.nodes[:2]]
        for fence in [
            g.all_reduce(d, reduce_dtype=wire) for g, d in zip(joined, data, strict=True)
        ]:
            fence.wait()
        assert np.all(np.stack(data) == 7)
        for node, earlier in zip(network.nodes, before, strict=False):
            # Headers add 4.6%, and TCP may send some of it twice.
            assert 1 <= (node.sent_bytes() - earlier) / (count * size) < 1.25


def test_a_loopback_choice_is_named_on_the_node_that_suffers(network, connect):
    lonely, other = connect(network.nodes[0], "--interface", "lo"), connect(network.nodes[1])
    with pytest.raises(gradbus.InvalidArgumentError, match="at the loopback address 127"):
        other.join(lonely.ticket(), 1, 2)
    with pytest.raises(gradbus.InvalidArgumentError, match='"node0" uses the loopback interface'):
        lonely.join(other.ticket(), 1, 2)


def test_an_interface_that_does_not_exist_lists_those_that_do(network, folder):
    done = run(*network.nodes[0].prefix, "gradbusd", "--socket", folder / "s", "--interface=eth7")
    assert done.returncode == 1
    assert "one of: lo (127.0.0.1), eth0 (10.77.0.1)" in done.stderr


def torchrun(nodes, folder):
    """Returns the losses. Each node has a private daemon, and nothing else is set."""
    script, report = ROOT / "tests/python/nodes/train_demo_model.py", folder / "losses"
    flags = [f"--nnodes={len(nodes)}", f"--nproc-per-node={4 // len(nodes)}"]
    flags += [f"--master-addr={nodes[0].address}", "--master-port=29500"]
    agents = []
    for number, node in enumerate(nodes):
        (folder / node.name).mkdir(exist_ok=True)
        agents.append(
            subprocess.Popen(
                [*node.prefix, "torchrun", *flags, f"--node-rank={number}", script, report],
                env={**os.environ, "TMPDIR": str(folder / node.name)},
                stderr=sys.stderr,
            )
        )
    try:
        assert [agent.wait() for agent in agents] == [0] * len(nodes)
    finally:
        for agent in agents:
            agent.terminate()
    for path in folder.glob("node*/gradbus-*/gradbusd-*.sock"):
        if report_text := run("gradbus", "status", "--json", "--socket", path).stdout:
            pid = json.loads(report_text)["daemon"]["pid"]
            os.kill(pid, signal.SIGINT)
            eventually(lambda pid=pid: not is_running(pid))
    return json.loads(report.read_text())


def test_the_demos_model_trains_across_two_nodes_as_on_one(network, folder, monkeypatch):
    monkeypatch.delenv("GRADBUS_JOB_KEY")
    monkeypatch.setenv("HOME", str(folder))
    on_one, on_two = torchrun(network.nodes[:1], folder), torchrun(network.nodes[:2], folder)
    assert len(on_two) == 3
    for way, losses in on_two.items():
        print(way, max(abs(a - b) for a, b in zip(losses, on_one[way], strict=True)))
        assert losses[-1] < losses[0] - 1, way
        # Two nodes add in pairs, and one in a row.
        assert losses == pytest.approx(on_one[way], rel=1e-5), way


def listening_hosts(node):
    lines = run(*node.prefix, "ss", "--no-header", "--listening", "--tcp", "--numeric").stdout
    return {line.split()[3].rpartition(":")[0] for line in lines.splitlines()}


def start_rank(node, socket, rank, **variables):
    script = "import gradbus; gradbus.world().barrier().wait()"
    variables = {"GRADBUS_SOCKET": socket, "RANK": str(rank), "WORLD_SIZE": "2", **variables}
    return subprocess.Popen(
        [*node.prefix, sys.executable, "-c", script], env=os.environ | variables
    )


def test_a_job_on_one_node_listens_only_on_loopback_even_for_a_second_daemon(
    network, connect, folder
):
    node = network.nodes[0]
    client = connect(node)
    second = Daemon("--socket", str(folder / "second.sock"), prefix=node.prefix)
    launch = {"GRADBUS_TICKET": client.ticket(), "LOCAL_WORLD_SIZE": "2"}
    assert "@10.77.0.1:" in launch["GRADBUS_TICKET"]
    try:
        first = start_rank(node, str(folder / f"{node.name}.sock"), 0, **launch)
        assert eventually(lambda: listening_hosts(node)) == {"127.0.0.1"}
        late = start_rank(node, str(folder / "second.sock"), 1, **launch)
        assert (first.wait(), late.wait()) == (0, 0)
    finally:
        second.stop()


def test_a_job_on_one_node_does_not_mind_that_its_port_is_taken(network, connect, folder):
    node = network.nodes[0]
    connect(node)
    script = "import socket; s = socket.create_server(('10.77.0.1', 12356)); print(); input()"
    command = [*node.prefix, sys.executable, "-uc", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as neighbour:
        neighbour.stdout.readline()
        launch = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "12355"}
        ranks = [start_rank(node, str(folder / f"{node.name}.sock"), r, **launch) for r in range(2)]
        assert [rank.wait() for rank in ranks] == [0, 0]
        neighbour.communicate(b"\n")
