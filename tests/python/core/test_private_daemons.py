"""Which private daemon a job gets, and how the command finds it."""

import json
import os
import resource
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import gradbus
from harness import eventually, join_here, private_daemons, run, run_processes, sum_here

HOLD = """
import gradbus, sys
group = gradbus.connect().join(job_name=sys.argv[1])
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start_job(no_daemon):
    """Starts a job of one rank that lasts as long as the test, and returns its daemon's socket."""
    with ExitStack() as jobs:

        def start(name, prefix=(), cwd=None, **variables):
            command = [*prefix, sys.executable, "-c", HOLD, name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            job = subprocess.Popen(command, env=os.environ | variables, cwd=cwd, **pipes)
            assert jobs.enter_context(job).stdout.readline() == b"\n"
            daemons = private_daemons(no_daemon)
            return next(
                path for path in daemons if name in [job["name"] for job in daemons[path]["jobs"]]
            )

        yield start


def setting(path, key):
    return run("gradbus", "config", "get", key, "--socket", path).stdout.strip()


def pid_at(path):
    return json.loads(run("gradbus", "status", "--json", "--socket", path).stdout)["daemon"]["pid"]


def sum_of_ranks(group):
    data = memoryview(bytearray(4)).cast("f")
    data[0] = group.rank + 1
    group.all_reduce(data).wait()
    return data[0]


def test_each_job_gets_its_settings_and_equal_jobs_share(start_job):
    plain, small = start_job("a"), start_job("b", GRADBUS_CHUNK_SIZE="64KiB")
    assert (setting(plain, "chunk-size"), setting(small, "chunk-size")) == ("256KiB", "64KiB")
    assert start_job("c", GRADBUS_WEIGHT="7", GRADBUS_THREADS="") == plain
    assert start_job("d", GRADBUS_CHUNK_SIZE="64KiB") == small


@pytest.mark.parametrize("name", ["NCCL_DEBUG", "UCX_TLS"])
def test_each_job_gets_its_variables_for_libraries(start_job, name):
    def value(path):
        entries = Path(f"/proc/{pid_at(path)}/environ").read_text().split("\0")
        return [entry for entry in entries if entry.startswith(f"{name}=")]

    first, second = start_job("a", **{name: "tcp"}), start_job("b")
    assert (value(first), value(second)) == ([f"{name}=tcp"], [])


def test_a_config_file_counts_by_where_it_is_and_what_it_says(start_job, folder):
    for groups in ("7", "8"):
        (folder / groups).mkdir()
        (folder / groups / "c.yaml").write_text(f"max-groups: {groups}")
        path = start_job(groups, cwd=folder / groups, GRADBUS_CONFIG="c.yaml")
        assert setting(path, "max-groups") == groups
    (folder / "8/c.yaml").write_text("max-groups: 99")
    assert setting(start_job("99", cwd=folder / "8", GRADBUS_CONFIG="c.yaml"), "max-groups") == "99"


@pytest.mark.parametrize("limit", ["-t 1000", "-S -t 1000", "-n 300", "-S -f 100000"])
def test_no_job_inherits_the_limits_of_another(start_job, limit):
    start_job("limited", prefix=["bash", "-c", f'ulimit {limit}; exec "$@"', "-"])
    pid = pid_at(start_job("free"))
    for kind in (resource.RLIMIT_CPU, resource.RLIMIT_NOFILE, resource.RLIMIT_FSIZE):
        assert resource.prlimit(pid, kind) == (resource.getrlimit(kind)[1],) * 2


def test_no_job_inherits_the_priority_of_another(start_job):
    start_job("nice", prefix=["nice"])
    assert os.getpriority(os.PRIO_PROCESS, pid_at(start_job("plain"))) == os.nice(0)


def test_a_job_waits_for_the_port_of_a_daemon_that_is_about_to_exit(start_job, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("GRADBUS_PEER_PORT", str(free.getsockname()[1]))
    assert gradbus.Client().connected
    assert setting(start_job("next", GRADBUS_THREADS="1"), "threads") == "1"


def test_ranks_of_a_launcher_meet_although_they_differ(no_daemon):
    def body(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="3", LOCAL_WORLD_SIZE="3")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", NCCL_IB_HCA=f"mlx5_{rank}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000 + rank,) * 2)
        return sum_of_ranks(gradbus.world()), len(private_daemons(no_daemon))

    assert run_processes(3, body) == [(6, 1)] * 3


def test_ranks_follow_a_ticket_to_its_daemon(no_daemon, monkeypatch):
    # Two daemons with this setting could not work together.
    monkeypatch.setenv("GRADBUS_SINGLE_NODE", "true")
    maker = gradbus.Client()
    ticket = maker.ticket()

    def body(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000 + rank,) * 2)
        client = gradbus.connect()
        data = memoryview(client.empty(1))
        data[0] = rank + 1
        client.join(ticket, rank, 2).all_reduce(data).wait()
        return data[0]

    assert run_processes(2, body) == [3, 3]


@pytest.mark.parametrize(
    ("variable", "code", "text"),
    [
        ("GRADBUS_THREADS=1", 1, 'GRADBUS_THREADS is "1" in this process, but unset in its job'),
        ("NCCL_DEBUG=INFO", 0, "was started without this process's NCCL_DEBUG"),
    ],
)
def test_a_rank_is_told_what_comes_too_late_for_its_daemon(no_daemon, variable, code, text):
    rank = [sys.executable, "-c", "import gradbus; gradbus.world().barrier().wait()"]
    done = run("gradbus", "run", "-n", "2", "env", variable, *rank)
    assert (done.returncode, text in done.stderr) == (code, True), done.stderr
    assert len(private_daemons(no_daemon)) == 1


def test_a_job_inside_another_gets_its_own_settings(no_daemon):
    inner = ["gradbus", "run", "-n", "1", "gradbus", "config", "get", "max-groups"]
    done = run("gradbus", "run", "-n", "1", "env", "GRADBUS_MAX_GROUPS=7", *inner)
    assert done.stdout == "7\n", done.stderr


def test_a_daemon_is_started_again_with_the_settings_that_it_had(no_daemon, monkeypatch):
    monkeypatch.setenv("GRADBUS_MAX_GROUPS", "7")
    (group,) = join_here(1)
    (path,) = private_daemons(no_daemon)
    monkeypatch.setenv("GRADBUS_MAX_GROUPS", "8")
    os.kill(pid_at(path), 9)
    eventually(lambda: not private_daemons(no_daemon))
    group.rejoin()
    assert sum_here([group], [5.0]) == 5
    assert setting(path, "max-groups") == "7"


def test_old_files_are_removed_unless_they_are_in_use(start_job):
    running = start_job("a")
    files = [running.with_name(name) for name in ("1.job", "old.sock.settings", "old.sock.lock")]
    for path in files:
        path.touch()
    before = set(running.parent.iterdir())
    for path in before:
        os.utime(path, (0, 0))
    start_job("b", GRADBUS_THREADS="1")
    assert before - set(running.parent.iterdir()) == set(files)


def test_the_command_finds_every_daemon_from_a_plain_shell(start_job):
    first, second = start_job("a", GRADBUS_THREADS="1"), start_job("b", GRADBUS_THREADS="2")
    for command in ("status", "why"):
        done = run("gradbus", command)
        assert done.returncode == 0
        assert all(f'at "{path}"' in done.stdout for path in (first, second))
    assert json.loads(run("gradbus", "why", "b", "--json").stdout)["groups"][0]["job_name"] == "b"
    assert run("gradbus", "why", "c").returncode == 4
    own = run("gradbus", "config", "get", "threads", env=os.environ | {"GRADBUS_THREADS": "2"})
    assert own.stdout == "2\n"
    for ambiguous in (["abort", "1"], ["status", "--json"], ["drain"]):
        done = run("gradbus", *ambiguous)
        assert done.returncode == 2
        assert f'--socket {first}  job 1 "a"' in done.stderr
        assert f'--socket {second}  job 1 "b"' in done.stderr
    assert run("gradbus", "abort", "b").stdout == 'job 1 "b": aborted 1 group\n'
