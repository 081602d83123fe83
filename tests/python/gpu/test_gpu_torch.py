"""The PyTorch backend on the simulated driver.

PyTorch's CUDA runtime cannot run there, so its tensors and streams are stood in for. The bundle
runs the real ones on a GPU.
"""

import contextlib
import ctypes
import os
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed as dist

import gradbus.torch
from gradbus._fence import Fence
from gradbus._hsdp.job import Job
from gradbus.torch import _patches
from gradbus.torch._hsdp.memory import await_fence, cast_on_gpu
from gradbus.torch._tensors import TensorView
from harness import die, eventually, run_processes, status
from simulated_gpu import DRIVER, Gpu

ENDED = 70  # The exit code of a process whose stream waited for an operation that failed.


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


class CudaStream:
    def __init__(self, gpu, handle):
        self.gpu, self.cuda_stream = gpu, handle

    def wait_stream(self, other):
        self.gpu.order(other.cuda_stream, self.cuda_stream)

    def synchronize(self):
        self.gpu.synchronize(self.cuda_stream)


def scatter_in_memory(gpu, stream):
    """From now on, tensors with the attribute `scattered` count as not contiguous."""

    def copy(target, source):
        gpu.copy(target.address, source.address, 4 * source.count, stream)
        return target

    TensorView.unpack = copy
    TensorView.packed = lambda self: copy(
        TensorView(CudaTensor.of(gpu.array([0] * self.count))), self
    )
    CudaTensor.is_contiguous = lambda self: not hasattr(self, "scattered")
    CudaTensor.detach = lambda self: self


@pytest.fixture
def run_cuda_ranks(gpu_daemon, folder):
    def start(body):
        def main(rank):
            gpu = Gpu()
            stream = gpu.new_stream()
            torch._C._cuda_getCurrentRawStream = lambda _index: stream
            torch.cuda.Stream = lambda *_, **__: CudaStream(gpu, gpu.new_stream())
            torch.cuda.current_stream = lambda _device: CudaStream(gpu, stream)
            store, device = f"file://{folder}/store", torch.device("cuda", 0)
            dist.init_process_group("gradbus", store, rank=rank, world_size=2)
            dist.new_group(device_id=device)
            return body(rank, gpu, stream)

        return run_processes(2, main, ENDED)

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
        scatter_in_memory(gpu, stream)
        data, group = CudaTensor.of(gpu.array([1])), dist.group.WORLD.group
        scattered = CudaTensor.of(data.array)
        scattered.scattered = True
        gpu.pause(stream)
        for tensor in (data, scattered, scattered, data):
            fence = group.all_reduce(TensorView(tensor), stream=stream)
        gpu.resume()
        fence.wait()
        return data.array.read()

    assert run_cuda_ranks(body) == [[16], [16]]


def test_a_graph_follows_the_copy_back_of_a_tensor_that_is_not_contiguous(run_cuda_ranks):
    def body(_rank, gpu, stream):
        scatter_in_memory(gpu, stream)
        data, group = gpu.array([1]), dist.group.WORLD.group
        scattered = CudaTensor.of(data)
        scattered.scattered = True
        replay = gpu.capture(stream, lambda: group.all_reduce(data, stream=stream).wait_on(stream))
        fence = group.all_reduce(TensorView(scattered), stream=stream)
        replay()
        fence.wait()
        gpu.synchronize(stream)
        return data.read()

    assert run_cuda_ranks(body) == [[4], [4]]


def test_a_future_holds_a_stream_of_its_own(run_cuda_ranks, folder):
    def body(rank, gpu, stream):
        recorded_on, plain = [], torch.futures.Future
        torch.futures.Future = lambda devices: plain()
        torch.cuda.stream = lambda side: contextlib.nullcontext(
            recorded_on.append(side.cuda_stream)
        )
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


def test_a_future_from_a_backward_pass_is_flushed_when_that_ends(run_cuda_ranks):
    def body(_rank, gpu, stream):
        sides, flushes, plain, flush = [], [], torch.futures.Future, Fence._flush_on
        torch.futures.Future = lambda devices: plain()
        torch.cuda.stream = lambda side: contextlib.nullcontext(sides.append(side.cuda_stream))
        Fence._flush_on = lambda fence, on: (flush(fence, on), flushes.append(on))
        data, weight = CudaTensor.of(gpu.array([1])), torch.ones(1, requires_grad=True)

        def hook(_gradient):
            dist.group.WORLD.allreduce([data]).get_future()
            assert flushes == []

        weight.register_hook(hook)
        weight.backward()
        assert flushes == [stream]
        gpu.synchronize(sides[0])
        return data.array.read()

    assert run_cuda_ranks(body) == [[2], [2]]


def test_chunks_on_a_gpu_are_cast_before_they_are_gathered():
    class OnGpu(torch.Tensor):
        is_cuda = True

    chunks = [torch.tensor([1 / 3, 3.0], requires_grad=True), torch.ones(0)]
    wholes = [torch.empty(4, dtype=torch.bfloat16)] * 2
    assert cast_on_gpu(chunks, wholes) is chunks
    cast = cast_on_gpu([chunk.as_subclass(OnGpu) for chunk in chunks], wholes)
    assert [each.tolist() for each in cast] == [[0.333984375, 3], []]


def test_the_allocators_memory_is_shared_whether_older_or_newer_than_the_import(run_cuda_ranks):
    def body(_rank, gpu, stream):
        allocator = ctypes.CDLL(str(DRIVER.with_name("libc10_cuda.so")))
        allocator.AllocateBlock.restype = ctypes.c_void_p

        def allocate():
            tensor = CudaTensor.of(gpu.array([1], "plain"))
            tensor.array.address = allocator.AllocateBlock(ctypes.c_size_t(4), False)
            tensor.array.write([1])
            return tensor

        def staged_by(tensor):
            dist.group.WORLD.allreduce([tensor]).wait()
            gpu.synchronize(stream)
            assert tensor.array.read() == [2]
            ranks = [rank for group in status()["jobs"][0]["groups"] for rank in group["ranks"]]
            return sum(int(rank["staged_bytes"]) for rank in ranks if rank["pid"] == os.getpid())

        older, of_another_pool = allocate(), allocate()
        torch.version.cuda = "13.0"
        torch.cuda.is_initialized = lambda: True
        torch.cuda.get_allocator_backend = lambda: "native"
        torch.cuda.memory_snapshot = lambda: [
            {"address": older.data_ptr(), "segment_pool_id": (0, 0)},
            {"address": of_another_pool.data_ptr(), "segment_pool_id": (0, 1)},
        ]
        _patches.watch_allocator()
        staged = [staged_by(tensor) for tensor in (older, allocate(), of_another_pool)]
        dist.barrier()
        return staged

    assert run_cuda_ranks(body) == [[0, 0, 8], [0, 0, 8]]


def sharded_gather(data, stream):
    job = Job("test", dist.group.WORLD.ticket, dist.get_rank(), 2)
    yield
    fence = job.parameters.broadcast(TensorView(data), stream=stream)
    await_fence(fence, data.device)
    yield


def collective(data, _stream):
    yield
    dist.group.WORLD.allreduce([data]).wait()
    yield


def future(data, _stream):
    plain = torch.futures.Future
    torch.futures.Future = lambda devices: plain()
    torch.cuda.stream = contextlib.nullcontext
    yield
    dist.group.WORLD.allreduce([data]).get_future()
    yield


def message(call, tag, *, first):
    def steps(data, _stream):
        group, rank = dist.group.WORLD, dist.get_rank()
        if not first:
            opposite = {"send": "recv", "recv": "send"}[call]
            getattr(group, opposite if rank else call)([data], 1 - rank, tag).fence.wait()
        yield
        getattr(group, call)([data], 1, tag).wait()
        yield

    return steps


# Each sets up on both ranks, yields, has a stream of rank 0 wait, and yields.
WAITS = {
    "collective": collective,
    "future": future,
    "hsdp": sharded_gather,
    "first recv": message("recv", 0, first=True),
    "first send": message("send", 0, first=True),
    "later recv": message("recv", 0, first=False),
    "recv with a large tag": message("recv", 99, first=False),
}


@pytest.fixture(params=WAITS)
def run_with_a_lost_rank(request, run_cuda_ranks, folder):
    """Rank 1 dies while a stream of rank 0 waits for it. Rank 0 goes on with `then()`."""

    def start(then):
        def body(rank, gpu, stream):
            steps = WAITS[request.param](CudaTensor.of(gpu.array([1])), stream)
            next(steps)
            if rank == 1:
                eventually((folder / "waiting").exists)
                die()
            next(steps)
            (folder / "waiting").touch()
            gpu.call("cuCtxSynchronize")
            return then()

        return run_cuda_ranks(body)[0]

    return start


def test_a_failure_ends_the_process_before_the_stream_goes_on(run_with_a_lost_rank, capfd):
    assert run_with_a_lost_rank(lambda: "went on") == ENDED
    errors = capfd.readouterr().err
    assert "died, or exited" in errors
    assert "gradbus.enable_recovery()" in errors


@pytest.fixture
def recovery(monkeypatch):
    """Only in the ranks, since nothing undoes it."""
    plain = dist.init_process_group
    monkeypatch.setattr(
        dist, "init_process_group", lambda *a, **k: (gradbus.enable_recovery(), plain(*a, **k))
    )


def test_a_program_that_recovers_hears_of_the_failure_when_it_confirms(
    run_with_a_lost_rank, recovery
):
    def confirm_twice():
        for _ in range(2):
            with pytest.raises(gradbus.RankLostError) as raised:
                gradbus.confirm()
        return raised.value.ranks

    assert run_with_a_lost_rank(confirm_twice) == (1,)


def test_an_optimizer_takes_no_step_on_a_failed_reduction(run_cuda_ranks, recovery, folder):
    def body(rank, gpu, stream):
        weight = torch.nn.Parameter(torch.ones(1))
        weight.grad = torch.ones(1)
        optimizer = torch.optim.SGD([weight], lr=1)
        data = CudaTensor.of(gpu.array([1]))
        if rank == 0:
            alone = gradbus.connect().join(gradbus.connect().ticket(), 0, 1)
            gpu.pause(stream)
            alone.all_reduce(data.array, stream=stream).wait_on(stream)
            alone.abort("even before the backend has seen a GPU")
            gpu.resume()
            with pytest.raises(gradbus.AbortedError):
                optimizer.step()
            alone.leave()
        for fails in (True, False):
            if rank == 1 and fails:
                eventually((folder / "waiting").exists)
                dist.group.WORLD.group.abort("enough")
            else:
                dist.group.WORLD.allreduce([data]).wait()
                if fails:
                    dist.group.WORLD.send([data], 1, 0).wait()
                (folder / "waiting").touch()
                with pytest.raises(gradbus.AbortedError) if fails else contextlib.nullcontext():
                    optimizer.step()
            if fails:
                gradbus.rejoin()
        return weight.item(), data.array.read()

    assert run_cuda_ranks(body) == [(0, [2]), (0, [2])]


def test_the_next_call_raises_a_failure_that_was_not_confirmed(run_cuda_ranks, recovery, folder):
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
        # Nor does a group that is gone spoil the steps of its successor.
        dist.destroy_process_group()
        gradbus.confirm()
        return raised.value.ranks

    assert run_cuda_ranks(body) == [(1,), None]


@pytest.mark.parametrize("call", ["future", "collective", "message"])
def test_a_tensor_goes_once_its_operation_is_over_though_nobody_waits(run_cuda_ranks, call):
    def body(rank, gpu, stream):
        data, group = CudaTensor.of(gpu.array([1])), dist.group.WORLD
        alive = weakref.ref(data)
        if call == "future":
            list(future(data, stream))
        elif call == "collective":
            group.allreduce([data])
        else:
            (group.recv if rank else group.send)([data], 1 - rank, 0)
        del data
        eventually(lambda: alive() is None)
        dist.barrier()

    run_cuda_ranks(body)


def test_no_receive_writes_once_the_group_has_rejoined(run_cuda_ranks, recovery, folder):
    def body(rank, gpu, _stream):
        data, group = CudaTensor.of(gpu.array([2], "pooled")), dist.group.WORLD
        (group.recv if rank == 0 else group.send)([data], 1 - rank, 0).fence.wait()
        if rank == 0:
            (folder / "hold-copies").touch()
            group.recv([data], 1, 0).wait()
        dist.group.WORLD.group.barrier().wait()
        with ThreadPoolExecutor() as pool:
            rejoined = pool.submit(gradbus.rejoin)
            if rank == 0:
                assert not wait([rejoined], 0.5).done
                (folder / "hold-copies").unlink()
            rejoined.result()

    run_cuda_ranks(body)


@pytest.mark.parametrize("order", ["send first", "receive first"])
@pytest.mark.parametrize("memory", ["shared", "plain", "pooled", "scattered"])
def test_two_ranks_exchange_messages_on_any_memory(run_cuda_ranks, monkeypatch, memory, order):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")

    def body(rank, gpu, stream):
        scatter_in_memory(gpu, stream)

        def tensor(value):
            made = CudaTensor.of(gpu.array([value], "shared" if memory == "scattered" else memory))
            if memory == "scattered":
                made.scattered = True
            return made

        group, received = dist.group.WORLD, [tensor(0), tensor(0)]
        calls = [(group.send, tensor(10 * rank + i)) for i in (1, 0, 2)]
        # The last two go into one tensor.
        receives = [(group.recv, each) for each in (*received, received[1])]
        calls = calls + receives if order == "send first" else receives + calls
        for work in [call([each], 1 - rank, 0) for call, each in calls]:
            work.wait()
        # This waits for the messages, which only the stream has done so far.
        dist.destroy_process_group()
        gpu.synchronize(stream)
        return [each.array.read() for each in received]

    assert run_cuda_ranks(body) == [[[11], [12]], [[1], [2]]]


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
            group.recv_anysource([found], 1),
        ]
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
