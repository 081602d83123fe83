"""`gradbus.rejoin()` of several groups, with further failures and with errors of the program."""

import json
import signal
import subprocess
import sys

import pytest

import gradbus
from harness import eventually, run, run_processes

# Runs each line of its input as Python, and answers with the value or the error.
RANK = """
import array, sys, gradbus
ticket, rank, size, groups = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), []
def join(names, **options):
    groups.extend(gradbus.connect().join(ticket, rank, size, name=n, **options) for n in names)
def total():
    data = array.array("f", [1])
    for group in groups:
        group.all_reduce(data).wait()
    return int(data[0])
def recover(**options):
    while True:
        try:
            return total()
        except gradbus.GradbusError:
            gradbus.rejoin(**options)
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except gradbus.GradbusError as error:
        print(type(error).__name__, error.ranks, error, flush=True)
"""


class Rank(subprocess.Popen):
    def tell(self, line):
        self.stdin.write(line + "\n")
        self.stdin.flush()
        return self

    def hear(self):
        return self.stdout.readline().strip()

    def die(self):
        self.kill()
        self.wait()


@pytest.fixture
def start(daemon):
    """Starts a rank of one job, and gives it its first line."""
    ticket, started = gradbus.Client().ticket(), []

    def start(rank, size, line):
        command = [sys.executable, "-c", RANK, ticket, str(rank), str(size)]
        started.append(Rank(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return started[-1].tell(line)

    yield start
    for process in started:
        process.kill()
        process.communicate()


def start_job(start, size, names, options=""):
    ranks = [start(rank, size, f"join({names!r}, {options})") for rank in range(size)]
    assert [rank.hear() for rank in ranks] == ["None"] * size
    return ranks


def wait_until_forming(name, ranks):
    def forming():
        jobs = json.loads(run("gradbus", "status", "--json").stdout)["jobs"]
        return any(
            (group["name"], len(group["ranks"])) == (name, ranks)
            and "FORMING" in group["state"].upper()
            for job in jobs
            for group in job["groups"]
        )

    eventually(forming)


@pytest.mark.parametrize("ends_by", ["being killed", "exiting"])
def test_survivors_start_over_if_a_replacement_ends_between_two_groups(start, ends_by):
    survivor, victim = start_job(start, 2, "abc")
    victim.die()
    survivor.tell("recover()")
    first = start(1, 2, "join('ab')")
    wait_until_forming("c", 1)
    first.die() if ends_by == "being killed" else first.tell("sys.exit(1)").wait()
    second = start(1, 2, "join('abc') or recover()")
    assert (survivor.hear(), second.hear()) == ("8", "8")


@pytest.mark.parametrize("lost", ["rank", "daemon"])
def test_a_replacement_that_waits_for_a_group_follows_when_the_others_start_over(
    start, daemon, start_daemon, lost
):
    survivor, slow, victim = start_job(start, 3, "ab")
    victim.die()
    survivor.tell("recover()")
    slow.tell("groups[0].rejoin()")
    replacement = start(2, 3, "join('ab') or recover()")
    assert slow.hear() == "None"
    wait_until_forming("b", 2)
    if lost == "rank":
        slow.die()
        slow = start(1, 3, "join('ab') or recover()")
    else:
        daemon.process.kill()
        daemon.stop()
        start_daemon()
        slow.tell("recover()")
    assert [rank.hear() for rank in (survivor, slow, replacement)] == ["9"] * 3


def test_a_replacement_that_has_used_a_group_hears_of_a_loss_in_its_next_join(start):
    survivor, victim = start_job(start, 2, "ab")
    victim.die()
    survivor.tell("groups[0].rejoin() or groups[0].barrier().wait()")
    replacement = start(1, 2, "join('a') or groups[0].barrier().wait() or join('b')")
    wait_until_forming("b", 1)
    survivor.die()
    assert replacement.hear().startswith("RankLostError (0,)")


def test_a_rank_that_freezes_between_two_groups_is_named_and_can_be_replaced(start):
    survivor, victim = start_job(start, 2, "ab")
    victim.tell("groups[0].abort('enough') or groups[0].rejoin()")
    survivor.tell("recover(timeout=1)")
    assert victim.hear() == "None"
    victim.send_signal(signal.SIGSTOP)
    assert survivor.hear().startswith("DeadlineExceededError (1,)")
    survivor.tell("recover()")
    wait_until_forming("a", 1)
    replacement = start(1, 2, "join('ab') or recover()")
    assert (survivor.hear(), replacement.hear()) == ("4", "4")


def test_all_groups_shrink_by_a_rank_that_dies_between_two_of_them(start):
    *survivors, second, first = start_job(start, 4, "ab")
    first.die()
    second.tell("groups[0].rejoin(shrink=True)")
    for rank in survivors:
        rank.tell("recover(shrink=True)")
    wait_until_forming("b", 2)
    second.die()
    assert [rank.hear() for rank in survivors] == ["4", "4"]


def test_all_groups_shrink_at_once_by_a_rank_that_is_late_in_one(start):
    survivor, frozen = start_job(start, 2, "ab")
    frozen.send_signal(signal.SIGSTOP)
    survivor.tell("groups[1].barrier(timeout=0.1).wait()")
    assert survivor.hear().startswith("DeadlineExceededError (1,)")
    assert survivor.tell("gradbus.rejoin(shrink=True) or total()").hear() == "1"


@pytest.mark.parametrize("missed_its_replacement", [False, True])
def test_a_replaced_rank_that_thaws_stays_out_of_a_new_daemon(
    start, daemon, start_daemon, missed_its_replacement
):
    def restart(old):
        old.process.kill()
        old.stop()
        return start_daemon()

    survivor, stale = start_job(start, 2, "a")
    stale.send_signal(signal.SIGSTOP)
    if missed_its_replacement:
        daemon = restart(daemon)
    survivor.tell("gradbus.rejoin()")
    wait_until_forming("a", 1)
    replacement = start(1, 2, "join('a')")
    assert (survivor.hear(), replacement.hear()) == ("None", "None")
    restart(daemon)
    stale.send_signal(signal.SIGCONT)
    stale.tell("gradbus.rejoin()")
    if missed_its_replacement:
        wait_until_forming("a", 1)
    survivor.tell("recover()")
    assert "gone on to generation 2 without rank 1 of generation 1" in stale.hear()
    assert (replacement.tell("recover()").hear(), survivor.hear()) == ("2", "2")


def test_a_dropped_rank_forms_no_group_once_the_others_have_finished(start):
    *others, dropped = start_job(start, 3, "a")
    for rank in others:
        rank.tell("gradbus.rejoin(shrink=True, timeout=1) or sys.exit()")
    assert [rank.wait() for rank in others] == [0, 0]
    assert "end this process" in dropped.tell("gradbus.rejoin(shrink=True)").hear()


def test_a_loss_reaches_a_group_without_the_lost_rank_as_a_loss(start):
    bystander, witness = start_job(start, 2, "a")
    witness.tell("join('b')")
    victim = start(0, 2, "join('b')")
    assert (witness.hear(), victim.hear()) == ("None", "None")
    bystander.tell("total()")
    victim.die()
    assert witness.tell("groups[1].barrier().wait()").hear().startswith("RankLostError (0,)")
    witness.tell("gradbus.rejoin(shrink=True)")
    error = bystander.hear()
    assert error.startswith("RankLostError ()")
    assert f"rank 0 (pid {victim.pid}) died" in error
    bystander.tell("gradbus.rejoin(shrink=True)")
    assert (witness.hear(), bystander.hear()) == ("None", "None")
    assert witness.tell("[group.world_size for group in groups]").hear() == "[2, 1]"


@pytest.mark.parametrize(
    ("bug", "in_handler", "expected"),
    [
        ("raises", True, ["AbortedError", "ZeroDivisionError"]),
        ("mismatches", True, ["MismatchError"] * 2),
        ("raises", False, ["AbortedError"] * 2),
    ],
)
def test_an_error_of_the_program_ends_the_recovery_loop(daemon, bug, in_handler, expected):
    ticket = gradbus.Client().ticket()

    def loop(group):
        while True:
            try:
                if bug == "raises":
                    group.barrier(timeout=60 / (1 - group.rank)).wait()
                group.all_reduce(bytearray(1 + group.rank)).wait()
            except (RuntimeError, ZeroDivisionError):
                if in_handler:
                    gradbus.rejoin()
            if not in_handler:
                gradbus.rejoin()

    def body(rank):
        with pytest.raises((RuntimeError, ZeroDivisionError)) as caught:
            loop(gradbus.connect().join(ticket, rank, 2))
        return caught.typename

    assert run_processes(2, body) == expected
