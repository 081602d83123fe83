"""One rank of recovery.py. It trains a GPT-2 and prints a line of JSON for each event."""

import argparse
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.distributed.rendezvous import rendezvous
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2LMHeadModel

import gradbus
from gradbus.torch import hsdp


def _say(**event: object) -> None:
    os.write(1, f"\n{json.dumps(event | {'rank': RANK, 'time': time.monotonic()})}\n".encode())


def _train(model: Any, optimizer: Any, number: int) -> float:
    torch.manual_seed(2 * number + RANK)
    tokens = torch.randint(1000, (OPTIONS.tokens // 64, 64))
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    return float(loss.detach())


def _adam(model: Any) -> Any:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def _with_state(model: Any) -> None:
    dist.init_process_group("gradbus")
    if OPTIONS.sharded:
        hsdp(model, blocks="auto", optimizer_level="level3", grad_scale=1 / dist.get_world_size())
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = _adam(model)
    for step in gradbus.State(model, optimizer).steps(sys.maxsize):
        with step as number:
            _say(began=number)
            if OPTIONS.twice:
                _train(model, optimizer, number)
                _say(halfway=number)
            _say(step=number, loss=_train(model, optimizer, number))


def _with_checkpoint(model: Any) -> None:
    """Saves once, to memory, and resumes from there. No time for saving is counted."""
    import torch.distributed.checkpoint as dcp  # noqa: PLC0415 - the others need not wait for it
    from torch.distributed.checkpoint import state_dict  # noqa: PLC0415
    from torch.distributed.fsdp import fully_shard  # noqa: PLC0415

    # torchrun keeps one store for all attempts, where Gloo would find earlier addresses.
    store, rank, size = next(rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    if OPTIONS.sharded:
        for module in (*model.transformer.h, model):
            fully_shard(module)
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
    optimizer, first = _adam(model), 0
    if (OPTIONS.checkpoint / ".metadata").exists():
        weights, moments = state_dict.get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=OPTIONS.checkpoint)
        state_dict.set_state_dict(
            model, optimizer, model_state_dict=weights, optim_state_dict=moments
        )
        first = OPTIONS.checkpoint_at
    for number in range(first, sys.maxsize):
        if number == OPTIONS.checkpoint_at and not first:
            weights, moments = state_dict.get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=OPTIONS.checkpoint)
        _say(began=number)
        _say(step=number, loss=_train(model, optimizer, number))


def _with_torchft(model: Any) -> None:
    import torchft  # noqa: PLC0415

    optimizer = _adam(model)

    def load(saved: Any) -> None:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=60)),
        load,
        lambda: [model.state_dict(), optimizer.state_dict()],
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=str(RANK),
        hostname="127.0.0.1",
        init_sync=False,
        use_async_quorum=False,  # A replica that has healed then takes part in that very step.
    )

    class Ddp(torchft.DistributedDataParallel):  # type: ignore[misc]
        @staticmethod
        def _comm_hook(state: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
            """Does what torchft's own does, which fails an assertion once a peer is lost."""
            state.allreduce(bucket.buffer()).wait()
            future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
            future.set_result(bucket.buffer())
            return future

    ddp = Ddp(manager, model, gradient_as_bucket_view=True)
    managed = torchft.Optimizer(manager, optimizer)
    while True:
        manager.start_quorum()
        number = manager.current_step()
        _say(began=number)
        managed.zero_grad = optimizer.zero_grad  # The quorum has been started above.
        loss = _train(ddp, managed, number)
        if manager.current_step() > number:
            _say(step=number, loss=loss)


if __name__ == "__main__":
    loops = {"state": _with_state, "torchrun": _with_checkpoint, "torchft": _with_torchft}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loop", choices=loops)
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--checkpoint-at", type=int)
    parser.add_argument("--sharded", type=int, default=0)
    parser.add_argument("--twice", action="store_true", help="trains twice between two commits")
    OPTIONS, RANK = parser.parse_args(), int(os.environ["RANK"])
    _say(pid=os.getpid())
    loops[OPTIONS.loop](GPT2LMHeadModel.from_pretrained(OPTIONS.model).train())
