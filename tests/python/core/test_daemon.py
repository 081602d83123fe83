"""Starting, finding and looking at the daemon."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import gradbus
from harness import (
    Daemon,
    eventually,
    is_running,
    private_daemons,
    private_folder,
    run,
    run_group,
    run_processes,
    status,
)


def test_racing_clients_start_one_private_daemon_which_exits_when_idle(no_daemon):
    def body(_):
        client = gradbus.connect()
        assert client.connected
        return status()["daemon"]["pid"]

    (pid,) = set(run_processes(6, body))
    assert private_folder(no_daemon).stat().st_mode & 0o777 == 0o700
    eventually(lambda: not is_running(pid))
    assert not list(private_folder(no_daemon).glob("*.sock"))
    assert "no client is left" in (private_folder(no_daemon) / "gradbusd.log").read_text()


def test_a_client_never_meets_the_private_daemon_of_another_protocol(no_daemon):
    first = gradbus.Client()
    assert first.connected
    ((path, report),) = private_daemons(no_daemon).items()
    os.kill(report["daemon"]["pid"], signal.SIGINT)
    eventually(lambda: not is_running(report["daemon"]["pid"]))
    _, protocol, settings = path.name.split("-")
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as released,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as newer,
    ):
        released.bind(str(private_folder(no_daemon) / "gradbusd.sock"))
        newer.bind(str(path.with_name(f"gradbusd-{int(protocol) + 1}-{settings}")))
        for other in (released, newer):
            other.listen()
            other.setblocking(False)
        client = gradbus.Client()
        assert client.connected
        assert f'at "{path}"' in run("gradbus", "status").stdout
        for other in (released, newer):
            with pytest.raises(BlockingIOError):
                other.accept()


def test_a_private_daemon_inherits_neither_files_nor_pinning(no_daemon):
    reader, writer = os.pipe()
    script = f"""
import os, gradbus
os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
client = gradbus.connect()
os.close({writer})
input()
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, pass_fds=[writer], stdin=subprocess.PIPE) as trainer:
        os.close(writer)
        assert os.read(reader, 1) == b""
        assert os.sched_getaffinity(status()["daemon"]["pid"]) >= os.sched_getaffinity(0)
        trainer.communicate(b"\n")
    os.close(reader)


def test_a_private_daemon_that_was_killed_is_replaced(no_daemon):
    first = gradbus.Client()
    pid = status()["daemon"]["pid"]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not first.connected)
    assert gradbus.Client().connected
    assert status()["daemon"]["pid"] != pid


def test_refuses_a_private_folder_that_others_can_enter(no_daemon):
    private_folder(no_daemon).mkdir()
    private_folder(no_daemon).chmod(0o777)
    with pytest.raises(gradbus.DaemonUnavailableError, match="has mode 777; remove it"):
        gradbus.Client()


def test_a_named_socket_is_the_only_one_tried(folder):
    with pytest.raises(gradbus.DaemonUnavailableError, match=r"absent.*not running; start"):
        gradbus.Client(folder / "absent")
    (folder / "file").touch()
    with pytest.raises(gradbus.DaemonUnavailableError, match="not a socket"):
        gradbus.Client(folder / "file")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stale:
        stale.bind(str(folder / "stale"))
    with pytest.raises(gradbus.DaemonUnavailableError, match="the socket is stale"):
        gradbus.Client(folder / "stale")
    with pytest.raises(gradbus.InvalidArgumentError, match="Linux allows 1 to 107"):
        gradbus.Client(folder / ("x" * 108))
    assert not private_folder(folder).exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become another user")
def test_says_that_a_daemon_is_another_users(daemon):
    def body(_):
        os.setuid(65534)
        with pytest.raises(gradbus.DaemonUnavailableError, match="it is another user's"):
            gradbus.Client()

    run_processes(1, body)


def test_a_second_daemon_leaves_the_first_alone(daemon):
    second = run("gradbusd")
    assert second.returncode == 1
    assert "another gradbusd is listening" in second.stderr
    assert status()["daemon"]["pid"] == daemon.process.pid


def test_does_not_overwrite_a_file(folder):
    (folder / "notes").write_text("mine")
    assert "exists and is not a socket" in run("gradbusd", "--socket", folder / "notes").stderr
    assert (folder / "notes").read_text() == "mine"


@pytest.mark.parametrize("size", ["64KiB", "64 kib", "64KIB", "65536"])
def test_takes_sizes_as_people_type_them(folder, size):
    daemon = Daemon("--socket", folder / "s", "--Chunk-Size", size)
    assert "chunks of 65536 bytes" in daemon.greeting
    daemon.stop()


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--chunk-size", "64KB"], "64000 bytes is no multiple of 4KiB"),
        (["--chunk-size", "lots"], "--chunk-size"),
        (["--threads", "0"], "not in range"),
        (["--sockt", "x"], "--sockt"),
    ],
)
def test_refuses_bad_flags(folder, flags, text):
    outcome = run("gradbusd", "--socket", folder / "s", *flags)
    assert outcome.returncode == 2
    assert text in outcome.stderr


def test_threads_follow_the_cpus_it_may_use(folder):
    one_cpu = [min(os.sched_getaffinity(0))]
    daemon = Daemon("--socket", folder / "s", preexec_fn=lambda: os.sched_setaffinity(0, one_cpu))
    assert "threads: 1," in daemon.greeting
    daemon.stop()


def test_status_lists_jobs_groups_ranks_and_counts(daemon):
    def body(group):
        group.all_reduce(memoryview(bytearray(4096)).cast("f"))
        group.barrier().wait()
        seen = status(), run("gradbus", "status").stdout
        group.barrier().wait()
        return os.getpid(), *seen

    (first, report, text), (second, _, _) = run_group(2, body, name="data", job_name="模型")
    (job,) = report["jobs"]
    (group,) = job["groups"]
    assert (job["name"], group["name"], group["state"]) == ("模型", "data", "READY")
    assert group["counts"] == job["counts"] == {"operations": 2, "bytes": 4096}
    assert [(rank["rank"], rank["pid"]) for rank in group["ranks"]] == [(0, first), (1, second)]
    assert '"模型": 2 operations, 4.0 KiB\n  group "data": ready, 2 of 2 ranks' in text
    assert f"rank 1: pid {second}" in text
    assert status()["jobs"] == []
    assert status()["counts"] == {"operations": 3, "bytes": 4096}


def test_names_stay_text_and_tickets_stay_secret(daemon):
    name = 'a\n"b" \x1b[2J\x9b{}%s'
    client = gradbus.connect()
    ticket = client.ticket()
    with client.join(ticket, 0, 1, name=name, job_name=name) as group:
        group.abort(name)
        text, report = run("gradbus", "status").stdout, status()
    assert report["jobs"][0]["name"] == name
    for output in (text, daemon.stop()):
        assert r'"a\n\"b\" \x1b[2J\x9b{}%s"' in output
        assert not {"\x1b", "\x9b"} & set(output)
    assert ticket[-32:] not in text + str(report)


def test_status_without_a_daemon_says_so_and_starts_none(no_daemon):
    outcome = run("gradbus", "status")
    assert outcome.returncode == 1
    assert "no daemon is running" in outcome.stderr
    assert not private_folder(no_daemon).exists()


def test_holds_nothing_of_jobs_that_have_ended(daemon):
    process = Path(f"/proc/{daemon.process.pid}")

    def held():
        return len(list((process / "fd").iterdir())), (process / "maps").read_text().count("memfd:")

    before = held()
    for _ in range(3):
        run_group(2, lambda group: group.all_reduce(gradbus.connect().empty(10)).wait())
    eventually(lambda: held() == before)
