import os
import signal
import tempfile
from pathlib import Path

import pytest

from harness import Daemon, eventually, is_running, run, status


@pytest.fixture
def folder(monkeypatch):
    """A folder with a short path, where any private daemon of the test lives and ends."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        monkeypatch.setenv("TMPDIR", name)
        monkeypatch.delenv("GRADBUS_SOCKET", raising=False)
        monkeypatch.setenv("GRADBUS_INTERFACE", "lo")
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        yield Path(name)
        socket = Path(name, f"gradbus-{os.geteuid()}", "gradbusd.sock")
        os.environ["GRADBUS_SOCKET"] = str(socket)
        if socket.exists() and run("gradbus", "status").returncode == 0:
            pid = status()["daemon"]["pid"]
            os.kill(pid, signal.SIGINT)
            eventually(lambda: not is_running(pid))
        del os.environ["GRADBUS_SOCKET"]


@pytest.fixture
def no_daemon(folder):
    if Path("/run/gradbus/gradbusd.sock").exists():
        pytest.skip("a system daemon runs here, so no client would start a private one")
    return folder


@pytest.fixture
def start_daemon(folder):
    os.environ["GRADBUS_SOCKET"] = str(folder / "gradbusd.sock")
    started = []

    def start(*flags, **options):
        started.append(Daemon(*flags, **options))
        return started[-1]

    yield start
    for running in started:
        if running.process.returncode is None:
            running.stop()


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()
