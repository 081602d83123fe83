"""Trains with two DDP ranks twice. The second time, rank 0 is killed and replaced.

It runs on GPUs if there are any.

./dev run python examples/recover.py
"""

import os
import signal
import subprocess
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import gradbus


def train() -> None:
    dist.init_process_group("gradbus")
    rank, gpus = dist.get_rank(), torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")

    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    data = torch.utils.data.TensorDataset(torch.randn(4096, 16))
    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = DataLoader(data, batch_size=32, sampler=sampler)
    metrics = {"loss": 0.0}

    state = gradbus.State(model, optimizer, metrics)
    for epoch in state.epochs(6):
        sampler.set_epoch(epoch)
        for step in state.steps(loader):
            with step as (batch,):
                inputs = batch.to(device)
                loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                metrics["loss"] = loss.item()
        if rank == 0:
            print(f"process {os.getpid()}, epoch {epoch}: loss {metrics['loss']}", flush=True)
    dist.destroy_process_group()


def final_loss(*, kill: bool) -> str:
    command = ["gradbus", "run", "-n", "2", "--max-restarts", "1", sys.executable, __file__]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout or ():
            print(line, end="", flush=True)
            if kill and "epoch 1:" in line:
                os.kill(int(line.split()[1].rstrip(",")), signal.SIGKILL)
                kill = False
    if job.returncode:
        sys.exit(job.returncode)
    return line.split()[-1]


if __name__ == "__main__":
    if "RANK" in os.environ:
        train()
    elif final_loss(kill=False) == final_loss(kill=True):
        print("the final loss equals that of the undisturbed run")
    else:
        sys.exit("the final loss DIFFERS FROM that of the undisturbed run")
