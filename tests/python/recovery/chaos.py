"""Trains twice, the second time with random kills and freezes, and compares the final bits.

./dev run python tests/python/recovery/chaos.py --faults 50 -n 4 train_model.py hsdp distilgpt2
"""

import argparse
import collections
import contextlib
import os
import queue
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # For harness.py.

from harness import is_running, private_daemons

HANG_SECONDS = 300  # With no line from any rank.


class Job:
    """A job under `gradbus run`, whose ranks report as `reports.py` has them do."""

    def __init__(self, folder, flags, script, **variables):
        self.pids, self.results, self.log = {}, {}, []
        self.step, self.step_seconds, self._stepped = -1, 0.0, time.monotonic()
        self._lines = queue.Queue()
        command = [sys.executable, Path(__file__).with_name(script[0]), *script[1:]]
        self.launcher = subprocess.Popen(
            ["gradbus", "run", *map(str, flags), *command],
            env=os.environ | variables | {"TMPDIR": str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.launcher.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def follow(self, done):
        """Reads the output until `done()`, and returns False if the job ends first."""
        while not done() or not self._lines.empty():
            try:
                line = self._lines.get(timeout=HANG_SECONDS)
            except queue.Empty:
                raise AssertionError(f"the job hangs:\n{self.tail()}") from None
            if line is None:
                return False
            self.log.append(line)
            match line.split():
                case ["started", rank, pid]:
                    self.pids[int(rank)] = int(pid)
                case ["finished", step] if int(step) > self.step:
                    seconds, self._stepped = time.monotonic() - self._stepped, time.monotonic()
                    self.step, self.step_seconds = int(step), min(self.step_seconds or 9, seconds)
                case ["result", rank, digest]:
                    self.results[int(rank)] = digest
        return True

    def finish(self):
        self.follow(lambda: False)
        assert self.launcher.wait() == 0, self.tail()
        return self.results

    def tail(self):
        return "".join(self.log[-80:])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.launcher.terminate()
        self.launcher.wait()


def strike(job, folder, random_source, freezes):
    """Kills or freezes a rank or the daemon, and says which. It returns None if that is gone."""
    victim = random_source.choice([*sorted(job.pids), "daemon"])
    daemons = private_daemons(folder).values() if victim == "daemon" else ()
    pid = next((report["daemon"]["pid"] for report in daemons), job.pids.get(victim))
    if pid is None or not is_running(pid):
        return None
    freeze = random_source.random() < freezes
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP if freeze else signal.SIGKILL)
        fault = f"{'froze' if freeze else 'killed'} {'the daemon' if daemons else 'a rank'}"
        job.log.append(f"chaos: {fault} ({victim}) after step {job.step}\n")
        return fault
    return None


def compare(folder, ranks, script, faults, *, seed=0, freezes=0.3, spares=0):
    """Asserts that faults change nothing. Returns each kind's count, and the job's output."""
    steps, random_source = faults + 4, random.Random(seed)
    release = folder / "release"
    variables = {"STEPS": str(steps), "RELEASE": str(release)}
    release.touch()
    with Job(folder, ["-n", ranks], script, **variables) as job:
        expected = job.finish()
    assert len(expected) == ranks

    release.unlink()
    struck = collections.Counter()
    flags = ["-n", ranks, "--max-restarts", 3 * faults, "--spares", spares]
    with Job(folder, flags, script, **variables) as job:
        goal = 0
        while struck.total() < faults:
            assert job.follow(lambda goal=goal: job.step >= goal), job.tail()
            time.sleep(random_source.uniform(0, 1.5 * job.step_seconds))
            fault = strike(job, folder, random_source, freezes)
            struck.update([fault] if fault else [])
            if not fault or random_source.random() > 0.2:  # The others come during a recovery.
                assert job.follow(lambda: True), job.tail()
                goal = job.step + 1
            # The last step waits for the release, and finishes again and again until then.
            if goal >= steps:
                seen = job.log.count(f"finished {steps - 1}\n")
                again = f"finished {steps - 1}\n"
                assert job.follow(lambda a=again, s=seen: job.log.count(a) > s + 1), job.tail()
                goal = steps - 1
        assert job.follow(lambda: job.step >= steps - 1), job.tail()
        seen = len(job.log)
        assert job.follow(lambda: job.log[seen:].count(f"finished {steps - 1}\n") > 3), job.tail()
        release.touch()
        assert job.finish() == expected, job.tail()
    return struck, "".join(job.log)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=4, dest="ranks")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--freezes", type=float, default=0.3, help="their share of the faults")
    parser.add_argument("--spares", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="where the disturbed job's output goes")
    parser.add_argument("script", nargs="+")
    options = vars(parser.parse_args())
    path = options.pop("log")
    os.environ.pop("GRADBUS_SOCKET", None)
    os.environ.update(GRADBUS_INTERFACE="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        struck, log = compare(Path(folder), **options)
    if path:
        path.write_text(log)
    print(f"the final bits are those of the undisturbed run, after {dict(struck)}")


if __name__ == "__main__":
    main()
