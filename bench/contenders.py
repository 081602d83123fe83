"""Starts each contender's processes and collects their samples."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import PIPE

import gradbus
from cases import Case
from peers import Peers

# Measures a case with so many samples, and returns the microseconds of each.
Setting = Callable[[Case, int], list[float]]

LABELS = {
    "gradbus": "gradbus, C",
    "torch-shared": "gradbus, PyTorch",
    "torch-ordinary": "gradbus, ordinary tensor",
    "gloo": "Gloo",
    "mpi": "Open MPI",
    "limit": "limit",
}

MPI_ALGORITHMS = {
    "default": 0,
    "recursive doubling": 3,
    "ring": 4,
    "segmented ring": 5,
    "Rabenseifner": 6,
}
_MPI_COPIES = {
    "single copy": {"smsc": "cma"},
    "bounce buffers": {"smsc": "^cma", "btl_sm_max_send_size": "262144"},
    "large eager limit": {"smsc": "cma", "btl_sm_eager_limit": "32768"},
}
_MPI_SETTINGS = {
    f"{algorithm}, {copies}": {
        "coll_tuned_use_dynamic_rules": "1",
        "coll_tuned_allreduce_algorithm": str(number),
        **options,
    }
    for algorithm, number in MPI_ALGORITHMS.items()
    for copies, options in _MPI_COPIES.items()
} | {"coll/sm": {"coll_sm_priority": "100"}}

# oneCCL runs over Intel MPI's shared memory, with a worker thread for each rank or without.
_ONECCL_SETTINGS = {
    f"{algorithm}, offload {offload}": {"CCL_ALLREDUCE": algorithm, "CCL_WORKER_OFFLOAD": offload}
    for algorithm, offload in (("direct", "0"), ("ring", "0"), ("nreduce", "0"), ("direct", "1"))
}


def _check_exits(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    codes = [process.wait() for process in processes]
    if any(codes):
        raise RuntimeError(f"{processes[0].args!r} exited with {codes}")


class Placement:
    """Says where the ranks run. This base class runs them all on this node."""

    interface = "lo"
    mpi_settings = _MPI_SETTINGS
    mpi_flags: Sequence[object] = ()

    def prefix(self, rank: int) -> list[str]:
        """Returns the words that a rank's command begins with."""
        return []

    def ticket(self) -> str:
        return gradbus.Client().ticket()


class Contenders(ExitStack):
    """Every contender for one number of ranks, each with the settings to choose its best from."""

    def __init__(
        self,
        programs: Path,
        mpirun: Path,
        scratch: Path,
        ranks: int,
        threads: int,
        placement: Placement,
    ):
        super().__init__()
        self._placement = placement
        self._programs, self._mpirun, self._scratch = programs, mpirun, scratch
        self._ranks, self._threads = ranks, threads
        self._report = scratch / "report"
        self._environment = {
            **os.environ,
            "BENCH_REPORT": str(self._report),
            "GLOO_SOCKET_IFNAME": placement.interface,
            "OMP_NUM_THREADS": "1",
        }
        self._plain = plain = self._start_torch("plain", os.SCHED_OTHER)
        # Where cores are scarce this stops Gloo's I/O thread from preempting the one it waits for.
        batch = self._start_torch("batch", os.SCHED_BATCH)
        self.settings: dict[str, dict[str, Setting]] = {
            "gradbus": {"default": self._run_gradbus},
            "torch-shared": {"default": partial(self._ask, plain, "torch-shared")},
            "torch-ordinary": {"default": partial(self._ask, plain, "torch-ordinary")},
            "gloo": {
                "default": partial(self._ask, plain, "gloo"),
                "SCHED_BATCH": partial(self._ask, batch, "gloo"),
            },
            "mpi": {
                name: partial(self._run_mpi, mca) for name, mca in placement.mpi_settings.items()
            },
            "limit": {order: partial(self._run_limit, order) for order in ("together", "apart")},
        }

    def add_peers(self, peers: Peers) -> None:
        """Adds the optional peers, and backends that do nothing."""
        ask = partial(self._ask, self._plain)
        self.settings["null"] = {kind: partial(ask, f"null-{kind}") for kind in ("c++", "python")}
        if peers.deepspeed:
            self.settings["deepspeed"] = {
                "default": partial(ask, f"deepspeed:{peers.deepspeed.as_uri()}")
            }
        if peers.oneccl:
            self.settings["oneccl"] = {
                name: partial(self._run_oneccl, peers.oneccl, variables)
                for name, variables in _ONECCL_SETTINGS.items()
            }

    def _collect(self) -> list[float]:
        """Reads the ranks' samples. Each lasts until its slowest rank is done."""
        rows = [map(float, line.split()) for line in self._report.read_text().splitlines()]
        self._report.unlink()
        return [max(sample) for sample in zip(*rows, strict=True)]

    def _run(self, commands: Sequence[Sequence[object]], case: Case, samples: int) -> list[float]:
        words = _words(case, samples)
        _check_exits(
            [subprocess.Popen([*map(str, c), *words], env=self._environment) for c in commands]
        )
        return self._collect()

    def _run_gradbus(self, case: Case, samples: int) -> list[float]:
        worker, ticket = self._programs / "gradbus_worker", self._placement.ticket()
        commands = [
            (*self._placement.prefix(rank), worker, ticket, rank, self._ranks, "gradbus")
            for rank in range(self._ranks)
        ]
        return self._run(commands, case, samples)

    def _run_limit(self, order: str, case: Case, samples: int) -> list[float]:
        command = (self._programs / "limit", self._threads, self._ranks, order)
        return self._run([command], case, samples)

    def _run_mpi(self, mca: dict[str, str], case: Case, samples: int) -> list[float]:
        # Told that it oversubscribes, Open MPI binds no rank and yields while it waits.
        command: list[object] = [
            *self._placement.prefix(0),
            self._mpirun,
            "--allow-run-as-root",
            "--oversubscribe",
        ]
        command += ["-n", self._ranks, "-x", "BENCH_REPORT", *self._placement.mpi_flags]
        for name, value in {"pml": "ob1", "btl": "self,sm", **mca}.items():
            command += ["--mca", name, value]
        return self._run([[*command, self._programs / "mpi_worker"]], case, samples)

    def _run_oneccl(
        self, prefix: Path, variables: dict[str, str], case: Case, samples: int
    ) -> list[float]:
        variables = {
            **variables,
            "CCL_ROOT": str(prefix),
            "I_MPI_ROOT": str(prefix),
            "LD_LIBRARY_PATH": f"{prefix}/lib:{sys.prefix}/lib",
            "CCL_ATL_TRANSPORT": "mpi",
            "CCL_KVS_IFACE": "lo",
            "CCL_LOG_LEVEL": "error",
            "I_MPI_FABRICS": "shm",
            "I_MPI_HYDRA_IFACE": "lo",
        }
        if self._ranks > len(os.sched_getaffinity(0)) or variables["CCL_WORKER_OFFLOAD"] == "1":
            variables |= {
                "CCL_YIELD": "sched_yield",
                "I_MPI_THREAD_YIELD": "2",
                "I_MPI_SPIN_COUNT": "1",
            }
        command: list[object] = ["env", *(f"{name}={value}" for name, value in variables.items())]
        command += [
            prefix / "bin/mpiexec.hydra",
            "-launcher",
            "fork",
            "-localhost",
            "127.0.0.1",
            "-n",
            self._ranks,
        ]
        return self._run([[*command, prefix / "bin/oneccl_worker"]], case, samples)

    def _start_torch(self, name: str, policy: int) -> list[subprocess.Popen[bytes]]:
        worker, store = Path(__file__).with_name("torch_worker.py"), f"{name}-{self._ranks}"
        return [
            self.enter_context(
                subprocess.Popen(
                    [
                        *self._placement.prefix(rank),
                        sys.executable,
                        worker,
                        self._scratch / store,
                        str(rank),
                        str(self._ranks),
                    ],
                    stdin=PIPE,
                    stdout=PIPE,
                    bufsize=0,
                    env=self._environment,
                    preexec_fn=partial(os.sched_setscheduler, 0, policy, os.sched_param(0)),
                )
            )
            for rank in range(self._ranks)
        ]

    def _ask(
        self, workers: Sequence[subprocess.Popen[bytes]], contender: str, case: Case, samples: int
    ) -> list[float]:
        for worker in workers:
            assert worker.stdin
            worker.stdin.write(" ".join([contender, *_words(case, samples), "\n"]).encode())
        if not all(worker.stdout and worker.stdout.readline() for worker in workers):
            raise RuntimeError(f"a PyTorch worker died while it measured {contender}")
        return self._collect()


def _words(case: Case, samples: int) -> list[str]:
    return [case.dtype, str(case.nbytes), str(case.batch), str(samples)]
