"""Trains with four DDP ranks twice. The second time, one rank is killed and replaced.

It runs on GPUs if there are any.

./dev run python examples/recover.py
"""

import multiprocessing
import sys
import tempfile
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, which takes seconds. Ranks inherit it from here.
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradbus.torch

RANKS, STEPS, VICTIM, KILL_AT_STEP = 4, 200, 0, 50


class Trainer:
    def __init__(self, rank: int) -> None:
        torch.manual_seed(0)
        self.rank, self.step = rank, 0
        gpus = torch.cuda.device_count()
        self.device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
        self.model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1)).to(self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)

    def catch_up(self) -> None:
        """Every rank takes the state of the one that has come furthest."""
        steps = [0] * RANKS
        dist.all_gather_object(steps, self.step)
        state = [self.model.state_dict(), self.optimizer.state_dict()]
        dist.broadcast_object_list(state, src=steps.index(max(steps)))
        self.model.load_state_dict(state[0])
        self.optimizer.load_state_dict(state[1])
        self.step = max(steps)

    def train(self, progress: "SimpleQueue[int]") -> None:
        ddp = DistributedDataParallel(self.model)  # Anew, since a replacement has to wrap it too.
        while self.step < STEPS:
            data = torch.Generator().manual_seed(RANKS * self.step + self.rank)
            inputs = torch.randn(32, 16, generator=data).to(self.device)
            self.optimizer.zero_grad()
            (ddp(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean().backward()
            gradbus.confirm()  # On a GPU, backward returns before the gradients are reduced.
            self.optimizer.step()
            self.step += 1
            if self.rank == VICTIM:
                progress.put(self.step)


def run_rank(rank: int, folder: Path, progress: "SimpleQueue[int]") -> None:
    torch.set_num_threads(1)
    gradbus.enable_recovery()  # Otherwise a failure that a GPU waits for ends the process.
    trainer = Trainer(rank)
    dist.init_process_group("gradbus", f"file://{folder}/store", rank=rank, world_size=RANKS)
    while True:
        try:
            trainer.catch_up()
            trainer.train(progress)
            break
        except RuntimeError as error:  # DDP passes gradbus's errors on as this.
            print(f"rank {rank} at step {trainer.step}: {str(error).splitlines()[0]}", flush=True)
        gradbus.rejoin(timeout=60)
    torch.save(trainer.model.cpu().state_dict(), folder / f"{rank}.pt")


def run_job(*, kill: bool) -> list[dict[str, torch.Tensor]]:
    """Plays the launcher, and returns each rank's final weights."""
    context = multiprocessing.get_context("fork")
    progress = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as name:

        def start(rank: int) -> multiprocessing.process.BaseProcess:
            process = context.Process(target=run_rank, args=(rank, Path(name), progress))
            process.start()
            return process

        ranks = [start(rank) for rank in range(RANKS)]
        if kill:
            while progress.get() < KILL_AT_STEP:
                pass
            ranks[VICTIM].kill()
            ranks[VICTIM].join()
            progress = context.SimpleQueue()  # The victim may have died with the old one's lock.
            ranks[VICTIM] = start(VICTIM)
        for process in ranks:
            process.join()
        return [torch.load(Path(name, f"{rank}.pt")) for rank in range(RANKS)]


def main() -> int:
    expected = run_job(kill=False)[0]
    same = all(
        torch.equal(weights[name], expected[name])
        for weights in run_job(kill=True)
        for name in expected
    )
    print(f"the final weights {'equal' if same else 'DIFFER FROM'} those of the undisturbed run")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
