"""PyTorch's process groups in the ranks that `gradbus run` replaces."""

import pytest


@pytest.mark.parametrize(
    ("backend", "nodes", "spares"), [("gloo", 2, 0), ("gradbus", 1, 1)], ids=["nodes", "spare"]
)
def test_a_new_rank_0_joins_every_group_and_mesh(launch_job, backend, nodes, spares):
    script = f"""
had_torch = "torch" in sys.modules
import time, torch, torch.distributed as dist, gradbus
from torch.distributed.device_mesh import init_device_mesh
dist.init_process_group({backend!r})
mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
groups = [None, dist.new_group(), dist.new_group(backend="gloo"), mesh.get_group("shard")]
if (rank, restarts) == (0, 0):
    while {spares} and "a spare is ready" not in open("err").read():
        time.sleep(0.01)
    die()
if rank == 1:
    try:
        dist.barrier()
    except RuntimeError:
        gradbus.rejoin()
data = torch.ones(1)
for group in [*groups, dist.new_group()]:
    dist.all_reduce(data, group=group)
say(rank, restarts, data.item(), had_torch)
"""
    flags = ["-n", str(2 // nodes), "--max-restarts=1", f"--spares={spares}"]
    job = launch_job(script, *flags, nodes=nodes)
    assert job.finish() == [f"0 1 32.0 {bool(spares)}", "1 0 32.0 False"]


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
