"""What a killed rank costs a training job, and what being ready for it costs.

See docs/performance.md.
"""

import contextlib
import itertools
import json
import math
import os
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
        own = itertools.pairwise(e for e in self.events if e["rank"] == _VICTIM)
        step = min([end["time"] - begin["time"] for begin, end in own if "step" in end][-3:])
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
    return ["gradbus", "run", "-n", _RANKS, "--max-restarts", 9, *flags, sys.executable]


def _gradbus(job: _Training, model: Path, sharded: bool) -> Iterator[float]:
    job.start(_run("--spares", 1) + _worker("state", model, _TOKENS, sharded))
    for kills, moment in enumerate(_KILL_MOMENTS):
        ready = job.next(lambda e, k=kills: "step" in e and job.spares > k)  # type: ignore[misc]
        yield job.kill(max(ready["step"] + 2, _CHECKPOINT_AT), moment)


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


def _recovery_row(model: Path, sharded: bool) -> str:
    losses: dict[tuple[int, int], float] = {}

    def measure(contender: Callable[..., Iterator[float]], *arguments: object) -> list[float]:
        with _Training() as job:
            seconds = list(contender(job, model, *arguments))
        print(contender.__name__[1:], model.name, *arguments, seconds, file=sys.stderr)
        for event in (each for each in job.events if "loss" in each):
            first = losses.setdefault((event["step"], event["rank"]), event["loss"])
            if not math.isclose(first, event["loss"], rel_tol=1e-3):
                raise SystemExit(f"{contender.__name__[1:]} trained to another loss: {event}")
        return seconds

    def cell(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.2f} ({max(seconds):.2f})"

    ours = measure(_gradbus, sharded)
    cells = [cell(ours)]
    for theirs in (measure(_torchrun, sharded), None if sharded else measure(_torchft)):
        ratio = theirs and statistics.median(theirs) / statistics.median(ours)
        cells += [cell(theirs), f"{ratio:.1f}x"] if theirs else ["", ""]
    return f"| {model.name}, {'sharded' if sharded else 'DDP'} | {' | '.join(cells)} |"


def _step_times(model: Path, tokens: int, sharded: bool) -> tuple[float, float, float]:
    """Returns the median seconds of a step with a snapshot, of one without, and of a commit.

    The worker takes two steps for each commit. Only the first has copies in its background.
    """
    with _Training() as job:
        job.start([*_run(), *_worker("state", model, tokens, sharded), "--twice"])
        job.next(lambda e: e.get("began") == _COST_STEPS + 3)
    began, halfway, ended = map(job.times, ("began", "halfway", "step"))
    # The first commits make the files.
    steps = range(3, _COST_STEPS + 3)
    return (
        statistics.median(halfway[n] - ended[n - 1] for n in steps),
        statistics.median(ended[n] - halfway[n] for n in steps),
        statistics.median(began[n] - ended[n - 1] for n in steps),
    )


def _cost_table(model: Path, narrow: Path) -> Iterator[str]:
    yield "| | tokens | ms for a step | with snapshots | their cost | of that, committing |"
    yield "|---" * 6 + "|"
    for name, sharded in (("DDP", False), ("sharded", True)):
        _, _, commit = _step_times(narrow, 64, sharded)
        for tokens in _COST_TOKENS:
            saved, plain, _ = _step_times(model, tokens, sharded)
            costs = f"{saved / plain - 1:.1%} | {commit / plain:.1%}"
            row = f"| {name} | {tokens} | {1000 * plain:.0f} | {1000 * saved:.0f} | {costs} |"
            print(row, file=sys.stderr)
            yield row


def tables() -> Iterator[str]:
    from transformers import GPT2Config, GPT2LMHeadModel  # noqa: PLC0415

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:

        def model(name: str, width: int, heads: int, words: int) -> Path:
            config = GPT2Config(
                vocab_size=words,
                n_embd=width,
                n_layer=6,
                n_head=heads,
                bos_token_id=0,
                eos_token_id=0,
            )
            GPT2LMHeadModel(config).save_pretrained(Path(folder, name))
            return Path(folder, name)

        # The first has the shape of distilgpt2. The others have as many tensors.
        large, small = model("82 million", 768, 12, 50257), model("14 million", 384, 6, 8192)
        yield "| seconds, median (worst) | gradbus | torchrun | ratio | torchft | ratio |"
        yield "|---" * 6 + "|"
        for case in ((small, False), (large, False), (large, True)):
            yield _recovery_row(*case)
        yield ""
        yield from _cost_table(large, model("narrow", 12, 12, 1000))
