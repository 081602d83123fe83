"""Real daemons and real rank processes for the tests."""

import json
import multiprocessing
import os
import signal
import subprocess
import time
import traceback
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gradbus

ROOT = Path(__file__).parents[2]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return outcome


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def status():
    return json.loads(subprocess.check_output(["gradbus", "status", "--json"]))


def start_trace(path, *words):
    command = ["gradbus", "trace", "-o", path, *words]
    tracing = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    assert "Tracing" in tracing.stderr.readline()
    return tracing


def private_folder(folder):
    return folder / f"gradbus-{os.geteuid()}"


def private_daemons(folder):
    """Returns the status of each private daemon that answers, by its socket."""
    sockets = sorted(private_folder(folder).glob("gradbusd-*.sock"))
    reports = {path: run("gradbus", "status", "--json", "--socket", path) for path in sockets}
    return {path: json.loads(done.stdout) for path, done in reports.items() if done.returncode == 0}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Daemon:
    def __init__(self, *flags, prefix=(), **options):
        self.process = subprocess.Popen(
            [*prefix, "gradbusd", *flags], stderr=subprocess.PIPE, text=True, **options
        )
        self.greeting = self.process.stderr.readline()
        assert "is listening" in self.greeting

    def wait_for_log(self, text):
        """Returns the next line that holds `text`."""
        return next(line for line in self.process.stderr if text in line)

    def stop(self):
        """Returns the log."""
        self.process.send_signal(signal.SIGINT)
        log = self.process.communicate()[1]
        assert self.process.returncode in (0, -signal.SIGKILL), log
        return log


def join_here(world_size=2, **options):
    """This process is every rank of a new job."""
    client = gradbus.connect()
    ticket = client.ticket()
    with ThreadPoolExecutor(world_size) as pool:
        return list(
            pool.map(lambda r: client.join(ticket, r, world_size, **options), range(world_size))
        )


def sum_here(groups, values=(1.0, 2.0), count=256):
    data = [array("f", [value] * count) for value in values]
    for fence in [group.all_reduce(own) for group, own in zip(groups, data, strict=True)]:
        fence.wait()
    return data[0][0]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_processes(count, body, exit_code=None):
    """Forks `body(rank)` for each rank, and returns what each returned; None if it was killed.

    For a rank that exits with `exit_code` instead, it returns that.
    """

    def main(rank, pipe):
        try:
            pipe.send((body(rank), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))

    context = multiprocessing.get_context("fork")
    children = []
    for rank in range(count):
        reader, writer = context.Pipe(duplex=False)
        children.append((context.Process(target=main, args=(rank, writer)), reader))
        children[-1][0].start()
        writer.close()
    try:
        outcomes = []
        for process, reader in children:
            try:
                outcomes.append(reader.recv())
            except EOFError:
                process.join()
                if process.exitcode in (-signal.SIGKILL, exit_code):
                    outcomes.append((exit_code if process.exitcode > 0 else None, None))
                else:
                    outcomes.append((None, f"exit code {process.exitcode}"))
    finally:
        for process, _ in children:
            process.kill()
            process.join()
    failures = [f"rank {rank}: {error}" for rank, (_, error) in enumerate(outcomes) if error]
    assert not failures, "\n".join(failures)
    return [value for value, _ in outcomes]


def run_group(world_size, body, **options):
    """Calls `body(group)` in one process for each rank."""
    ticket = gradbus.Client().ticket()

    def join(rank):
        with gradbus.connect().join(ticket, rank, world_size, **options) as group:
            return body(group)

    return run_processes(world_size, join)


def run_job(world_size, body):
    """Calls `body(rank)` in one process for each rank, in the environment of `gradbus run`."""
    ticket = gradbus.Client().ticket()

    def launched(rank):
        os.environ.update(
            GRADBUS_TICKET=ticket, GRADBUS_RANK=str(rank), GRADBUS_WORLD_SIZE=str(world_size)
        )
        return body(rank)

    return run_processes(world_size, launched)


def operations_beside(daemon, groups, buffers, count):
    """How many all-reduces the second job begins while the first has `count`."""
    # All are queued before the daemon looks, so the order is the daemon's choice alone.
    daemon.process.send_signal(signal.SIGSTOP)
    fences = [
        g.all_reduce(data) for _ in range(count) for g, data in zip(groups, buffers, strict=True)
    ]
    daemon.process.send_signal(signal.SIGCONT)
    for fence in fences:
        fence.wait()
    first, second = (
        each["history"][-count:]
        for each in json.loads(run("gradbus", "why", "--json").stdout)["groups"]
    )
    return sum(operation["seconds_ago"] > first[-1]["seconds_ago"] for operation in second)
