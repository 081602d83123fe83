"""The snapshot store, with real daemons and rank processes that are killed and frozen."""

import contextlib
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

import gradbus
from gradbus._snapshots import Buffer, Snapshots
from harness import ROOT, eventually, run
from simulated_gpu import Gpu
from snapshot_ranks import Job, Trainer, call, pattern, state_of, succeed

MIB = 2**20


@pytest.fixture
def start_job(folder):
    """Starts a job with a rank on each of these sockets, or with so many on the usual one."""
    jobs = []

    def start(sockets, ticket=None):
        if isinstance(sockets, int):
            sockets = [os.environ["GRADBUS_SOCKET"]] * sockets
        maker = gradbus.Client(sockets[0])  # It keeps the ticket's port open for the join.
        jobs.append(Job(sockets, ticket or maker.ticket()))
        assert jobs[-1].form() == [None] * len(sockets)
        return jobs[-1]

    yield start
    for job in jobs:
        for rank in job.started:
            rank.kill()


class Nodes:
    def __init__(self, start_daemon, folder):
        self._start, self._folder, self.daemons = start_daemon, folder, {}

    def sockets(self, *nodes):
        for node in sorted(set(nodes) - self.daemons.keys()):
            self.daemons[node] = self._start("--socket", f"{self._folder}/{node}.sock")
        return [f"{self._folder}/{node}.sock" for node in nodes]

    def lose(self, job, node):
        """Kills a node's daemon and ranks, and starts an empty daemon in its place."""
        socket = self.sockets(node)[0]
        kill(self.daemons.pop(node))
        job.kill(*(rank for rank, each in enumerate(job.sockets) if each == socket))
        self.sockets(node)


@pytest.fixture
def nodes(start_daemon, folder):
    return Nodes(start_daemon, folder)


def kill(daemon):
    daemon.process.kill()
    daemon.stop()


def files_of(pid):
    """Returns the size of each snapshot file that a process has open."""
    sizes = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "gradbus-snapshot" in str(link.readlink()):
                sizes.append(link.stat().st_size)
    return sizes


@pytest.fixture
def alone(daemon):
    with gradbus.Client().join(rank=0, world_size=1) as group:
        yield Snapshots(group)


def test_any_ranks_can_be_replaced_and_the_memory_ends_with_the_job(daemon, start_job):
    job = start_job(4)
    job.commit(0, 1, 2)
    for lost in [(0,), (2,), (0, 1, 3)]:
        job.kill(*lost)
        job.recover(2)
    job.commit(3, 4, 5, 6)
    job.kill(2)
    job.recover(6)
    job.commit(7, 8)
    eventually(lambda: len(files_of(daemon.process.pid)) == 2 * 4)
    assert all(len(files_of(rank.process.pid)) == 2 * 4 for rank in job.ranks)
    job.kill(0, 1, 2, 3)
    eventually(lambda: not files_of(daemon.process.pid))


def test_a_killed_daemon_and_then_a_killed_rank_lose_nothing(daemon, start_daemon, start_job):
    job = start_job(3)
    job.commit(1)
    for step in (1, 2):
        kill(daemon)
        job.kill(step)
        daemon = start_daemon()
        job.recover(step)
        job.commit(step + 1)


def train(trainer, first, progress):
    for step in range(first, 10**6):
        trainer.commit(step, wait=False)
        Path(progress, str(trainer.group.rank)).mkdir(exist_ok=True)
        Path(progress, str(trainer.group.rank), str(step)).touch()


@pytest.mark.parametrize("placement", [(0, 0, 0), (0, 1, 1)])
def test_a_kill_at_any_moment_costs_at_most_one_commit(nodes, start_job, tmp_path, placement):
    job, step, chance = start_job(nodes.sockets(*placement)), 0, random.Random(1)
    for attempt in range(8):
        progress = tmp_path / str(attempt)
        progress.mkdir()
        for rank in job.ranks:
            rank.begin(train, step + 1, progress)
        eventually((progress / "0" / str(step + chance.randint(2, 5))).exists)
        job.kill(chance.randrange(3))
        for rank in filter(None, job.ranks):
            assert isinstance(rank.result(), gradbus.GradbusError)
        returned = max(int(path.name) for path in progress.glob("*/*"))
        step = job.recover(returned - 1, returned, returned + 1)


def commit_large(trainer, step, fill=None, own=0):
    weights = np.full(12 * MIB, step if fill is None else fill, "uint8")
    buffers = [Buffer("weights", weights, True, True), Buffer("own", bytes(own))]
    trainer.snapshots.commit(step, buffers)
    trainer.snapshots.wait()


def read_large(trainer):
    return set(trainer.snapshots.read("weights"))


def test_a_step_that_one_rank_cannot_store_is_discarded_on_all(start_daemon, start_job):
    start_daemon("--max-mapped-bytes", str(256 * MIB))
    job = start_job(2)
    succeed(job.ranks, commit_large, 1)
    job.ranks[0].begin(commit_large, 2)
    job.ranks[1].begin(commit_large, 2, own=300 * MIB)
    aborted, refused = (rank.result() for rank in job.ranks)
    assert isinstance(refused, gradbus.ResourceExhaustedError)
    assert isinstance(aborted, gradbus.AbortedError)
    assert all("--max-mapped-bytes" in str(error) for error in (aborted, refused))
    assert job.form() == [1, 1]
    assert call(job.ranks, read_large) == [{1}, {1}]
    succeed(job.ranks, commit_large, 2, fill=7)
    job.kill(0)
    assert job.form() == [2, 2]
    assert call(job.ranks, read_large) == [{7}, {7}]


def test_replicas_are_stored_once_on_a_node_and_not_mirrored(nodes, start_job):
    job = start_job(nodes.sockets(0, 0, 0, 1))
    succeed(job.ranks, commit_large, 1)
    shared, single = (files_of(daemon.process.pid) for daemon in nodes.daemons.values())
    assert [size // MIB for size in sorted(shared)] == [0, 4, 4, 4]
    assert 12 * MIB <= sum(single) < 15 * MIB
    nodes.lose(job, 1)
    assert job.form() == [1] * 4
    assert call(job.ranks, read_large) == [{1}] * 4


def commit_own(trainer, steps, arrays):
    rank = trainer.group.rank
    trainer.snapshots.commit(steps[rank], [Buffer("w", arrays[rank], replicated=True)])


def test_ranks_that_disagree_are_refused_and_keep_their_snapshot(daemon, start_job):
    job, weights = start_job(2), pattern("w", 0, MIB)
    job.commit(1)
    for steps, other, text in [
        ((2, 3), weights, "rank 0 commits step 2, but rank 1 commits step 3"),
        ((2, 2), weights ^ 1, '"w" is marked as replicated, but its bytes differ between ranks 0'),
        ((2, 2), weights[:5], f"it has {MIB} bytes on rank 0 and 5 on rank 1"),
    ]:
        for error in call(job.ranks, commit_own, steps, (weights, other)):
            assert isinstance(error, gradbus.MismatchError)
            assert text in str(error)
    job.recover(1)


def overwrite_own_mappings(_trainer):
    """Does the worst that a replaced rank could, by writing all its snapshot files."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    writable = [line.split()[0] for line in maps if "gradbus-snapshot" in line and " rw-s " in line]
    for begin, end in ([int(each, 16) for each in line.split("-")] for line in writable):
        np.frombuffer(gradbus._C.Memory(begin, end - begin), "uint8").fill(0xEE)
    return len(writable)


def test_a_replaced_rank_that_thaws_cannot_harm_its_successor(daemon, start_daemon, start_job):
    job = start_job(2)
    job.commit(1, 2)
    stale, job.ranks[1] = job.ranks[1], None
    stale.signal(signal.SIGSTOP)
    kill(daemon)
    start_daemon()
    job.recover(2)
    job.commit(3, 4)
    stale.signal(signal.SIGCONT)
    assert isinstance(stale.begin(Trainer.commit, 3).result(), gradbus.DaemonLostError)
    assert stale.begin(overwrite_own_mappings).result() == 2
    job.kill(1)
    job.recover(4)


def abort_and_linger(trainer):
    trainer.group.abort("the job is over")


def test_a_job_sees_no_snapshot_of_another(daemon, start_job):
    old = start_job(2)
    old.commit(1, 2)
    start_job(2).commit(5)
    old.recover(2)
    # The daemon still has the old job's files when a new one starts with the very same ticket.
    old.kill(0)
    succeed(old.ranks[1:], abort_and_linger)
    new = start_job(2, old.ticket)
    new.commit(0)
    new.kill(1)
    new.recover(0)


def test_after_a_shrink_each_rank_gets_its_former_buffers(daemon, start_job):
    job = start_job(4)
    job.commit(1, 2, 3)
    job.kill(1)
    assert job.form(shrink=True) == [3] * 3
    job.kill(1)
    assert job.form() == [3] * 3
    for rank, former in zip(job.ranks, (0, 2, 3), strict=True):
        succeed([rank], Trainer.check, 3, former)
    job.commit(4)
    job.kill(2)
    job.recover(4)


def test_nodes_can_be_lost_one_after_another(nodes, start_job):
    job = start_job(nodes.sockets(0, 1, 1, 2))
    job.commit(1, 2, 3)
    # With no commit in between, only the copies that the last recovery has made can help.
    for node in (1, 2, 1):
        nodes.lose(job, node)
        job.recover(3)
    job.commit(4, 5)
    nodes.lose(job, 2)
    job.sockets[3] = job.sockets[0]  # The replacement starts on another node.
    job.recover(5)
    job.commit(6)
    nodes.lose(job, 1)
    assert job.form(shrink=True) == [6, 6]
    succeed(job.ranks[1:], Trainer.check, 6, 3)


def test_losing_a_node_and_its_mirror_is_an_error(nodes, start_job):
    job = start_job(nodes.sockets(0, 1, 2))
    job.commit(1)
    nodes.lose(job, 1)
    nodes.lose(job, 2)
    for error in job.form():
        assert isinstance(error, gradbus.MismatchError)
        assert "cannot be restored for rank 1, since every node that held a copy" in str(error)


def test_ctrl_c_ends_a_commit_that_waits(daemon, start_job):
    job = start_job(2)
    job.commit(1)
    job.ranks[0].begin(Trainer.commit, 2)
    eventually(lambda: "rank 1" in run("gradbus", "why").stdout.partition("wait")[2])
    job.ranks[0].signal(signal.SIGINT)
    assert isinstance(job.ranks[0].result(), KeyboardInterrupt)
    job.recover(1)


def test_buffers_may_change_once_they_are_copied(alone):
    assert alone.agree() is None
    now, later = np.ones(8 * MIB, "uint8"), np.ones(8 * MIB, "uint8")
    dropped = Buffer("dropped", np.ones(8 * MIB, "uint8"), background=True)
    alone.commit(0, [Buffer("later", later, background=True), Buffer("now", now), dropped])
    del dropped
    now[::-4096] = 0
    alone.wait_for_copies()
    later[::-4096] = 0
    assert alone.agree() == 0
    assert all(alone.read(name) == b"\1" * 8 * MIB for name in ("now", "later", "dropped"))


def test_discarding_frees_the_snapshots(daemon, alone):
    alone.agree()
    alone.commit(9, state_of(0, 9))
    alone.close(discard=True)
    eventually(lambda: not files_of(daemon.process.pid))
    assert alone.agree() is None
    alone.commit(0, [])
    assert alone.agree() == 0


def test_a_forked_child_keeps_no_snapshot(alone):
    alone.agree()
    alone.commit(0, state_of(0, 0))
    alone.wait()
    if (child := os.fork()) == 0:
        mapped = "gradbus-snapshot" in Path("/proc/self/maps").read_text()
        os._exit(mapped + len(files_of(os.getpid())))
    assert os.waitpid(child, 0)[1] == 0


def test_bad_calls_are_refused_and_change_nothing(alone):
    def refused(text, function, *arguments):
        with pytest.raises(gradbus.InvalidArgumentError, match=text):
            function(*arguments)

    refused("have them agree first", alone.commit, 0, [])
    alone.agree()
    refused('no step to restore buffer "a" from', alone.read, "a")
    alone.commit(5, [Buffer("a", b"abc"), Buffer("b\n", b"")])
    refused("cannot commit step 5 after step 5", alone.commit, 5, [])
    refused("cannot commit step -1", alone.commit, -1, [])
    refused('two buffers are named "a"', alone.commit, 6, [Buffer("a", b"1"), Buffer("a", b"2")])
    refused("'a' is no contiguous array", alone.commit, 6, [Buffer("a", np.ones(4)[::2])])
    refused("has no valid name", alone.commit, 6, [Buffer("a\0b", b"")])
    assert alone.agree() == 5
    first = bytearray(3)
    refused(
        r'"b\\n" has 1 bytes, but had 0',
        alone.restore,
        [Buffer("a", first), Buffer("b\n", bytearray(1))],
    )
    refused('rank 0 has committed no buffer "c" in step 5', alone.read, "c")
    refused("'a' is read-only", alone.restore, [Buffer("a", b"xyz")])
    assert first == bytes(3)
    assert (alone.read("a"), alone.read("b\n")) == (b"abc", b"")


def gpu_state(rank):
    return np.arange(50_000, dtype="float32"), np.full(1000, rank, "float32")


def commit_from_gpu(trainer):
    gpu, (weights, own) = Gpu(), gpu_state(trainer.group.rank)
    shared, private = gpu.array(weights, "plain"), gpu.array(own * 0 - 1, "pooled")
    # The commit must wait for this copy, on a stream that it knows nothing of.
    gpu.copy(private.address, gpu.array(own, "plain").address, own.nbytes, gpu.new_stream())
    trainer.snapshots.commit(1, [Buffer("w", shared, True, True), Buffer("own", private)])
    trainer.snapshots.wait()


def restore_to_gpu(trainer):
    gpu, expected = Gpu(), gpu_state(trainer.group.rank)
    arrays = [gpu.array(each * 0 - 1, "plain") for each in expected]
    trainer.snapshots.restore([Buffer("w", arrays[0]), Buffer("own", arrays[1])])
    assert all(map(np.array_equal, (array.numpy() for array in arrays), expected))


def test_buffers_on_a_simulated_gpu(gpu_daemon, start_job):
    job = start_job(2)
    succeed(job.ranks, commit_from_gpu)
    job.kill(0)
    assert job.form() == [1, 1]
    succeed(job.ranks, restore_to_gpu)


RESUMING = """
import gradbus
from gradbus._snapshots import Buffer, Snapshots
snapshots = Snapshots(gradbus.world())
if (step := snapshots.agree()) is None:
    snapshots.commit(7, [Buffer("own", b"of %d" % rank)])
    snapshots.wait()
    say("committed")
    signal.sigwait([signal.SIGUSR1])
    os._exit(75)
say("resumed", rank, step, snapshots.read("own").decode())
"""


@pytest.mark.parametrize("loses_daemon", [False, True])
def test_the_launcher_keeps_the_snapshots_while_all_ranks_restart(
    daemon, start_daemon, launch_job, loses_daemon
):
    script = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])" + RESUMING
    job = launch_job(script, "-n", "2", "--max-restarts=2")
    job.await_lines(2)
    (launcher,) = job.launchers
    eventually(lambda: len(files_of(launcher.pid)) == 2)
    if loses_daemon:
        kill(daemon)
        daemon = start_daemon()
    launcher.send_signal(signal.SIGUSR1)
    assert job.finish()[2:] == ["resumed 0 7 of 0", "resumed 1 7 of 1"]
    eventually(lambda: not files_of(daemon.process.pid))


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs the system's C compiler")
def test_the_c_example_ends_as_if_no_rank_had_been_killed(folder, launch_job):
    program, flags = folder / "example", ["-std=gnu99", "-Wall", "-Wextra", "-Werror"]
    build = run("cc", *flags, ROOT / "examples/snapshots.c", "-lgradbus", "-o", program)
    assert build.returncode == 0, build.stderr
    job = launch_job("", "-n", "3", "--max-restarts=1", command=[program, "3000"])
    victim = eventually(
        # Its second file shows that the first commit is whole.
        lambda: next((p for p in children_of(job.launchers[0].pid) if len(files_of(p)) > 3), None)
    )
    os.kill(victim, signal.SIGKILL)
    undisturbed = run("gradbus", "run", "-n", "3", program, "3000").stdout
    assert undisturbed.startswith("final loss")
    assert job.finish() == undisturbed.splitlines()
    assert job.errors.count("goes on after step") == 3
