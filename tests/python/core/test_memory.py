"""The promises about memory hold after restarts and forks, and for strided arrays."""

import ctypes
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import gradbus
from gradbus import _C
from gradbus._overlap import FootprintIndex
from gradbus._views import view_of
from harness import eventually, join_here, run, run_processes


def random_view(random, memory):
    itemsize = random.choice([1, 2, 4, 8])
    shape = random.integers(1, 5, random.integers(1, 4))
    strides = random.integers(-12, 13, len(shape)) * random.choice([1, itemsize, 8])
    first = memory[1000 + random.integers(100) :][:itemsize].view(f"u{itemsize}")
    return as_strided(first, shape, strides)


def addresses(view):
    offsets = np.tensordot(view.strides, np.indices(view.shape), 1).ravel()
    return (view.ctypes.data + offsets[:, None] + np.arange(view.itemsize)).ravel().tolist()


def test_overlaps_are_found_exactly():
    random, memory = np.random.default_rng(0), np.zeros(2500, "u1")
    for _ in range(300):
        index, covered = FootprintIndex(), []
        for number in range(6):
            view = random_view(random, memory)
            footprint, own = view_of(view).footprint(), addresses(view)
            assert footprint.overlaps_itself() == (len(set(own)) < len(own))
            sharing = [n for n, other in enumerate(covered) if other.intersection(own)]
            assert index.find(footprint) == max(sharing, default=None)
            index.add(footprint, number)
            covered.append(set(own))


def test_strided_outputs_may_interleave_but_not_overlap(daemon):
    (group,) = join_here(1)
    memory, inputs = np.zeros(8), [np.full(4, 1.0), np.full(4, 2.0)]
    for out in (
        [memory[::2], memory[:4]],
        [memory[::2], memory[6::-2]],
        [memory[:4], as_strided(memory[4:], (2, 2), (8, 8))],
        [memory[:4], as_strided(memory[4:], (4,), (0,))],
    ):
        with pytest.raises(gradbus.InvalidArgumentError, match="overlap"):
            group.all_reduce(inputs, out)
    group.all_reduce(inputs, [memory[::2], memory[1::2]]).wait()
    assert memory.tolist() == [1, 2] * 4


@pytest.mark.parametrize(
    "make",
    [
        lambda count: [np.ones((4, 4)).T for _ in range(count)],
        lambda count: list(np.ones((4, count)).T),
        lambda count: [
            np.ones((4, n + 2))[:, :: n % 2 + 1][:: -(n % 2) or 1] for n in range(count)
        ],
    ],
    ids=["transposed", "columns", "mixed"],
)
def test_submitting_strided_arrays_is_linear(daemon, make):
    def calls_to_submit(count):
        (early, late), arrays, calls = join_here(), make(count), []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            fences = [early.all_reduce(array) for array in arrays]
        finally:
            sys.setprofile(None)
        for array in arrays:
            late.all_reduce(np.ones(array.shape))
        fences[-1].wait()
        assert all((array == 2).all() for array in arrays)
        late.leave()
        return len(calls)

    assert calls_to_submit(500) < 20 * calls_to_submit(50)


def test_memory_that_a_restarted_daemon_lacks_may_be_freed_in_flight(start_daemon):
    first, client = start_daemon(), gradbus.Client()
    # The last keeps no descriptor.
    addresses = [_C.allocate(client._handle, 4000, False) for _ in range(513)]
    freed = np.ctypeslib.as_array((ctypes.c_float * 1000).from_address(addresses[-1]))
    freed[:] = 1
    first.process.kill()
    first.stop()
    start_daemon()
    assert _C.reconnect(client._handle)
    ticket = client.ticket()
    handles = [client._begin_join(ticket, rank, 2, "world")[0] for rank in range(2)]
    early, late = (gradbus.Group(handle, "world") for handle in handles)
    fence = early.all_reduce(freed)
    assert _C.free(client._handle, addresses[-1])
    fresh, other = client.empty(1000), np.ones(1000, "f")
    late.all_reduce(other).wait()
    fence.wait()
    assert (other == 2).all()
    assert not fresh.any()


@pytest.mark.parametrize("rejoins", [False, True])
def test_a_frozen_daemon_that_resumes_writes_nothing_after_the_error(start_daemon, folder, rejoins):
    old = start_daemon("--threads", "1")
    client = gradbus.Client(timeout=2)
    group, data = client.join(client.ticket(), 0, 1, timeout=2), client.empty(50_000_000)
    while True:  # Until the daemon is stopped in the middle of the operation.
        data[:] = 1
        fence = group.all_reduce(data, scale=2.0)
        while data[0] == 1:
            pass
        old.process.send_signal(signal.SIGSTOP)
        os.waitpid(old.process.pid, os.WUNTRACED)
        if data[-1] == 1:
            break
        old.process.send_signal(signal.SIGCONT)
        fence.wait()
    if rejoins:
        eventually(lambda: not client.connected)
        for path in folder.glob("gradbusd.sock*"):
            path.unlink()
        start_daemon()
        group.rejoin()
    else:
        with pytest.raises(gradbus.DaemonLostError):
            fence.wait()
    assert (data[0], data[-1]) == (2, 1)
    data[:] = 7
    old.process.send_signal(signal.SIGCONT)
    eventually(lambda: "gradbus-buffer" not in Path(f"/proc/{old.process.pid}/maps").read_text())
    assert (data == 7).all()
    if rejoins:
        group.all_reduce(data, scale=2.0).wait()
        assert (data == 14).all()


def test_a_forked_child_has_its_own_copy_of_small_allocations(daemon):
    (group,), data = join_here(1), gradbus.connect().empty(1000)
    data[:] = 1
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reader, 1)
        seen = int(data[-1])
        data[:] = -1
        os._exit(seen)
    group.all_reduce(data, scale=5.0).wait()
    os.write(writer, b"x")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert (data == 5).all()
    os.close(reader)
    os.close(writer)


def test_a_forked_child_holds_none_of_a_large_allocation(daemon):
    _data = gradbus.connect().empty(32 << 20, "uint8")

    def holds_shared_memory(_):
        files = [str(path.resolve()) for path in Path("/proc/self/fd").iterdir()]
        return "gradbus-buffer" in Path("/proc/self/maps").read_text() + "".join(files)

    assert run_processes(1, holds_shared_memory) == [False]


def test_a_forked_child_that_touches_a_large_allocation_gets_an_error(daemon):
    script = """
import gradbus, os, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
data = gradbus.connect().allocate(32 << 20)
if (child := os.fork()) == 0:
    data[5] = 1
    os._exit(0)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), data[5])
"""
    outcome = run(sys.executable, "-c", script)
    assert outcome.stdout == f"{-signal.SIGSEGV} 0\n"
    assert "has touched its parent's gradbus memory" in outcome.stderr


def test_a_forked_child_does_not_wait_for_a_lock_of_its_parents(daemon):
    (group,) = join_here(1)
    held, release = threading.Event(), threading.Event()

    def hold():
        with group._handle._lock:
            held.set()
            release.wait()

    def use(_):
        signal.alarm(60)
        with pytest.raises(gradbus.InvalidArgumentError, match="forked"):
            group.barrier()
        with pytest.raises(gradbus.InvalidArgumentError, match="forked"):
            group.all_reduce(np.ones(4)[::2])
        group.leave()

    thread = threading.Thread(target=hold)
    thread.start()
    held.wait()
    try:
        run_processes(1, use)
    finally:
        release.set()
        thread.join()


def test_a_quota_refuses_an_allocation_before_it_takes_memory(start_daemon):
    daemon = start_daemon("--max-mapped-bytes", "64MiB")
    client, errors = gradbus.connect(), []

    def allocate():
        with pytest.raises(gradbus.ResourceExhaustedError, match="max-mapped-bytes") as caught:
            client.allocate(size)
        errors.append(caught.value)

    def has_asked():
        # The thread can sleep only in its wait for the daemon's answer.
        state = Path(f"/proc/self/task/{thread.native_id}/stat").read_text().rpartition(")")[2]
        return state.split()[0] == "S" and new_files()

    def new_files():
        paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
        return [found for found in map(Path.stat, paths) if found.st_size == size]

    size = (128 << 20) + 1
    daemon.process.send_signal(signal.SIGSTOP)
    thread = threading.Thread(target=allocate)
    thread.start()
    try:
        assert [found.st_blocks for found in eventually(has_asked)] == [0]
    finally:
        daemon.process.send_signal(signal.SIGCONT)
        thread.join()
    assert errors
