"""The manifests before a real API server, and a daemon set apart as a pod's would be."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

import gradbus
from harness import ROOT, eventually, join_here, run, status, sum_here

MANIFESTS = ROOT / "deploy/kubernetes"


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Of an API server on loopback, with no nodes."""
    folder = tmp_path_factory.mktemp("cluster")
    store, peers, port = free_ports(3)
    key = folder / "key.pem"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    (folder / "tokens").write_text("token,admin,admin,system:masters\n")
    etcd = f"""etcd --data-dir={folder}/etcd --listen-peer-urls=http://127.0.0.1:{peers}
        --listen-client-urls=http://127.0.0.1:{store} --advertise-client-urls=http://127.0.0.1:{store}
        --unsafe-no-fsync"""
    server = f"""kube-apiserver --etcd-servers=http://127.0.0.1:{store} --cert-dir={folder}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
        --endpoint-reconciler-type=none --token-auth-file={folder}/tokens
        --service-account-issuer=test --service-account-key-file={key}
        --service-account-signing-key-file={key} --service-cluster-ip-range=10.96.0.0/24"""
    command = f"""kubectl --kubeconfig=/dev/null --server=https://127.0.0.1:{port} --token=token
        --insecure-skip-tls-verify --cache-dir={folder}/cache --warnings-as-errors""".split()
    environment = {"PATH": os.environ["PATH"]}
    with (folder / "log").open("w") as log:
        servers = [
            subprocess.Popen(each.split(), stderr=log, env=environment) for each in (etcd, server)
        ]

    def call(*words, **options):
        assert all(each.poll() is None for each in servers), (folder / "log").read_text()[-2000:]
        return run(*command, *words, env=environment, **options)

    try:
        eventually(lambda: call("get", "--raw=/readyz").returncode == 0, seconds=120)
        yield call
    finally:
        for each in servers:
            each.kill()
            each.wait()


@pytest.mark.parametrize("name", sorted(path.name for path in MANIFESTS.iterdir()))
def test_the_api_server_takes_the_manifests(kubectl, name):
    kubectl("apply", "-f", MANIFESTS / "daemonset/namespace.yaml")
    applied = kubectl("apply", "--dry-run=server", "--validate=strict", "-k", MANIFESTS / name)
    assert applied.returncode == 0, applied.stderr
    misspelt = kubectl("kustomize", MANIFESTS / name).stdout.replace("runAsUser", "runAsUsr")
    assert "unknown field" in kubectl("apply", "--dry-run=server", "-f-", input=misspelt).stderr


def daemon_of(kubectl, name):
    """The variables and the volumes of the manifests' gradbusd, the latter by mount point."""
    created = kubectl("create", "--dry-run=client", "-o=json", "-k", MANIFESTS / name).stdout
    objects = json.loads("[" + created.replace("}\n{", "},{") + "]")
    (pod,) = [o["spec"]["template"]["spec"] for o in objects if o["kind"] in ("Job", "DaemonSet")]
    (daemon,) = [c for c in pod["containers"] + pod["initContainers"] if c["name"] == "gradbusd"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    return (
        {variable["name"]: variable.get("value") for variable in daemon.get("env", ())},
        {mount["mountPath"]: volumes[mount["name"]] for mount in daemon["volumeMounts"]},
    )


def test_the_gpu_daemons_get_what_nvidias_software_needs(kubectl):
    variables, mounts = daemon_of(kubectl, "job-sidecar-gpu")
    assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert variables["GRADBUS_REQUIRE_GPU"] == "true"

    variables, mounts = daemon_of(kubectl, "daemonset-mps")
    assert variables["GRADBUS_REQUIRE_GPU"] == "true"
    paths = {at: volume.get("hostPath", {}).get("path") for at, volume in mounts.items()}
    assert paths["/var/run/nvidia-container-devices/all"] == "/dev/null"
    assert paths[variables["CUDA_MPS_PIPE_DIRECTORY"]] == "/run/nvidia/mps/nvidia.com/gpu/pipe"
    assert paths["/dev/shm"] == "/run/nvidia/mps/shm"

    recipe = (ROOT / "deploy/Containerfile").read_text()
    assert "ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility\n" in recipe


def test_the_sidecar_meets_the_restricted_standard(kubectl):
    kubectl("create", "namespace", "strict")
    kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/warn=restricted")
    for name, meets in (("job-sidecar", True), ("job-sidecar-gpu", True), ("job-daemonset", False)):
        applied = kubectl("apply", "--dry-run=server", "-n", "strict", "-k", MANIFESTS / name)
        assert ("violate" not in applied.stderr) == meets, applied.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to become another user")
def test_a_job_runs_on_a_daemon_with_which_it_shares_only_a_folder(start_daemon, folder, installed):
    os.chown(folder, 47474, 47474)
    pod = f"""bwrap --unshare-pid --unshare-ipc --unshare-net --unshare-uts --clearenv --as-pid-1
        --ro-bind /usr /usr --ro-bind /lib /lib --ro-bind /lib64 /lib64
        --ro-bind {installed} /usr/local --proc /proc --dev /dev --perms 0755 --dir /run
        --bind {folder} /run/gradbus --remount-ro / --setenv PATH /usr/local/bin:/usr/bin
        setpriv --reuid=47474 --regid=47474 --clear-groups --no-new-privs""".split()
    if run(*pod, "true").returncode != 0:
        pytest.skip("cannot make namespaces")
    daemon = start_daemon(prefix=pod)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
        probe.connect(os.environ["GRADBUS_SOCKET"])
        pid = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
    try:
        assert status()["daemon"]["pid"] == 1
        trained = run("torchrun", "--standalone", "--nproc-per-node=2", ROOT / "examples/ddp.py")
        assert "final loss 0.0000" in trained.stdout, trained.stderr
        assert status()["counts"]["operations"] > 100

        # It notices a death without knowing the process.
        client = gradbus.connect()
        ticket = client.ticket()
        victim = "import gradbus, os, sys; g = gradbus.connect().join(sys.argv[1], 1, 2); input()"
        with subprocess.Popen(
            [sys.executable, "-c", victim, ticket], stdin=subprocess.PIPE
        ) as rank:
            group = client.join(ticket, 0, 2)
            rank.kill()
        with pytest.raises(gradbus.RankLostError, match="rank 1"):
            group.barrier().wait()

        groups = join_here()
        assert sum_here(groups) == 3
    finally:
        os.kill(pid, signal.SIGKILL)
        daemon.process.wait()
    with pytest.raises(gradbus.DaemonLostError):
        groups[0].barrier().wait()
