"""The daemon under a service manager: activation, readiness, the watchdog, and stopping."""

import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import gradbus
from harness import ROOT, eventually, join_here, run, status, sum_here

needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-analyze"), reason="needs systemd's tools"
)


@pytest.fixture
def manager(folder, monkeypatch):
    """Returns a function that waits for a notification that holds some text."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listening:
        listening.bind(str(folder / "notify"))
        listening.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", str(folder / "notify"))
        messages = iter(lambda: listening.recv(4096).decode(), None)
        yield lambda text: next(message for message in messages if text in message)


@needs_systemd
def test_the_first_client_has_systemd_start_the_daemon(manager, folder, monkeypatch):
    path = folder / "activated.sock"
    monkeypatch.setenv("GRADBUS_SOCKET", str(path))
    command = ["systemd-socket-activate", "--seqpacket", "-l", path, "-E", "NOTIFY_SOCKET"]
    with subprocess.Popen([*command, shutil.which("gradbusd")], stderr=subprocess.PIPE) as process:
        try:
            assert b"Listening" in process.stderr.readline()
            assert Path(f"/proc/{process.pid}/comm").read_text() != "gradbusd\n"
            assert sum_here(join_here()) == 3
            manager("READY=1")
            assert status()["daemon"]["pid"] == process.pid
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert path.exists()


def test_takes_both_of_the_units_sockets_and_those_who_came_early(manager, start_daemon):
    path = os.environ["GRADBUS_SOCKET"]
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as control,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sessions,
    ):
        for listener, name in ((control, f"{path}.grpc"), (sessions, path)):
            listener.bind(name)
            listener.listen()
        passing = 'exec 3<&0 4<&1 <&- >&2; LISTEN_PID=$$ LISTEN_FDS=2 exec "$@" </dev/null'
        for _ in range(2):
            with subprocess.Popen(["gradbus", "status", "--ready"]) as early:
                daemon = start_daemon(
                    prefix=["sh", "-c", passing, "sh"], stdin=control, stdout=sessions
                )
            assert early.returncode == 0
            manager("READY=1")
            assert sum_here(join_here()) == 3
            client = gradbus.connect()
            daemon.stop()
            eventually(lambda client=client: not client.connected)


def test_feeds_the_watchdog(manager, start_daemon):
    start_daemon(env=os.environ | {"WATCHDOG_USEC": "40000"})
    assert [manager("WATCHDOG") for _ in range(3)] == ["WATCHDOG=1"] * 3


def test_sigterm_lets_jobs_finish_and_takes_no_more(manager, start_daemon):
    daemon = start_daemon("--drain-timeout", "1h")
    groups = join_here()
    daemon.process.terminate()
    assert manager("STOPPING=1").endswith("EXTEND_TIMEOUT_USEC=3610000000")
    with pytest.raises(gradbus.DaemonUnavailableError, match="is draining"):
        join_here(1)
    assert "a signal has told the daemon" in run("gradbus", "drain", "--undo").stderr
    assert sum_here(groups) == 3
    for group in groups:
        group.leave()
    assert daemon.process.wait(60) == 0


@pytest.mark.parametrize(("timeout", "signals"), [("100ms", 1), ("1h", 2)])
def test_the_deadline_or_a_second_signal_ends_the_jobs_that_remain(start_daemon, timeout, signals):
    daemon = start_daemon("--drain-timeout", timeout)
    groups = join_here()
    waiting = groups[0].barrier()
    for _ in range(signals):
        daemon.process.terminate()
        daemon.wait_for_log("draining")
    with pytest.raises(gradbus.DaemonLostError, match="was told to stop"):
        waiting.wait()
    assert daemon.process.wait(60) == 0


def test_the_service_loads_the_drivers_whose_devices_it_allows():
    """systemd looks the devices up only once, when it starts the service."""
    lines = (ROOT / "deploy/systemd/gradbusd.service").read_text().splitlines()
    for key in ("Wants=", "After="):
        assert any(line.startswith(key) and "modprobe@nvidia_uvm.service" in line for line in lines)


@needs_systemd
def test_the_units_verify_and_are_hardened(installed):
    """The units find the programs by name, as they do once the tarball is in /usr/local."""
    units = sorted((installed / "lib/systemd/system").iterdir())
    in_place = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", installed, "/usr/local"]
    if run(*in_place, "true").returncode != 0:
        pytest.skip("cannot make a mount namespace")
    verified = run(*in_place, "systemd-analyze", "verify", *units)
    assert (verified.returncode, verified.stderr) == (0, "")
    rated = run("systemd-analyze", "security", "--offline=true", "--threshold=29", units[0])
    print(rated.stdout.splitlines()[-1])
    assert rated.returncode == 0, rated.stdout
