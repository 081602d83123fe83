"""One rank of the soak. It checks every answer that it gets, and exits at the first wrong one."""

import contextlib
import ctypes
import random
from dataclasses import dataclass

import numpy as np

import gradbus

UNWRITTEN = -1
DEADLINE = 0.2
EXPECTED = (
    gradbus.RankLostError,
    gradbus.DeadlineExceededError,
    gradbus.MismatchError,
    gradbus.DaemonLostError,
    gradbus.DaemonUnavailableError,
    gradbus.AbortedError,  # A rank that is ahead has begun to rejoin.
)


class Board(ctypes.Structure):
    """Shared with the driver."""

    _fields_ = (
        ("rounds", ctypes.c_uint64),
        ("results", ctypes.c_uint64),
        ("failures", ctypes.c_uint64),
        ("joining", ctypes.c_bool),
        ("deviate", ctypes.c_bool),
    )


@dataclass
class Operation:
    title: str
    output: np.ndarray
    expected: np.ndarray | None  # None if it must fail.
    fence: gradbus.Fence


def submit(client, group, dice, *, deviate):
    """All ranks have the same dice. The data differs with the rank and the generation."""
    count, offset = int(10 ** dice.uniform(0, 4.7)), dice.randrange(1000)
    kind = dice.choice(["all_reduce", "reduce_scatter", "all_gather"])
    shared = dice.getrandbits(8) >> group.rank & 1
    base = np.arange(offset, offset + count, dtype="float32")
    chunk, ranks = group.chunk(count), group.world_size

    def filled(values):
        array = client.empty(len(values)) if shared else np.empty_like(values)
        array[:] = values
        return array

    if kind == "all_gather":
        source, expected = filled(base[chunk]), base
    else:
        source, total = filled(base * (group.rank + 1)), base * (ranks * (ranks + 1) // 2)
        expected = total if kind == "all_reduce" else total[chunk]
    output = filled(np.full_like(expected, UNWRITTEN))
    place = f"rank {group.rank} of {ranks}, generation {group.generation}, shared: {shared}"
    if deviate:
        fence = group.broadcast(output, timeout=DEADLINE)
        return Operation(f"a mismatch ({place})", output, None, fence)
    fence = getattr(group, kind)(source, output, timeout=DEADLINE)
    return Operation(f"{kind} of {count} ({place})", output, expected, fence)


def check(operation, board):
    operation.fence.wait()
    assert operation.expected is not None, f"{operation.title} was a success"
    np.testing.assert_array_equal(operation.output, operation.expected, operation.title)
    board.results += 1


def check_touched(operation, error):
    assert gradbus.Touched.OUTPUTS in error.touched or (operation.output == UNWRITTEN).all(), error


def persist(attempt):
    while True:
        with contextlib.suppress(*EXPECTED):
            return attempt()


def run_generation(client, group, name, board, earlier):
    """Returns the operations of the round that failed."""
    dice, operations = random.Random(f"{name} {group.generation}"), []
    with contextlib.suppress(*EXPECTED):
        while True:
            operations = []
            for _ in range(dice.randint(1, 3)):
                if deviate := board.deviate:
                    board.deviate = False
                operations.append(submit(client, group, dice, deviate=deviate))
            for operation in operations:
                check(operation, board)
            assert all((each.output == UNWRITTEN).all() for each in earlier), "a late write"
            board.rounds += 1
    return operations


def run_rank(name, socket, ticket, rank, world_size, board):
    board.joining = True
    client = persist(lambda: gradbus.Client(socket))
    group = persist(lambda: client.join(ticket, rank, world_size, job_name=name))
    failed = []
    while True:
        board.joining = False
        failed = run_generation(client, group, name, board, failed)
        board.failures += 1
        board.joining = True
        persist(group.rejoin)
        for operation in failed:
            try:
                check(operation, board)
            except EXPECTED as error:
                check_touched(operation, error)
            operation.output[:] = UNWRITTEN
