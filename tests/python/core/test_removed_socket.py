"""A daemon whose files are removed under it, as by a cleaner of temporary files."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import gradbus
from harness import eventually, join_here, private_folder, run, status, sum_here


@pytest.fixture
def path(start_daemon, folder):
    (folder / "above/run").mkdir(parents=True)
    (folder / "above/run").chmod(0o710)
    os.environ["GRADBUS_SOCKET"] = str(folder / "above/run/s")
    return folder / "above/run/s"


def remove_folder(folder):
    """Takes one step, so that the daemon cannot put a file back in the middle."""
    shutil.rmtree(folder.rename(folder.with_name("removed")))


@pytest.mark.parametrize("name", ["s", "s.grpc", "s.lock", ""])
def test_what_is_removed_comes_back_each_time(start_daemon, path, name):
    daemon = start_daemon()
    groups = join_here()
    for _ in range(2):
        (path.parent / name).unlink() if name else remove_folder(path.parent)
        daemon.wait_for_log("they are back")
        assert sorted(each.name for each in path.parent.iterdir()) == ["s", "s.grpc", "s.lock"]
        assert path.parent.stat().st_mode & 0o777 == 0o710
        assert status()["daemon"]["pid"] == daemon.process.pid
        assert gradbus.Client().connected
        assert "another gradbusd is listening" in run("gradbusd").stderr
    assert sum_here(groups) == 3
    daemon.stop()
    assert not path.exists()


def test_it_says_so_if_it_cannot_and_tries_again(start_daemon, path, folder):
    daemon = start_daemon()
    (folder / "above").rename(folder / "elsewhere")
    assert "cannot create" in daemon.wait_for_log("the socket has gone")
    (folder / "above").mkdir()
    daemon.wait_for_log("they are back")
    assert gradbus.Client().connected


def test_a_daemon_leaves_its_successor_alone(start_daemon, path):
    first = start_daemon()
    first.process.send_signal(signal.SIGSTOP)
    remove_folder(path.parent)
    second = start_daemon()
    first.process.send_signal(signal.SIGCONT)
    assert "another gradbusd" in first.wait_for_log("the socket has gone")
    first.stop()
    assert status()["daemon"]["pid"] == second.process.pid
    assert gradbus.Client().connected


def test_a_socket_is_not_taken_from_a_daemon_that_has_lost_its_lock(start_daemon, path):
    first = start_daemon()
    first.process.send_signal(signal.SIGSTOP)
    path.with_suffix(".lock").unlink()
    second = run("gradbusd", timeout=60)
    first.process.send_signal(signal.SIGCONT)
    assert "another gradbusd is listening" in second.stderr
    assert status()["daemon"]["pid"] == first.process.pid


def test_a_client_that_comes_at_once_starts_no_second_private_daemon(no_daemon):
    groups = join_here()
    pid = status()["daemon"]["pid"]
    before = sorted(private_folder(no_daemon).iterdir())
    remove_folder(private_folder(no_daemon))
    assert gradbus.Client().connected
    assert status()["daemon"]["pid"] == pid
    assert sorted(private_folder(no_daemon).iterdir()) == before
    eventually(lambda: "they are back" in (private_folder(no_daemon) / "gradbusd.log").read_text())
    assert sum_here(groups) == 3


def test_watching_the_socket_wakes_no_thread(start_daemon, path):
    tasks = Path(f"/proc/{start_daemon().process.pid}/task")

    def watcher():
        names = tasks.glob("*/comm")
        return next((name.parent for name in names if "gradbusd-socket" in name.read_text()), None)

    # The fourth field is the timeout of poll(), and -1 means none.
    call = eventually(watcher) / "syscall"
    eventually(lambda: "".join(call.read_text().split()[3:4]).endswith("ffffffff"))
    assert path.exists()
