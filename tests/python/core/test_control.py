"""The control service and its command line."""

import json
import os
import pty
import re
import resource
import signal
import subprocess

import pytest

import gradbus
from harness import eventually, join_here, run, status, sum_here
from simulated_gpu import DRIVER

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become other users")


def grpcurl(*words, request=None):
    socket = f"unix://{os.environ['GRADBUS_SOCKET']}.grpc"
    return run(
        "grpcurl", "-plaintext", *(["-d", json.dumps(request)] if request else []), socket, *words
    )


def test_grpcurl_finds_and_drives_the_service(daemon):
    assert {"gradbus.v1.Control", "grpc.health.v1.Health"} <= set(grpcurl("list").stdout.split())
    groups = join_here(job_name="mine")
    assert json.loads(grpcurl("gradbus.v1.Control/GetStatus").stdout)["jobs"][0]["name"] == "mine"
    assert "NotFound" in grpcurl("gradbus.v1.Control/Abort", request={"job": "other"}).stderr
    assert grpcurl("gradbus.v1.Control/Abort", request={"job": "mine"}).returncode == 0
    with pytest.raises(gradbus.AbortedError):
        sum_here(groups)
    for request, health in (({"undo": False}, "NOT_SERVING"), ({"undo": True}, "SERVING")):
        grpcurl("gradbus.v1.Control/Drain", request=request)
        assert json.loads(grpcurl("grpc.health.v1.Health/Check").stdout) == {"status": health}


def test_the_peer_port_offers_no_control(start_daemon):
    start_daemon("--peer-port", "0")
    listed = run("grpcurl", "-plaintext", status()["daemon"]["peer_address"], "list")
    assert "does not support the reflection API" in listed.stderr


def test_abort_ends_waits_with_its_reason_and_spares_other_jobs(daemon):
    victim, namesake = join_here(job_name="train"), join_here(job_name="train")
    waiting = victim[0].barrier()
    unclear = run("gradbus", "abort", "train")
    assert (unclear.returncode, "jobs 1, 2 are all called" in unclear.stderr) == (2, True)
    assert run("gradbus", "abort", "1", "--group", "absent").returncode == 4
    done = run("gradbus", "abort", "1", "--reason", "wrong\ndata", "--json")
    assert json.loads(done.stdout) == {"job_id": 1, "job_name": "train", "groups": ["world"]}
    with pytest.raises(gradbus.AbortedError, match=r'with gradbus abort on .*: "wrong\\ndata"'):
        waiting.wait()
    assert sum_here(namesake) == 3


def test_drain_refuses_new_jobs_and_waits_for_the_old(daemon):
    groups = join_here()
    assert run("gradbus", "drain", "--timeout", "0").returncode == 5
    assert run("gradbus", "status", "--ready").returncode == 5
    with pytest.raises(gradbus.DaemonUnavailableError, match="is draining"):
        join_here(1)
    with subprocess.Popen(["gradbus", "drain"], stderr=subprocess.PIPE, text=True) as draining:
        assert "Waiting" in draining.stderr.readline()
        assert sum_here(groups) == 3
        groups[0].abort("a job may still re-form")
        groups[1].leave()
        groups[0].rejoin(shrink=True)
        groups[0].leave()
    assert draining.returncode == 0
    assert run("gradbus", "drain", "--undo").returncode == 0
    assert run("gradbus", "status", "--ready").returncode == 0
    assert sum_here(join_here()) == 3


@needs_root
def test_users_see_and_control_their_own_jobs_and_administrators_all(daemon, folder, installed):
    folder.chmod(0o755)

    def as_user(uid, *words, groups=()):
        return run(installed / "bin/gradbus", *words, user=uid, group=uid, extra_groups=groups)

    def jobs_of(uid, **options):
        return [
            job["name"]
            for job in json.loads(as_user(uid, "status", "--json", **options).stdout)["jobs"]
        ]

    roots = join_here(job_name="root's")
    os.seteuid(1001)
    try:
        client = gradbus.Client()
    finally:
        os.seteuid(0)
    own = client.join(client.ticket(), 0, 1, job_name="own")
    assert (jobs_of(1001), jobs_of(1002), jobs_of(0)) == (["own"], [], ["root's", "own"])
    for command in ("why", "abort"):
        assert as_user(1001, command, "root's").returncode == 4
    for command in ("drain", "config reload", "config set max-groups=1"):
        refused = as_user(1001, *command.split())
        assert (refused.returncode, "does not administer" in refused.stderr) == (3, True)
    (folder / "out").mkdir(mode=0o777)
    os.chown(folder / "out", 1001, 1001)
    trace = [installed / "bin/gradbus", "trace", "--json", "-o", folder / "out/trace"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(trace, user=1001, **pipes) as tracing:
        tracing.stderr.readline()
        sum_here(roots)
        assert as_user(1001, "abort", "own").returncode == 0
        daemon.wait_for_log("gradbus abort")
        tracing.terminate()
        assert json.loads(tracing.stdout.read())["operations"] == 0
    with pytest.raises(gradbus.AbortedError, match="1001"):
        own.barrier().wait()

    assert jobs_of(1002, groups=[500]) == []
    run("gradbus", "config", "set", "admin-group=500")
    assert "root's" in jobs_of(1002, groups=[500])
    assert as_user(1002, "drain", "--undo", groups=[500]).returncode == 0


def test_tcp_takes_only_the_authoritys_callers(start_daemon, tls):
    served = [flag.replace("--tls", "--control-tls") for flag in tls("ours")]
    start_daemon("--control-address", "127.0.0.1:0", *served)
    address = status()["daemon"]["control_address"]
    os.environ.pop("GRADBUS_SOCKET")
    remote = ["gradbus", "status", "--json", "--address", address]
    assert json.loads(run(*remote, *tls("ours")).stdout)["administrator"]
    stranger = run(*remote, *tls("theirs")[:4], *tls("ours")[4:])
    assert (stranger.returncode, "each side's authority" in stranger.stderr) == (1, True)
    assert run(*remote).returncode == 2
    trusting = ["grpcurl", "-cacert", tls("ours")[5], "-servername", "gradbusd"]
    assert run(*trusting, "-cert", tls("ours")[1], "-key", tls("ours")[3], address, "list").stdout
    for caller in (trusting, ["grpcurl", "-plaintext"]):
        assert run(*caller, "-connect-timeout", "0.5", address, "list").returncode != 0


def test_top_shows_queues_and_redraws_on_a_terminal(daemon):
    groups = join_here(job_name="\x1b[31m")
    for _ in range(3):
        groups[0].barrier()
    command = ["gradbus", "top", "--interval", "20ms", "--count", "2"]
    piped = run(*command).stdout
    assert len(re.findall(r"world +ready +2/2 +0 +0 B +3 ", piped)) == 2
    assert "\x1b" not in piped
    assert [
        len(json.loads(line)["jobs"]) for line in run(*command, "--json").stdout.splitlines()
    ] == [1, 1]
    screen, terminal = pty.openpty()
    subprocess.run(command, stdout=terminal, check=True)
    assert os.read(screen, 4096).startswith(b"\x1b[H\x1b[J")
    os.close(screen), os.close(terminal)


def doctor():
    outcome = run("gradbus", "doctor", "--json")
    return outcome.returncode, {c["name"]: c for c in json.loads(outcome.stdout)["checks"]}


def test_doctor_reduces_and_leaves_nothing(no_daemon):
    code, checks = doctor()
    assert code == 0
    assert {"socket", "versions", "limits", "driver", "nccl", "mps", "interface"} <= set(checks)
    assert checks["reduction"]["verdict"] == checks["ucx"]["verdict"] == "OK"
    assert status()["counts"]["operations"] == 1
    eventually(lambda: status()["jobs"] == [])


def test_doctor_says_how_to_fix_what_it_finds(start_daemon, folder):
    code, checks = doctor()
    assert (code, checks["socket"]["verdict"]) == (5, "FAILED")
    assert "start" in checks["socket"]["fix"]
    (folder / "no-peer-access").touch()
    gpus = {"LD_LIBRARY_PATH": str(DRIVER.parent), "GRADBUS_SIM_DIR": str(folder)}
    start_daemon(
        "--nccl=/no/such.so",
        env=os.environ | gpus | {"CUDA_MPS_PIPE_DIRECTORY": str(folder)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512)),
    )
    code, checks = doctor()
    assert (code, checks["driver"]["verdict"], checks["nccl"]["verdict"]) == (5, "OK", "FAILED")
    for name, fix in {
        "limits": "ulimit -n",
        "nccl": "set nccl",
        "interface": "set interface",
    }.items():
        assert fix in checks[name]["fix"]


def test_doctor_reduces_on_each_gpu_and_across_them(gpu_daemon):
    code, checks = doctor()
    names = ("driver", "nccl", "nvml", "peer-access", "mps", "gpu0", "gpu7", "gpus")
    assert (code, {checks[name]["verdict"] for name in names}) == (0, {"OK"})
    assert "a3a3 to the right result" in checks["gpu3"]["finding"]
    assert status()["counts"]["operations"] == 10
    assert status()["daemon"]["communicators"] == 0
    assert [int(gpu["mapped_buffers"]) for gpu in status()["daemon"]["gpus"]] == [0] * 8


@pytest.mark.parametrize(
    ("fault", "name", "verdict", "text"),
    [
        ("kernel-fault", "gpu0", "FAILED", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("nccl-error no-peer-access", "gpus", "FAILED", "unhandled system error"),
        ("refuse-handles", "gpu2", "WARNING", "only through copies"),
        ("old-nccl", "nccl", "WARNING", "2.27.2 is too old for GPUs on several nodes"),
        ("no-nvml", "nvml", "WARNING", "NVML, which fails with error 9"),
        ("no-nvml no-peer-access", "nvml", "FAILED", "NVML, which fails with error 9"),
        ("peers-in-pairs", "peer-access", "WARNING", "between GPUs 0 and 2, 0 and 3, 0 and 4"),
        ("control", "mps", "OK", "a killed trainer can hang or corrupt"),
    ],
)
def test_doctor_finds_what_is_wrong_with_gpus(
    simulation, start_daemon, folder, fault, name, verdict, text
):
    for each in fault.split():
        (folder / each).touch()
    daemon = start_daemon(env=os.environ | {"CUDA_MPS_PIPE_DIRECTORY": str(folder)})
    check = doctor()[1][name]
    assert check["verdict"] == verdict
    assert text in check["finding"]
    if fault == "kernel-fault":
        assert daemon.process.wait(60) == 1


@pytest.mark.parametrize(("mib", "verdict"), [(64, "WARNING"), (2048, "OK")])
def test_doctor_measures_the_daemons_dev_shm(simulation, start_daemon, mib, verdict):
    sized = f"bwrap --dev-bind / / --size {mib << 20} --tmpfs /dev/shm".split()
    if run(*sized, "true").returncode != 0:
        pytest.skip("cannot make a mount namespace")
    daemon = start_daemon(prefix=sized)
    try:
        check = doctor()[1]["shm"]
    finally:
        os.kill(status()["daemon"]["pid"], signal.SIGINT)
        daemon.process.wait(60)
    assert check["verdict"] == verdict
    assert f"has {(mib << 20) // 10**6} MB free" in check["finding"]


def test_version_needs_no_daemon(start_daemon):
    ours = gradbus.__version__
    assert json.loads(run("gradbus", "version", "--json").stdout) == {
        "gradbus": ours,
        "gradbusd": None,
    }
    start_daemon()
    assert run("gradbus", "VERSION").stdout == f"gradbus {ours}\ngradbusd {ours}\n"


# zsh completes only at a terminal, so its builtins are stood in for.
COMPLETE = {
    "bash": 'source <(gradbus completion bash); COMP_WORDS=(gradbus "$@"); COMP_CWORD=$#;'
    '_gradbus; echo "${COMPREPLY[@]}"',
    "zsh": "compdef() {}; compadd() { echo ${(P)2} }; source <(gradbus completion zsh);"
    'words=(gradbus "$@"); CURRENT=$#words; _gradbus',
}


@pytest.mark.parametrize("shell", COMPLETE)
def test_completes_commands_flags_keys_and_jobs(daemon, shell):
    groups = join_here(job_name="$(false)")
    for words, offers in (
        (["d"], "doctor drain"),
        (["drain", "--u"], "--undo"),
        (["--json", "config", "set", "log"], "log-level"),
        (["abort", ""], "1"),
    ):
        assert run(shell, "-c", COMPLETE[shell], shell, *words).stdout == f"{offers}\n"
    assert sum_here(groups) == 3
