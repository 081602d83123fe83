"""One rank of the sharded-training benchmark. Rank 0 prints a JSON object."""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradbus.torch
from cases import MIB

_WIDTH, _LAYERS, _VOCABULARY = 512, 6, 4096
_WARM_UP_STEPS = 3


def _timed(action: Callable[[], object]) -> float:
    """Times `action` until the last rank is done."""
    gradbus.world().barrier().wait()
    start = time.perf_counter()
    action()
    gradbus.world().barrier().wait()
    return 1e3 * (time.perf_counter() - start)


def _gradient(samples: int) -> dict[str, float]:
    """25 MiB of bfloat16 as 2 x 2, accumulated in float32 at level 2, scaled and synced."""
    group, count = gradbus.world(), 25 * MIB // 2
    mesh = init_device_mesh("cpu", (2, 2))
    replicas, shards = mesh.get_group(0), mesh.get_group(1)
    shared, ordinary = (
        gradbus.torch.empty(count, torch.bfloat16),
        torch.empty(count, dtype=torch.bfloat16),
    )
    own, own_ordinary = (
        gradbus.torch.empty(count // 2, torch.bfloat16),
        torch.empty_like(ordinary[::2]),
    )
    accumulator, wide, chunk = (
        gradbus.torch.empty(count // 2),
        torch.empty(count),
        torch.empty(count // 2),
    )

    def on_gradbus(gradient: Tensor, out: Tensor) -> None:
        group.reduce_gradients(
            gradient,
            out,
            shard_size=2,
            level=2,
            accumulators=accumulator,
            scale=0.25,
            reduce_dtype="float32",
        ).wait()

    def on_gloo(*, scatters: bool) -> None:
        wide.copy_(ordinary)
        if scatters:
            dist.reduce_scatter_tensor(chunk, wide, group=shards)
            accumulator.add_(chunk)
        else:
            dist.all_reduce(wide, group=shards)
            accumulator.add_(wide[group.chunk(count, 2)])
        dist.all_reduce(chunk.copy_(accumulator), group=replicas)
        torch.mul(chunk, 0.25, out=own_ordinary)

    contenders: dict[str, tuple[Callable[[], None], Tensor, Tensor]] = {
        "gradbus, in its memory": (lambda: on_gradbus(shared, own), shared, own),
        "gradbus, ordinary tensors": (
            lambda: on_gradbus(ordinary, own_ordinary),
            ordinary,
            own_ordinary,
        ),
        "Gloo": (lambda: on_gloo(scatters=True), ordinary, own_ordinary),
        "Gloo, all-reducing in place of reduce-scatter": (
            lambda: on_gloo(scatters=False),
            ordinary,
            own_ordinary,
        ),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(samples + 1):
        for name, (action, gradient, out) in contenders.items():
            accumulator.fill_(1)
            out.zero_()
            gradient.fill_(group.rank + 1)
            times[name].append(_timed(action))
            if not out.eq(3).all():
                raise RuntimeError(f"{name} gave a wrong result")
    return {name: statistics.median(row[1:]) for name, row in times.items()}


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(_WIDTH) for _ in range(2))
        self.qkv, self.mix = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    def forward(self, hidden: Tensor) -> Any:
        heads = self.qkv(self.norms[0](hidden)).unflatten(-1, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(
            heads[0], heads[1], heads[2], is_causal=True
        )
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.norms[1](hidden))


def _model() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = [_Block() for _ in range(_LAYERS)]
    ends = nn.Embedding(_VOCABULARY, _WIDTH), nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY)
    return nn.Sequential(ends[0], *blocks, *ends[1:])


def _shard(model: nn.Sequential, contender: str, shard_size: int) -> None:
    ranks = dist.get_world_size()
    if contender == "hsdp":
        gradbus.torch.hsdp(
            model, shard_size, optimizer_level="level3", grad_scale=1 / ranks, blocks=_Block
        )
        return
    sizes = (ranks // shard_size, shard_size)
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicate", "shard"))
    for module in (*(each for each in model if isinstance(each, _Block)), model):
        fully_shard(module, mesh=mesh["shard"] if sizes[0] == 1 else mesh)


def _peak_mib() -> float:
    """Returns the largest resident size that any rank has had."""
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    gradbus.world().all_reduce(peak, op="max").wait()
    return peak.item()


def _training(options: argparse.Namespace) -> dict[str, Any]:
    with torch.device("meta" if options.checkpoint else "cpu"):
        model = _model()
    _shard(model, options.contender, options.shard_size)
    if options.checkpoint:
        dcp.load(model.to_empty(device="cpu").state_dict(), checkpoint_id=options.checkpoint)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    start_up = _peak_mib()
    torch.manual_seed(dist.get_rank())
    data, losses = torch.randint(_VOCABULARY, (1, options.tokens)), []

    def step() -> None:
        loss = nn.functional.cross_entropy(model(data)[0], data[0].roll(-1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    times = [_timed(step) for _ in range(_WARM_UP_STEPS + options.samples)][_WARM_UP_STEPS:]
    return {"ms": times, "start_up": start_up, "peak": _peak_mib(), "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["gradient", "save", "training"])
    parser.add_argument("--contender", choices=["gloo", "gradbus", "hsdp"], default="gloo")
    parser.add_argument("--checkpoint", help="training starts from it, on the meta device")
    for name in ("--shard-size", "--tokens", "--samples"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo" if options.contender == "gloo" else "gradbus")
    report: object = None
    if options.kind == "save":
        dcp.save(_model().state_dict(), checkpoint_id=options.checkpoint)
    else:
        report = _gradient(options.samples) if options.kind == "gradient" else _training(options)
    if dist.get_rank() == 0:
        print(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
