"""What `gradbus run` does with signals, and with ranks that exit early."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from harness import eventually, is_running, run, status

# Each rank prints its pid and then every signal that it gets, and exits at the end of its input.
REPORTER = """
import os, signal
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
    if signal.getsignal(number) != signal.SIG_IGN or number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, lambda *_: None)
signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Whatever started pytest may have blocked some.
reader, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)
os.write(1, b"%d\\n" % os.getpid())
import select
while 0 not in select.select([0, reader], [], [])[0]:
    os.write(1, b"%d\\n" % os.read(reader, 1)[0])
"""
STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}


@pytest.fixture
def launch(daemon):
    started = []

    def start(*flags, prefix=(), rank=(sys.executable, "-c", REPORTER), **options):
        command = [*prefix, "gradbus", "run", "-n", "2", *flags, *rank]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, **pipes, **options))
        return started[-1], numbers(started[-1])

    yield start
    for launcher in started:
        with launcher:
            launcher.kill()


def numbers(launcher):
    return [int(launcher.stdout.readline()) for _ in range(2)]


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def finish(launcher):
    launcher.stdin.close()
    return launcher.wait()


def test_every_signal_reaches_the_ranks_which_may_go_on(launch):
    launcher, _ = launch("--grace-period=0")
    others = {signal.SIGKILL, signal.SIGSTOP, signal.SIGINT, signal.SIGTERM, *STOPS}
    for number in signal.valid_signals() - others:
        if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGPIPE:
            launcher.send_signal(number)
            assert numbers(launcher) == [number] * 2
    assert finish(launcher) == 0


def test_a_signal_that_ends_the_ranks_gives_its_exit_code(launch):
    launcher, _ = launch(rank=["bash", "-c", "echo $$; read"])
    launcher.send_signal(signal.SIGUSR1)
    assert launcher.wait() == 128 + signal.SIGUSR1


def test_nohup_survives_a_hangup(launch):
    launcher, _ = launch("--grace-period=0", prefix=["nohup"])
    launcher.send_signal(signal.SIGHUP)
    launcher.send_signal(signal.SIGUSR1)
    assert numbers(launcher) == [signal.SIGUSR1] * 2
    assert finish(launcher) == 0


@pytest.mark.parametrize("options", [{"process_group": 0}, {"start_new_session": True}])
@pytest.mark.parametrize("number", sorted(STOPS))
def test_a_stop_signal_stops_all_until_they_are_continued(launch, number, options):
    launcher, ranks = launch(rank=["bash", "-c", "echo $$; read; true"], **options)
    for _ in range(2):
        launcher.send_signal(number)
        eventually(lambda: all(map(is_stopped, [launcher.pid, *ranks])))
        launcher.send_signal(signal.SIGCONT)
        eventually(lambda: not any(map(is_stopped, [launcher.pid, *ranks])))
    assert finish(launcher) == 0


def test_ctrl_z_fg_and_ctrl_c_in_a_shell(daemon, folder):
    shell, terminal = pty.fork()
    if shell == 0:
        # Tests that run in the background inherit an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execvp("bash", ["bash", "--norc", "-i"])
    rank = "trap 'touch $TMPDIR/int$$' INT; touch $TMPDIR/pid$$; while :; do sleep 1; done"
    (folder / "rank").write_text(rank)
    try:
        os.write(
            terminal, b"unset HISTFILE; gradbus run -n 2 --grace-period 1h bash $TMPDIR/rank\n"
        )
        eventually(lambda: len(list(folder.glob("pid*"))) == 2)
        ranks = [int(path.name[3:]) for path in folder.glob("pid*")]
        os.write(terminal, b"\x1a")
        eventually(lambda: all(map(is_stopped, ranks)) and os.tcgetpgrp(terminal) == shell)
        os.write(terminal, b"fg\n")
        eventually(lambda: not any(map(is_stopped, ranks)))
        os.write(terminal, b"\x03")
        eventually(lambda: len(list(folder.glob("int*"))) == 2)
        os.write(terminal, b"\x03")
        eventually(lambda: not any(map(is_running, ranks)))
    finally:
        for pid in (os.tcgetpgrp(terminal), shell):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        os.waitpid(shell, 0)
        os.close(terminal)


@pytest.mark.parametrize("wrapper", [[], ["bash", "-c", '"$@"; true', "-"]])
def test_ranks_may_finish_in_the_grace_period(launch, wrapper):
    launcher, ranks = launch("--grace-period=1h", rank=[*wrapper, sys.executable, "-c", REPORTER])
    for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGUSR1):
        launcher.send_signal(number)
        assert numbers(launcher) == [number] * 2
    assert finish(launcher) == 128 + signal.SIGTERM
    assert not any(map(is_running, ranks))


def test_a_stopped_rank_is_continued_so_that_it_can_end(launch):
    launcher, ranks = launch("--grace-period=1h", rank=["bash", "-c", "echo $$; read"])
    os.kill(ranks[0], signal.SIGSTOP)
    eventually(lambda: is_stopped(ranks[0]))
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait(60) == 128 + signal.SIGTERM


def test_ranks_are_killed_after_the_grace_period(launch):
    launcher, ranks = launch("--grace-period", "10ms")
    launcher.send_signal(signal.SIGTERM)
    assert launcher.wait() == 128 + signal.SIGTERM
    assert not any(map(is_running, ranks))
    assert "by default 30s" in " ".join(run("gradbus", "run", "--help").stdout.split())


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("first", ["exit", "join"])
def test_a_rank_that_exits_before_joining_ends_the_wait(launch, folder, first, code):
    for rank in range(2):
        os.mkfifo(folder / f"go{rank}")
    script = f"""
import os, signal, gradbus
signal.signal(signal.SIGTERM, signal.SIG_IGN)
exits = os.environ["GRADBUS_RANK"] == "1"
os.write(1, b"%d\\n" % (os.getpid() * exits))
# Each waits for the test, which then knows that both ignore SIGTERM.
open(f"{folder}/go{{int(exits)}}").close()
if exits:
    os._exit({code})
try:
    gradbus.world()
except gradbus.RankLostError as error:
    print(list(error.ranks), error)
"""
    launcher, pids = launch("--grace-period=1h", rank=[sys.executable, "-c", script])
    if first == "exit":
        (folder / "go1").write_text("")
        eventually(lambda: not Path(f"/proc/{max(pids)}").exists())
        (folder / "go0").write_text("")
    else:
        (folder / "go0").write_text("")
        eventually(lambda: status()["jobs"])
        (folder / "go1").write_text("")
    said = launcher.communicate(timeout=60)[0].decode()
    assert said.startswith('[1] joining group "world": rank 1 exited without joining')
    assert launcher.returncode == code


def test_the_others_may_form_a_smaller_group_after_a_rank_has_finished(daemon, folder):
    script = f"""
import os, gradbus
from harness import eventually
if os.environ["GRADBUS_RANK"] == "0":
    os.symlink(f"/proc/{{os.getpid()}}", "{folder}/first")
else:
    eventually(lambda: os.path.islink("{folder}/first") and not os.path.exists("{folder}/first"))
    gradbus.connect().join(None, int(os.environ["GRADBUS_RANK"]) - 1, 2).barrier().wait()
"""
    done = run(
        "gradbus", "run", "-n", "3", sys.executable, "-c", script, cwd=Path(__file__).parents[1]
    )
    assert done.returncode == 0, done.stderr
