"""Quotas, shares, and machines that are short of something."""

import contextlib
import os
import resource
import sys
from pathlib import Path

import numpy as np
import pytest

import gradbus
from harness import eventually, operations_beside, run, run_processes, status

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def alone(client, **options):
    return client.join(client.ticket(), 0, 1, **options)


@pytest.mark.parametrize(
    ("flag", "quota", "take", "allowed"),
    [
        ("--max-clients", "4", lambda _: gradbus.Client(), 3),
        ("--max-descriptors", "10", lambda _: gradbus.Client(), 2),
        ("--max-groups", "3", alone, 3),
        ("--max-buffers", "5", lambda client: client.allocate(1), 5),
        ("--max-mapped-bytes", "64 mib", lambda client: client.allocate(16 << 20), 4),
    ],
)
def test_a_quota_refuses_by_name_until_something_is_given_back(
    start_daemon, flag, quota, take, allowed
):
    start_daemon(flag, quota)
    client = gradbus.Client()
    held = [take(client) for _ in range(allowed)]
    with pytest.raises(
        gradbus.ResourceExhaustedError, match=f"user {os.geteuid()} may have .* {flag}"
    ):
        take(client)
    held.pop()

    def succeeds():
        with contextlib.suppress(gradbus.ResourceExhaustedError):
            return take(client) is not None

    eventually(succeeds)


def test_too_many_queued_tensors_fail_only_their_group(start_daemon):
    start_daemon("--max-queued-tensors", "10")
    modest, greedy = alone(gradbus.Client()), alone(gradbus.Client())
    with pytest.raises(gradbus.ResourceExhaustedError, match="--max-queued-tensors"):
        greedy.all_reduce(list(np.ones((11, 1)))).wait()
    assert modest.all_reduce(list(np.ones((10, 1)))).result().sum_of_squares == 10


@needs_root
def test_one_users_quota_and_launcher_job_are_not_anothers(start_daemon, folder, monkeypatch):
    folder.chmod(0o755)
    start_daemon("--max-groups", "1")
    for name, value in {
        "JOB_ID": 5,
        "STEP_ID": 0,
        "PROCID": 0,
        "STEP_NUM_TASKS": 1,
        "NTASKS": 1,
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    ours = gradbus.Client().join()

    def stranger(_):
        os.setuid(65534)
        # In our job, this would claim our rank.
        return gradbus.Client().join().all_reduce(np.ones(3)).result().sum_of_squares

    assert run_processes(1, stranger) == [3]
    ours.barrier().wait()


def test_jobs_that_saturate_the_engine_share_it_by_weight(start_daemon, monkeypatch):
    daemon = start_daemon("--threads", "1")
    client = gradbus.connect()
    monkeypatch.setenv("GRADBUS_WEIGHT", " 300\n")
    groups = alone(client), alone(client, weight=100)
    assert [job["weight"] for job in status()["jobs"]] == [300, 100]
    buffers = [client.empty(2 << 20) for _ in groups]
    assert operations_beside(daemon, groups, buffers, 120) == pytest.approx(40, abs=3)


@pytest.mark.parametrize("weight", ["0", "10001", "heavy"])
def test_refuses_a_bad_weight(daemon, monkeypatch, weight):
    monkeypatch.setenv("GRADBUS_WEIGHT", weight)
    with pytest.raises(gradbus.InvalidArgumentError, match="1 to 10000"):
        alone(gradbus.Client())


def test_works_with_a_tiny_read_only_dev_shm(no_daemon):
    mount = "mount -t tmpfs -o ro,size=4k none /dev/shm"
    if run("unshare", "-rm", "sh", "-c", mount).returncode != 0:
        pytest.skip("needs a mount namespace")
    script = """
import gradbus
data = gradbus.connect().empty(1 << 22)
data[:] = 1
print(gradbus.world().all_reduce(data).result().sum_of_squares)
"""
    outcome = run(
        "unshare", "-rm", "sh", "-c", f'{mount} && exec "$@"', "sh", sys.executable, "-c", script
    )
    assert outcome.stdout == "4194304.0\n", outcome.stderr


def test_a_trainer_that_runs_out_of_memory_or_descriptors_is_told_and_goes_on(daemon):
    def body(_):
        client = gradbus.Client()
        group = alone(client)
        size = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        for limit, scarce, text in (
            (resource.RLIMIT_AS, size + (16 << 20), "map shared memory"),
            (resource.RLIMIT_NOFILE, 0, "open files"),
        ):
            usual = resource.getrlimit(limit)
            resource.setrlimit(limit, (scarce, usual[1]))
            with pytest.raises(gradbus.ResourceExhaustedError, match=text):
                client.allocate(64 << 20)
            resource.setrlimit(limit, usual)
        group.all_reduce(client.allocate(64 << 20)).wait()

    run_processes(1, body)


def test_a_daemon_that_runs_out_of_addresses_says_so_and_goes_on(daemon):
    client, pid = gradbus.Client(), daemon.process.pid
    group = alone(client)
    size = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.prlimit(pid, resource.RLIMIT_AS, (size + (16 << 20), resource.RLIM_INFINITY))
    with pytest.raises(gradbus.ResourceExhaustedError, match="map shared memory"):
        client.allocate(64 << 20)
    group.all_reduce(client.allocate(1 << 20)).wait()


@pytest.fixture
def one_cpus_quota():
    """A child of this process's own cgroup. Returns the file that admits a process."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        first_version = "cpu" in controllers.split(",")
        group = Path("/sys/fs/cgroup", controllers, path[1:], f"gradbus-test-{os.getpid()}")
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if (
                not first_version
                and "cpu" not in (group.parent / "cgroup.subtree_control").read_text().split()
            ):
                continue
            group.mkdir()
            stack.callback(group.rmdir)
            (group / ("cpu.cfs_quota_us" if first_version else "cpu.max")).write_text("100000")
            yield group / "cgroup.procs"
            return
    pytest.skip("needs to make a cgroup with a CPU quota")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_threads_follow_a_cpu_quota(one_cpus_quota, start_daemon):
    daemon = start_daemon(preexec_fn=lambda: one_cpus_quota.write_text("0"))
    assert "threads: 1," in daemon.greeting
