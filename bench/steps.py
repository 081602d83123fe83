"""What communication adds to a step of an unchanged script. See docs/performance.md."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

from jobs import GLOOS, GRADBUS, Backend, Job, set_policy

# PyTorch's own stand-in for a backend, which exchanges nothing.
_STUB = Backend("fake")
# DDP lays its buckets out anew in the second step.
_WARM_UP_STEPS = 2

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


def _train(
    build: Callable[[int], Workload], wrapper: str, rank: int, _store: Any, pipe: Any
) -> None:
    torch.manual_seed(0)
    model, blocks, batch = build(rank)
    if wrapper == "DDP":
        model = nn.parallel.DistributedDataParallel(model, init_sync=dist.get_backend() != "fake")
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


def _measure(body: Callable[[int, Any, Any], None], ranks: int, steps: int) -> list[float]:
    """Milliseconds: the stubbed step, and what Gloo and gradbus add to it."""
    backends = (GLOOS[0], _STUB, GRADBUS, GLOOS[1])
    losses: dict[str, list[float]] = {backend.name: [] for backend in backends}
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(Job(Backend(name), ranks, body)) for name in losses}
        for job in jobs.values():
            job.receive()
        # The jobs take turns, and each step is compared with the stubbed one of its own round.
        rounds = [
            {each: _step(jobs[each.name], each, losses[each.name]) for each in backends}
            for _ in range(_WARM_UP_STEPS + steps)
        ][_WARM_UP_STEPS:]
    curves = zip(losses["gloo"], losses["gradbus"], strict=False)
    if not all(math.isclose(theirs, ours, rel_tol=1e-3) for theirs, ours in curves):
        raise SystemExit(f"gradbus and Gloo trained to different losses: {losses}")

    def added(backend: Backend) -> float:
        return statistics.median(times[backend] - times[_STUB] for times in rounds)

    stubbed = statistics.median(times[_STUB] for times in rounds)
    return [stubbed, min(map(added, GLOOS)), added(GRADBUS)]


def table(world_sizes: list[int], steps: int) -> Iterator[str]:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    yield "| model | | ranks | stubbed step, ms | Gloo adds | gradbus adds | share (target 20%) |"
    yield "|---" * 7 + "|"
    for name, build in {"distilgpt2": _distilgpt2, "ResNet-18": _resnet18}.items():
        for wrapper in ("DDP", "FSDP2"):
            for ranks in world_sizes:
                stubbed, gloo, ours = _measure(partial(_train, build, wrapper), ranks, steps)
                row = f"{stubbed:.0f} | {gloo:.0f} | {ours:.0f} | {ours / gloo:.0%}"
                print(name, wrapper, ranks, row, file=sys.stderr)
                yield f"| {name} | {wrapper} | {ranks} | {row} |"
