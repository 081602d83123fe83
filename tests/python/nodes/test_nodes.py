"""Jobs across daemons on loopback: ports, TLS, flags and `gradbus why`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import gradbus
from harness import ROOT, eventually, run, run_processes
from node_groups import join_on, sum_of_ranks


def ports(node):
    """Those of its TCP and UDP sockets that listen or are connected."""
    process = Path(f"/proc/{node.process.pid}")
    owned = set(re.findall(r"socket:\[(\d+)", run("ls", "-l", process / "fd").stdout))
    rows = [
        line.split()
        for table in ("tcp", "tcp6", "udp", "udp6")
        for line in (process / "net" / table).read_text().splitlines()[1:]
    ]
    return {int(row[1].split(":")[1], 16) for row in rows if row[9] in owned}


def why(node, *arguments):
    outcome = run("gradbus", "why", "--socket", node.socket, *arguments)
    assert outcome.returncode in (0, 5), outcome.stderr
    return outcome.stdout


def test_ports_are_open_only_while_a_group_needs_them(start_node):
    nodes = [start_node(0), start_node(1)]
    alone = join_on(nodes[:1] * 2)
    assert sum_of_ranks(alone) == {1}
    assert not ports(nodes[0])
    groups = join_on(nodes)
    assert sum_of_ranks(groups) == {1}
    assert all(map(ports, nodes))
    for group in groups:
        group.leave()
    eventually(lambda: not any(map(ports, nodes)))


def test_a_caller_that_is_no_daemon_harms_nobody(start_node):
    nodes = [start_node(0, "--peer-port", "0"), start_node(1)]
    groups = join_on(nodes)
    status = json.loads(run("gradbus", "status", "--json", "--socket", nodes[0].socket).stdout)
    host, port = status["daemon"]["peer_address"].split(":")
    with socket.create_connection((host, int(port)), timeout=60) as caller:
        caller.sendall(b"GET / HTTP/1.1\r\nHost: gradbus\r\n\r\n")
        assert b"world" not in caller.makefile("rb").read()
    assert sum_of_ranks(groups) == {1}


def test_why_answers_for_the_whole_group_from_any_node(start_node):
    nodes = [start_node(number) for number in range(3)]
    ticket = gradbus.Client(nodes[0].socket).ticket()
    script = """
import gradbus, sys
group = gradbus.Client(sys.argv[1]).join(sys.argv[2], int(sys.argv[3]), 4)
group.barrier().wait()
if sys.argv[3] in "01":
    group.barrier()
input()
"""
    places = [nodes[0], nodes[1], nodes[1], nodes[2]]

    def start(rank):
        command = [sys.executable, "-c", script, places[rank].socket, ticket, str(rank)]
        return subprocess.Popen(command, stdin=subprocess.PIPE)

    ranks = [start(rank) for rank in range(3)]
    try:
        eventually(lambda: "for rank 3 to join" in why(nodes[1]))
        ranks.append(start(3))
        eventually(lambda: "operation 2 (barrier) has waited" in why(nodes[2]))
        ranks[3].send_signal(signal.SIGSTOP)
        expected = (
            r"operation 2 \(barrier\) has waited [\d.]+ s for ranks 2, 3\n"
            rf'    rank 2 \(pid {ranks[2].pid}\) on node "n1" \(127.0.0.1\): running; last .*\n'
            rf'    rank 3 \(pid {ranks[3].pid}\) on node "n2" \(127.0.0.1\): stopped by a signal'
        )
        for node in nodes:
            eventually(lambda node=node: re.search(expected, why(node)))
        nodes[2].process.send_signal(signal.SIGSTOP)
        assert '"n2" (127.0.0.1): its node does not answer' in why(nodes[1])
    finally:
        nodes[2].process.send_signal(signal.SIGCONT)
        for rank in ranks:
            rank.kill()
            rank.communicate()


def test_a_nodes_name_stays_text(start_node):
    nodes = [start_node(0), start_node("\u202e")]  # It would reverse the rest of a line.
    groups = join_on(nodes)
    groups[1].abort("enough")
    with pytest.raises(gradbus.AbortedError, match=re.escape(r'on node "n\u202e"')):
        groups[0].barrier().wait()
    assert "\u202e" not in why(nodes[0]) + nodes[0].stop()


def test_mutual_tls_admits_only_the_authoritys_daemons(start_node, tls):
    host = start_node(0, "--peer-port", "0", *tls("ours"))
    groups = join_on([host, start_node(1, *tls("ours"))])
    launcher = gradbus.Client(host.socket)
    # The last trusts the host, but the host must not trust it.
    for number, flags in enumerate([[], tls("theirs"), tls("theirs")[:4] + tls("ours")[4:]], 2):
        with pytest.raises(gradbus.UnsupportedError, match="--tls-ca of one authority"):
            gradbus.Client(start_node(number, *flags).socket).join(launcher.ticket(), 0, 1)
    assert sum_of_ranks(groups) == {1}


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--interface", "192.0.2.99"], "is 192.0.2.99, which is not an address of this node"),
        (["--interface", "127.1"], "resolves to 127.0.0.1, a loopback address, which other nodes"),
        (["--tls-cert", "/dev/null"], "--tls-cert requires --tls-"),
        ([f"--tls-{kind}=/no/such" for kind in ("cert", "key", "ca")], 'cannot read "/no/such"'),
        ([f"--tls-{kind}={__file__}" for kind in ("cert", "key", "ca")], "are PEM files"),
        (["--peer-port", "70000"], "--peer-port"),
        (["--peer-timeout", "0"], "not in range"),
    ],
)
def test_a_bad_flag_is_named(flags, text, folder):
    done = run("gradbusd", "--socket", folder / "gradbusd.sock", *flags, timeout=60)
    assert done.returncode != 0
    assert text in done.stderr


def test_a_private_daemon_reports_a_bad_choice_to_its_client(no_daemon, monkeypatch):
    for kind in ("CERT", "KEY", "CA"):
        monkeypatch.setenv(f"GRADBUS_TLS_{kind}", __file__)
    with pytest.raises(gradbus.DaemonUnavailableError, match="are PEM files"):
        gradbus.Client()


@pytest.mark.parametrize("launcher", ["torchrun", "Slurm"])
def test_ranks_without_a_ticket_meet_at_the_launchers_address(launcher, start_node):
    nodes = [start_node(0), start_node(1)]
    port = str(os.getpid() % 60000 + 1024)

    def body(rank):
        names = {
            "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
            "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
        }[launcher]
        os.environ.update(zip(names, (str(rank), "3", str(2 - rank // 2)), strict=True))
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=port, SLURM_JOB_ID="17")
        os.environ["GRADBUS_SOCKET"] = nodes[rank // 2].socket
        total = bytearray([rank])
        gradbus.world().all_reduce(total).wait()
        return total[0]

    assert run_processes(3, body) == [3, 3, 3]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("nodes", ["2", "3"])
def test_random_faults_across_nodes(nodes, folder):
    outcome = run(
        sys.executable,
        ROOT / "tests/python/soak/soak.py",
        "--nodes",
        nodes,
        "--seconds=15",
        "--faults=150",
    )
    print(outcome.stdout)
    assert outcome.returncode == 0, outcome.stderr[-6000:]
