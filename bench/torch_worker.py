"""One rank of the benchmark, from PyTorch. The method is that of harness.h.

Takes STORE_FILE RANK WORLD_SIZE, then serves one request a line from standard input, so that
PyTorch is imported only once: CONTENDER TYPE BYTES BATCH SAMPLES.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import gradbus.torch

Allocate = Callable[[], torch.Tensor]


def sample(allocate: Allocate, batch: int, group: dist.ProcessGroup) -> float:
    ranks = dist.get_world_size()
    tensor = allocate()
    rows = tensor.view(-1, 1024)
    pattern = (1 + torch.arange(1024) % 8).to(tensor.dtype)
    rows.copy_(pattern * (dist.get_rank() + 1))
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(batch):
        dist.all_reduce(tensor, group=group)
    elapsed = time.perf_counter() - start
    dist.barrier(group)

    expected = pattern * float(ranks * (ranks + 1) // 2 * ranks ** (batch - 1))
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
    gloo = dist.new_group(backend="gloo")
    for request in sys.stdin:
        contender, dtype_name, *numbers = request.split()
        group = gloo if contender == "gloo" else dist.group.WORLD
        assert isinstance(group, dist.ProcessGroup)
        dtype = getattr(torch, dtype_name)
        nbytes, batch, samples = map(int, numbers)
        allocate = allocator(contender, nbytes // dtype.itemsize, dtype)
        times = [sample(allocate, batch, group) for _ in range(samples + 1)]
        del allocate
        with Path(os.environ["BENCH_REPORT"]).open("ab", buffering=0) as report:
            report.write(" ".join(map(str, [*times[1:], "\n"])).encode())
        print("end", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
