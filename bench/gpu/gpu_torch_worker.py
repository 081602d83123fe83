"""One PyTorch rank of the GPU benchmark: DEVICE BYTES SAMPLES STORE RANK WORLD_SIZE."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import gradbus.torch  # noqa: F401 - registers the backend

_BUCKETS = 20
_INTERVAL_SECONDS = 0.003
_GATHERED = -1  # What each rank puts into its own chunk for an all-gather.


class _Worker:
    def __init__(self, device: torch.device, nbytes: int, samples: int) -> None:
        self.gloo = dist.new_group(backend="gloo")
        self._samples = samples
        self._buckets = [torch.empty(nbytes // 4, device=device) for _ in range(_BUCKETS)]
        self._synchronize = torch.get_device_module(device).synchronize
        side = 4096 if device.type == "cuda" else 64
        self._matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16)
        self._products = 1  # Between two collectives.

    def calibrate(self) -> None:
        """Makes the products between two collectives take the interval."""
        seconds = self.beside(None, 1) / 1e6
        self._products = max(1, round(_INTERVAL_SECONDS / seconds))

    def all_reduces(self, group: dist.ProcessGroup | None) -> float:
        def batch() -> list[Any]:
            for bucket in self._buckets:
                dist.all_reduce(bucket, group=group)
            return []

        return self._measure(batch, dist.get_world_size())

    def beside(self, collective: Callable[[Tensor], Any] | None, expected: float) -> float:
        """Times rank 0's products. No other rank computes, and none waits until they are done."""

        def batch() -> list[Any]:
            pending = []
            for bucket in self._buckets:
                pending += [collective(bucket)] if collective else []
                for _ in range(self._products if dist.get_rank() == 0 else 0):
                    self._matrix.matmul(self._matrix)
            return pending

        return self._measure(batch, expected)

    def _measure(self, batch: Callable[[], list[Any]], expected: float) -> float:
        """Returns the microseconds for each bucket. `batch` returns the untimed works."""
        times = []
        for _ in range(self._samples + 1):
            for bucket in self._buckets:
                bucket.fill_(1)
                if expected == _GATHERED:
                    _own_chunk(bucket).fill_(_GATHERED)
            self._synchronize()
            dist.barrier(self.gloo)
            start = time.perf_counter()
            pending = batch()
            self._synchronize()
            times.append(1e6 * (time.perf_counter() - start) / _BUCKETS)
            dist.barrier(self.gloo)
            for work in pending:
                work.wait()
            if not all(bucket.eq(expected).all() for bucket in self._buckets):
                raise RuntimeError("the collective gave a wrong result")
        return statistics.median(times[1:])


def _own_chunk(bucket: Tensor) -> Tensor:
    return bucket.chunk(dist.get_world_size())[dist.get_rank()]


def main() -> None:
    device, store = torch.device(sys.argv[1]), sys.argv[4]
    nbytes, samples, rank, world_size = map(int, sys.argv[2:4] + sys.argv[5:7])
    dist.init_process_group("gradbus", f"file://{store}", rank=rank, world_size=world_size)
    worker = _Worker(device, nbytes, samples)
    worker.calibrate()
    report = {
        "gradbus_us": worker.all_reduces(None),
        "gloo_us": worker.all_reduces(worker.gloo),
        "alone_us": worker.beside(None, 1),
        "all-reduce_us": worker.beside(lambda b: dist.all_reduce(b, async_op=True), world_size),
        "all-gather_us": worker.beside(
            lambda b: dist.all_gather_into_tensor(b, _own_chunk(b), async_op=True), _GATHERED
        ),
    }
    print(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
