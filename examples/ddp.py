"""A DDP script on gradbus. Run: torchrun --nproc-per-node 2 ddp.py"""

import torch
import torch.distributed as dist

import gradbus.torch  # noqa: F401 - registers the backend

dist.init_process_group("gradbus")

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(dist.get_rank())
for _ in range(100):
    inputs = torch.randn(32, 8)
    loss = (model(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"final loss {loss.item():.4f}")
dist.destroy_process_group()
