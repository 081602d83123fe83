"""What communication adds to a step of an unchanged script. See docs/performance.md."""

import ctypes
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
import transformers
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from jobs import GLOOS, GRADBUS, Backend, Job, set_policy

# PyTorch's own stand-in for a backend, which exchanges nothing.
_STUB = Backend("fake")
# DDP lays its buckets out anew in the second step, and the heap grows for one more.
_WARM_UP_STEPS = 3

Workload = tuple[nn.Module, list[nn.Module], dict[str, torch.Tensor]]


def _distilgpt2(rank: int) -> Workload:
    """Its architecture, with random weights. Also returns its blocks, and a batch."""
    model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))  # type: ignore[no-untyped-call]
    torch.manual_seed(rank)
    tokens = torch.randint(model.config.vocab_size, (1, 32))
    return model, list(model.transformer.h), {"input_ids": tokens, "labels": tokens}


def _resnet18(rank: int) -> Workload:
    config: Any = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    config.num_labels = 1000
    model: Any = transformers.ResNetForImageClassification(config)  # type: ignore[no-untyped-call]
    torch.manual_seed(rank)
    batch = {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.randint(1000, (2,))}
    return model, list(model.resnet.encoder.stages), batch


def _keep_freed_memory() -> None:
    """Or page faults would blur every step, and would slow Gloo's and the stub's most."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
    for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
        ctypes.CDLL(None).mallopt(option, value)


def _train(
    build: Callable[[int], Workload], wrapper: str, rank: int, _store: Any, pipe: Any
) -> None:
    _keep_freed_memory()
    torch.manual_seed(0)
    model, blocks, batch = build(rank)
    if wrapper == "DDP" and dist.get_backend() == _STUB.name:
        # DDP needs a real group to lay out its buckets.
        group = dist.new_group(backend="gloo")
        model = DistributedDataParallel(model, process_group=group, forward_sync_buffers=False)
        model.register_comm_hook(None, noop_hook)
    elif wrapper == "DDP":
        model = DistributedDataParallel(model)
    else:
        for module in (*blocks, model):
            fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    pipe.send(None)
    while True:
        set_policy(pipe.recv())
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        pipe.send(loss.item())


def _step(job: Job, backend: Backend, losses: list[float]) -> float:
    start = time.perf_counter()
    job.send(backend.policy)
    losses.append(job.receive()[0])
    return 1e3 * (time.perf_counter() - start)


def _run(
    body: Callable[[int, Any, Any], None], ranks: int, steps: int, *settings: Backend
) -> tuple[float, list[float]]:
    """The median step under the best of one backend's `settings`, and the losses."""
    losses: list[float] = []
    with Job(settings[0], ranks, body) as job:
        job.receive()
        for _ in range(_WARM_UP_STEPS):
            _step(job, settings[0], losses)
        rounds = [[_step(job, each, losses) for each in settings] for _ in range(steps)]
    return min(map(statistics.median, zip(*rounds, strict=True))), losses


def _measure(body: Callable[[int, Any, Any], None], ranks: int, steps: int) -> list[float]:
    """Milliseconds: the stubbed step, and what Gloo and gradbus add to it."""
    # One job at a time: three of four ranks would not fit in 24 GiB.
    gloo, their_losses = _run(body, ranks, steps, *GLOOS)
    stubbed, _ = _run(body, ranks, steps, _STUB)
    ours, our_losses = _run(body, ranks, steps, GRADBUS)
    curves = zip(their_losses, our_losses, strict=False)
    if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in curves):
        raise SystemExit(f"gradbus trained to {our_losses}, but Gloo to {their_losses}")
    return [stubbed, gloo - stubbed, ours - stubbed]


def table(world_sizes: list[int], steps: int) -> Iterator[str]:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    yield "| model | | ranks | stubbed step, ms | Gloo adds | gradbus adds | share (target 20%) |"
    yield "|---" * 7 + "|"
    for name, build in {"distilgpt2": _distilgpt2, "ResNet-18": _resnet18}.items():
        for wrapper in ("DDP", "FSDP2"):
            for ranks in world_sizes:
                stubbed, gloo, ours = _measure(partial(_train, build, wrapper), ranks, steps)
                share = f"{ours / gloo:.0%}" if gloo > 0 else "lost in the machine's drift"
                row = f"{stubbed:.0f} | {gloo:.0f} | {ours:.0f} | {share}"
                print(name, wrapper, ranks, row, file=sys.stderr)
                yield f"| {name} | {wrapper} | {ranks} | {row} |"
