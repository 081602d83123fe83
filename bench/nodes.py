"""Measures one job across simulated nodes, beside Gloo and Open MPI. See docs/performance.md."""

import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import namespaces
from cases import KIB, MIB, Case, size_name
from clusters import Cluster, Ranks, bytes_for, lose_last_node, time_all_reduce
from contenders import LABELS, Contenders
from rounds import measure

_LARGE = Case(4, "float32", 25 * MIB)
_SMALL = Case(4, "float32", 4 * KIB)
_GIGABIT = 10**9
_LIVENESS_SECONDS = 2
_LOSSES = 5
_LOW_TRAFFIC_MPI = ("hierarchical", "ring", "Rabenseifner")
_SHOWN = ("gradbus", "torch-shared", "torch-ordinary", "gloo", "mpi")


def _time_losses(cut: bool) -> str:
    seconds = []
    for _ in range(_LOSSES):
        with Cluster(2, 2, "--peer-timeout", str(_LIVENESS_SECONDS)) as cluster:
            seconds.append(lose_last_node(cluster, Ranks(cluster), cut))
    return f"{statistics.median(seconds):.3f} s (worst {max(seconds):.3f})"


def _tls_flags(folder: str) -> list[str]:
    """Makes a certificate that is its own authority."""
    key, certificate = f"{folder}/node.key", f"{folder}/node.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=gradbusd "
        f"-addext subjectAltName=DNS:gradbusd -keyout {key} -out {certificate}"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    return ["--tls-cert", certificate, "--tls-key", key, "--tls-ca", certificate]


def _encrypted_ms(rounds: int) -> list[float]:
    """Returns the times of the large all-reduce under TLS, before and after shaping the link."""
    times = []
    with tempfile.TemporaryDirectory() as folder, Cluster(2, 2, *_tls_flags(folder)) as cluster:
        ranks = Ranks(cluster)
        for _ in range(2):
            tries = (
                ranks.call(time_all_reduce, _LARGE.nbytes, "float32", 5) for _ in range(rounds)
            )
            times.append(1000 * statistics.median(tries))
            cluster.shape(_GIGABIT)
    return times


def tables(programs: Path, mpirun: Path, rounds: int) -> Iterator[str]:
    if reason := namespaces.why_unavailable():
        yield f"SKIPPED: cannot make network namespaces: {reason}"
        return
    yield f"| all-reduce, ms | {' | '.join(LABELS[name] for name in _SHOWN)} | Open MPI's setting |"
    yield "|---" * (len(_SHOWN) + 2) + "|"
    times = {}
    with (
        Cluster(2, 2) as cluster,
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
        ranks = Ranks(cluster)
        full, half = (bytes_for(cluster, ranks, _LARGE.nbytes, w) for w in ("float32", "bfloat16"))

    slow, fast = times["1 Gbit/s"], times["not shaped"]
    encrypted_fast, encrypted_slow = _encrypted_ms(rounds)
    line_ms = 1000 * 8 * _LARGE.nbytes / _GIGABIT
    if min(*slow.values(), encrypted_slow) < line_ms:
        raise RuntimeError(f"a contender has not used the link: {slow}")
    yield from ("", "| | target | measured |", "|---|---|---|")
    for row_name, target, measured in (
        ("bytes on the link, each way", "within 5% of N", f"{full:.3f} N"),
        ("with a bfloat16 wire", "half that", f"{half:.3f} N"),
        ("25 MiB at 1 Gbit/s", "90% of line rate", f"{line_ms / slow['gradbus']:.1%}"),
        ("", "1.3x Gloo", f"{slow['gloo'] / slow['gradbus']:.2f}x"),
        ("the same with TLS", "90% of line rate", f"{line_ms / encrypted_slow:.1%}"),
        ("25 MiB, not shaped", "2x Gloo", f"{fast['gloo'] / fast['gradbus']:.2f}x"),
        ("", "1.2x Open MPI", f"{fast['mpi'] / fast['gradbus']:.2f}x"),
        ("the same with TLS", "", f"{encrypted_fast:.1f} ms"),
        ("a lost daemon, named everywhere", "1 s", _time_losses(cut=False)),
        ("a cut link", f"the timeout, here {_LIVENESS_SECONDS} s", _time_losses(cut=True)),
    ):
        yield f"| {row_name} | {target} | {measured} |"
