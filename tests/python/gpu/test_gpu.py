"""GPU memory from Python, on the simulated driver. tests/gpu tests the client and the daemon."""

import ctypes
import importlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gradbus
from harness import (
    ROOT,
    eventually,
    operations_beside,
    run,
    run_group,
    run_processes,
    start_trace,
    status,
)
from simulated_gpu import DRIVER, Gpu, capsule_pointer


def ranks_in_status():
    return status()["jobs"][0]["groups"][0]["ranks"]


def test_dlpack_arrays_are_reduced_in_stream_order(gpu_daemon):
    def body(group):
        gpu = Gpu(group.rank)
        data, producer, consumer = (
            gpu.array([1, 2 + group.rank]),
            gpu.new_stream(),
            gpu.new_stream(),
        )
        gpu.pause(producer)
        fence = group.all_reduce(
            data, stream=SimpleNamespace(__cuda_stream__=lambda: (0, producer))
        )
        fence.wait_on(SimpleNamespace(ptr=consumer))
        assert not fence.done()
        assert not gpu.is_idle(consumer)
        gpu.resume()
        gpu.synchronize(consumer)
        summed = data.read()
        assert group.all_reduce(data, op="max").result().sum_of_squares == 29
        assert data.asked_streams == [producer, 1]
        return summed

    assert run_group(2, body) == [[2, 5], [2, 5]]


def test_status_shows_gpus_exports_and_staging(gpu_daemon):
    def body(group):
        gpu = Gpu(group.rank)
        data = gpu.array([1] * 256, "pooled" if group.rank == 1 else "shared")
        for _ in range(3):
            group.all_reduce(data).wait()
        if group.rank == 0:
            daemon, text = status()["daemon"], run("gradbus", "status").stdout
            assert [int(each["mapped_buffers"]) for each in daemon["gpus"]] == [1, 1]
            assert [rank["gpu"] for rank in ranks_in_status()] == [
                g["uuid"] for g in daemon["gpus"]
            ]
            assert [int(rank["staged_bytes"]) for rank in ranks_in_status()] == [0, 3 * 2 * 1024]
            assert "a0a0 (Simulated GPU): 1 buffer mapped, 1.0 KiB\n" in text
            assert "NCCL communicator" not in text
            gradbus.connect().unshare(data)
            assert int(status()["daemon"]["gpus"][0]["mapped_buffers"]) == 0
        group.barrier().wait()

    run_group(2, body)


def test_why_names_a_rank_whose_stream_is_stuck(gpu_daemon):
    def body(group):
        gpu = Gpu()
        data, stream = gpu.array([1]), gpu.new_stream()
        if group.rank == 1:
            gpu.pause(stream)
        fence = group.all_reduce(data, stream=stream)
        if group.rank == 1:
            eventually(lambda: "for rank 1 to hand over data" in run("gradbus", "why").stdout)
            gpu.resume()
        fence.wait()

    run_group(2, body)


@pytest.mark.parametrize(
    ("gpus", "fault", "path"),
    [
        ((0, 0), "", "one GPU"),
        ((0, 1), "", "peer copies"),
        ((0, 1), "no-peer-access", "NCCL"),
        ((0, 1, 2, 3), "peers-in-pairs", "peer copies and NCCL"),
    ],
)
def test_status_names_the_path_and_the_trace_shows_its_phases(
    gpus, fault, path, gpu_daemon, folder
):
    (folder / fault).touch()
    trace = folder / "trace.json"

    def body(group):
        data = Gpu(gpus[group.rank]).array(np.ones(200_000))
        group.all_reduce(data).wait()
        text = run("gradbus", "status").stdout
        group.barrier().wait()
        return f"    GPU path: {path}\n" in text, "NCCL communicator" in text

    with start_trace(trace, "--duration=1m") as tracing:
        seen = run_group(len(gpus), body)
        tracing.terminate()
    assert set(seen) == {(True, "NCCL" in path)}
    spans = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"all-reduce", "waits for a batch", "kernels"} <= spans
    assert ("copies" in spans, "NCCL" in spans) == ("copies" in path, "NCCL" in path)


def test_a_copy_on_gpus_is_not_measured(gpu_daemon):
    def body(group):
        return group.broadcast(Gpu(group.rank).array([1, 2])).result().sum_of_squares

    assert np.isnan(run_group(2, body)).all()


def test_a_graph_replays_collectives_and_leaves_other_fences_alone(gpu_daemon):
    def body(group):
        gpu = Gpu(group.rank)
        data, other, stream, held = (
            gpu.array([1, 2]),
            gpu.array([1]),
            gpu.new_stream(),
            gpu.new_stream(),
        )
        group.all_reduce(other).wait()

        def step():
            fence = group.all_reduce(data, stream=stream)
            with pytest.raises(gradbus.InvalidArgumentError, match="only a stream can wait"):
                fence.wait()
            fence.wait_on(stream)
            fence.wait()

        replay = gpu.capture(stream, step)
        for _ in range(3):
            replay()
        gpu.synchronize(stream)
        gpu.pause(held)
        eager = group.all_reduce(other, stream=held)
        eager._wait_lazily_on(stream)
        assert not eager.done()
        gpu.resume()
        eager._flush_on(held)
        gpu.synchronize(stream)
        return data.read() + other.read()

    assert run_group(2, body) == [[8, 16, 4]] * 2


@pytest.mark.timeout(600)
def test_random_faults_on_gpus(folder):
    soak = ROOT / "tests/python/soak/soak.py"
    outcome = run(sys.executable, soak, "--gpus", "--seconds=10", "--faults=100")
    print(outcome.stdout)
    assert outcome.returncode == 0, outcome.stderr[-6000:]


@pytest.mark.parametrize("nccl", ["true", "false"])
def test_jobs_share_a_gpu_by_weight(nccl, simulation, start_daemon):
    daemon = start_daemon("--always-nccl", nccl, "--chunk-size", "4KiB")

    def body(_):
        gpu, client = Gpu(), gradbus.connect()
        groups = [client.join(client.ticket(), 0, 1, weight=weight) for weight in (300, 100)]
        buffers = [gpu.array(np.zeros(1 << 20)) for _ in groups]
        for group, data in zip(groups, buffers, strict=True):
            group.all_reduce(data).wait()
        return operations_beside(daemon, groups, buffers, 30)

    assert run_processes(1, body) == [pytest.approx(10, abs=3)]


def test_reduces_more_than_two_to_the_31_bytes(gpu_daemon):
    count = 2**29 + 12_345
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 * count:
        pytest.skip("needs 7 GB of memory")

    def body(group):
        values = np.zeros(count, "float32")
        values[[0, 2**29, -1]] = 1, 2, 3
        assert group.all_reduce(Gpu().array(values), scale=2).result().sum_of_squares == 56

    run_group(1, body)


def test_refusals_name_their_cause(gpu_daemon):
    def body(group):
        data = Gpu().array([[1, 2], [3, 4]])
        with pytest.raises(gradbus.InvalidArgumentError, match="stream is 'fast'"):
            group.all_reduce(data, stream="fast")
        data.like = data.like.T
        with pytest.raises(gradbus.UnsupportedError, match="on a GPU and not contiguous"):
            group.all_reduce(data)

    run_group(1, body)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a CUDA driver")
def test_a_daemon_without_cuda_says_so(daemon, simulation):
    def body(group):
        with pytest.raises(gradbus.UnsupportedError, match="there is no CUDA driver"):
            group.all_reduce(Gpu().array([1]))

    run_group(1, body)


def test_a_private_daemon_sees_every_gpu_and_uses_its_trainers_nccl(no_daemon, simulation):
    (no_daemon / "no-peer-access").touch()

    def body(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
        del os.environ["GRADBUS_NCCL"]
        gpu = Gpu()
        ctypes.CDLL(str(nccl))
        with gradbus.connect().join(tickets(rank), rank, 2) as group:
            return group.all_reduce(gpu.array([1])).result().sum_of_squares

    def tickets(rank):
        if rank == 0:
            (no_daemon / "draft").write_text(gradbus.connect().ticket())
            (no_daemon / "draft").rename(no_daemon / "ticket")
        eventually((no_daemon / "ticket").exists)
        return (no_daemon / "ticket").read_text()

    # As a framework's does, it lies where no loader would look.
    nccl = DRIVER.parent / "framework/libnccl.so.2"
    assert run_processes(2, body) == [4, 4]


def test_a_private_daemon_keeps_the_mig_instance_but_not_nccls_address(no_daemon, simulation):
    def body(_):
        os.environ.update(
            CUDA_VISIBLE_DEVICES="MIG-1", NCCL_COMM_ID="127.0.0.1:1", GRADBUS_ALWAYS_NCCL="true"
        )
        return gradbus.connect().join().all_reduce(Gpu().array([3])).result().sum_of_squares

    assert run_processes(1, body) == [9]


def test_a_daemon_that_requires_a_gpu_starts_only_with_one(simulation, start_daemon):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GRADBUS_REQUIRE_GPU": "true"}
    refused = run("gradbusd", f"--socket={os.environ['GRADBUS_SOCKET']}", env=hidden, timeout=60)
    assert refused.returncode == 1
    assert "require-gpu is set, but gradbusd cannot use GPU memory" in refused.stderr
    start_daemon("--require-gpu")


@pytest.mark.parametrize("fault", ["hold-import-call", "hold-launch-call"])
def test_a_stuck_driver_call_fails_the_health_probes(simulation, start_daemon, folder, fault):
    daemon = start_daemon("--gpu-timeout", "3s")

    def health():
        socket = f"unix://{os.environ['GRADBUS_SOCKET']}.grpc"
        return run("grpcurl", "-plaintext", socket, "grpc.health.v1.Health/Check").stdout

    def body(group):
        gpu = Gpu()
        group.all_reduce(gpu.array([1])).wait()
        data = gpu.array([2])
        (folder / fault).touch()
        with ThreadPoolExecutor() as pool:
            result = pool.submit(lambda: group.all_reduce(data).result().sum_of_squares)
            eventually(lambda: "NOT_SERVING" in health())
            if fault == "hold-import-call":  # Otherwise the event loop gives no answer at all.
                assert "while opening memory" in run("gradbus", "status", "--ready").stderr
            (folder / fault).unlink()
            eventually(lambda: '"SERVING"' in health())
            assert run("gradbus", "status", "--ready").returncode == 0
            return result.result()

    assert run_group(1, body) == [4]
    assert "has not returned for 3 s" in daemon.stop()


def test_refuses_a_capsule_of_another_major_version_of_dlpack(daemon):
    class FromTheFuture:
        def __dlpack_device__(self):
            return 1, 0

        def __dlpack__(self, **options):
            capsule = np.ones(2).__dlpack__(**options)
            address = capsule_pointer(capsule, b"dltensor_versioned")
            ctypes.c_uint32.from_address(address).value = 2
            return capsule

    def body(group):
        with pytest.raises(gradbus.UnsupportedError, match="exported as DLPack 2"):
            group.all_reduce(FromTheFuture())

    run_group(1, body)


def test_every_contender_of_the_benchmark_runs_and_checks_its_result(simulation, monkeypatch):
    """The figures mean nothing here, and are not looked at."""
    monkeypatch.syspath_prepend(ROOT / "bench/gpu")
    benchmark = importlib.import_module("gpu_bench").Benchmark
    small = benchmark(DRIVER.with_name("gpu_worker"), 2, 4096, 4096, 1, "cpu")
    copies = ["", "3%", "1%"]
    targets = ["90%", "90%", "10 µs", "20x", "3%", "1%", *copies, ""]
    assert [row.target for row in small.rows()] == targets
    assert [row.what.split()[0] for row in small.steps()] == ["DDP", "FSDP2"] * 2
