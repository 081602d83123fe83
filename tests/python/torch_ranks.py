"""Ranks under torch.distributed."""

import os
import tempfile

import torch
import torch.distributed as dist

import gradbus.torch  # noqa: F401
from harness import run_processes, status


def run(world_size, body, sockets, folder, backend="gradbus", **options):
    """The ranks are spread over the daemons at `sockets`."""
    store = f"file://{tempfile.mkdtemp(dir=folder)}/store"

    def main(rank):
        os.environ["GRADBUS_SOCKET"] = sockets[rank * len(sockets) // world_size]
        torch.set_num_threads(1)
        torch.manual_seed(rank)
        dist.init_process_group(backend, store, rank=rank, world_size=world_size, **options)
        outcome = body(rank)
        dist.destroy_process_group()
        return outcome

    return run_processes(world_size, main)


def staged_bytes():
    groups = status()["jobs"][0]["groups"]
    dist.barrier()  # No rank leaves while another is still looking.
    return sum(
        r["staged_bytes"] for group in groups for r in group["ranks"] if r["pid"] == os.getpid()
    )
