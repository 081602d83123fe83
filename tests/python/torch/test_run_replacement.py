"""PyTorch's process groups in the ranks that `gradbus run` replaces."""

import os
import signal

import pytest

from harness import eventually


@pytest.mark.parametrize(("backend", "nodes"), [("gloo", 2), ("gradbus", 1)])
def test_a_new_rank_0_joins_every_group_and_mesh(launch_job, backend, nodes):
    script = f"""
import torch, torch.distributed as dist, gradbus
from torch.distributed.device_mesh import init_device_mesh
dist.init_process_group({backend!r})
mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
groups = [None, dist.new_group(), dist.new_group(backend="gloo"), mesh.get_group("shard")]
if (rank, restarts) == (0, 0):
    die()
if rank == 1:
    try:
        dist.barrier()
    except RuntimeError:
        gradbus.rejoin()
data = torch.ones(1)
for group in [*groups, dist.new_group()]:
    dist.all_reduce(data, group=group)
say(rank, restarts, data.item())
"""
    job = launch_job(script, "-n", str(2 // nodes), "--max-restarts=1", nodes=nodes)
    assert job.finish() == ["0 1 32.0", "1 0 32.0"]


def test_all_ranks_start_again_for_a_group_on_gloo(launch_job):
    script = """
import torch, torch.distributed as dist, gradbus
dist.init_process_group("gradbus")
side, data = dist.new_group(backend="gloo"), torch.ones(1)
dist.all_reduce(data, group=side)
dist.barrier()
if (rank, restarts) == (1, 0):
    die()
try:
    dist.barrier()
except RuntimeError:
    gradbus.rejoin()
    signal.pause()
say(rank, restarts, data.item(), dist.get_backend_config(side))
"""
    job = launch_job(script, "-n", "2", "--max-restarts=1", "--no-redirect")
    assert job.finish() == ["0 1 2.0 cpu:gloo,cuda:gloo", "1 2 2.0 cpu:gloo,cuda:gloo"]
    assert "needs PyTorch's store" in job.errors


def test_a_spare_has_imported_what_pytorch_imports_lazily(launch_job):
    script = """
before = set(sys.modules)
import torch, torch.distributed as dist, gradbus
dist.init_process_group("gloo")
torch.optim.SGD([torch.ones(1)], 0.1)
if restarts == 0:
    say(os.getpid())
    signal.pause()
say("new", [name for name in set(sys.modules) - before if name.startswith("torch.")])
"""
    job = launch_job(script, "-n", "1", "--max-restarts=1", "--spares=1")
    pid = int(job.await_lines(1)[0])
    eventually(lambda: "a spare is ready" in job.errors)
    os.kill(pid, signal.SIGKILL)
    assert job.finish()[1] == "new []"
