"""Dozens of real daemons on loopback, beside the simulation of the same job."""

import json
import re
from collections import defaultdict

import numpy as np
import pytest

import gradbus
from harness import ROOT, eventually, run
from node_groups import join_on, on_every, sum_of_ranks

NODES, OPERATIONS = 48, 10


@pytest.fixture
def nodes(start_node):
    # With so long a timeout, no heartbeat is among the messages.
    return [start_node(n, "--threads", "1", "--peer-timeout", "3600") for n in range(NODES)]


def read_counters():
    """Returns the segments and bytes that each connection has sent, without repeated ones."""
    counters = {}
    listing = run("ss", "--no-header", "--oneline", "--tcp", "--info", "--processes").stdout
    for line in listing.splitlines():

        def count(pattern, line=line):
            return int(found[1]) if (found := re.search(pattern, line)) else 0

        segments = count(r"data_segs_out:(\d+)") - count(r" retrans:\d+/(\d+)")
        nbytes = count(r"bytes_sent:(\d+)") - count(r"bytes_retrans:(\d+)")
        connection = (count(r"pid=(\d+)"), *line.split()[3:5])
        counters[connection] = np.array([segments, nbytes])
    return counters


def sent_since(earlier, nodes):
    sent = defaultdict(int)
    for connection, counts in read_counters().items():
        segments, nbytes = more = counts - earlier.get(connection, 0)
        # gRPC sends a few pings of its own after a join. A message for each operation would count.
        if segments >= OPERATIONS or nbytes >= 500:
            sent[connection[0]] += more
    return np.array([sent[node.process.pid] for node in nodes]).T


def simulated(count, elements, operations):
    arguments = map(str, (count, elements, operations))
    sent = json.loads(run(ROOT / "build/test/simulate", "traffic", *arguments).stdout)
    return np.array([sent["messages"], sent["bytes"]])


def test_real_daemons_send_what_the_simulation_counts(nodes):
    kept = []  # Leaving a group would send messages too.
    for count, most_messages in ((2, 1), (4, 3), (16, 6), (NODES, 8)):
        members, total = nodes[:count], count * (count - 1) / 2
        groups = join_on(members)
        assert sum_of_ranks(groups) == {total}
        before = read_counters()
        for _ in range(OPERATIONS):
            assert sum_of_ranks(groups, 64) == {total}
        small = sent_since(before, members)
        assert small.tolist() == simulated(count, 64, OPERATIONS).tolist()
        assert small[0].max() == OPERATIONS * most_messages
        kept.append(groups)

    before, expected = read_counters(), simulated(NODES, 500_000, 1)[1]
    assert sum_of_ranks(groups, 500_000) == {total}
    # The last receipts may still be on their way.
    eventually(lambda: np.all(sent_since(before, nodes)[1] >= expected))
    assert sent_since(before, nodes)[1].tolist() == expected.tolist()


def test_a_job_with_relays_gathers_explains_a_stall_and_outlives_a_relay(nodes):
    groups = join_on(nodes)
    count = 200_003
    whole = [np.zeros(count, "int32") for _ in groups]
    chunks = [np.arange(count, dtype="int32")[group.chunk(count)] for group in groups]
    for fence in [g.all_gather(c, w) for g, c, w in zip(groups, chunks, whole, strict=True)]:
        fence.wait()
    assert all(np.array_equal(each, np.arange(count)) for each in whole)

    fences = [group.barrier() for group in groups[:20] + groups[40:]]
    for node in (nodes[0], nodes[-1]):
        command = ("gradbus", "why", "--socket", node.socket)
        eventually(lambda command=command: "for ranks 20-39\n" in run(*command).stdout)

    # It is a relay unless it happened to come late.
    nodes[1].process.kill()
    for fence in fences[:1] + fences[2:]:
        with pytest.raises(gradbus.RankLostError, match='lost rank 1 on node "n1"'):
            fence.wait()
    survivors = groups[:1] + groups[2:]
    on_every(survivors, lambda group: group.rejoin(shrink=True))
    assert sum_of_ranks(survivors, 100_000) == {47 * 46 / 2}
