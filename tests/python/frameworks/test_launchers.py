"""`gradbus run`, and finding the rank under other launchers."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gradbus
from harness import eventually, is_running, run, run_processes

SUM_OF_RANKS = """
import array, os, pathlib, gradbus
group = gradbus.world()
total = array.array("i", [group.rank])
group.all_reduce(total).wait()
pathlib.Path(os.environ["TMPDIR"], f"rank {group.rank} of {group.world_size}: {total[0]}").touch()
"""
PMI = {"PMI_RANK": "1", "PMI_SIZE": "4"}
EXPECTED = [f"rank {rank} of 3: 3" for rank in range(3)]


@pytest.mark.parametrize("launcher", ["gradbus", "torchrun", "mpirun", "msrun"])
def test_ranks_find_each_other_under(launcher, no_daemon):
    script = no_daemon / "script.py"
    script.write_text(SUM_OF_RANKS)
    command = {
        "gradbus": ["gradbus", "run", "-n", "3", sys.executable],
        "torchrun": ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"],
        "mpirun": [
            os.environ["GRADBUS_TEST_MPIRUN"],
            "--allow-run-as-root",
            "--oversubscribe",
            "-n",
            "3",
            sys.executable,
        ],
        "msrun": ["msrun", "--worker_num=3", "--local_worker_num=3", "--join=True"],
    }[launcher]
    done = run(*command, script, cwd=no_daemon)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in no_daemon.glob("rank *")) == EXPECTED


def slurm(rank, step):
    """What srun documents that it sets."""
    return {
        "SLURM_JOB_ID": "17",
        "SLURM_STEP_ID": str(step),
        "SLURM_PROCID": str(rank),
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "2",
    }


def test_two_slurm_steps_do_not_meet(daemon):
    def body(index):
        os.environ.update(slurm(rank=index % 2, step=index // 2))
        total = bytearray([index])
        gradbus.world().all_reduce(total).wait()
        return total[0]

    assert run_processes(4, body) == [1, 1, 5, 5]


@pytest.mark.parametrize(
    ("environment", "outcome"),
    [
        ({}, "0 of 1"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, "0 of 1"),  # A batch script.
        ({**slurm(1, 0), "RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "x"}, "0 of 1"),
        ({**slurm(1, 0), "RANK": "0", "WORLD_SIZE": "1"}, 'but Slurm has set SLURM_PROCID="1"'),
        ({**slurm(1, 0), "RANK": "0", "WORLD_SIZE": "2"}, 'says RANK="0" and WORLD_SIZE="2", but'),
        ({"GRADBUS_RANK": "0", "GRADBUS_WORLD_SIZE": "1", **PMI}, "but mpiexec has set PMI_RANK"),
        ({"GRADBUS_WORLD_SIZE": "4"}, "one of several ranks, but GRADBUS_RANK is not set"),
        ({"RANK": "0"}, 'RANK="0" says that this process is one of several ranks, but WORLD_SIZE'),
        ({"SLURM_PROCID": "3"}, "but SLURM_STEP_NUM_TASKS is not set"),
        ({"RANK": "0", "WORLD_SIZE": "1", "PMI_SIZE": "4"}, "but PMI_RANK is not set"),
        ({"LOCAL_RANK": "1"}, 'LOCAL_RANK="1" says that this process is one of several ranks'),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "1"}, "0 of 1"),
        (
            {**slurm(0, 0), "SLURM_STEP_TASKS_PER_NODE": "1(x2)"},
            "Slurm has spread the ranks over several nodes, but MASTER_ADDR and MASTER_PORT",
        ),
        ({"RANK": "one", "WORLD_SIZE": "2"}, 'RANK is "one", but torchrun sets it to a number'),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "the rank is 2, but a world size of 2"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "there is no ticket, and no launcher says which job"),
    ],
)
def test_what_an_environment_means(environment, outcome, daemon):
    def body(_rank):
        os.environ.update(environment)
        try:
            return f"{gradbus.world().rank} of {gradbus.world().world_size}"
        except gradbus.GradbusError as error:
            return str(error)

    assert outcome in run_processes(1, body)[0]


def start_ranks(script, folder):
    """Each rank first starts a child, and writes down its pid."""
    preamble = (
        'sleep 600 & echo $! > "$TMPDIR/new$GRADBUS_RANK"; mv "$TMPDIR"/{new,child}$GRADBUS_RANK; '
    )
    command = ["gradbus", "run", "-n", "3", "bash", "-c", preamble + script]
    launcher = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    eventually(lambda: len(list(folder.glob("child*"))) == 3)
    return launcher, [int(path.read_text()) for path in folder.glob("child*")]


@pytest.mark.parametrize(
    ("ending", "code", "text"),
    [("exit 7", 7, "exited with code 7"), ("kill -KILL $$", 137, "was ended by signal 9")],
)
def test_run_stops_the_rest_when_one_fails(ending, code, text, daemon, folder):
    os.mkfifo(folder / "go")
    launcher, children = start_ranks(
        f'[ $GRADBUS_RANK = 1 ] || wait; read < "$TMPDIR/go"; {ending}', folder
    )
    Path(folder / "go").write_text("\n")
    message = launcher.communicate()[1]
    assert launcher.returncode == code
    assert message.startswith("gradbus: rank 1 (pid ")
    assert text in message
    eventually(lambda: not any(map(is_running, children)))


def test_run_passes_a_signal_on_and_kills_those_that_ignore_it(daemon, folder, monkeypatch):
    monkeypatch.setenv("GRADBUS_GRACE_PERIOD", "1s")
    launcher, children = start_ranks(
        'trap "" TERM; touch "$TMPDIR/deaf$GRADBUS_RANK"; sleep 600', folder
    )
    eventually(lambda: len(list(folder.glob("deaf*"))) == 3)
    launcher.send_signal(signal.SIGTERM)
    launcher.communicate()
    assert launcher.returncode == 128 + signal.SIGTERM
    eventually(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["-n", "2", "echo", "--json", "-n", "status"], 0, "--json -n status\n" * 2),
        (["--ranks=1", "--", "echo", "hello"], 0, "hello"),
        (["-n", "2", "no-such-program"], 127, 'cannot run "no-such-program"'),
        (["-n", "0", "true"], 2, "not in range"),
        (["-n", "2"], 2, "A command is required"),
        (["true"], 2, "--ranks is required"),
    ],
)
def test_runs_command_line(arguments, code, text, daemon):
    done = run("gradbus", "run", *arguments)
    assert done.returncode == code
    assert text in done.stdout + done.stderr
