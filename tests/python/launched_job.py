"""Runs a script under `gradbus run`, for the tests of its recovery from failures."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import suppress

from harness import eventually

PRELUDE = """
import os, signal, sys
rank, restarts = int(os.environ["RANK"]), int(os.environ["GRADBUS_RESTART_COUNT"])
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)
"""


class LaunchedJob:
    """One launcher for each of `sockets`, or a single one. They all write to the same two files."""

    def __init__(self, folder, script, *flags, sockets=(), command=None):
        (folder / "train.py").write_text(PRELUDE + textwrap.dedent(script))
        self._out, self._err = folder / "out", folder / "err"
        nodes = [([], [])]
        if sockets:
            with socket.create_server(("127.0.0.1", 0)) as free:
                place = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
            nodes = [
                (["--socket", path], [f"--nnodes={len(sockets)}", f"--node-rank={node}", *place])
                for node, path in enumerate(sockets)
            ]
        command = command or [sys.executable, folder / "train.py"]
        with self._out.open("a") as out, self._err.open("a") as err:
            self.launchers = [
                subprocess.Popen(
                    ["gradbus", *common, "run", *own, *flags, *command],
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    cwd=folder,
                )
                for common, own in nodes
            ]

    @property
    def lines(self):
        return sorted(self._out.read_text().splitlines())

    @property
    def errors(self):
        return self._err.read_text()

    def await_lines(self, count):
        eventually(lambda: len(self.lines) >= count or self.launchers[0].poll() is not None)
        assert len(self.lines) >= count, self.errors
        return self.lines

    def finish(self, code=0):
        """Waits until every launcher has exited with that code, and returns the sorted output."""
        with suppress(subprocess.TimeoutExpired):
            for launcher in self.launchers:
                launcher.wait(90)
        assert {each.returncode for each in self.launchers} == {code}, self.errors
        return self.lines

    def kill(self):
        for launcher in self.launchers:
            if launcher.poll() is None:
                os.kill(launcher.pid, signal.SIGKILL)
            launcher.wait()
