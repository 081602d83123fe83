"""What somebody on the link between two nodes can read, and what they can do with it."""

import base64
import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import gradbus
import namespaces
from harness import run, run_processes
from node_groups import join_on, on_every, sum_of_ranks
from simulated_gpu import Gpu

PATTERN = b"a private tensor"
DATA_CONNECTION = b"\xd7"


@contextmanager
def recording(node):
    """Yields a list, which in the end has the target and bytes of each of the node's streams."""
    script, streams = Path(__file__).with_name("record_traffic.py"), []
    command = [*node.prefix, sys.executable, script, namespaces.INTERFACE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as recorder:
        recorder.stdout.readline()
        yield streams
        report = recorder.communicate()[0]
    streams += [(target, bytes.fromhex(text)) for target, text in json.loads(report)]


def holds(streams, text):
    return any(text in data for _, data in streams)


def holds_secret(streams, digits):
    raw = bytes.fromhex(digits)
    forms = (
        digits.encode(),
        raw,
        base64.b64encode(raw)[:20],
        base64.b64encode(digits.encode())[:40],
    )
    return any(holds(streams, form) for form in forms)


def move_the_pattern(group):
    for repeats in (2, 2**16):
        expected = np.frombuffer(PATTERN * repeats, "int32")
        for submit in (
            group.all_reduce,
            lambda data: group.broadcast(data, root=0),
            lambda data: group.recv(data, 0) if group.rank else group.send(data, 1),
        ):
            data = expected * (group.rank == 0)
            submit(data).wait()
            assert np.array_equal(data, expected)


def join_both(clients):
    ticket = clients[0].ticket()
    return ticket, on_every(range(2), lambda rank: clients[rank].join(ticket, rank, 2))


@pytest.mark.parametrize("encrypted", [False, True])
def test_the_link_carries_no_secret_and_with_tls_no_tensor(encrypted, network, connect, tls):
    clients = [connect(node, *(tls("ours") if encrypted else [])) for node in network.nodes[:2]]
    with recording(network.nodes[0]) as streams:
        ticket, groups = join_both(clients)
        on_every(groups, move_the_pattern)
    assert sum(len(data) for _, data in streams) > 4 * len(PATTERN) * 2**16
    assert not holds_secret(streams, ticket.partition("@")[0].rpartition("-")[2])
    assert not holds_secret(streams, os.environ["GRADBUS_JOB_KEY"])
    for readable in (PATTERN, b"node1"):
        assert holds(streams, readable) != encrypted


def test_a_replayed_data_connection_is_hung_up_on(network, connect):
    clients = [connect(node) for node in network.nodes[:2]]
    with recording(network.nodes[0]) as streams:
        _, groups = join_both(clients)
        assert sum_of_ranks(groups) == {1}
    ((target, data),) = [
        each
        for each in streams
        if each[1].startswith(DATA_CONNECTION) and each[0][0] == network.nodes[0].address
    ]
    # It sends the recorded greeting, reads the challenge, and answers with the recorded proof.
    script = f"""
import socket
caller, data = socket.create_connection({tuple(target)}, timeout=60), {data}
caller.sendall(data[:57])
print(len(caller.recv(64, socket.MSG_WAITALL)))
caller.sendall(data[57:89])
print(len(caller.recv(1)))
"""
    assert run(*network.nodes[1].prefix, sys.executable, "-c", script).stdout.split() == ["64", "0"]
    assert sum_of_ranks(groups) == {1}


@pytest.mark.parametrize("launcher", ["by hand", "gradbus run", "PyTorch"])
def test_no_launcher_sends_the_job_key(launcher, network, connect, folder):
    script = "import gradbus; gradbus.world().barrier().wait()"
    if launcher == "PyTorch":
        script = "import torch.distributed as d; d.init_process_group('gradbus'); d.barrier()"
        script = f"import gradbus.torch; {script}"
    nodes, ranks = network.nodes[:2], []
    with recording(nodes[0]) as streams:
        for rank, node in enumerate(nodes):
            connect(node)
            variables = {"GRADBUS_SOCKET": f"{folder}/{node.name}.sock"}
            variables |= {"MASTER_ADDR": nodes[0].address, "MASTER_PORT": "29500"}
            command = [sys.executable, "-c", script]
            if launcher == "gradbus run":
                command = ["gradbus", "run", "-n1", "--nnodes=2", f"--node-rank={rank}", *command]
            else:
                variables |= {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
            ranks.append(subprocess.Popen([*node.prefix, *command], env=os.environ | variables))
        assert [rank.wait() for rank in ranks] == [0, 0]
    assert not holds_secret(streams, os.environ["GRADBUS_JOB_KEY"])
    # A ticket that travels is one that needs the key.
    assert not holds(streams, b"gb1-")
    assert holds(streams, b"gb2-") == (launcher != "by hand")


@pytest.fixture
def launch(start_node):
    """Runs a job without a ticket on two nodes. Returns each rank's sum, or its error."""
    nodes = [start_node(0), start_node(1)]
    port = str(os.getpid() % 20000 + 10000)

    def start(*environments):
        def body(rank):
            del os.environ["GRADBUS_JOB_KEY"]
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="1")
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=port)
            os.environ.update(GRADBUS_SOCKET=nodes[rank].socket, **environments[rank])
            try:
                group = gradbus.connect().join(timeout=3)
                group.all_reduce(total := bytearray([1])).wait()
            except gradbus.GradbusError as error:
                return str(error)
            return total[0]

        return run_processes(2, body)

    return start


def test_nodes_that_share_a_home_folder_make_one_private_key(launch, folder):
    assert launch(*[{"HOME": str(folder)}] * 2) == [2, 2]
    (key,) = (folder / ".config/gradbus").iterdir()
    assert key.stat().st_mode & 0o777 == 0o600
    # The variable takes the file's text however it was copied.
    assert launch({"HOME": str(folder)}, {"GRADBUS_JOB_KEY": f" {key.read_text()}\r\n"}) == [2, 2]
    text = key.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        key.write_text(text, encoding, newline="\r\n")
        assert launch({"HOME": str(folder)}, {"GRADBUS_JOB_KEY": text}) == [2, 2]


def test_somebody_who_knows_the_launchers_variables_but_not_the_key_stays_out(launch):
    first, stranger = launch(*({"GRADBUS_JOB_KEY": secrets.token_hex(16)} for _ in range(2)))
    assert "rank 1 did not join" in first
    assert "copy ~/.config/gradbus/job-key" in stranger


def test_a_key_that_others_could_guess_or_read_is_refused(launch, folder):
    key = folder / ".config/gradbus/job-key"
    key.parent.mkdir(parents=True)
    key.write_text(secrets.token_hex(16))
    key.chmod(0o644)
    readable, short = launch({"HOME": str(folder)}, {"GRADBUS_JOB_KEY": "secret"})
    assert "chmod 600" in readable
    assert "has 6 ASCII characters" in short


def test_a_ticket_that_was_made_with_a_key_is_useless_without_it(start_node, folder, monkeypatch):
    maker, reader = (gradbus.Client(start_node(n, "--peer-port", "0").socket) for n in range(2))
    ticket = maker.ticket()
    monkeypatch.setenv("GRADBUS_JOB_KEY", secrets.token_hex(16))
    with pytest.raises(gradbus.MismatchError, match="job key"):
        reader.join(ticket, 0, 1)
    monkeypatch.delenv("GRADBUS_JOB_KEY")
    monkeypatch.setenv("HOME", str(folder))
    with pytest.raises(gradbus.InvalidArgumentError, match="this process has none"):
        reader.join(ticket, 0, 1)
    with pytest.raises(gradbus.GradbusError):
        reader.join(ticket.replace("gb2-", "gb1-"), 0, 1, timeout=1)


def test_a_node_with_a_key_refuses_a_ticket_without_one(network, connect, folder, monkeypatch):
    maker, reader = map(connect, network.nodes[:2])
    with monkeypatch.context() as keyless:
        keyless.delenv("GRADBUS_JOB_KEY")
        keyless.setenv("HOME", str(folder))
        ticket = maker.ticket()
    with pytest.raises(gradbus.InvalidArgumentError, match="the ticket's maker has none"):
        reader.join(ticket, 0, 1)


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_certificate_for_another_name_is_refused_at_the_start(flags, folder):
    key, own = folder / "key", folder / "certificate"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=node1"
    assert run("openssl", *request.split(), "-keyout", key, "-out", own).returncode == 0
    files = ["--tls-cert", own, "--tls-key", key, "--tls-ca", own]
    refused = run("gradbusd", "--socket", folder / "refused.sock", *files, *flags, timeout=60)
    assert refused.returncode != 0
    assert "not issued for the name gradbusd" in refused.stderr


@pytest.mark.parametrize("trusted", [False, True])
def test_with_tls_nccl_needs_a_trusted_network(trusted, simulation, start_node, tls):
    flags = [*tls("ours"), *(["--trusted-network"] if trusted else [])]
    nodes = [start_node(number, *flags) for number in range(2)]
    launcher = gradbus.Client(nodes[0].socket)
    ticket = launcher.ticket()

    def body(rank):
        os.environ["GRADBUS_SOCKET"] = nodes[rank].socket
        with gradbus.connect().join(ticket, rank, 2) as group:
            gpu = Gpu(rank)
            data = gpu.array([1.0] * 8)
            try:
                group.all_reduce(data).result()
            except gradbus.UnsupportedError as error:
                return str(error)
            return data.read()

    for outcome in run_processes(2, body):
        assert outcome == [2.0] * 8 if trusted else "or set trusted-network" in outcome


def test_with_tls_ucx_needs_a_trusted_network(start_node, tls, folder):
    flags = [*tls("ours"), "--host-transport", "ucx"]
    refused = run("gradbusd", "--socket", folder / "refused.sock", *flags, timeout=60)
    assert refused.returncode != 0
    assert "trusted-network" in refused.stderr
    nodes = [start_node(number, *flags, "--trusted-network") for number in range(2)]
    assert sum_of_ranks(join_on(nodes), 100_000) == {1}
