"""`gradbus run`, and finding the rank under other launchers."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradbus
import namespaces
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
        (["-n", "1", "train.py"], 127, "put python before a script's name"),
        (["-n", "0", "true"], 2, "not in range"),
        (["-n", "2"], 2, "A command is required"),
        (["true"], 2, "--ranks is required"),
    ],
)
def test_runs_command_line(arguments, code, text, daemon):
    done = run("gradbus", "run", *arguments)
    assert done.returncode == code
    assert text in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("-n 2 --monitor-interval 3 true", 'run has no option "--monitor-interval"'),
        ("-n 2 --nnodes 2 true", "pass --master-addr"),
        ("-n 2 --nnodes 1:4 true", "--nnodes"),
        ("-n 2 --node-rank 1 true", "--node-rank is 1, but must be less than --nnodes, which is 1"),
        ("-n 2 --nnodes 2 --standalone true", "--standalone excludes --nnodes"),
        ("-n 2 --master-port 0 true", "not in range"),
        (
            "MASTER_PORT=70000 -n 2 --nnodes 2 --master-addr 127.0.0.1 true",
            'MASTER_PORT is "70000"',
        ),
        ("GRADBUS_REDIRECT=yes -n 2 true", 'GRADBUS_REDIRECT is "yes"; set it to 1 or 0'),
    ],
)
def test_run_refuses_bad_options(line, text, daemon):
    variables, _, flags = line.partition("-n ")
    done = run("env", *variables.split(), "gradbus", "run", "-n", *flags.split())
    assert done.returncode == 2
    assert text in done.stderr


def test_run_says_when_pytorch_will_not_load_gradbus(daemon, monkeypatch):
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    assert "keeps PyTorch from loading gradbus" in run("gradbus", "run", "-n", "1", "true").stderr
    assert run("gradbus", "run", "-n", "1", "--no-redirect", "true").stderr == ""


def environments(folder, *launcher):
    """Returns the variables that a launcher gives to each of its ranks."""
    done = run(*launcher, "sh", "-c", 'env -0 > "$TMPDIR/env$RANK"')
    assert done.returncode == 0, done.stderr
    return [
        dict(entry.split("=", 1) for entry in path.read_text().split("\0")[:-1])
        for path in sorted(folder.glob("env*"))
    ]


def test_run_sets_what_torchrun_sets(daemon, folder, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    flags = ["--standalone", "--nproc_per_node=2"]
    theirs = environments(folder, "torchrun", *flags, "--local-addr=127.0.0.1", "--no-python")
    ours = environments(folder, "gradbus", "run", *flags)
    own_values = {"MASTER_PORT", "OMP_NUM_THREADS", "TORCHELASTIC_RUN_ID"}
    own_values |= {"TORCHELASTIC_ERROR_FILE", "TORCHELASTIC_USE_AGENT_STORE"}
    assert len(ours) == 2
    for expected, seen in zip(theirs, ours, strict=True):
        # Importing torch sets some, and the last is only for torchrun itself.
        names = {name for name in expected.keys() - os.environ if not name.startswith(("KMP", "_"))}
        names -= {"TORCHELASTIC_SIGNALS_TO_HANDLE"}
        assert {"RANK", *own_values} <= names <= seen.keys()
        assert {n: seen[n] for n in names - own_values} == {
            n: expected[n] for n in names - own_values
        }
        assert int(seen["OMP_NUM_THREADS"]) == max(1, len(os.sched_getaffinity(0)) // 2)
    assert ours[0]["MASTER_PORT"] == ours[1]["MASTER_PORT"]


def test_a_run_inside_another_has_its_own_port_and_keeps_the_switch(daemon, folder):
    (outer,) = environments(folder, "gradbus", "run", "-n", "1", "--master-port", "1")
    outside = ["gradbus", "run", "-n", "1", "--master-port", "1", "--no-redirect"]
    (inner,) = environments(folder, *outside, "gradbus", "run", "-n", "1")
    assert (outer["MASTER_PORT"], outer["GRADBUS_REDIRECT"]) == ("1", "1")
    assert (int(inner["MASTER_PORT"]) > 1, inner["GRADBUS_REDIRECT"]) == (True, "0")


@pytest.fixture
def on_nodes(start_daemon, folder):
    """Runs a command under one `gradbus run` for each list of flags, each with its own daemon."""
    launchers = []

    def start(flags_of_nodes, *command):
        with socket.create_server(("127.0.0.1", 0)) as free:
            master = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        for node, flags in enumerate(flags_of_nodes):
            start_daemon("--socket", path := folder / f"node{node}.sock")
            line = ["gradbus", "--socket", path, "run", *master, *flags.split(), *command]
            launchers.append(subprocess.Popen(line, stderr=subprocess.PIPE, text=True))
        return launchers

    yield start
    for launcher in launchers:
        with launcher:
            launcher.kill()


def test_run_spans_nodes_with_different_numbers_of_ranks(on_nodes, folder):
    script = f"""{SUM_OF_RANKS}
import torch, torch.distributed as dist
dist.init_process_group("gloo")
names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"
own = torch.tensor([int(os.environ[name]) for name in names])
seen = [torch.empty_like(own) for _ in range(3)]
dist.all_gather(seen, own)
assert [each.tolist() for each in seen] == [[0, 1, 0, 2], [0, 2, 1, 2], [1, 2, 1, 2]], seen
assert (dist.group.WORLD.name(), dist.get_rank()) == ("gradbus", group.rank)
dist.barrier()
"""
    nodes = ["--nnodes 2 --node-rank 0 -n 1", "--nnodes 2 --node-rank 1 --nproc-per-node 2"]
    for launcher in on_nodes(nodes, sys.executable, "-c", script):
        assert launcher.wait() == 0, launcher.stderr.read()
    assert sorted(path.name for path in folder.glob("rank *")) == EXPECTED


def test_run_spans_network_namespaces(start_daemon, folder, monkeypatch):
    if reason := namespaces.why_unavailable():
        pytest.skip(f"cannot make network namespaces: {reason}")
    monkeypatch.delenv("GRADBUS_INTERFACE")
    with namespaces.Network(3) as network:
        monkeypatch.setenv("MASTER_ADDR", network.nodes[0].address)
        lines = []
        for number, node in enumerate(network.nodes):
            start_daemon("--socket", path := folder / f"{number}.sock", prefix=node.prefix)
            flags = ["-n", "1", "--nnodes", "3", "--node_rank", str(number)]
            lines.append([*node.prefix, "gradbus", "--socket", path, "run", *flags])
        with ThreadPoolExecutor(3) as pool:
            for done in pool.map(
                lambda line: run(*line, sys.executable, "-c", SUM_OF_RANKS, timeout=60), lines
            ):
                assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in folder.glob("rank *")) == EXPECTED


@pytest.mark.parametrize("second", ["--nnodes 2 --node-rank 0", "--nnodes 3 --node-rank 1"])
def test_nodes_that_disagree_start_no_rank(on_nodes, folder, second):
    launchers = on_nodes(["-n 1 --nnodes 2", f"-n 1 {second}"], "touch", folder / "started")
    refused = eventually(lambda: [each for each in launchers if each.poll() is not None])[0]
    assert refused.returncode == 2
    assert "Each needs its own --node-rank, and all the same --nnodes" in refused.stderr.read()
    assert not (folder / "started").exists()


def test_a_node_says_what_it_waits_for_and_can_be_stopped(on_nodes):
    (launcher,) = on_nodes(["-n 1 --nnodes 2 --node-rank 1"], "true")
    assert (
        'waiting until 2 nodes have run with --master-addr "127.0.0.1"'
        in launcher.stderr.readline()
    )
    launcher.terminate()
    assert launcher.wait() == -signal.SIGTERM


def test_a_failure_on_one_node_ends_the_other(on_nodes):
    script = """
import os, gradbus
group = gradbus.world()
group.barrier().wait()
if group.rank == 1:
    os._exit(7)
group.barrier().wait()
"""
    nodes = [f"-n 1 --nnodes 2 --node-rank {node}" for node in range(2)]
    first, second = on_nodes(nodes, sys.executable, "-c", script)
    assert (first.wait(), second.wait()) == (1, 7)
    assert "RankLostError" in first.stderr.read()
