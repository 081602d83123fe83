"""One rank of the benchmark, from PyTorch. The method is that of harness.h.

Takes STORE_FILE RANK WORLD_SIZE, then serves one request a line from standard input, so that
PyTorch is imported only once: CONTENDER TYPE BYTES BATCH SAMPLES.
"""

import importlib.util
import os
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

import torch
import torch.distributed as dist

import gradbus.torch

Allocate = Callable[[], torch.Tensor]


class NullWork(dist.Work):
    def wait(self, timeout: Any = None) -> bool:
        return True


class NullGroup(dist.ProcessGroup):
    """A backend in Python that does nothing. PyTorch's "fake" is one in C++."""

    def __init__(self, _store: Any, rank: int, world_size: int, _timeout: Any) -> None:
        super().__init__(rank, world_size)  # type: ignore[arg-type, call-arg]
        self.work = NullWork()

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return self.work


@cache
def group_of(contender: str) -> Any:
    if contender == "gloo":
        return dist.new_group(backend="gloo")
    if contender == "null-c++":
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        return dist.new_group(backend="fake")
    if contender == "null-python":
        dist.Backend.register_backend("null", NullGroup, devices=["cpu"])
        return dist.new_group(backend="null")
    return dist.group.WORLD


@cache
def deepspeed_all_reduce(uri: str) -> Any:
    path = Path(unquote(urlparse(uri).path))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # DeepSpeed names its shared memory after these, and never removes it.
    name = f"gradbus-bench-{os.getppid()}"
    os.environ |= {"LOCAL_SIZE": str(dist.get_world_size()), "MASTER_ADDR": name}
    module.initialize(dist.get_world_size(), dist.get_rank())
    dist.barrier()
    for file in Path("/dev/shm").glob(f"deepspeed_*_{name}_*"):
        file.unlink(missing_ok=True)
    return torch.ops.deepspeed.inference_all_reduce_.default


def sample(allocate: Allocate, batch: int, contender: str) -> float:
    kind, _, module = contender.partition(":")
    group = group_of(kind)
    all_reduce = deepspeed_all_reduce(module) if module else partial(dist.all_reduce, group=group)
    barrier = partial(dist.barrier, group if kind == "gloo" else None)
    ranks = dist.get_world_size()
    tensor = allocate()
    rows = tensor.view(-1, 1024)
    pattern = (2 ** (torch.arange(1024) % 8)).to(tensor.dtype)
    rows.copy_(pattern * (dist.get_rank() + 1))
    barrier()
    start = time.perf_counter()
    for _ in range(batch):
        all_reduce(tensor)
    elapsed = time.perf_counter() - start
    barrier()

    expected = pattern * float(ranks * (ranks + 1) // 2 * ranks ** (batch - 1))
    if kind.startswith("null"):
        expected = pattern * (dist.get_rank() + 1)
    if not torch.equal(rows.view(torch.int64), expected.view(torch.int64).expand(len(rows), -1)):
        raise RuntimeError("the all-reduce gave a wrong result")
    return 1e6 * elapsed / batch


def allocator(contender: str, count: int, dtype: torch.dtype) -> Allocate:
    if contender == "torch-ordinary":
        return partial(torch.empty, count, dtype=dtype)
    empty = gradbus.torch.empty if contender == "torch-shared" else torch.empty
    tensor = empty(count, dtype=dtype)
    return lambda: tensor


def main() -> None:
    store, rank, world_size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    dist.init_process_group("gradbus", f"file://{store}", rank=rank, world_size=world_size)
    for request in sys.stdin:
        contender, dtype_name, *numbers = request.split()
        dtype = getattr(torch, dtype_name)
        nbytes, batch, samples = map(int, numbers)
        allocate = allocator(contender, nbytes // dtype.itemsize, dtype)
        times = [sample(allocate, batch, contender) for _ in range(samples + 1)]
        del allocate
        with Path(os.environ["BENCH_REPORT"]).open("ab", buffering=0) as report:
            report.write(" ".join(map(str, [*times[1:], "\n"])).encode())
        print("end", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
