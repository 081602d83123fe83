"""Several jobs under random faults. Each job's faults follow from the seed; their timing does not.

./dev run python tests/python/soak/soak.py --seconds 1200 [--nodes 3]
"""

import argparse
import collections
import contextlib
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # For harness.py.

import gradbus
from harness import eventually, run
from soak_rank import Board, run_rank

WORLD_SIZES = (2, 3, 4)
PATIENCE = 60  # Seconds without a correct result that count as a hang.
FORK = multiprocessing.get_context("fork")
STACK_BYTES = 8 << 20


def until(condition, what):
    """Faults are generators, so that one loop drives those of all jobs at once."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"hang: {what}\n{run('gradbus', 'why').stdout}"
        yield


def pause(seconds):
    end = time.monotonic() + seconds
    yield from until(lambda: time.monotonic() >= end, "the clock")


class Job:
    def __init__(self, number, ticket, sockets, seed):
        self.name, self.ticket, self.sockets = f"job {number}", ticket, sockets
        world_size = len(sockets)
        self.dice = random.Random(f"{seed} {number}")
        self.boards = [FORK.RawValue(Board) for _ in range(world_size)]
        self.ranks = [self.start(rank) for rank in range(world_size)]

    def start(self, rank):
        arguments = (
            self.name,
            self.sockets[rank],
            self.ticket,
            rank,
            len(self.boards),
            self.boards[rank],
        )
        process = FORK.Process(target=run_rank, args=arguments, daemon=True)
        process.start()
        return process

    def check_alive(self):
        assert all(rank.exitcode is None for rank in self.ranks), f"a rank of {self.name} gave up"

    def progress(self):
        """Until every rank has had a whole round right that began after now."""
        goals = [board.rounds + 2 for board in self.boards]
        yield from until(
            lambda: all(each.rounds >= goal for each, goal in zip(self.boards, goals, strict=True)),
            self.name,
        )

    def kill(self, rank):
        self.ranks[rank].kill()
        self.ranks[rank].join()
        self.ranks[rank] = self.start(rank)
        yield

    def stop_briefly(self, rank):
        os.kill(self.ranks[rank].pid, signal.SIGSTOP)
        yield from pause(self.dice.uniform(0, 0.02))
        os.kill(self.ranks[rank].pid, signal.SIGCONT)

    def stop_past_the_deadline(self, rank):
        witness = self.boards[rank - 1]
        failures = witness.failures
        os.kill(self.ranks[rank].pid, signal.SIGSTOP)
        yield from until(lambda: witness.failures > failures or witness.joining, self.name)
        os.kill(self.ranks[rank].pid, signal.SIGCONT)

    def mismatch(self, rank):
        self.boards[rank].deviate = True
        yield from until(lambda: not self.boards[rank].deviate, self.name)

    def kill_while_reforming(self, rank):
        yield from self.kill(rank)
        yield from pause(self.dice.uniform(0, 0.01))
        yield from self.kill(self.dice.randrange(len(self.ranks)))

    def faults(self, counts, going_on):
        kinds = [self.kill, self.mismatch, self.stop_briefly] * 3
        kinds += [self.stop_past_the_deadline, self.kill_while_reforming]
        yield from self.progress()
        while going_on():
            fault = self.dice.choice(kinds)
            yield from fault(self.dice.randrange(len(self.ranks)))
            yield from self.progress()
            counts[fault.__name__] += 1

    def end(self):
        for rank in self.ranks:
            rank.kill()
            rank.join()


def read_all(paths):
    text = ""
    for path in paths:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            text += path.read_text()
    return text


class Node:
    def __init__(self, folder, number):
        self.socket, self.log = str(folder / f"{number}.sock"), folder / f"{number}.log"
        self.start()

    def start(self):
        flags = ["--socket", self.socket, "--interface", "lo", "--chunk-size", "16KiB"]
        with self.log.open("a") as log:
            self.daemon = subprocess.Popen(
                ["prlimit", f"--stack={STACK_BYTES}", "gradbusd", *flags], stderr=log
            )

    def idle(self):
        """Whether it has no socket but the two that it listens at."""
        with contextlib.suppress(FileNotFoundError):
            files = {str(fd.readlink()) for fd in Path(f"/proc/{self.daemon.pid}/fd").iterdir()}
            return sum(name.startswith("socket:") for name in files) == 2
        return False

    def held(self):
        process = Path(f"/proc/{self.daemon.pid}")
        status = dict(line.split(":") for line in (process / "status").read_text().splitlines())
        maps = [line.split() for line in (process / "maps").read_text().splitlines()]
        # Neighbouring anonymous mappings merge by chance, so they are measured and not counted.
        # gRPC's threads come and go, and the C library keeps their stacks.
        spans = [[int(end, 16) for end in m[0].split("-")] for m in maps if len(m) == 5]
        return {
            "descriptors": len(list((process / "fd").iterdir())),
            "threads": read_all(process.glob("task/*/comm")).count("gradbusd"),
            "mappings": sum(len(m) > 5 for m in maps),
            "shared mappings": sum("memfd:" in m[5] for m in maps if len(m) > 5),
            "anonymous KiB": sum((high - low) % STACK_BYTES for low, high in spans) // 1024,
            "KiB": sum(int(status[kind].split()[0]) for kind in ("RssAnon", "RssShmem")),
        }


class Soak:
    def __init__(self, folder, seed, nodes):
        self.seed, self.counts = seed, collections.Counter()
        self.nodes = [Node(folder, number) for number in range(nodes)]

    def held(self):
        """By all the daemons together."""
        each = [node.held() for node in self.nodes]
        return {key: sum(held[key] for held in each) for key in each[0]}

    def daemon_faults(self, jobs, going_on):
        dice = random.Random(self.seed)
        while going_on():
            yield from pause(dice.uniform(0, 1.5))
            node = dice.choice(self.nodes)
            stop = dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGSTOP])
            node.daemon.send_signal(stop)
            if stop == signal.SIGSTOP:
                yield from pause(dice.uniform(0, 0.1))
                node.daemon.send_signal(signal.SIGCONT)
            else:
                assert node.daemon.wait(PATIENCE) == (0 if stop == signal.SIGINT else -stop)
                node.start()
            for job in jobs:
                yield from job.progress()
            self.counts[f"daemon_{stop.name}"] += 1

    def run_jobs(self, actors_for):
        """Returns how many results the ranks have checked."""
        jobs = []
        for number, size in enumerate(WORLD_SIZES):
            # Each job has another daemon for its host.
            places = [number + rank * len(self.nodes) // size for rank in range(size)]
            sockets = [self.nodes[place % len(self.nodes)].socket for place in places]
            jobs.append(Job(number, gradbus.Client(sockets[0]).ticket(), sockets, self.seed))
        try:
            actors = actors_for(jobs)
            while actors := [actor for actor in actors if next(actor, "over") != "over"]:
                for node in self.nodes:
                    assert node.daemon.poll() is None, node.log.read_text()[-2000:]
                for job in jobs:
                    job.check_alive()
                time.sleep(0.001)
        finally:
            for job in jobs:
                job.end()
        return sum(board.results for job in jobs for board in job.boards)

    def run(self, seconds, least_faults):
        eventually(lambda: all("is listening" in node.log.read_text() for node in self.nodes))
        # What a daemon loads and grows for its first jobs is no leak.
        self.run_jobs(lambda jobs: [job.progress() for job in jobs * 3])
        if len(self.nodes) > 1:
            # gRPC's and UCX's pools fill only as lines come and go.
            warm = collections.Counter()
            self.run_jobs(lambda jobs: [j.faults(warm, lambda: warm.total() < 60) for j in jobs])
        eventually(
            lambda: self.held()["shared mappings"] == 0 and all(node.idle() for node in self.nodes)
        )
        before, start = self.held(), time.monotonic()

        def short_of(part):
            young = time.monotonic() - start < part * seconds
            return young or self.counts.total() < part * least_faults

        # A restart would hide a leak, so the last daemon lives through a third of the faults.
        results = self.run_jobs(
            lambda jobs: [
                self.daemon_faults(jobs, lambda: short_of(2 / 3)),
                *(job.faults(self.counts, lambda: short_of(1)) for job in jobs),
            ]
        )
        elapsed = time.monotonic() - start
        allowed = {
            key: value + (512 * len(self.nodes) if "KiB" in key else 0)
            for key, value in before.items()
        }
        print(f"{self.counts.total()} faults in {elapsed:.0f} s: {dict(self.counts)}")
        print(f"{results} results checked; the daemon held {before} at first")
        try:
            eventually(lambda: all(value <= allowed[key] for key, value in self.held().items()))
        finally:
            print(f"and holds {self.held()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="at least")
    parser.add_argument("--faults", type=int, default=1000, help="at least")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=1, help="daemons, on loopback")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        soak = Soak(Path(folder), options.seed, options.nodes)
        os.environ["GRADBUS_SOCKET"] = soak.nodes[0].socket
        try:
            soak.run(options.seconds, options.faults)
        finally:
            for node in soak.nodes:
                node.daemon.kill()
                node.daemon.wait()


if __name__ == "__main__":
    main()
