"""What a killed rank costs a training job, and what being ready for it costs.

See docs/performance.md.
"""

import contextlib
import json
import math
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

_RANKS, _VICTIM, _TOKENS = 2, 1, 128
_CHECKPOINT_AT = 3
_KILL_MOMENTS = (0.2, 0.5, 0.8)  # As shares of a step.
_COST_TOKENS, _COST_STEPS = (128, 512), 5
_SPARE_IS_READY = "a spare is ready"
_TORCHFT_HEARTBEAT_MS = 1000
_STALL_SECONDS = 120

Event = dict[str, Any]


class _Training(contextlib.ExitStack):
    """Processes that print events into one socket. Leaving ends them."""

    def __init__(self) -> None:
        super().__init__()
        reader, self._writer = map(self.enter_context, socket.socketpair())
        reader.settimeout(_STALL_SECONDS)
        self._lines = self.enter_context(reader.makefile())
        self._other: list[str] = []
        self.events: list[Event] = []
        self.spares = 0

    def start(self, command: Sequence[object], **variables: str) -> None:
        quiet = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONWARNINGS": "ignore"}
        process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **quiet, "HF_HUB_DISABLE_PROGRESS_BARS": "1", **variables},
            stdout=self._writer.fileno(),
            stderr=subprocess.STDOUT,
        )
        self.callback(process.wait)
        self.callback(process.terminate)

    def next(self, wanted: Callable[[Event], bool]) -> Event:
        with contextlib.suppress(TimeoutError):
            for line in self._lines:
                if not line.startswith("{"):
                    self.spares += _SPARE_IS_READY in line
                    self._other.append(line)
                    continue
                event: Event = json.loads(line)
                self.events.append(event)
                if wanted(event):
                    return event
        raise SystemExit(f"the job has stalled after this output:\n{''.join(self._other[-80:])}")

    def times(self, key: str) -> dict[int, float]:
        """Returns when the last rank first began or finished each step."""
        firsts = {(e[key], e["rank"]): e["time"] for e in reversed(self.events) if key in e}
        steps = sorted({step for step, _ in firsts})
        whole = (step for step in steps if all((step, r) in firsts for r in range(_RANKS)))
        return {step: max(firsts[step, r] for r in range(_RANKS)) for step in whole}

    def kill(self, number: int, moment: float, restart: Callable[[], None] = lambda: None) -> float:
        """Kills a rank within a step. Returns the time to the next finished step, less a step."""
        if not any(e.get("began") == number and e["rank"] == _VICTIM for e in self.events):
            self.next(lambda e: e.get("began") == number and e["rank"] == _VICTIM)
        began, ended = self.times("began"), self.times("step")
        step = min(ended[each] - began[each] for each in list(ended)[-2:])
        time.sleep(moment * step)
        pid = next(e["pid"] for e in reversed(self.events) if "pid" in e and e["rank"] == _VICTIM)
        killed = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        restart()
        self.next(lambda e: "pid" in e and e["rank"] == _VICTIM)
        resumed = self.next(lambda e: "step" in e and e["rank"] == _VICTIM)
        return float(resumed["time"] - killed - step)


def _worker(loop: str, model: Path, tokens: int, sharded: bool) -> list[object]:
    script = Path(__file__).with_name("recovery_worker.py")
    return [script, loop, f"--model={model}", f"--tokens={tokens}", f"--sharded={int(sharded)}"]


def _run(*flags: object) -> list[object]:
    return ["gradbus", "run", "-n", _RANKS, *flags, sys.executable]


def _gradbus(job: _Training, model: Path, sharded: bool, spares: int) -> Iterator[float]:
    job.start(
        _run("--max-restarts", 9, "--spares", spares) + _worker("state", model, _TOKENS, sharded)
    )
    for kills, moment in enumerate(_KILL_MOMENTS):
        ready = job.next(lambda e, k=kills: "step" in e and job.spares >= spares * (k + 1))  # type: ignore[misc]
        yield job.kill(max(ready["step"] + 3, _CHECKPOINT_AT), moment)


def _torchrun(job: _Training, model: Path, sharded: bool) -> Iterator[float]:
    folder = job.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    flags = [f"--nproc-per-node={_RANKS}", "--max-restarts=9", "--monitor-interval=0.01"]
    worker = _worker("torchrun", model, _TOKENS, sharded)
    saving = [f"--checkpoint={folder}", f"--checkpoint-at={_CHECKPOINT_AT}"]
    job.start([*launcher, "--standalone", *flags, *worker, *saving])
    for kills, moment in enumerate(_KILL_MOMENTS):
        yield job.kill(_CHECKPOINT_AT + kills, moment)


def _torchft(job: _Training, model: Path) -> Iterator[float]:
    from torchft.coordination import LighthouseServer  # noqa: PLC0415 - it logs once imported

    server = LighthouseServer("127.0.0.1:0", _RANKS, 100, 10, _TORCHFT_HEARTBEAT_MS)
    job.callback(server.shutdown)
    address = f"http://127.0.0.1:{server.address().rpartition(':')[2]}"

    def start(rank: int = _VICTIM) -> None:
        command = [sys.executable, *_worker("torchft", model, _TOKENS, False)]
        job.start(command, RANK=str(rank), TORCHFT_LIGHTHOUSE=address)

    for rank in range(_RANKS):
        start(rank)
    for kills, moment in enumerate(_KILL_MOMENTS):
        yield job.kill(_CHECKPOINT_AT * (kills + 1), moment, start)


def _recovery_table(model: Path) -> Iterator[str]:
    yield "| seconds, median (worst) | spare | no spare | torchrun | ratio | torchft | ratio |"
    yield "|---" * 7 + "|"
    losses: dict[tuple[int, int], float] = {}

    def measure(contender: Callable[..., Iterator[float]], *arguments: object) -> list[float]:
        print(contender.__name__[1:], *arguments, file=sys.stderr)
        with _Training() as job:
            seconds = list(contender(job, model, *arguments))
        for event in (each for each in job.events if "loss" in each):
            first = losses.setdefault((event["step"], event["rank"]), event["loss"])
            if not math.isclose(first, event["loss"], rel_tol=1e-3):
                raise SystemExit(f"{contender.__name__[1:]} trained to another loss: {event}")
        return seconds

    for name, sharded in (("DDP", False), ("sharded", True)):
        spare, plain = (measure(_gradbus, sharded, spares) for spares in (1, 0))
        peers = [measure(_torchrun, sharded), [] if sharded else measure(_torchft)]
        cells = [f"{statistics.median(row):.2f} ({max(row):.2f})" for row in (spare, plain)]
        for row in peers:
            ratio = row and statistics.median(row) / statistics.median(spare)
            cells += [
                f"{statistics.median(row):.2f} ({max(row):.2f}) | {ratio:.1f}x" if row else "|"
            ]
        yield f"| {name} | {' | '.join(cells)} |"


def _step_times(
    model: Path, tokens: int, sharded: bool, *flags: object
) -> list[tuple[float, float]]:
    """Returns, for each step after the first, its period and the time from its end to the next."""
    with _Training() as job:
        job.start(_run(*flags) + _worker("state", model, tokens, sharded))
        job.next(lambda e: e.get("step") == _COST_STEPS + 2)
    began, ended = job.times("began"), job.times("step")
    return [(began[n + 1] - began[n], began[n + 1] - ended[n]) for n in range(2, _COST_STEPS + 2)]


def _cost_table(model: Path, narrow: Path) -> Iterator[str]:
    yield "| | tokens | ms for a step | with snapshots | their cost | of that, committing |"
    yield "|---" * 6 + "|"
    recovering = ("--max-restarts", 1)
    for name, sharded in (("DDP", False), ("sharded", True)):
        commit = statistics.median(gap for _, gap in _step_times(narrow, 64, sharded, *recovering))
        for tokens in _COST_TOKENS:
            print(f"{name}, {tokens} tokens", file=sys.stderr)
            # The two take turns, so that a slow spell of the machine hits both.
            runs = [_step_times(model, tokens, sharded, *f) for f in ((), recovering) * 2]
            plain, saved = (
                statistics.median(period for run in runs[first::2] for period, _ in run)
                for first in (0, 1)
            )
            costs = f"{saved / plain - 1:.1%} | {commit / plain:.1%}"
            yield f"| {name} | {tokens} | {1000 * plain:.0f} | {1000 * saved:.0f} | {costs} |"


def tables() -> Iterator[str]:
    from transformers import GPT2Config, GPT2LMHeadModel  # noqa: PLC0415

    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
    try:
        # The first has the shape of distilgpt2. The second has as many tensors, but tiny ones.
        for name, width, words in (("model", 768, 50257), ("narrow", 12, 1000)):
            config = GPT2Config(n_layer=6, n_embd=width, vocab_size=words)
            GPT2LMHeadModel(config).save_pretrained(folder / name)
        yield from _recovery_table(folder / "model")
        yield ""
        yield from _cost_table(folder / "model", folder / "narrow")
    finally:
        shutil.rmtree(folder)
