"""Neither one job nor anything around the daemon harms the other jobs."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradbus
from harness import eventually, join_here, run, status, sum_here

# Joins as the rank of its argument, and then runs one all-reduce for each line that it reads.
RANK = """
import array, sys, gradbus
group = gradbus.connect().join(sys.argv[1], int(sys.argv[2]), 2, timeout=float(sys.argv[3]))
print("joined", flush=True)
for line in sys.stdin:
    total = array.array("i", [21])
    group.all_reduce(total).wait()
    print(total[0], flush=True)
"""


def join_across(sockets, **options):
    clients = [gradbus.Client(path) for path in sockets]
    ticket = clients[0].ticket()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda r: clients[r].join(ticket, r, 2, **options), range(2)))


@pytest.fixture
def two_nodes(start_daemon, folder):
    sockets = [os.environ["GRADBUS_SOCKET"], str(folder / "other.sock")]
    return sockets, [start_daemon("--socket", path, "--peer-timeout", "2s") for path in sockets]


def sleeps_of(daemon):
    """How often the event loop has gone to sleep. One that spins never does."""
    text = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(text.split("\nvoluntary_ctxt_switches:")[1].split()[0])


def is_asleep(daemon):
    return Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(") ")[2][0] == "S"


@pytest.mark.parametrize("waiting", [False, True])
def test_a_group_across_nodes_lets_its_daemons_sleep(waiting, two_nodes):
    sockets, daemons = two_nodes
    groups = join_across(sockets)
    assert sum_here(groups) == 3
    fence = groups[0].barrier() if waiting else None
    for daemon in daemons:
        goal = sleeps_of(daemon) + 3
        eventually(lambda: sleeps_of(daemon) >= goal and is_asleep(daemon))  # noqa: B023
    if fence:
        groups[1].barrier().wait()
        fence.wait()


def test_a_log_that_nobody_reads_stops_no_job_and_no_exit(daemon):
    bystander = join_here(timeout=30)
    for _ in range(190):
        with contextlib.suppress(gradbus.AbortedError), gradbus.connect().join() as group:
            group.abort("\x01" * 250)
    assert sum_here(bystander) == 3
    daemon.process.send_signal(signal.SIGINT)
    assert daemon.process.wait(60) == 0
    # The pipe was full.
    assert 0 < daemon.process.stderr.read().count("aborted the group") < 190


def test_a_stopped_trace_does_not_hold_up_the_exit(daemon, folder):
    command = ["gradbus", "trace", "--duration", "10m", "-o", folder / "trace.json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as trace:
        try:
            trace.stderr.readline()
            trace.send_signal(signal.SIGSTOP)
            group = gradbus.connect().join()
            for _ in range(50_000):
                group.barrier().wait()
            daemon.process.send_signal(signal.SIGINT)
            assert daemon.process.wait(60) == 0
        finally:
            trace.kill()


def test_a_daemon_at_its_memory_limit_refuses_requests_and_serves_on(daemon):
    bystander = join_here()
    assert sum_here(bystander) == 3
    pages = int(Path(f"/proc/{daemon.process.pid}/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + (128 << 20)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_AS, (limit, limit))
    greedy, held = gradbus.Client(), []
    group = greedy.join()
    for size in (16 << 20, 1 << 20, 1 << 16):
        with pytest.raises(gradbus.ResourceExhaustedError, match="close to its limit on memory"):  # noqa: PT012
            while True:
                held.append(greedy.allocate(size))
    group.all_reduce([array("f", [1]) for _ in range(8000)]).wait()
    assert len(status()["jobs"]) == 2
    assert sum_here(bystander) == 3


def test_a_daemon_short_of_descriptors_refuses_a_group_across_nodes(two_nodes):
    sockets, daemons = two_nodes
    bystander = join_across(sockets)
    assert sum_here(bystander) == 3
    pid = daemons[1].process.pid
    limit = len(list(Path(f"/proc/{pid}/fd").iterdir())) + 80
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limit))
    held = []
    with pytest.raises(gradbus.ResourceExhaustedError, match="limit on file descriptors"):  # noqa: PT012
        while True:
            held.append(join_across(sockets))
            assert sum_here(held[-1]) == 3
    assert held
    assert sum_here(bystander) == 3


@pytest.mark.parametrize(("nodes", "daemons_too"), [(1, True), (2, True), (1, False), (2, False)])
def test_a_job_that_is_suspended_past_its_timeouts_goes_on(nodes, daemons_too, two_nodes):
    sockets, daemons = two_nodes
    client = gradbus.Client()
    ticket = client.ticket()
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, ticket, str(rank), "3"],
            env={**os.environ, "GRADBUS_SOCKET": sockets[rank % nodes]},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )
        for rank in range(2)
    ]
    assert [rank.stdout.readline() for rank in ranks] == ["joined\n"] * 2
    ranks[0].stdin.write("\n")
    eventually(lambda: status()["jobs"][0]["groups"][0]["ranks"][0]["waiting"])
    stopped = ranks + [daemon.process for daemon in daemons if daemons_too]
    for process in stopped:
        process.send_signal(signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        ranks[0].wait(4)  # The pause itself, which is longer than every timeout.
    for process in stopped:
        process.send_signal(signal.SIGCONT)
    assert ranks[1].communicate("\n")[0] == "42\n"
    assert ranks[0].communicate()[0] == "42\n"


def test_a_drain_waits_for_a_job_that_is_between_two_groups(daemon, folder):
    script = """
import gradbus, os, time
with gradbus.connect().join(): pass
os.write(1, b"between\\n")
while not os.path.exists("go"): time.sleep(0.01)
with gradbus.connect().join() as group: group.barrier().wait()
"""
    command = ["gradbus", "run", "-n", "2", sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=folder) as job:
        assert [job.stdout.readline() for _ in range(2)] == [b"between\n"] * 2
        drain = run("gradbus", "drain", "--timeout", "0")
        (folder / "go").touch()
    assert (drain.returncode, job.returncode) == (5, 0)
    assert json.loads(run("gradbus", "drain", "--json").stdout)["idle"]
