"""Several jobs under random faults. Each job's faults follow from the seed; their timing does not.

./dev run python tests/python/soak/soak.py --seconds 1200 [--nodes 3] [--gpus]
"""

import argparse
import collections
import contextlib
import fcntl
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # For harness.py.

import gradbus
from harness import eventually, run
from simulated_gpu import variables_for
from soak_rank import DEADLINE, RankState, run_other_program, run_rank

WORLD_SIZES = (2, 3, 4, 2)  # The last job is a bystander, which only a lost daemon may fail.
HANG_SECONDS = 60  # Seconds without a correct result that count as a hang.
FORK = multiprocessing.get_context("fork")
STACK_BYTES = 8 << 20


def until(condition, what):
    """Faults are generators, so that one loop drives those of all jobs at once."""
    deadline = time.monotonic() + HANG_SECONDS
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
        self.random_source = random.Random(f"{seed} {number}")
        self.states = [FORK.RawValue(RankState) for _ in range(world_size)]
        for state in self.states:
            state.bystander = number == len(WORLD_SIZES) - 1
        self.stopped = set()  # The ranks that a fault of this job has stopped.
        self.ranks = [self.start(rank) for rank in range(world_size)]

    def start(self, rank):
        arguments = (
            self.name,
            self.sockets[rank],
            self.ticket,
            rank,
            len(self.states),
            self.states[rank],
        )
        process = FORK.Process(target=run_rank, args=arguments, daemon=True)
        process.start()
        return process

    def __str__(self):
        ranks = zip(self.ranks, self.states, strict=True)
        lines = [
            f"pid {rank.pid}, {each.refusals} refusals: {each.last_refusal}" for rank, each in ranks
        ]
        return "\n".join([self.name, *lines])

    def check_alive(self):
        codes = [rank.exitcode for rank in self.ranks]
        assert set(codes) == {None}, f"a rank has exited: {codes}, {self}"

    def progress(self):
        """Until every rank has had a whole round right that began after now."""
        goals = [state.rounds + 2 for state in self.states]
        yield from until(
            lambda: all(each.rounds >= goal for each, goal in zip(self.states, goals, strict=True)),
            self,
        )

    def kill(self, rank):
        self.ranks[rank].kill()
        self.ranks[rank].join()
        self.ranks[rank] = self.start(rank)
        yield

    def stop(self, rank):
        self.stopped.add(self.ranks[rank])
        os.kill(self.ranks[rank].pid, signal.SIGSTOP)

    def resume(self, process):
        self.stopped.remove(process)
        os.kill(process.pid, signal.SIGCONT)

    def stop_briefly(self, rank):
        self.stop(rank)
        yield from pause(self.random_source.uniform(0, 0.02))
        self.resume(self.ranks[rank])

    def stop_past_the_deadline(self, rank):
        neighbour = self.states[rank - 1]
        failures = neighbour.failures
        self.stop(rank)
        yield from until(lambda: neighbour.failures > failures or neighbour.joining, self.name)
        self.resume(self.ranks[rank])

    def mismatch(self, rank):
        self.states[rank].deviate = True
        yield from until(lambda: not self.states[rank].deviate, self.name)

    def kill_while_reforming(self, rank):
        yield from self.kill(rank)
        yield from pause(self.random_source.uniform(0, 0.01))
        yield from self.kill(self.random_source.randrange(len(self.ranks)))

    def interrupt(self, rank):
        state = self.states[rank]
        before = state.interrupts
        os.kill(self.ranks[rank].pid, signal.SIGUSR1)
        yield from until(lambda: state.interrupts > before, self.name)

    def fork(self, rank):
        self.states[rank].fork = True
        yield from until(lambda: not self.states[rank].fork, self.name)

    def thaw_a_replaced_rank(self, rank):
        stale, state = self.ranks[rank], self.states[rank]
        self.stop(rank)
        rounds = state.rounds
        self.states[rank] = FORK.RawValue(RankState, rounds)
        self.ranks[rank] = self.start(rank)
        try:
            # A rank that was stopped while its group re-formed holds its place until it is killed.
            end = time.monotonic() + 10 * DEADLINE
            yield from until(
                lambda: self.states[rank].rounds > rounds or time.monotonic() > end, self.name
            )
            refusals, end = state.refusals, time.monotonic() + DEADLINE
            self.resume(stale)
            yield from until(lambda: state.refusals > refusals or time.monotonic() > end, self.name)
            assert stale.exitcode is None, f"a stale rank of {self.name} gave up"
        finally:
            stale.kill()
            stale.join()

    def start_another_program(self, rank):
        arguments = self.sockets[rank], rank, len(self.ranks)
        other = FORK.Process(target=run_other_program, args=arguments, daemon=True)
        other.start()
        yield from self.kill(rank)
        yield from until(lambda: other.exitcode is not None, "another program")
        assert other.exitcode == 0

    def faults(self, counts, going_on):
        kinds = [self.kill, self.mismatch, self.stop_briefly, self.interrupt, self.fork] * 4
        kinds += [self.stop_past_the_deadline, self.kill_while_reforming, self.thaw_a_replaced_rank]
        if self.ticket is None:
            kinds += [self.start_another_program] * 4
        yield from self.progress()
        while going_on():
            fault = self.random_source.choice(kinds)
            yield from fault(self.random_source.randrange(len(self.ranks)))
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
        self.socket, self.log_blocked = str(folder / f"{number}.sock"), False
        self.start()

    def start(self):
        flags = ["--socket", self.socket, "--interface", "lo", "--chunk-size", "16KiB"]
        self.daemon = subprocess.Popen(
            ["prlimit", f"--stack={STACK_BYTES}", "gradbusd", *flags], stderr=subprocess.PIPE
        )
        fcntl.fcntl(self.daemon.stderr, fcntl.F_SETPIPE_SZ, 4096)
        self.log = self.daemon.stderr.readline()
        os.set_blocking(self.daemon.stderr.fileno(), False)

    def read_log(self):
        if not self.log_blocked:
            self.log = (self.log + (self.daemon.stderr.read() or b""))[-2000:]

    def block_the_log(self, seconds):
        self.log_blocked = True
        yield from pause(5 * seconds)
        self.log_blocked = False

    def delete_the_socket(self, _seconds):
        Path(self.socket).unlink()
        yield from until(Path(self.socket).exists, "the socket")

    def limit(self, kind, value, seconds):
        before = resource.prlimit(self.daemon.pid, kind)
        resource.prlimit(self.daemon.pid, kind, (value, before[1]))
        yield from pause(seconds)
        resource.prlimit(self.daemon.pid, kind, before)

    def limit_memory(self, seconds):
        pages = int(Path(f"/proc/{self.daemon.pid}/statm").read_text().split()[0])
        yield from self.limit(
            resource.RLIMIT_AS, pages * resource.getpagesize() + (40 << 20), seconds
        )

    def limit_descriptors(self, seconds):
        yield from self.limit(resource.RLIMIT_NOFILE, self.held()["descriptors"] + 16, seconds)

    def idle(self):
        """Whether it has no socket but the three that it listens at, and the one last deleted."""
        with contextlib.suppress(FileNotFoundError):
            files = {str(fd.readlink()) for fd in Path(f"/proc/{self.daemon.pid}/fd").iterdir()}
            return sum(name.startswith("socket:") for name in files) == 4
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
    def __init__(self, folder, seed, nodes, gpus):
        self.seed, self.gpus, self.counts = seed, gpus, collections.Counter()
        self.nodes = [Node(folder, number) for number in range(nodes)]

    def held(self):
        """By all the daemons together."""
        each = [node.held() for node in self.nodes]
        return {key: sum(held[key] for held in each) for key in each[0]}

    def suspend(self, jobs):
        """Stops every process for longer than the deadline, as a scheduler does."""
        pids = [node.daemon.pid for node in self.nodes]
        pids += [rank.pid for job in jobs for rank in job.ranks if rank not in job.stopped]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(2 * DEADLINE)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)

    def node_faults(self, jobs, going_on, may_restart):
        random_source = random.Random(self.seed)
        bystander = jobs[-1]
        yield from bystander.progress()
        while going_on():
            failures = [state.failures for state in bystander.states]
            yield from pause(random_source.uniform(0, 0.5))
            node, seconds = random_source.choice(self.nodes), random_source.uniform(0, 0.1)
            kinds = ["block_the_log", "delete_the_socket"]
            # The simulated driver takes its memory and files from the daemon's process.
            kinds += [] if self.gpus else ["limit_memory", "limit_descriptors"]
            kinds += ["suspend", "SIGSTOP", *(["SIGKILL", "SIGINT"] if may_restart() else [])]
            kind = random_source.choice(kinds)
            if kind == "suspend":
                self.suspend(jobs)
            elif kind == "SIGSTOP":
                node.daemon.send_signal(signal.SIGSTOP)
                yield from pause(seconds)
                node.daemon.send_signal(signal.SIGCONT)
            elif not kind.startswith("SIG"):
                yield from getattr(node, kind)(seconds)
            yield from bystander.progress()
            assert [s.failures for s in bystander.states] == failures, f"harmed: {kind}\n{node.log}"
            if kind in ("SIGKILL", "SIGINT"):
                node.daemon.send_signal(signal.Signals[kind])
                node.daemon.communicate(timeout=HANG_SECONDS)
                assert node.daemon.returncode == (0 if kind == "SIGINT" else -signal.SIGKILL)
                node.start()
            for job in jobs:
                yield from job.progress()
            self.counts[f"daemon: {kind}"] += 1

    def run_jobs(self, actors_for):
        """Returns how many results the ranks have checked."""
        jobs = []
        for number, size in enumerate(WORLD_SIZES):
            # Each job has another daemon for its rendezvous server.
            places = [number + rank * len(self.nodes) // size for rank in range(size)]
            sockets = [self.nodes[place % len(self.nodes)].socket for place in places]
            has_ticket = number != 0 or len(self.nodes) > 1
            ticket = gradbus.Client(sockets[0]).ticket() if has_ticket else None
            jobs.append(Job(number, ticket, sockets, self.seed))
        try:
            actors = actors_for(jobs)
            while actors := [actor for actor in actors if next(actor, "over") != "over"]:
                for node in self.nodes:
                    node.read_log()
                    assert node.daemon.poll() is None, node.log.decode()
                for job in jobs:
                    job.check_alive()
                time.sleep(0.001)
        finally:
            for job in jobs:
                job.end()
        return sum(state.results for job in jobs for state in job.states)

    def run(self, seconds, least_faults):
        # What a daemon loads and grows for its first jobs is no leak.
        self.run_jobs(lambda jobs: [job.progress() for job in jobs * 3])
        self.run_jobs(lambda _: [node.delete_the_socket(0) for node in self.nodes])
        if len(self.nodes) > 1 or self.gpus:
            # gRPC's pools fill only as streams come and go, and a GPU's with a large reduction.
            warm = collections.Counter()
            self.run_jobs(
                lambda jobs: [j.faults(warm, lambda: warm.total() < 60) for j in jobs[:-1]]
            )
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
                self.node_faults(jobs, lambda: short_of(1), may_restart=lambda: short_of(2 / 3)),
                *(job.faults(self.counts, lambda: short_of(1)) for job in jobs[:-1]),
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
    parser.add_argument("--gpus", action="store_true", help="give each rank a simulated GPU")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ.pop("GRADBUS_SIM_DIR", None)
        os.environ.update(variables_for(folder) if options.gpus else {})
        soak = Soak(Path(folder), options.seed, options.nodes, options.gpus)
        os.environ["GRADBUS_SOCKET"] = soak.nodes[0].socket
        try:
            soak.run(options.seconds, options.faults)
            assert not Path(folder, "undefined-behaviour").exists()
        finally:
            for node in soak.nodes:
                node.daemon.kill()
                node.daemon.wait()


if __name__ == "__main__":
    main()
