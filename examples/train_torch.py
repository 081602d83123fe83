"""Trains a sharded network. Run: gradbus run -n 4 python train_torch.py (or use torchrun)"""

import torch
from torch import nn

import gradbus.torch

group = gradbus.world()
model = nn.Sequential(
    nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)
)
gradbus.torch.hsdp(model, blocks="auto", optimizer_level="level3", grad_scale=1 / group.world_size)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

torch.manual_seed(group.rank)
for _ in range(150):
    inputs = torch.randn(32, 8)
    loss = (model(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=10)
    optimizer.step()

if group.rank == 0:
    print(f"final loss {loss.item():.4f}")
