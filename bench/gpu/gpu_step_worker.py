"""One rank of the benchmark of training steps: DEVICE_TYPE SAMPLES STORE RANK WORLD_SIZE SOCKET...

gradbus, its peer and a backend that moves nothing train the same transformer in the same processes,
and take turns step by step. On a GPU it has 151 million parameters.
"""

import json
import os
import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed import fake_pg  # noqa: F401 - registers "fake"

import gradbus.torch  # noqa: F401 - registers the backend

_WARM_UP_STEPS = 2


class _Trainer:
    def __init__(self, kind: str, group: Any, batch: Tensor) -> None:
        torch.manual_seed(0)
        width, on_gpu = batch.shape[-1], batch.is_cuda
        layers = [
            nn.TransformerEncoderLayer(
                width, 8, 4 * width, 0, batch_first=True, norm_first=True, device=batch.device
            )
            for _ in range(12 if on_gpu else 1)
        ]
        self._model: nn.Module = nn.Sequential(*layers)
        if kind == "DDP":
            self._model = nn.parallel.DistributedDataParallel(
                self._model, process_group=group, gradient_as_bucket_view=True
            )
            if dist.get_backend(group) == "fake":  # DDP cannot use that backend's futures.
                self._model.register_comm_hook(None, noop_hook)
        else:
            mesh = DeviceMesh.from_group(group, batch.device.type)
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            for module in (*layers, self._model):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-4, fused=on_gpu)
        self._batch = batch
        self.losses: list[float] = []
        self.milliseconds: list[float] = []

    def step(self) -> None:
        device = self._batch.device
        dist.barrier()
        start = time.perf_counter()
        self._optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = self._model(self._batch).float().square().mean()
        loss.backward()
        self._optimizer.step()
        torch.get_device_module(device).synchronize()
        self.milliseconds.append(1000 * (time.perf_counter() - start))
        self.losses.append(loss.item())


def main() -> None:
    device, store, sockets = torch.device(sys.argv[1]), sys.argv[3], sys.argv[6:]
    samples, rank, world_size = map(int, sys.argv[2:3] + sys.argv[4:6])
    os.environ["GRADBUS_SOCKET"] = sockets[rank * len(sockets) // world_size]
    on_gpu = device.type == "cuda"
    if on_gpu:
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        # NCCL accepts two ranks on one GPU only as two nodes, between which it uses the network.
        if world_size > torch.cuda.device_count() or len(sockets) > 1:
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gradbus", f"file://{store}", rank=rank, world_size=world_size)
    peer = "NCCL" if on_gpu else "Gloo"
    groups = [dist.new_group(backend=name) for name in ("gradbus", peer.lower(), "fake")]
    torch.manual_seed(rank)
    batch = torch.randn((8, 1024, 1024) if on_gpu else (1, 4, 16), device=device)

    medians = {}
    for kind in ("DDP", "FSDP2"):
        trainers = [_Trainer(kind, group, batch) for group in groups]
        for trainer in trainers * (_WARM_UP_STEPS + samples):
            trainer.step()
        torch.testing.assert_close(trainers[0].losses, trainers[1].losses, rtol=0.01, atol=0)
        medians[kind] = [statistics.median(each.milliseconds[_WARM_UP_STEPS:]) for each in trainers]
    print(json.dumps({"peer": peer, "ms": medians}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
