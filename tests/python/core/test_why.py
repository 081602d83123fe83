"""What `gradbus why` says of real processes."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import gradbus
from harness import eventually, run, run_group, run_processes, status

pytestmark = pytest.mark.usefixtures("daemon")


def why(*arguments):
    outcome = run("gradbus", "why", *arguments)
    assert outcome.returncode in (0, 5), outcome.stderr
    return outcome.stdout


def once_it_says(text):
    return eventually(lambda: text in (said := why()) and said)


@pytest.fixture
def stalled():
    """This process is rank 0. It waits at a second barrier for two processes that idle."""
    ticket = gradbus.connect().ticket()
    script = f"""
import gradbus, sys
group = gradbus.connect().join({ticket!r}, int(sys.argv[1]), 3)
group.barrier().wait()
input()
group.barrier().wait()
"""
    others = [
        subprocess.Popen([sys.executable, "-c", script, rank], stdin=subprocess.PIPE)
        for rank in "12"
    ]
    group = gradbus.connect().join(ticket, 0, 3, job_name="llama")
    group.barrier().wait()
    yield group.barrier(), others
    for process in others:
        process.kill()
        process.communicate()


def test_the_exit_code_tells_a_stall_from_health(stalled):
    fence, others = stalled
    once_it_says("has waited")
    assert [run("gradbus", "why", *flags).returncode for flags in ([], ["--json"])] == [5, 5]
    for process in others:
        process.stdin.write(b"\n")
        process.stdin.flush()
    fence.wait()
    assert run("gradbus", "why").returncode == 0


def test_a_late_rank_is_located_in_its_script_even_once_it_is_stopped(folder):
    ticket, script = gradbus.connect().ticket(), folder / "tr\x1bain.py"
    script.write_text(f"""import gradbus, threading
def load():
    threading.Event().wait()
group = gradbus.connect().join({ticket!r}, 1, 2)
load()
""")
    with subprocess.Popen([sys.executable, script]) as late:
        try:
            group = gradbus.connect().join(ticket, 0, 2)
            group.barrier()
            once_it_says("in load")
            late.send_signal(signal.SIGSTOP)
            assert re.search(
                r"rank 1 is at .*threading.py:\d+ in wait, from tr\\x1bain.py:3 in load, "
                r"from tr\\x1bain.py:5 in <module>",
                once_it_says("stopped by a signal"),
            )
        finally:
            late.kill()


def test_a_trace_shows_the_operation_that_waits_throughout(stalled, folder):
    once_it_says("has waited")
    outcome = run("gradbus", "trace", "--duration", "200ms", "-o", folder / "trace.json")
    assert "1 operation still waiting" in outcome.stdout
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    spans = [each for each in events if each["ph"] == "X"]
    assert [(tracks[span["tid"]], span["name"]) for span in spans] == [
        ("group world", "barrier (unfinished)"),
        ("group world, rank 0", "waits for other ranks"),
    ]
    for span in spans:
        assert (span["ts"], span["args"]["awaited_ranks"]) == (0, [1, 2])
        assert span["dur"] >= 200_000


def test_a_slow_rank_is_running_and_the_job_goes_on_when_it_comes(stalled):
    fence, others = stalled
    assert re.search(
        r"operation 2 \(barrier\) has waited [\d.]+ s for ranks 1, 2\n"
        r"    ranks 1, 2: running; last finished operation 1 \(barrier\) [\d.]+ s ago\n",
        once_it_says("has waited"),
    )
    for process in others:
        process.stdin.write(b"\n")
        process.stdin.flush()
    fence.wait()
    assert "has waited" not in why()


def test_tells_stopped_from_running_from_gone(stalled):
    fence, (first, second) = stalled
    second.send_signal(signal.SIGSTOP)
    said = once_it_says(f"rank 2 (pid {second.pid}): stopped")
    assert f"rank 1 (pid {first.pid}): running" in said
    first.kill()
    with pytest.raises(gradbus.RankLostError):
        fence.wait()
    assert f"rank 1 (pid {first.pid}): gone; last finished operation 1" in why()


def test_json_has_who_arrived_when(stalled):
    def history():
        (found,) = json.loads(why("--json"))["groups"]
        return found["history"]

    eventually(lambda: len(history()) == 2)
    finished, waiting = history()
    assert finished["finished"]
    assert finished["arriving_seconds"] == max(finished["arrival_seconds"])
    assert waiting["arrival_seconds"] == [0, -1, -1]


def test_shows_ranks_that_wait_for_each_other_in_two_groups():
    ticket = gradbus.Client().ticket()

    def crossed(rank):
        first, second, done = (gradbus.connect().join(ticket, rank, 2, name=n) for n in "abc")
        (first, second)[rank].barrier()
        said = eventually(lambda: (text := why()).count("has waited") == 2 and text)
        done.barrier().wait()
        return said

    said, _ = run_processes(2, crossed)
    assert re.search(
        r'rank 1 \(pid \d+\): running; waits for operation 1 \(barrier\) of group "b"', said
    )
    assert re.search(
        r'rank 0 \(pid \d+\): running; waits for operation 1 \(barrier\) of group "a"', said
    )


def test_names_a_persistent_straggler():
    def body(group):
        for _ in range(30):
            if group.rank == 2:
                time.sleep(0.03)  # Its computation.
            group.barrier().wait()
        said = why()
        group.barrier().wait()
        return said

    assert re.findall(r"straggler: rank (\d)", run_group(3, body)[0]) == ["2"]


def test_names_the_first_rank_with_a_non_finite_gradient_even_after_the_job():
    def body(group):
        data = np.ones(4)
        group.all_reduce(np.full(1, np.inf), op="min")
        for step in range(4):
            if (step, group.rank) == (1, 2):
                data[3] = np.nan
            group.all_reduce(data).wait()
        seen = run("gradbus", "status").stdout
        group.barrier().wait()
        return seen

    first = r"non-finite.*rank 2\b.*operation 3\b"
    assert re.search(first, run_group(3, body)[0])
    assert re.search(first, once_it_says("(ended)"))


def test_fits_one_screen_and_names_stay_text():
    name, client = 'a\n"b" \x1b[2J', gradbus.connect()
    assert why() == "No group is running.\n"
    groups = [
        client.join(client.ticket(), 0, 1, name=name, job_name=f"{name}{n}") for n in range(30)
    ]
    assert why() == "Nothing is stalled in 30 groups.\n"
    for group in groups:
        group.abort(name)
    said = why()
    assert len(said.splitlines()) <= 24
    assert "more; name a job" in said
    assert "\x1b" not in said
    assert why(f"{name}7").count("failed") == 1
    assert why(str(status()["jobs"][7]["id"])).splitlines()[0] == why(f"{name}7").splitlines()[0]


@pytest.mark.parametrize(
    ("job", "code", "text"),
    [
        ("absent\x1b", 4, r'no job has the name or number "absent\x1b"; '),
        (os.fsdecode(b"\xff\x1b"), 2, r'the job "\xff\x1b" is not UTF-8; '),
    ],
)
def test_says_that_there_is_no_such_job(job, code, text):
    outcome = run("gradbus", "why", job)
    assert outcome.returncode == code
    assert outcome.stderr.startswith(f"gradbus: {text}")
