"""One PyTorch rank of the GPU benchmark: DEVICE BYTES SAMPLES STORE RANK WORLD_SIZE."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import gradbus.torch  # noqa: F401 - registers the backend

_BATCH = 8


def main() -> None:
    device, store = torch.device(sys.argv[1]), sys.argv[4]
    nbytes, samples, rank, world_size = map(int, sys.argv[2:4] + sys.argv[5:7])
    dist.init_process_group("gradbus", f"file://{store}", rank=rank, world_size=world_size)
    gloo = dist.new_group(backend="gloo")
    data = torch.empty(nbytes // 4, device=device)
    synchronize = torch.get_device_module(device).synchronize

    def measure(batch: Callable[[], None], expected: float) -> float:
        times = []
        for _ in range(samples + 1):
            data.fill_(1)
            synchronize()
            dist.barrier()
            start = time.perf_counter()
            batch()
            synchronize()
            times.append(1e6 * (time.perf_counter() - start) / _BATCH)
            dist.barrier()
            if not data.eq(expected).all():
                raise RuntimeError("the all-reduce gave a wrong result")
        return statistics.median(times[1:])

    def all_reduces(group: dist.ProcessGroup | None) -> None:
        for _ in range(_BATCH):
            dist.all_reduce(data, group=group)

    # Only rank 0 computes, so that nothing but the daemon takes the GPU from it.
    side = 8192 if device.type == "cuda" else 8
    matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)

    def backward(*, reduces: bool) -> None:
        pending = []
        for _ in range(_BATCH):
            if reduces:
                pending.append(dist.all_reduce(data, async_op=True))
            if rank == 0:
                matrix.matmul(matrix)
        for work in pending:
            work.wait()

    total = world_size**_BATCH
    report = {
        "gradbus_us": measure(lambda: all_reduces(None), total),
        "gloo_us": measure(lambda: all_reduces(gloo), total),
        "compute_alone_us": measure(lambda: backward(reduces=False), 1),
        "compute_beside_us": measure(lambda: backward(reduces=True), total),
    }
    print(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
