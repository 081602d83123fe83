"""What communication adds to a step of an unchanged script. See docs/performance.md."""

import ctypes
import itertools
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllocMixin
from torch.nn.parallel import DistributedDataParallel

from gradbus.torch._patches import patch_fsdp
from jobs import GLOOS, GRADBUS, Backend, Job, set_policy

# PyTorch's own stand-in for a backend, which exchanges nothing.
_STUB = Backend("fake")
_CONTENDERS = (_STUB, GRADBUS, *GLOOS)
# Gloo's settings share a model.
_MODELS = (_STUB, GRADBUS, GLOOS[0])
# DDP lays its buckets out anew in the second step, and the heap grows for one more.
_WARM_UP_STEPS = 3
_MIN_ROUNDS = 5
_RESAMPLES = 1000

Workload = tuple[nn.Module, list[nn.Module], dict[str, torch.Tensor]]


def _distilgpt2(rank: int) -> Workload:
    """Returns distilgpt2's architecture with random weights, its blocks, and a batch."""
    model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    torch.manual_seed(rank)
    tokens = torch.randint(model.config.vocab_size, (1, 32))
    return model, list(model.transformer.h), {"input_ids": tokens, "labels": tokens}


def _resnet18(rank: int) -> Workload:
    config: Any = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    config.num_labels = 1000
    model: Any = transformers.ResNetForImageClassification(config)
    torch.manual_seed(rank)
    batch = {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.randint(1000, (2,))}
    return model, list(model.resnet.encoder.stages), batch


def _keep_freed_memory() -> None:
    """Keeps freed memory mapped, since page faults would blur every step, and Gloo's most."""
    trim_threshold, mmap_max, arena_max = -1, -4, -8  # From malloc.h.
    for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
        ctypes.CDLL(None).mallopt(option, value)


class _NoExchange:
    """Replaces FSDP2's collectives, where the fake backend would still copy the tensors."""

    def __init__(self) -> None:
        # What is not gathered must look like weights, or pooling and ReLU would take other times.
        self.allocate = cache(lambda size, **kind: 0.02 * torch.randn(size, **kind))

    def __call__(self, **_: object) -> None:
        pass


def _shard(model: nn.Module, blocks: list[nn.Module], backend: str) -> None:
    mesh = DeviceMesh.from_group(dist.new_group(backend=backend), "cpu")
    gather, reduce = _NoExchange(), _NoExchange()
    for module in (*blocks, model):
        sharded: Any = fully_shard(module, mesh=mesh)
        if backend == _STUB.name:
            sharded.set_custom_all_gather(gather)
            sharded.set_custom_reduce_scatter(reduce)


def _wrap(workload: Workload, wrapper: str, backend: str) -> Callable[[], float]:
    """Returns a step, which returns its loss."""
    model, blocks, batch = workload
    if wrapper == "FSDP2":
        _shard(model, blocks, backend)
    else:
        # DDP cannot run on the fake backend. In a group of one it does all but the exchange.
        size, name = (1, "gloo") if backend == _STUB.name else (dist.get_world_size(), backend)
        group, _ = dist.new_subgroups(size, backend=name)
        model = DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    seeds = itertools.count(dist.get_rank(), dist.get_world_size())

    def step() -> float:
        torch.default_generator.manual_seed(next(seeds))  # For the same dropout on every backend.
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def _train(
    build: Callable[[int], Workload], wrapper: str, rank: int, _store: Any, pipe: Any
) -> None:
    """Keeps a model for each backend, so that they can take turns step by step."""
    _keep_freed_memory()
    steps = {}
    for backend in _MODELS:
        torch.manual_seed(0)
        steps[backend.name] = _wrap(build(rank), wrapper, backend.name)
    # Only gradbus's model gets FSDP2's buffers from gradbus.
    allocator: Any = DefaultAllocMixin
    usual = allocator.allocate
    patch_fsdp()
    adapted = allocator.allocate
    while True:
        backend = pipe.recv()
        set_policy(backend.policy)
        allocator.allocate = adapted if backend == GRADBUS else usual
        pipe.send(steps[backend.name]())


def _measure(body: Callable[[int, Any, Any], None], ranks: int, seconds: int) -> list[list[float]]:
    """The milliseconds of each contender in each round."""
    losses: dict[str, list[float]] = {backend.name: [] for backend in _CONTENDERS}
    order = random.Random(0)
    with Job(GRADBUS, ranks, body) as job:

        def step(backend: Backend) -> float:
            start = time.perf_counter()
            job.send(backend)
            losses[backend.name].append(job.receive()[0])
            return 1e3 * (time.perf_counter() - start)

        def take_turns() -> list[float]:
            times = {each: step(each) for each in order.sample(_CONTENDERS, len(_CONTENDERS))}
            return [times[each] for each in _CONTENDERS]

        for _, backend in itertools.product(range(_WARM_UP_STEPS), _MODELS):
            step(backend)
        times: list[list[float]] = []
        while len(times) < _MIN_ROUNDS or sum(map(sum, times)) < 1e3 * seconds:
            times.append(take_turns())
    ours, theirs = losses["gradbus"], losses["gloo"]
    if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(ours, theirs, strict=False)):
        raise SystemExit(f"gradbus trained to {ours}, but Gloo to {theirs}")
    return times


def _trimmed_mean(values: Sequence[float]) -> float:
    fifth = len(values) // 5
    return statistics.fmean(sorted(values)[fifth:-fifth])


def _added(rounds: Sequence[Sequence[float]]) -> tuple[float, float]:
    """What Gloo, under its better setting, and gradbus add to the stubbed step of their round."""
    excess = [[each - stubbed for each in others] for stubbed, *others in rounds]
    ours, *gloos = map(_trimmed_mean, zip(*excess, strict=True))
    return min(gloos), ours


def _row(rounds: list[list[float]]) -> str:
    gloo, ours = _added(rounds)
    draw = partial(random.Random(0).choices, rounds, k=len(rounds))
    resampled = (_added(draw()) for _ in range(_RESAMPLES))
    shares = sorted(b / a if a > 0 else math.inf for a, b in resampled)
    low, high = shares[_RESAMPLES // 20], shares[-_RESAMPLES // 20]
    stubbed = _trimmed_mean([times[0] for times in rounds])
    figures = f"{len(rounds)} | {stubbed:.0f} | {gloo:.0f} | {ours:.0f}"
    return f"{figures} | {ours / gloo:.0%} | {low:.0%} to {high:.0%}"


def table(world_sizes: list[int], seconds: int) -> Iterator[str]:
    transformers.logging.set_verbosity_error()
    yield (
        "| model | | ranks | rounds | stubbed step, ms | Gloo adds | gradbus adds "
        "| share (target 20%) | 90% interval |"
    )
    yield "|---" * 9 + "|"
    for name, build in {"distilgpt2": _distilgpt2, "ResNet-18": _resnet18}.items():
        for wrapper, ranks in itertools.product(("DDP", "FSDP2"), world_sizes):
            row = _row(_measure(partial(_train, build, wrapper), ranks, seconds))
            print(name, wrapper, ranks, row, file=sys.stderr)
            yield f"| {name} | {wrapper} | {ranks} | {row} |"
