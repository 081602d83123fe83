"""Measures one job across simulated nodes, beside Gloo and Open MPI. See docs/performance.md."""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import gradbus
import namespaces
from cases import KIB, MIB, Case, size_name
from contenders import LABELS, MPI_ALGORITHMS, Contenders, Placement
from jobs import FORK
from rounds import measure

_LARGE = Case(4, "float32", 25 * MIB)
_SMALL = Case(4, "float32", 4 * KIB)
_GIGABIT = 10**9
_LIVENESS_SECONDS = 2
_LOSSES = 5
_LOW_TRAFFIC_MPI = ("hierarchical", "ring", "Rabenseifner")
_SHOWN = ("gradbus", "torch-shared", "torch-ordinary", "gloo", "mpi")


class _Cluster(namespaces.Network, Placement):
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


class _Ranks:
    """Forked ranks of one group, each of which calls the functions that it is sent."""

    def __init__(self, cluster: _Cluster) -> None:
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

        self.pipes = []
        for rank in range(cluster.ranks):
            ours, theirs = FORK.Pipe()
            process = FORK.Process(target=main, args=(rank, theirs))
            process.start()
            theirs.close()
            cluster.callback(process.join)
            cluster.callback(process.kill)
            self.pipes.append(cluster.enter_context(ours))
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


def _all_reduce(
    client: gradbus.Client, group: gradbus.Group, nbytes: int, wire: str, times: int
) -> float:
    """Returns the seconds that one all-reduce takes."""
    data, out = client.empty(nbytes // 4), client.empty(nbytes // 4)
    data[:] = 1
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


def _lose_last_node(cluster: _Cluster, ranks: _Ranks, cut: bool) -> float:
    """Seconds until the last rank, on any node, has heard."""
    ranks.send(_time_of_failure)
    time.sleep(0.2)
    start = time.monotonic()
    if cut:
        cluster.cut(cluster.nodes[-1])
    else:
        cluster.daemons[-1].kill()
    return max(ranks.collect()) - start


def _bytes_for(cluster: _Cluster, ranks: _Ranks, nbytes: int, wire: str) -> float:
    """The most that a node sends for one all-reduce, as a multiple of the tensor."""
    times = 4
    before = [node.sent_bytes() for node in cluster.nodes]
    ranks.call(_all_reduce, nbytes, wire, times)
    after = [node.sent_bytes() for node in cluster.nodes]
    return max(b - a for a, b in zip(before, after, strict=True)) / times / nbytes


def _time_losses(cut: bool) -> str:
    seconds = []
    for _ in range(_LOSSES):
        with _Cluster(2, 2, "--peer-timeout", str(_LIVENESS_SECONDS)) as cluster:
            seconds.append(_lose_last_node(cluster, _Ranks(cluster), cut))
    return f"{statistics.median(seconds):.3f} s (worst {max(seconds):.3f})"


def tables(programs: Path, mpirun: Path, rounds: int) -> Iterator[str]:
    if reason := namespaces.why_unavailable():
        yield f"SKIPPED: cannot make network namespaces: {reason}"
        return
    yield f"| all-reduce, ms | {' | '.join(LABELS[name] for name in _SHOWN)} | Open MPI's setting |"
    yield "|---" * (len(_SHOWN) + 2) + "|"
    times = {}
    with (
        _Cluster(2, 2) as cluster,
        Contenders(programs, mpirun, cluster.folder, cluster.ranks, 0, cluster) as contenders,
    ):
        del contenders.settings["limit"]
        for link, case in (("not shaped", _SMALL), ("not shaped", _LARGE), ("1 Gbit/s", _LARGE)):
            if link == "1 Gbit/s":
                cluster.shape(_GIGABIT)
                # The others send more, and each try takes seconds.
                mpi = contenders.settings["mpi"]
                contenders.settings["mpi"] = {name: mpi[name] for name in _LOW_TRAFFIC_MPI}
            row = measure(contenders, case, rounds)
            times[link] = {name: row[name]["median_us"] / 1000 for name in _SHOWN}
            cells = " | ".join(f"{ms:.3g}" for ms in times[link].values())
            yield f"| {size_name(case.nbytes)}, {link} | {cells} | {row['mpi']['setting']} |"
        contenders.close()  # Its workers end with their pipes, which a fork would keep open.
        ranks = _Ranks(cluster)
        full, half = (_bytes_for(cluster, ranks, _LARGE.nbytes, w) for w in ("float32", "bfloat16"))

    slow, fast = times["1 Gbit/s"], times["not shaped"]
    line_ms = 1000 * 8 * _LARGE.nbytes / _GIGABIT
    if min(slow.values()) < line_ms:
        raise RuntimeError(f"a contender has not used the link: {slow}")
    yield from ("", "| | target | measured |", "|---|---|---|")
    for row_name, target, measured in (
        ("bytes on the link, each way", "within 5% of N", f"{full:.3f} N"),
        ("with a bfloat16 wire", "half that", f"{half:.3f} N"),
        ("25 MiB at 1 Gbit/s", "90% of line rate", f"{line_ms / slow['gradbus']:.1%}"),
        ("", "1.3x Gloo", f"{slow['gloo'] / slow['gradbus']:.2f}x"),
        ("25 MiB, not shaped", "2x Gloo", f"{fast['gloo'] / fast['gradbus']:.2f}x"),
        ("", "ahead of Open MPI", f"{fast['mpi'] / fast['gradbus']:.2f}x"),
        ("a lost daemon, named everywhere", "1 s", _time_losses(cut=False)),
        ("a cut link", f"the timeout, here {_LIVENESS_SECONDS} s", _time_losses(cut=True)),
    ):
        yield f"| {row_name} | {target} | {measured} |"


def cost_table() -> Iterator[str]:
    """Compares the cost model of docs/performance.md with measurements, at one rank per node."""
    if reason := namespaces.why_unavailable():
        yield f"SKIPPED: cannot make network namespaces: {reason}"
        return
    yield (
        "| nodes | messages a node, 256 B (model) | its time, ms | bytes a node, 16 MiB (model) "
        "| first join, ms | later joins, ms | lost daemon named, ms |"
    )
    yield "|---" * 7 + "|"
    times = 200
    for count in (2, 4, 8, 16):
        with _Cluster(count, 1) as cluster:
            cluster.shape(100 * _GIGABIT)
            first, ranks = _Ranks(cluster), _Ranks(cluster)
            before = cluster.nodes[-1].sent_segments()
            seconds = ranks.call(_all_reduce, 256, "float32", times)
            messages = (cluster.nodes[-1].sent_segments() - before) / times
            volume = _bytes_for(cluster, ranks, 16 * MIB, "float32")
            heard = _lose_last_node(cluster, ranks, cut=False)
        # A full frame carries 1,448 bytes in 1,514.
        model = 2 * (count - 1) / count * 1514 / 1448
        yield (
            f"| {count} | {messages:.1f} ({count - 1}) | {1000 * seconds:.2f} "
            f"| {volume:.2f} N ({model:.2f}) | {1000 * first.join_seconds:.0f} "
            f"| {1000 * ranks.join_seconds:.0f} | {1000 * heard:.0f} |"
        )
