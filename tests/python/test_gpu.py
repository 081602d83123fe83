"""GPU memory from Python, on the simulated driver. tests/gpu tests the client and the daemon."""

import contextlib
import ctypes
import importlib
import os
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist

import gradbus.torch
from gradbus.torch._tensors import TensorView
from harness import ROOT, die, eventually, operations_beside, run, run_group, run_processes, status
from simulated_gpu import DRIVER, Gpu


@pytest.fixture
def simulation(folder, monkeypatch):
    monkeypatch.setenv("GRADBUS_SIM_DIR", str(folder))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{DRIVER.parent}:{os.environ['LD_LIBRARY_PATH']}")
    monkeypatch.setenv("GRADBUS_NCCL", str(DRIVER))


@pytest.fixture
def gpu_daemon(simulation, daemon):
    return daemon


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
        assert group.broadcast(data).result().sum_of_squares == 29
        assert data.asked_streams == [producer, 1]
        return summed

    assert run_group(2, body) == [[2, 5], [2, 5]]


def test_status_shows_gpus_exports_and_staging(gpu_daemon):
    def body(group):
        gpu = Gpu(group.rank)
        data = gpu.array([1] * 256, pooled=group.rank == 1)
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
            assert "1 NCCL communicator\n" in text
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


def test_jobs_share_a_gpus_communicator_by_weight(simulation, start_daemon):
    daemon = start_daemon("--always-nccl", "--chunk-size", "4KiB")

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


mapped_when_emptied = []


class CudaTensor(torch.Tensor):
    """All that the backend asks of a CUDA tensor, over simulated memory."""

    is_cuda, is_cpu, device = True, False, torch.device("cuda", 0)

    @classmethod
    def of(cls, array):
        tensor = torch.from_numpy(array.like).as_subclass(cls)
        tensor.array = array
        return tensor

    def data_ptr(self):
        return self.array.address


@pytest.fixture
def run_cuda_ranks(gpu_daemon, folder):
    """PyTorch's CUDA runtime cannot run on the simulation, so its streams are stood in for too."""

    def start(body):
        def main(rank):
            gpu = Gpu()
            stream = gpu.new_stream()
            torch._C._cuda_getCurrentRawStream = lambda _index: stream
            torch._C._cuda_emptyCache = lambda: mapped_when_emptied.append(
                int(status()["daemon"]["gpus"][0]["mapped_buffers"])
            )
            torch.cuda.Stream = lambda *_, **__: gpu.new_stream()
            torch.cuda.synchronize = lambda _device: gpu.synchronize(stream)
            store, device = f"file://{folder}/store", torch.device("cuda", 0)
            dist.init_process_group("gradbus", store, rank=rank, world_size=2)
            dist.new_group(device_id=device)
            return body(rank, gpu, stream)

        return run_processes(2, main)

    return start


def test_the_backend_waits_on_the_stream_and_then_lets_go_of_the_input(run_cuda_ranks):
    def body(rank, gpu, stream):
        whole, chunk = CudaTensor.of(gpu.array([1, 2 + rank])), CudaTensor.of(gpu.array([0]))
        alive = weakref.ref(whole)
        gpu.pause(stream)
        work = dist.group.WORLD.reduce_scatter_single(chunk, whole)
        del whole
        assert alive() is not None
        assert work.wait()
        assert alive() is None
        assert not work.is_completed()
        gpu.resume()
        gpu.synchronize(stream)
        assert work.is_completed()
        return chunk.array.read()

    assert run_cuda_ranks(body) == [[2], [5]]


def test_a_tensor_that_is_not_contiguous_is_copied_back_on_the_stream(run_cuda_ranks):
    def body(_rank, gpu, stream):
        def copy(target, source):
            addresses = ctypes.c_uint64(target.address), ctypes.c_uint64(source.address)
            gpu.call(
                "cuMemcpyDtoDAsync_v2", *addresses, ctypes.c_size_t(4), ctypes.c_void_p(stream)
            )
            return target

        class Scattered(TensorView):
            unpack = copy

            def packed(self):
                return copy(TensorView(CudaTensor.of(gpu.array([0]))), self)

        data, group = CudaTensor.of(gpu.array([1])), dist.group.WORLD.group
        scattered = Scattered(data)
        scattered.contiguous = False
        gpu.pause(stream)
        for view in (TensorView(data), scattered, scattered, TensorView(data)):
            fence = group.all_reduce(view, stream=stream)
        gpu.resume()
        fence.wait()
        return data.array.read()

    assert run_cuda_ranks(body) == [[16], [16]]


def test_a_future_holds_a_stream_of_its_own(run_cuda_ranks, folder):
    def body(rank, gpu, stream):
        recorded_on, plain = [], torch.futures.Future
        torch.futures.Future = lambda devices: plain()
        torch.cuda.stream = lambda side: contextlib.nullcontext(recorded_on.append(side))
        data = CudaTensor.of(gpu.array([1]))
        if rank == 1:
            eventually((folder / "looked").exists)
        future = dist.group.WORLD.allreduce([data]).get_future()
        assert future.done()
        if rank == 0:
            gpu.synchronize(stream)
            assert not gpu.is_idle(recorded_on[0])
            (folder / "looked").touch()
        gpu.synchronize(recorded_on[0])
        return future.value()[0].array.read()

    assert run_cuda_ranks(body) == [[2], [2]]


def test_the_daemon_lets_go_before_the_cache_is_emptied(run_cuda_ranks):
    def body(rank, gpu, _stream):
        dist.group.WORLD.allreduce([CudaTensor.of(gpu.array([1]))]).wait()
        if rank == 0:
            torch._C._cuda_emptyCache()
        dist.group.WORLD.group.barrier().wait()
        return mapped_when_emptied

    assert run_cuda_ranks(body) == [[1], []]


def test_a_failure_releases_the_stream_and_the_next_call_raises(run_cuda_ranks, folder):
    def body(rank, gpu, stream):
        if rank == 1:
            eventually((folder / "waiting").exists)
            die()
        data = CudaTensor.of(gpu.array([1]))
        dist.group.WORLD.allreduce([data]).wait()
        (folder / "waiting").touch()
        gpu.synchronize(stream)
        with pytest.raises(gradbus.RankLostError) as raised:
            dist.group.WORLD.allreduce([data])
        return raised.value.ranks

    assert run_cuda_ranks(body) == [(1,), None]


no_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU and PyTorch for CUDA"
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=no_gpu)])
def test_the_bundles_training_run(daemon, device):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = run(*launcher, "--nproc-per-node=2", ROOT / "tests/gpu/torch_training.py", device)
    assert done.returncode == 0, done.stderr
    assert "DDP and hsdp() equal Gloo" in done.stdout


def test_every_contender_of_the_benchmark_runs_and_checks_its_result(simulation, monkeypatch):
    """The figures mean nothing here, and are not looked at."""
    monkeypatch.syspath_prepend(ROOT / "bench/gpu")
    benchmark = importlib.import_module("gpu_bench").Benchmark
    rows = benchmark(DRIVER.with_name("gpu_worker"), 2, 4096, 4096, 1, "cpu").rows(mps=True)
    assert [row.target for row in rows] == ["85%", "85%", "10 µs", "20x", "", "+5%"]


def test_the_backends_other_operations_take_cuda_tensors(run_cuda_ranks):
    def body(rank, gpu, stream):
        def cuda(*values):
            return CudaTensor.of(gpu.array(values))

        group, own, other = dist.group.WORLD, cuda(2 + rank, 4), 1 - rank
        product, reduced, scattered, received, found = (
            cuda(2 + rank),
            cuda(2 + rank),
            *(cuda(0, 0) for _ in range(3)),
        )
        gathered, swapped = ([cuda(0, 0), cuda(0, 0)] for _ in range(2))
        gpu.pause(stream)
        works = [
            group.allreduce([product], dist.ReduceOp.PRODUCT),
            group.reduce([reduced], 1),
            group.gather([gathered] if rank == 0 else [], [own], 0),
            group.scatter([scattered], [[cuda(5, 6), cuda(7, 8)]] if rank == 1 else [], 1),
            *(group.send([own], other, tag) for tag in (0, 1)),
            group.recv([received], other, 0),
            group.recv([found], other, 1),
        ]
        with pytest.raises(gradbus.UnsupportedError, match="needs its source"):
            group.recv_anysource([found], 0)
        gpu.resume()
        works.append(group.alltoall(swapped, [own, own]))
        for work in works:
            work.wait()
        gpu.synchronize(stream)
        results = (product, reduced, *gathered, scattered, received, found, *swapped)
        return [tensor.array.read() for tensor in results]

    assert run_cuda_ranks(body) == [
        [[6], [2], [2, 4], [3, 4], [5, 6], [3, 4], [3, 4], [2, 4], [3, 4]],
        [[6], [5], [0, 0], [0, 0], [7, 8], [2, 4], [2, 4], [2, 4], [3, 4]],
    ]


def test_a_rank_may_have_no_part_in_an_all_to_all_of_cuda_tensors(run_cuda_ranks):
    def body(rank, gpu, stream):
        def cuda(count):
            tensor = torch.empty(count).as_subclass(CudaTensor)
            tensor.array, tensor.new_empty = gpu.array([rank]), cuda
            return tensor

        # Rank 1 sends an element to itself, and that is all.
        sent, received = ([cuda(0), cuda(rank)] for _ in range(2))
        sent[1].array = gpu.array([7])
        dist.group.WORLD.alltoall(received, sent).wait()
        gpu.synchronize(stream)
        return received[1].array.read()

    assert run_cuda_ranks(body) == [[0], [7]]
