"""A rank that is left over from one torchrun never joins the next."""

import os
import signal
import socket
import subprocess

import pytest

from harness import eventually, is_running, status

# The first launch's rank 0 never joins. Its rank 1 joins once the file `go` exists.
SCRIPT = """
import array, os, pathlib, sys, time, gradbus
value, rank = float(sys.argv[1]), os.environ["RANK"]
def publish(name, text):
    pathlib.Path(f"new {os.getpid()}").write_text(text)
    os.rename(f"new {os.getpid()}", f"{name} {value} {rank}")
publish("pid", str(os.getpid()))
while value == 100 and (rank == "0" or not os.path.exists("go")):
    time.sleep(0.01)
try:
    total = array.array("d", [value])
    gradbus.world().all_reduce(total).wait()
    publish("result", str(total[0]))
except gradbus.GradbusError as error:
    publish("result", str(error))
"""


def launch(folder, port, value, nodes):
    common = ["torchrun", "--master-addr=127.0.0.1", f"--master-port={port}", f"--nnodes={nodes}"]
    return [
        subprocess.Popen(
            [*common, f"--node-rank={node}", f"--nproc-per-node={2 // nodes}", "script.py", value],
            cwd=folder,
        )
        for node in range(nodes)
    ]


def read(path):
    eventually(path.exists)
    return path.read_text()


@pytest.mark.parametrize(("nodes", "already_waiting"), [(1, True), (2, False)])
def test_a_rank_whose_torchrun_is_gone_is_refused(nodes, already_waiting, daemon, folder):
    (folder / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agents = launch(folder, port, "100", nodes)
    stale = [int(read(folder / f"pid 100.0 {rank}")) for rank in range(2)]
    try:
        if already_waiting:
            (folder / "go").touch()
            eventually(lambda: status()["jobs"])
        for agent in agents:
            agent.kill()
            agent.wait()
        agents = launch(folder, port, "1", nodes)
        (folder / "go").touch()
        assert "the torchrun that started this process has exited" in read(
            folder / "result 100.0 1"
        )
        assert [agent.wait() for agent in agents] == [0] * nodes
        assert [read(folder / f"result 1.0 {rank}") for rank in range(2)] == ["2.0"] * 2
    finally:
        for pid in filter(is_running, stale):
            os.kill(pid, signal.SIGKILL)
