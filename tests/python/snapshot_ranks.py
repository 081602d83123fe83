"""Rank processes that commit and restore snapshots when the test tells them to."""

import multiprocessing
import os
import signal
import zlib

import numpy as np

import gradbus
from gradbus._snapshots import Buffer, Snapshots

WEIGHTS = 300_001  # Bytes, which several ranks share unevenly.


def pattern(name, step, size):
    random = np.random.default_rng([zlib.crc32(name.encode()), step])
    return random.integers(256, size=size, dtype="uint8")


def state_of(rank, step):
    """Every kind of buffer. Their sizes and their number change from step to step."""
    shard = f"shard {rank % 2}"
    return [
        Buffer("weights", pattern("weights", step, WEIGHTS), replicated=True, background=True),
        Buffer(shard, pattern(shard, step, 200_000), replicated=True),
        Buffer("own", pattern(f"own {rank}", step, 90_000 * (1 + step % 3)), background=True),
        Buffer("empty", np.empty(0, "uint8")),
        *(Buffer(f"small {i}", pattern(f"{i} {rank}", step, 3 + i)) for i in range(step % 4)),
    ]


class Trainer:
    """What a rank's process can do."""

    def join(self, socket, *arguments):
        self.group = gradbus.Client(socket).join(*arguments, timeout=60)
        self.snapshots = Snapshots(self.group)
        return self.snapshots.agree()

    def rejoin(self, shrink=False):
        self.group.rejoin(shrink=shrink)
        return self.snapshots.agree()

    def commit(self, *steps, wait=True):
        for step in steps:
            self.snapshots.commit(step, state_of(self.group.rank, step))
        if wait:
            self.snapshots.wait()

    def check(self, step, rank=None):
        expected = state_of(self.group.rank if rank is None else rank, step)
        restored = [Buffer(buffer.name, np.zeros_like(buffer.array)) for buffer in expected]
        self.snapshots.restore(restored)
        for got, want in zip(restored, expected, strict=True):
            assert np.array_equal(got.array, want.array), got.name


class Rank:
    """A process that calls functions on its Trainer."""

    def __init__(self):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=self._serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, function, *arguments, **options):
        self._pipe.send((function, arguments, options))
        return self

    def result(self):
        """Returns what the function has returned or raised."""
        return self._pipe.recv()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()

    @staticmethod
    def _serve(pipe):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        trainer = Trainer()
        while True:
            function, arguments, options = pipe.recv()
            try:
                pipe.send(function(trainer, *arguments, **options))
            except BaseException as error:
                pipe.send(error)


def call(ranks, function, *arguments, **options):
    begun = [rank.begin(function, *arguments, **options) for rank in ranks]
    return [rank.result() for rank in begun]


def succeed(ranks, function, *arguments, **options):
    assert call(ranks, function, *arguments, **options) == [None] * len(ranks)


class Job:
    """Ranks on the daemons of `sockets`, one each."""

    def __init__(self, sockets, ticket):
        self.sockets, self.ticket = list(sockets), ticket
        self.ranks = [None] * len(self.sockets)
        self.started = []

    def form(self, shrink=False):
        """Replaces or drops the ranks that are None, and returns what each rank agrees on."""
        if shrink:
            self.sockets = [s for s, rank in zip(self.sockets, self.ranks, strict=True) if rank]
            self.ranks = list(filter(None, self.ranks))
        for number, rank in enumerate(self.ranks):
            if rank:
                rank.begin(Trainer.rejoin, shrink)
                continue
            rank = self.ranks[number] = Rank()
            self.started.append(rank)
            rank.begin(Trainer.join, self.sockets[number], self.ticket, number, len(self.ranks))
        return [rank.result() for rank in self.ranks]

    def kill(self, *numbers):
        for number in numbers:
            self.ranks[number].kill()
            self.ranks[number] = None

    def commit(self, *steps, **options):
        succeed(self.ranks, Trainer.commit, *steps, **options)

    def recover(self, *steps):
        """Checks that all ranks get back the same one of these steps, and returns it."""
        agreed = self.form()
        assert agreed[0] in steps, agreed
        assert agreed == [agreed[0]] * len(self.ranks)
        succeed(self.ranks, Trainer.check, agreed[0])
        return agreed[0]
