"""Measures the GPU path beside a copy, Gloo and NCCL. See docs/performance.md."""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gradbus

MIB = 2**20
_SKIPPED = 77
_MPS = "nvidia-cuda-mps-control"


class Row(NamedTuple):
    what: str
    figure: str
    target: str = ""
    met: bool | None = None


def _run_ranks(world_size: int, command: Callable[[int], Sequence[object]]) -> dict[str, Any]:
    """Returns rank 0's report."""
    ranks = [
        subprocess.Popen(list(map(str, command(rank))), stdout=subprocess.PIPE, text=True)
        for rank in range(world_size)
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise SystemExit(f"the benchmark stops, because {command(0)} failed")
    report: dict[str, Any] = json.loads(outputs[0].splitlines()[-1])
    return report


@contextmanager
def _daemon(*flags: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GRADBUS_SOCKET"] = f"{folder}/gradbusd.sock"
        # NCCL takes daemons with different ids for different nodes, even on one GPU.
        variables = os.environ | {"NCCL_HOSTID": folder}
        command = ["gradbusd", "--interface=lo", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, env=variables) as daemon:
            try:
                assert daemon.stderr
                daemon.stderr.readline()  # It says that it is listening.
                yield Path(folder)
            finally:
                daemon.terminate()


@contextmanager
def _mps() -> Iterator[None]:
    """Runs a server of its own, which only processes with its folder in their environment use."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CUDA_MPS_PIPE_DIRECTORY"] = os.environ["CUDA_MPS_LOG_DIRECTORY"] = folder
        subprocess.run([_MPS, "-d"], check=True)
        try:
            yield
        finally:
            subprocess.run([_MPS], input=b"quit\n", check=False)


@dataclass
class Benchmark:
    worker: Path
    gpus: int
    bucket: int = 25 * MIB
    large: int = 256 * MIB
    samples: int = 5
    torch_device: str = "cuda:0"

    def rows(self, *, mps: bool) -> Iterator[Row]:
        with _daemon() as folder:
            yield from self._fused()
            if importlib.util.find_spec("torch"):
                yield from self._pytorch(folder)
            else:
                yield Row("against Gloo, and beside compute", "SKIPPED: this Python has no PyTorch")
        with _daemon("--always-nccl"):
            yield self._nccl(mps=mps)

    def steps(self) -> Iterator[Row]:
        """Training steps beside NCCL, or on a CPU beside Gloo."""
        script = Path(__file__).with_name("gpu_step_worker.py")
        device = self.torch_device.partition(":")[0]
        # With one rank NCCL moves nothing, so the difference is the daemon's own cost.
        for ranks, daemons in ((2, 1), (1, 1), (2, 2)):
            with ExitStack() as stack:
                flags = ["--always-nccl"] if ranks == 1 else []
                folders = [stack.enter_context(_daemon(*flags)) for _ in range(daemons)]
                sockets = [folder / "gradbusd.sock" for folder in folders]
                common = [sys.executable, script, device, self.samples, folders[0] / "store"]
                commands = [[*common, rank, ranks, *sockets] for rank in range(ranks)]
                report = _run_ranks(ranks, commands.__getitem__)
            place = f"{ranks} rank(s), {min(ranks, self.gpus)} GPU(s), {daemons} daemon(s)"
            for kind, (ours, theirs) in report["ms"].items():
                figure = f"{theirs / ours:.2f}x {report['peer']} ({ours:.1f} and {theirs:.1f} ms)"
                yield Row(f"{kind} step, {place}", figure)

    def _alone(self, *arguments: object) -> float:
        return float(_run_ranks(1, lambda _: [self.worker, *arguments])["us"])

    def _gradbus(self, nbytes: int, ranks: int, gpus: int) -> dict[str, Any]:
        common = [self.worker, "gradbus", nbytes, self.samples, gpus, gradbus.connect().ticket()]
        return _run_ranks(ranks, lambda rank: [*common, rank, ranks])

    def _fused(self) -> Iterator[Row]:
        copy = self._alone("copy", self.large, self.samples)
        for ranks in (2, 4):
            # Each rank's buffer is read once and written once, as in a copy.
            time = self._gradbus(self.large, ranks, 1)["us"]
            share = copy * ranks / time
            figure = f"{share:.0%} of a copy's bandwidth ({time:.0f} µs)"
            yield Row(f"fused reduce, 256 MiB, {ranks} ranks", figure, "85%", share >= 0.85)
        submit = self._gradbus(self.bucket, 2, 1)["submit_us"]
        yield Row("host time to submit, from C", f"{submit:.1f} µs", "10 µs", submit < 10)

    def _pytorch(self, folder: Path) -> Iterator[Row]:
        script = Path(__file__).with_name("gpu_torch_worker.py")
        common = [sys.executable, script, self.torch_device, self.bucket, self.samples]
        report = _run_ranks(2, lambda rank: [*common, folder / "store", rank, 2])
        ratio = report["gloo_us"] / report["gradbus_us"]
        figure = f"{ratio:.1f}x Gloo ({report['gradbus_us']:.0f} µs)"
        yield Row("all-reduce, 25 MiB, 2 ranks on one GPU", figure, "20x", ratio >= 20)
        alone, beside = report["compute_alone_us"], report["compute_beside_us"]
        figure = f"{beside / alone - 1:+.0%} ({alone:.0f} to {beside:.0f} µs)"
        yield Row("a matrix product beside a 25 MiB all-reduce", figure)

    def _nccl(self, *, mps: bool) -> Row:
        library = os.environ.get("GRADBUS_NCCL", "libnccl.so.2")
        direct = self._alone("nccl", self.bucket, self.samples, self.gpus, library)
        time = self._gradbus(self.bucket, self.gpus, self.gpus)["us"]
        what = f"against NCCL in process, 25 MiB, {self.gpus} GPU(s)"
        figure = f"{time / direct - 1:+.0%} ({direct:.0f} to {time:.0f} µs)"
        return Row(what, figure, "+5%", time <= 1.05 * direct) if mps else Row(what, figure)


def _print(title: str, rows: Iterator[Row]) -> None:
    print(f"\n| {title} | measured | target |\n|---|---|---|", flush=True)
    for what, figure, target, met in rows:
        verdict = "" if met is None else f"{target}: {'met' if met else 'MISSED'}"
        print(f"| {what} | {figure} | {verdict} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worker", type=Path, help="the gpu_worker program")
    parser.add_argument("what", choices=("steps", "operations", "mps"))
    arguments = parser.parse_args()
    worker = arguments.worker
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # The daemons and the MPS server are then stopped on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("the benchmark was told to stop"))
    machine = _run_ranks(1, lambda _: [worker, "count"])
    benchmark = Benchmark(worker, machine["count"])
    if arguments.what == "steps":
        _print(f"{machine['name']}, without MPS", benchmark.steps())
    elif arguments.what == "operations":
        _print(f"{machine['name']}, without MPS", benchmark.rows(mps=False))
    elif not shutil.which(_MPS):
        print(f"SKIPPED with MPS: {_MPS} is not on PATH")
        sys.exit(_SKIPPED)
    else:
        with _mps():
            _print(f"{machine['name']}, with MPS", benchmark.rows(mps=True))


if __name__ == "__main__":
    main()
