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

    def rows(self) -> Iterator[Row]:
        with _daemon() as folder:
            yield from self._fused()
            yield from self._pytorch(folder, "on one GPU", "20x")
        with _daemon("--always-copy") as folder:
            yield from self._pytorch(folder, "on one GPU, by copies", "")
            yield self._nccl()

    def steps(self) -> Iterator[Row]:
        """Training steps beside no communication and NCCL, or on a CPU beside Gloo."""
        script = Path(__file__).with_name("gpu_step_worker.py")
        device, ranks = self.torch_device.partition(":")[0], max(2, self.gpus)
        for daemons in (1, 2):
            with ExitStack() as stack:
                # On one GPU, the ranks then take the path that they would take on several.
                folders = [stack.enter_context(_daemon("--always-copy")) for _ in range(daemons)]
                sockets = [folder / "gradbusd.sock" for folder in folders]
                common = [sys.executable, script, device, self.samples, folders[0] / "store"]
                commands = [[*common, rank, ranks, *sockets] for rank in range(ranks)]
                report = _run_ranks(ranks, commands.__getitem__)
            for kind, (ours, theirs, alone) in report["ms"].items():
                what = f"{kind} step, {ranks} ranks, {self.gpus} GPU(s), {daemons} daemon(s)"
                figure = (
                    f"{ours:.1f} ms, {ours / theirs - 1:+.1%} on {report['peer']} and "
                    f"{ours / alone - 1:+.1%} on no communication"
                )
                if daemons > 1:
                    yield Row(what, figure)
                elif self.gpus > 1:
                    yield Row(what, figure, f"no slower than {report['peer']}", ours <= theirs)
                else:
                    yield Row(what, figure, "2% on no communication", ours <= 1.02 * alone)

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
            yield Row(f"fused reduce, 256 MiB, {ranks} ranks", figure, "90%", share >= 0.9)
        submit = self._gradbus(self.bucket, 2, 1)["submit_us"]
        yield Row("host time to submit, from C", f"{submit:.1f} µs", "10 µs", submit < 10)

    def _pytorch(self, folder: Path, place: str, target: str) -> Iterator[Row]:
        if not importlib.util.find_spec("torch"):
            yield Row(f"against Gloo and beside compute, {place}", "SKIPPED: there is no PyTorch")
            return
        script = Path(__file__).with_name("gpu_torch_worker.py")
        common = [sys.executable, script, self.torch_device, self.bucket, self.samples]
        report = _run_ranks(2, lambda rank: [*common, folder / "store", rank, 2])
        ratio = report["gloo_us"] / report["gradbus_us"]
        figure = f"{ratio:.1f}x Gloo ({report['gradbus_us']:.0f} µs)"
        what = f"all-reduce, 25 MiB, 2 ranks {place}"
        yield Row(what, figure, target, ratio >= 20 if target else None)
        for kind, limit in (("all-reduce", 3), ("all-gather", 1)):
            slowdown = report[f"{kind}_us"] / report["alone_us"] - 1
            what = f"matrix products beside a 25 MiB {kind} every 3 ms, {place}"
            yield Row(what, f"{slowdown:+.1%}", f"{limit}%", slowdown < limit / 100)

    def _nccl(self) -> Row:
        library = os.environ.get("GRADBUS_NCCL", "libnccl.so.2")
        direct = self._alone("nccl", self.bucket, self.samples, self.gpus, library)
        time = self._gradbus(self.bucket, self.gpus, self.gpus)["us"]
        what = f"against NCCL in process, 25 MiB, {self.gpus} GPU(s)"
        return Row(what, f"{time / direct - 1:+.0%} ({direct:.0f} to {time:.0f} µs)")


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
        _print(f"{machine['name']}, without MPS", benchmark.rows())
    elif not shutil.which(_MPS):
        print(f"SKIPPED with MPS: {_MPS} is not on PATH")
        sys.exit(_SKIPPED)
    else:
        with _mps():
            _print(f"{machine['name']}, with MPS", benchmark.rows())


if __name__ == "__main__":
    main()
