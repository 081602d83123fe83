"""Trains a small transformer with two DDP ranks, on gradbus and on a peer, and compares the runs.

It trains on CUDA if there is a GPU. The peer is NCCL if each rank has a GPU of its own, and
otherwise Gloo. The two runs differ only in the backend's name. They take turns step by step, so
that a slow spell of the machine hits both.
"""

import argparse
import os
import pydoc_data.topics
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn

import gradbus.torch  # noqa: F401 - registers the backend

RANKS, BATCH, CONTEXT, WIDTH, LAYERS = 2, 2, 32, 256, 6
MAX_GAP = 1e-3  # Between the two runs' losses.


class Transformer(nn.Module):
    """Predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.tokens(windows[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, windows.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(
            self.head(hidden).flatten(0, 1), windows[:, 1:].flatten()
        )


class Run:
    def __init__(self, backend: str, device: torch.device) -> None:
        torch.manual_seed(0)
        self.group = dist.new_group(backend=backend)
        self.model = nn.parallel.DistributedDataParallel(
            Transformer().to(device), process_group=self.group, gradient_as_bucket_view=True
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-4, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, windows: Tensor) -> None:
        dist.barrier(self.group)
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.model(windows)
        loss.backward()
        self.optimizer.step()
        loss = loss.detach()
        dist.all_reduce(loss, group=self.group)
        self.losses.append(loss.item() / RANKS)  # This waits for the GPU.
        self.seconds.append(time.perf_counter() - start)


def choose_device(rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Otherwise the model's own kernels would give the two runs different losses.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def train(rank: int, folder: str, steps: int) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // RANKS))
    device = choose_device(rank)
    peer = "NCCL" if device.type == "cuda" and torch.cuda.device_count() >= RANKS else "Gloo"
    dist.init_process_group("gradbus", f"file://{folder}/store", rank=rank, world_size=RANKS)
    text = torch.frombuffer(bytearray(Path(folder, "text").read_bytes()), dtype=torch.uint8)
    windows = text.unfold(0, CONTEXT + 1, 1)
    ours, theirs = (Run(backend, device) for backend in ("gradbus", peer.lower()))
    if rank == 0:
        parameters = sum(p.numel() for p in ours.model.parameters())
        place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        print(f"{parameters:,} parameters, {RANKS} ranks on {place}\n")
        print(f"{'step':>9}{'loss on gradbus':>18}{'loss on ' + peer:>15}   (mean of 10 steps)")

    shuffle = torch.Generator().manual_seed(rank)
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=shuffle)].to(device).long()
        ours.step(batch)
        theirs.step(batch)
        if rank == 0 and (step % 10 == 0 or step in (1, steps)):
            place = f"{step}/{steps}"
            left, right = (statistics.fmean(run.losses[-10:]) for run in (ours, theirs))
            print(f"{place:>9}{left:18.6f}{right:15.6f}", flush=True)

    gap = max(abs(a - b) for a, b in zip(ours.losses, theirs.losses, strict=True))
    if rank == 0:
        agreement = "identical to the bit" if gap == 0 else f"apart by at most {gap:.2e}"
        ours_ms, theirs_ms = (1000 * statistics.median(run.seconds) for run in (ours, theirs))
        print(f"\nloss curves: {agreement} over {steps} steps")
        print(
            f"median step: {ours_ms:.1f} ms on gradbus, {theirs_ms:.1f} ms on {peer} "
            f"({theirs_ms / ours_ms:.2f}x)"
        )
    dist.destroy_process_group()
    if not gap <= MAX_GAP:
        sys.exit(f"demo: the losses differ by more than {MAX_GAP}; please report this")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev demo", description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps is {arguments.steps}; pass 1 or more")
    if arguments.file is None:
        name, text = (
            "Python's language reference",
            "\n".join(pydoc_data.topics.topics.values()).encode(),
        )
    else:
        name = repr(str(arguments.file))
        try:
            text = arguments.file.read_bytes()
        except OSError as error:
            sys.exit(f"demo: cannot read {name}: {error.strerror}; name a text file, or none")
    if len(text) <= CONTEXT:
        sys.exit(f"demo: {name} has {len(text)} bytes; name a file of more than {CONTEXT}")

    print(f"Training on {len(text):,} bytes of {name}", flush=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_bytes(text)
        spawn(train, (folder, arguments.steps), nprocs=RANKS)


if __name__ == "__main__":
    main()
