"""How `gradbus run` replaces or drops failed ranks, and when it ends the job instead."""

import json
import os
import signal
import sys

import pytest

from harness import eventually, is_running, run

# A rank calls `fault(step)` before each step. All ranks agree on the step after every failure.
TRAINER = """
import gradbus, time
from array import array
def total(group, value, op="sum"):
    data = array("q", [value])
    group.all_reduce(data, op=op).wait()
    return data[0]
def rejoin(group):
    while True:
        try:
            return group.rejoin(shrink=os.environ["GRADBUS_RECOVERY"] == "shrink")
        except gradbus.DeadlineExceededError:
            pass
def train(fault, timeout=None):
    group, step = gradbus.connect().join(), 0
    while step < 3:
        try:
            step = total(group, step, "max")
            group._handle.set_timeout(timeout or 0)
            if restarts == 0:
                fault(step)
            result, step = total(group, rank + 1), step + 1
        except gradbus.GradbusError:
            rejoin(group)
    say(rank, restarts, result)
"""


@pytest.mark.parametrize(("nodes", "victim"), [(1, 0), (2, 3)])
@pytest.mark.parametrize("fault", ["die()", "sys.exit(3)", "die(signal.SIGSTOP)"])
def test_only_the_failed_rank_is_replaced(launch_job, nodes, victim, fault):
    timeout = 500 if "STOP" in fault else None
    script = TRAINER + f"train(lambda step: (rank, step) == ({victim}, 1) and {fault}, {timeout})"
    job = launch_job(script, "-n", str(4 // nodes), "--max-restarts=1", nodes=nodes)
    assert job.finish() == [f"{rank} {int(rank == victim)} 10" for rank in range(4)]
    assert "replacing it (restart 1 of 1)" in job.errors


def test_a_rank_that_hangs_is_killed_with_all_its_children(launch_job, folder):
    script = """
import subprocess
def hang(step):
    if (rank, step) == (1, 1):
        for options in ({}, {"process_group": 0}, {"start_new_session": True}):
            say("child", subprocess.Popen(["sleep", "1000"], **options).pid)
        signal.pause()
train(hang, 500)
"""
    job = launch_job(TRAINER + script, "-n", "2", "--max-restarts=1")
    lines = job.finish()
    assert lines[:2] == ["0 0 3", "1 1 3"]
    assert len(lines) == 5
    eventually(lambda: not any(is_running(int(line.split()[1])) for line in lines[2:]))
    assert "missed its deadline and was killed" in job.errors


def test_a_rank_that_is_late_because_it_waits_for_another_is_spared(launch_job):
    script = """
import gradbus, time
client = gradbus.connect()
first = client.join(None, rank, 2, name="first") if rank < 2 else None
second = client.join(None, rank - 1, 2, name="second") if rank > 0 else None
if rank == 0:
    try:
        first.barrier(timeout=0.2).wait()
    except gradbus.DeadlineExceededError:
        open("rank 1 is late", "w").close()
    first.rejoin()
elif rank == 1:
    second.barrier().wait()
    first.rejoin()
else:
    while not os.path.exists("rank 1 is late"):
        time.sleep(0.01)
    time.sleep(1.5)  # The launcher would have acted by now.
    second.barrier().wait()
client.join().barrier().wait()
say(rank, restarts)
"""
    assert launch_job(script, "-n", "3", "--max-restarts=1").finish() == ["0 0", "1 0", "2 0"]


@pytest.mark.parametrize("hang", ["die(signal.SIGSTOP)", "signal.pause()"])
def test_a_rank_that_hangs_during_a_recovery_is_replaced_too(launch_job, hang):
    script = f"""
def fault(step):
    if step == 1 and rank > 0:
        die() if rank == 1 else {hang}
train(fault, 1000)
"""
    job = launch_job(TRAINER + script, "-n", "3", "--max-restarts=2")
    # The first replacement's join may time out together with the survivor's, also repeatedly.
    assert job.finish() in (["0 0 6", f"1 {starts} 6", "2 1 6"] for starts in range(1, 7))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_private_daemon_is_replaced(launch_job, number):
    script = f"""
import json, subprocess
def fault(step):
    if (rank, step) == (0, 1) and not os.path.exists("done"):
        open("done", "w").close()
        status = json.loads(subprocess.check_output(["gradbus", "status", "--json"]))
        os.kill(status["daemon"]["pid"], {int(number)})
    if (rank, step) == (1, 2):
        die()
train(fault)
"""
    job = launch_job(TRAINER + script, "-n", "2", "--max-restarts=1", nodes=0)
    assert job.finish() == ["0 0 3", "1 1 3"]
    assert ("has frozen; killing it" in job.errors) == (number == signal.SIGSTOP)


@pytest.mark.parametrize("node", [0, 1])
def test_the_launchers_of_several_nodes_outlive_a_daemon(launch_job, start_daemon, folder, node):
    script = """
def fault(step):
    if step == 1 and not os.path.exists("go"):
        say("waiting")
        while not os.path.exists("go"):
            time.sleep(0.01)
    if (rank, step) == (0, 2):
        die()
train(fault)
"""
    job = launch_job(TRAINER + script, "-n", "1", "--max-restarts=1", nodes=2)
    job.await_lines(2)
    socket = f"{folder}/{node}.sock"
    pid = json.loads(run("gradbus", "status", "--json", "--socket", socket).stdout)["daemon"]["pid"]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    start_daemon("--socket", socket)
    (folder / "go").touch()
    assert job.finish()[:2] == ["0 1 3", "1 0 3"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_job_ends_with_the_ranks_code_when_its_restarts_are_used_up(launch_job, nodes):
    script = "say(rank, restarts)\ndie() if rank == 1 else signal.pause()"
    job = launch_job(script, "-n", str(2 // nodes), "--max-restarts=2", nodes=nodes)
    assert job.finish(128 + signal.SIGKILL)[-3:] == ["1 0", "1 1", "1 2"]
    assert "(Killed), and --max-restarts 2 is used up; ending the job" in job.errors


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(
    ("fault", "code"), [("sys.exit(3)", 3), ("rank and sys.exit(3)", 3), ("rank and die()", 137)]
)
def test_a_script_that_does_not_recover_ends_the_job(launch_job, nodes, fault, code):
    script = f"""
import gradbus
world = gradbus.world()
world.barrier().wait()
say(restarts)
{fault}
try:
    world.barrier().wait()
except gradbus.RankLostError:
    sys.exit({code if code < 128 else 1})
"""
    job = launch_job(script, "-n", str(2 // nodes), "--max-restarts=100", nodes=nodes)
    assert job.finish(code) == ["0", "0"]


def test_an_error_that_the_replacement_repeats_ends_the_job(launch_job):
    script = "restarts = 0\ntrain(lambda step: rank and sys.exit(3))"
    job = launch_job(TRAINER + script, "-n", "2", "--max-restarts=100")
    job.finish(3)
    assert job.errors.count("replacing it") == 1


@pytest.mark.parametrize("code", [75, 76])
@pytest.mark.parametrize("nodes", [1, 2])
def test_ranks_may_ask_to_start_again_without_counting(launch_job, code, nodes):
    script = f"""
import gradbus
if restarts == 0 and (rank == 1 or {code} == 75):
    sys.exit({code})
if restarts == 0:
    signal.pause()
if (rank, restarts) == (0, 1):
    die()
gradbus.world().barrier().wait()
say(rank, restarts, os.environ["GRADBUS_REPLACEMENT"], os.environ["TORCHELASTIC_RESTART_COUNT"])
"""
    job = launch_job(script, "-n", str(2 // nodes), "--max-restarts=1", nodes=nodes)
    assert job.finish() == {75: ["0 2 1 0", "1 1 1 0"], 76: ["0 2 1 1", "1 1 0 1"]}[code]


@pytest.mark.parametrize("code", [75, 76])
def test_asking_to_start_again_is_not_endless(launch_job, code):
    job = launch_job("", "-n", "2", "--max-restarts=1", command=["sh", "-c", f"exit {code}"])
    job.finish(code)
    assert "keeps doing so; ending the job" in job.errors


def test_a_replacement_whose_start_a_second_failure_spoils_starts_again(launch_job):
    script = """
if (rank, restarts) == (1, 1):
    world = gradbus.world()
    total(world, 0, "max")
    total(world, 0)
def fault(step):
    if (rank, step) == (1, 1):
        die()
    if (rank, step) == (2, 1):
        starts.append(step)
        if len(starts) == 2:
            die()
starts = []
train(fault)
"""
    job = launch_job(TRAINER + script, "-n", "3", "--max-restarts=2")
    assert job.finish() == ["0 0 6", "1 2 6", "2 1 6"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_rank_that_is_killed_after_the_others_have_finished_fails_the_job(launch_job, nodes):
    script = """
import gradbus
gradbus.world().barrier().wait()
say(rank, restarts)
rank and die()
"""
    job = launch_job(script, "-n", str(2 // nodes), "--max-restarts=100", nodes=nodes)
    assert job.finish(128 + signal.SIGKILL) == ["0 0", "1 0"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_signal_to_a_launcher_ends_the_job_on_all_nodes(launch_job, nodes, number):
    job = launch_job("say(restarts)\nsignal.pause()", "-n", "1", "--max-restarts=9", nodes=nodes)
    job.await_lines(nodes)
    job.launchers[-1].send_signal(number)
    assert job.finish(128 + number) == ["0"] * nodes


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("fault", ["die()", "die(signal.SIGSTOP)"])
def test_the_job_goes_on_smaller(launch_job, nodes, fault):
    timeout = 500 if "STOP" in fault else None
    script = TRAINER + f"train(lambda step: (rank, step) == (0, 1) and {fault}, {timeout})"
    job = launch_job(script, "-n", str(4 // nodes), "--min-ranks=3", nodes=nodes)
    assert job.finish() == ["1 0 9", "2 0 9", "3 0 9"]
    assert "going on with 3 of 4 ranks" in job.errors


def test_a_rank_that_the_smaller_group_has_left_behind_is_killed(launch_job):
    script = """
def fault(step):
    if step == 1 and rank < 2:
        die(signal.SIGKILL if rank == 0 else signal.SIGSTOP)
    if step == 2:
        while os.path.exists(os.readlink("frozen")):
            time.sleep(0.01)
if rank == 1:
    os.symlink(f"/proc/{os.getpid()}", "frozen")
train(fault, 1000)
"""
    job = launch_job(TRAINER + script, "-n", "4", "--min-ranks=2")
    assert job.finish() == ["2 0 7", "3 0 7"]


def test_the_job_goes_on_without_a_node(launch_job):
    # The rank waits to die with its launcher, or it could finish these tiny steps first.
    fault = "(rank, step) == (2, 1) and (os.kill(os.getppid(), 9), signal.pause())"
    job = launch_job(f"{TRAINER}train(lambda step: {fault})", "-n", "1", "--min-ranks=2", nodes=3)
    assert job.launchers.pop().wait() == -signal.SIGKILL
    assert job.finish() == ["0 0 3", "1 0 3"]


def test_the_job_ends_when_too_few_ranks_are_left(launch_job):
    # The last rank stays, since it could finish these tiny steps before the launcher's signal came.
    script = "train(lambda step: signal.pause() if step == 2 else rank == step and die())"
    job = launch_job(TRAINER + script, "-n", "3", "--min-ranks=2")
    assert job.finish(128 + signal.SIGKILL) == []
    assert "fewer ranks than --min-ranks 2; ending the job" in job.errors


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ("--max-restarts 1 --min-ranks 1 true", "pass only one of them"),
        ("--min-ranks 3 true", "the job has only 2"),
        ("--max-restarts -1 true", "not in range"),
        ("--spares 1 python x.py", "pass --max-restarts too"),
        ("--spares 1 --max_restarts 1 bash x.sh", "needs a command such as python train.py"),
        ("--spares 1 --max_restarts 1 python -u", "needs a command such as python train.py"),
    ],
)
def test_bad_flags_are_refused(daemon, words, fix):
    refused = run("gradbus", "run", "-n", "2", *words.split())
    assert refused.returncode == 2
    assert fix in refused.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["own/show.py", "-m", "a b"],
        ["-u", "-W", "error", "-Xutf8", "own/show.py"],
        ["-P", "own/show.py"],
        ["-um", "own.show", "-c"],
        ["-mown.show"],
        ["own", "a"],
        ["-c", "exec(open('own/show.py').read())", "a"],
    ],
)
def test_with_spares_a_program_runs_as_python_would_run_it(daemon, folder, words):
    (folder / "own").mkdir()
    for name in ("show.py", "__main__.py"):
        (folder / "own" / name).write_text("""
import sys
print(sys.argv, sys.path, sys.flags, sys.warnoptions, __name__, globals().get("__file__"))
print(__package__, __spec__ and __spec__.name, vars(sys.modules["__main__"]) is globals())
""")
    flags = ["-n", "1", "--max-restarts=1", "--spares=1"]
    launched = run("gradbus", "run", *flags, sys.executable, *words, cwd=folder)
    direct = run(sys.executable, *words, cwd=folder)
    assert (launched.stdout, launched.returncode) == (direct.stdout, 0), launched.stderr


def test_a_spare_imports_only_what_is_safe_before_it_has_a_rank(launch_job, folder, monkeypatch):
    libraries = folder / "site-packages"
    libraries.mkdir()
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{libraries}")
    variables = {"lazy": "X", "set": "SET", "rank": "RANK", "device": "DEVICE"}
    for name, variable in (variables | {"probed": "X", "one": "X"}).items():
        (libraries / f"lib_{name}.py").write_text(f"import os\nvalue = os.getenv({variable!r})")
    (folder / "lib_own.py").write_text("import lib_plain")
    (libraries / "lib_plain.py").write_text("import os\ndict(os.environ), os.environ.copy()")
    script = """
import importlib.util
loaded = sorted(name for name in sys.modules if name.startswith("lib_"))
os.environ["SET"] = os.environ.get("SET", "") + "once"
os.environ["DEVICE"] = f"gpu{rank}"
import lib_own, lib_rank, lib_set, lib_device
importlib.import_module("lib_lazy"), importlib.util.find_spec("lib_probed")
if rank == 0:
    import lib_one
if restarts == 0:
    say(rank, os.getpid())
    signal.pause()
say("new", os.getpid(), *loaded, lib_rank.value, lib_set.value, lib_device.value, os.environ["SET"])
signal.pause()
"""
    job = launch_job(script, "-n", "2", "--max-restarts=1", "--spares=1")
    victim = job.await_lines(2)[1].split()[1]
    eventually(lambda: "a spare is ready" in job.errors)
    spare = job.errors.split("is ready (pid ")[1].split(")")[0]
    os.kill(int(victim), signal.SIGKILL)
    assert job.await_lines(3)[2] == f"new {spare} lib_lazy lib_plain lib_set 1 once gpu1 once"
