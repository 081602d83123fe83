"""A job on nodes that are network namespaces, each with a daemon."""

import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import gradbus
import namespaces
from contenders import MPI_ALGORITHMS, Placement
from jobs import fork_ranks


class Cluster(namespaces.Network, Placement):
    """A daemon on each node. Consecutive ranks share a node."""

    interface = namespaces.INTERFACE

    def __init__(self, count: int, ranks_each: int, *flags: str) -> None:
        super().__init__(count)
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.ranks_each, self.ranks = ranks_each, count * ranks_each
        self.daemons = []
        for rank in range(0, self.ranks, ranks_each):
            # With a port that is always open, no launcher need say that a ticket will travel.
            command = [*self.prefix(rank), "gradbusd", "--peer-port", "7000", *flags]
            command = ["setpriv", "--pdeathsig=KILL", *command]
            daemon = self.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
            self.callback(daemon.kill)
            assert daemon.stderr
            daemon.stderr.readline()  # It says that it is listening.
            self.daemons.append(daemon)
        self._launcher = gradbus.Client(self.socket(0))
        self.mpi_settings = self._prepare_mpi()

    def socket(self, rank: int) -> str:
        return str(self.folder / f"{rank // self.ranks_each}.sock")

    def prefix(self, rank: int) -> list[str]:
        node = self.nodes[rank // self.ranks_each]
        return [*node.prefix, "env", f"GRADBUS_SOCKET={self.socket(rank)}"]

    def ticket(self) -> str:
        return self._launcher.ticket()

    def _prepare_mpi(self) -> dict[str, dict[str, str]]:
        """Shared memory within a node, and TCP between them."""
        agent, hosts = self.folder / "agent", self.folder / "hosts"
        cases = "".join(f"{n.address}) pid={n.pid};; " for n in self.nodes)
        agent.write_text(
            f'#!/bin/sh\ncase $1 in {cases}esac; shift\nexec nsenter -t $pid -n -u sh -c "$*"\n'
        )
        agent.chmod(0o700)
        hosts.write_text("".join(f"{n.address} slots={self.ranks_each}\n" for n in self.nodes))
        self.mpi_flags = [
            "--hostfile",
            hosts,
            "--prtemca",
            "plm_ssh_agent",
            agent,
            "--bind-to",
            "none",
        ]
        common = {
            "btl": "self,sm,tcp",
            "btl_tcp_if_include": self.interface,
            "mpi_yield_when_idle": "1",
        }
        flat = {**common, "coll": "^han", "coll_tuned_use_dynamic_rules": "1"}
        return {
            "hierarchical": {**common, "coll_han_priority": "100"},
            **{
                name: {**flat, "coll_tuned_allreduce_algorithm": str(number)}
                for name, number in MPI_ALGORITHMS.items()
            },
        }


class Ranks:
    """Forked ranks of one group, each of which calls the functions that it is sent."""

    def __init__(self, cluster: Cluster) -> None:
        ticket = cluster.ticket()

        def main(rank: int, pipe: Connection) -> None:
            client = gradbus.Client(cluster.socket(rank))
            pipe.send(None)
            pipe.recv()
            group = client.join(ticket, rank, cluster.ranks)
            group.barrier().wait()
            pipe.send(time.monotonic())
            with suppress(EOFError):
                while True:
                    function, arguments = pipe.recv()
                    pipe.send(function(client, group, *arguments))

        _, self.pipes = fork_ranks(cluster, cluster.ranks, main)
        self.collect()
        start = time.monotonic()
        for pipe in self.pipes:
            pipe.send(None)
        self.join_seconds = max(self.collect()) - start

    def send(self, function: Callable[..., float], *arguments: object) -> None:
        for pipe in self.pipes:
            pipe.send((function, arguments))

    def collect(self) -> list[float]:
        return [pipe.recv() for pipe in self.pipes]

    def call(self, function: Callable[..., float], *arguments: object) -> float:
        self.send(function, *arguments)
        return max(self.collect())


def time_all_reduce(
    client: gradbus.Client, group: gradbus.Group, nbytes: int, wire: str, times: int
) -> float:
    """Returns the seconds that one all-reduce takes, after a first one that is not timed."""
    data, out = client.empty(nbytes // 4), client.empty(nbytes // 4)
    data[:] = 1
    group.all_reduce(data, out, reduce_dtype=wire).wait()
    out[:] = 0
    start = time.monotonic()
    for _ in range(times):
        group.all_reduce(data, out, reduce_dtype=wire).wait()
    elapsed = time.monotonic() - start
    if not np.all(out == group.world_size):
        raise RuntimeError("the all-reduce gave a wrong result")
    return elapsed / times


def _time_of_failure(client: gradbus.Client, group: gradbus.Group) -> float:
    """Reduces until the group fails, and returns when it did. The last node is the one lost."""
    data = client.empty(1024)
    try:
        while True:
            group.all_reduce(data).wait()
            time.sleep(0.001)
    except gradbus.GradbusError as error:
        last = group.world_size - 1
        if (
            last not in error.ranks
            and not isinstance(error, gradbus.DaemonLostError)
            and 0 not in error.ranks
        ):
            raise
        return time.monotonic()


def lose_last_node(cluster: Cluster, ranks: Ranks, cut: bool) -> float:
    """Seconds until the last rank, on any node, has heard."""
    ranks.send(_time_of_failure)
    time.sleep(0.2)
    start = time.monotonic()
    if cut:
        cluster.cut(cluster.nodes[-1])
    else:
        cluster.daemons[-1].kill()
    return max(ranks.collect()) - start


def bytes_for(cluster: Cluster, ranks: Ranks, nbytes: int, wire: str) -> float:
    """The most that a node sends for one all-reduce, as a multiple of the tensor."""
    times = 4
    before = [node.sent_bytes() for node in cluster.nodes]
    ranks.call(time_all_reduce, nbytes, wire, times - 1)
    after = [node.sent_bytes() for node in cluster.nodes]
    return max(b - a for a, b in zip(before, after, strict=True)) / times / nbytes
