import gc
import os
import secrets
import signal
import subprocess
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

import gradbus
import namespaces
from gradbus import _exit
from harness import ROOT, Daemon, eventually, is_running, private_daemons, run
from launched_job import LaunchedJob
from simulated_gpu import variables_for


@pytest.fixture
def folder(monkeypatch):
    """A folder with a short path, where any private daemon of the test lives and ends."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        monkeypatch.setenv("TMPDIR", name)
        monkeypatch.delenv("GRADBUS_SOCKET", raising=False)
        monkeypatch.setenv("GRADBUS_INTERFACE", "lo")
        # No test may read or make the key file of whoever runs it.
        monkeypatch.setenv("GRADBUS_JOB_KEY", secrets.token_hex(16))
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        yield Path(name)
        # Many tests ask only some of their ranks for an outcome, which must not fail pytest's exit.
        for handle in list(_exit._handles):
            handle.close()
        _exit._failures.clear()
        for report in private_daemons(Path(name)).values():
            pid = report["daemon"]["pid"]
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)
            eventually(lambda pid=pid: not is_running(pid))
        os.environ.pop("GRADBUS_SOCKET", None)


@pytest.fixture
def no_daemon(folder):
    if Path("/run/gradbus/gradbusd.sock").exists():
        pytest.skip("a system daemon runs here, so no client would start a private one")
    return folder


@pytest.fixture
def start_daemon(folder):
    os.environ["GRADBUS_SOCKET"] = str(folder / "gradbusd.sock")
    started = []

    def start(*flags, **options):
        started.append(Daemon(*flags, **options))
        return started[-1]

    yield start
    for running in started:
        if running.process.returncode is None:
            running.stop()


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def start_node(start_daemon, folder):
    def start(number, *flags):
        path = str(folder / f"{number}.sock")
        node = start_daemon("--socket", path, "--node-name", f"n{number}", *flags)
        node.socket = path
        return node

    return start


@pytest.fixture
def network(no_daemon, monkeypatch):
    if reason := namespaces.why_unavailable():
        pytest.skip(f"cannot make network namespaces: {reason}")
    monkeypatch.delenv("GRADBUS_INTERFACE")
    with namespaces.Network(3) as made:
        yield made


@pytest.fixture
def connect(network, folder):
    """Starts a daemon on that node, and returns a client of it."""
    started = []

    def start(node, *flags):
        path = str(folder / f"{node.name}.sock")
        started.append(Daemon("--socket", path, *flags, prefix=node.prefix))
        return gradbus.Client(path)

    yield start
    for daemon in started:
        daemon.stop()


@pytest.fixture
def launch_job(folder, request):
    """Starts a script under `gradbus run`, with a daemon for each node unless `nodes` is 0."""
    jobs = []

    def start(script, *flags, nodes=1, **options):
        sockets = [f"{folder}/{node}.sock" for node in range(nodes)] if nodes > 1 else []
        request.getfixturevalue("daemon" if nodes == 1 else "no_daemon")
        for socket in sockets:
            request.getfixturevalue("start_daemon")("--socket", socket)
        jobs.append(LaunchedJob(folder, script, *flags, sockets=sockets, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def simulation(folder, monkeypatch):
    """Daemons that start from now on find the simulated driver."""
    for name, value in variables_for(folder).items():
        monkeypatch.setenv(name, value)
    yield
    assert not (folder / "undefined-behaviour").exists()


@pytest.fixture
def gpu_daemon(simulation, daemon):
    return daemon


@pytest.fixture
def tls(folder):
    """Returns the flags for a certificate from an authority, made as docs/operating.md says."""

    def flags(authority):
        key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365"
        ca, own = folder / authority, folder / f"{authority}-node"
        if not own.with_suffix(".pem").exists():
            for command in (
                f"req -x509 {key} -subj /CN=gradbus-ca -keyout {ca}.key -out {ca}.pem",
                f"req -x509 {key} -subj /CN=gradbusd -addext subjectAltName=DNS:gradbusd "
                f"-CA {ca}.pem -CAkey {ca}.key -keyout {own}.key -out {own}.pem",
            ):
                subprocess.run(["openssl", *command.split()], check=True, capture_output=True)
        return ["--tls-cert", f"{own}.pem", "--tls-key", f"{own}.key", "--tls-ca", f"{ca}.pem"]

    return flags


@pytest.fixture(scope="session")
def packages():
    built = run(ROOT / "dev", "package")
    assert built.returncode == 0, built.stderr
    return ROOT / "build/packages"


@pytest.fixture(scope="session")
def installed(packages):
    """The tarball, unpacked where every user can run it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        with tarfile.open(next(packages.glob("*.tar.gz"))) as archive:
            archive.extractall(name, filter="data")
        yield next(Path(name).iterdir())


@pytest.fixture
def run_ranks(daemon, start_daemon, folder):
    """Calls `body(rank)` in one process for each rank, under torch.distributed."""
    import torch_ranks  # noqa: PLC0415 - most tests need no PyTorch

    def start(world_size, body, *, nodes=1, **options):
        sockets = [os.environ["GRADBUS_SOCKET"], *(f"{folder}/{n}.sock" for n in range(1, nodes))]
        for socket in sockets[1:]:
            start_daemon("--socket", socket)
        return torch_ranks.run(world_size, body, sockets, folder, **options)

    return start


def pytest_collection_finish():
    """Hides the imported modules from the garbage collector, which would scan them in each fork."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that use a package. They share a worker, because they write to build/."""
    for item in items:
        if {"packages", "bundle"} & set(item.fixturenames):
            item.add_marker(pytest.mark.packaged)
            item.add_marker(pytest.mark.xdist_group("build"))
