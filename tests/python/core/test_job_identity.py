"""Ranks without a ticket meet those of their own launch, and no others."""

import os
import subprocess
import sys

import pytest

import gradbus
from harness import eventually, run, status

# Sums its first argument over the job, and prints the sum or the error.
RANK = """
import array, sys, gradbus
try:
    total = array.array("d", [float(sys.argv[1])])
    gradbus.connect().join(timeout=60).all_reduce(total).wait()
    print(total[0])
except gradbus.GradbusError as error:
    print(error)
"""
BY_HAND = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}


def start(variables, *arguments, **options):
    return subprocess.Popen(
        [sys.executable, "-c", RANK, *arguments],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


def start_through_launcher(variables, value, *launcher_arguments):
    launcher = (
        "import os, subprocess, sys\n"
        f"subprocess.run({[sys.executable, '-c', RANK, value]}, env=os.environ | {variables})"
    )
    command = [sys.executable, "-c", launcher, *launcher_arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def output(process):
    return process.communicate()[0].strip()


def await_ranks(count):
    eventually(
        lambda: sum(len(g["ranks"]) for job in status()["jobs"] for g in job["groups"]) == count
    )


@pytest.mark.parametrize(
    ("arguments", "elsewhere"),
    [(["0.5", "--lr=0.1"], False), (["0.25", "--lr=0.0"], False), (["0.5", "--lr=0.0"], True)],
)
def test_another_program_on_the_same_port_is_refused_and_harms_nobody(
    arguments, elsewhere, daemon, folder
):
    first = start({**BY_HAND, "RANK": "0"}, "0.5", "--lr=0.0")
    await_ranks(1)
    other = start({**BY_HAND, "RANK": "1"}, *arguments, cwd=folder if elsewhere else None)
    refusal = output(other)
    assert f"(pid {other.pid}) and rank 0 of" in refusal
    assert "give each its own MASTER_PORT" in refusal
    assert output(start({**BY_HAND, "RANK": "1"}, "0.5", "--lr=0.0")) == "1.0"
    assert output(first) == "1.0"


def test_the_commands_of_one_job_may_differ_in_ranks(daemon):
    ranks = [start({**BY_HAND, "RANK": f"{r}"}, "7", f"--device=cuda:{r}") for r in range(2)]
    assert [output(rank) for rank in ranks] == ["14.0"] * 2


def test_a_job_id_joins_different_commands_and_parts_equal_ones(daemon):
    ranks = [
        start({**BY_HAND, "RANK": str(rank), "GRADBUS_JOB_ID": job}, value)
        for job, rank, value in [("a", 0, "10"), ("b", 1, "10"), ("a", 1, "20"), ("b", 0, "300")]
    ]
    assert [output(rank) for rank in ranks] == ["30.0", "310.0", "30.0", "310.0"]


def test_the_same_program_from_another_launcher_is_refused(daemon):
    # Each launcher starts both ranks, but holds one back.
    launcher = f"""
import os, subprocess, sys
code = "import os, sys; os.environ['RANK'] == os.environ['ONLY'] or sys.exit(input())\\n" + {RANK!r}
os.environ.update({BY_HAND})
ranks = [
    subprocess.Popen([sys.executable, "-c", code, "7"], env=os.environ | dict(RANK=rank))
    for rank in sorted("01", key=os.environ["ONLY"].__eq__)
]
ranks[1].wait()
ranks[0].kill()
"""

    def launch(only):
        return subprocess.Popen(
            [sys.executable, "-c", launcher],
            env=os.environ | {"ONLY": only},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    with launch("0") as first:
        await_ranks(1)
        with launch("1") as other:
            assert "were started by different processes" in other.stdout.readline()
        run("gradbus", "abort", "1")
        assert "aborted" in first.stdout.readline()


def test_a_wrapper_around_each_rank_is_not_taken_for_its_launcher(daemon):
    ranks = [start_through_launcher({**BY_HAND, "RANK": str(rank)}, "7") for rank in range(2)]
    assert [output(rank) for rank in ranks] == ["14.0"] * 2


def test_two_scripts_that_got_one_ticket_through_the_same_port_are_not_summed(daemon, folder):
    ticket = gradbus.connect().ticket()

    def start_script(name, rank):
        (folder / name).write_text(RANK.replace("join(", f"join({ticket!r}, {rank}, 2, "))
        command = [sys.executable, folder / name, "7"]
        return subprocess.Popen(
            command, env=os.environ | BY_HAND, stdout=subprocess.PIPE, text=True
        )

    first = start_script("a.py", 0)
    await_ranks(1)
    assert "give each its own MASTER_PORT" in output(start_script("b.py", 1))
    assert output(start_script("a.py", 1)) == output(first) == "14.0"


def test_two_launches_of_mpich_do_not_meet(daemon):
    ranks = [
        start_through_launcher(
            {"PMI_RANK": str(rank), "PMI_SIZE": "2"}, value, "--control-port", f"node:{port}"
        )
        for port, rank, value in [(1, 0, "10"), (2, 1, "10"), (1, 1, "20"), (2, 0, "300")]
    ]
    assert [output(rank) for rank in ranks] == ["30.0", "310.0", "30.0", "310.0"]


def test_the_launcher_that_runs_inside_the_other_counts(daemon, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    variables = {"OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "x"}
    ranks = [
        start_through_launcher({**variables, "OMPI_COMM_WORLD_RANK": str(r)}, "7") for r in range(2)
    ]
    assert [output(rank) for rank in ranks] == ["14.0"] * 2
