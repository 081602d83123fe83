"""One rank of the soak. It checks every answer that it gets, and exits at the first wrong one."""

import contextlib
import ctypes
import functools
import os
import random
import signal
from dataclasses import dataclass

import numpy as np

import gradbus
import soak_gpu

UNWRITTEN = -1
DEADLINE = 0.2
BYSTANDER_DEADLINE = 30
EXPECTED = (
    gradbus.RankLostError,
    gradbus.DeadlineExceededError,
    gradbus.MismatchError,
    gradbus.DaemonLostError,
    gradbus.DaemonUnavailableError,
    gradbus.ResourceExhaustedError,
    gradbus.AbortedError,  # A rank that is ahead has begun to rejoin.
)


class RankState(ctypes.Structure):
    """Shared with the driver."""

    _fields_ = (
        ("rounds", ctypes.c_uint64),
        ("results", ctypes.c_uint64),
        ("failures", ctypes.c_uint64),
        ("joining", ctypes.c_bool),
        ("refusals", ctypes.c_uint64),
        ("last_refusal", ctypes.c_char * 512),
        ("interrupts", ctypes.c_uint64),
        ("deviate", ctypes.c_bool),
        ("fork", ctypes.c_bool),
        ("waiting", ctypes.c_bool),
        ("bystander", ctypes.c_bool),
    )


@dataclass
class Operation:
    title: str
    output: np.ndarray
    expected: np.ndarray | None  # None if it must fail.
    fence: gradbus.Fence


def filled_on_host(client, values, shared, stride):
    size = stride * len(values)
    array = (client.empty(size) if shared else np.empty(size, "float32"))[::stride]
    array[:] = values
    return array


def is_unwritten(array):
    return np.all(np.asarray(array) == UNWRITTEN)


def submit(allocate, group, random_source, state, *, deviate):
    """All ranks draw the same numbers. The data differs with the rank and the generation."""
    count, offset = int(10 ** random_source.uniform(0, 4.7)), random_source.randrange(1000)
    kind = random_source.choice(["all_reduce", "reduce_scatter", "all_gather"])
    # A bystander asks the daemon for no more memory, which might be refused under a low limit.
    shared = random_source.getrandbits(8) >> group.rank & 1 and not state.bystander
    stride = 1 + (random_source.getrandbits(8) >> group.rank & 3 == 0)
    deadline = BYSTANDER_DEADLINE if state.bystander else DEADLINE
    base = np.arange(offset, offset + count, dtype="float32")
    chunk, ranks = group.chunk(count), group.world_size

    def filled(values):
        return allocate(values, shared, stride)

    if kind == "all_gather":
        source, expected = filled(base[chunk]), base
    else:
        source, total = filled(base * (group.rank + 1)), base * (ranks * (ranks + 1) // 2)
        expected = total if kind == "all_reduce" else total[chunk]
    output = filled(np.full_like(expected, UNWRITTEN))
    place = f"rank {group.rank} of {ranks}, generation {group.generation}, shared: {shared}"
    if deviate:
        fence = group.broadcast(output, timeout=deadline)
        return Operation(f"a mismatch ({place})", output, None, fence)
    fence = getattr(group, kind)(source, output, timeout=deadline)
    return Operation(f"{kind} of {count} ({place})", output, expected, fence)


def wait_through_interrupts(fence, state):
    while True:
        try:
            try:
                state.waiting = True
                return fence.wait()
            finally:
                state.waiting = False
        except KeyboardInterrupt:
            pass


def overwrite_in_a_child(operations):
    """The child must get memory of its own, or an error."""
    if (child := os.fork()) == 0:
        try:
            for operation in operations:
                if isinstance(operation.output, np.ndarray):
                    operation.output[:] = -7
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def check(operation, state):
    wait_through_interrupts(operation.fence, state)
    assert operation.expected is not None, f"{operation.title} was a success"
    np.testing.assert_array_equal(np.asarray(operation.output), operation.expected, operation.title)
    state.results += 1


def check_touched(operation, error):
    assert gradbus.Touched.OUTPUTS in error.touched or is_unwritten(operation.output), error


def persist(attempt, state):
    while True:
        try:
            return attempt()
        except EXPECTED as error:
            state.refusals += 1
            state.last_refusal = str(error).encode()[:511]


def rejoin(group):
    """Returns False if another process has taken this rank's place, so that it must start anew."""
    try:
        group.rejoin()
    except gradbus.RankLostError as error:
        if "end this process" not in str(error):
            raise
        return False
    return True


def run_generation(allocate, group, name, state, earlier):
    """Returns the operations of the round that failed."""
    random_source, operations = random.Random(f"{name} {group.generation}"), []
    with contextlib.suppress(*EXPECTED):
        while True:
            operations = []
            for _ in range(random_source.randint(1, 3)):
                if deviate := state.deviate:
                    state.deviate = False
                operations.append(submit(allocate, group, random_source, state, deviate=deviate))
            if state.fork:
                overwrite_in_a_child(operations)
                state.fork = False
            for operation in operations:
                check(operation, state)
            assert all(is_unwritten(each.output) for each in earlier), "a late write"
            state.rounds += 1
    return operations


def use_launcher_variables(rank, world_size):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT="29500"
    )


def run_other_program(socket, rank, world_size):
    """Tries to join the job that has no ticket, with the same variables. It must never get in."""
    use_launcher_variables(rank, world_size)
    with contextlib.suppress(*EXPECTED):
        gradbus.Client(socket).join(job_name="another program", timeout=DEADLINE)
        raise AssertionError("another program has joined the job")


def run_rank(name, socket, ticket, rank, world_size, state):
    def interrupt(*_):
        state.interrupts += 1
        if state.waiting:
            state.waiting = False
            raise KeyboardInterrupt

    state.waiting, state.joining = False, True
    signal.signal(signal.SIGUSR1, interrupt)
    if ticket is None:
        use_launcher_variables(rank, world_size)
    client = persist(lambda: gradbus.Client(socket), state)
    join = functools.partial(client.join, ticket, rank, world_size, job_name=name)
    group = persist(join, state)
    allocate = functools.partial(filled_on_host, client)
    if "GRADBUS_SIM_DIR" in os.environ:
        allocate = soak_gpu.allocator(client, rank)
    failed = []
    while True:
        state.joining = False
        failed = run_generation(allocate, group, name, state, failed)
        state.failures += 1
        state.joining = True
        if not persist(functools.partial(rejoin, group), state):
            state.refusals += 1
            group.leave(wait=False)
            group, failed = persist(join, state), []
        for operation in failed:
            try:
                check(operation, state)
            except EXPECTED as error:
                check_touched(operation, error)
            operation.output[:] = UNWRITTEN
