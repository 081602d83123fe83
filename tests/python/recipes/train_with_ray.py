"""Trains under Ray Train, on its group and on one of Gloo's, and writes both to ray-RANK.json."""

import json
import os
from pathlib import Path

import ray
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer, prepare_data_loader, prepare_model


def train(group):
    torch.manual_seed(0)
    model = prepare_model(torch.nn.Linear(8, 8), parallel_strategy_kwargs={"process_group": group})
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for batch in prepare_data_loader(torch.utils.data.DataLoader(torch.randn(32, 8), 4)):
        optimizer.zero_grad()
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    weights = [parameter.tolist() for parameter in model.parameters()]
    return {"backend": model.process_group.name(), "losses": losses, "weights": weights}


def worker(config):
    runs = [train(dist.new_group(backend="gloo")), train(None)]
    Path(config["folder"], f"ray-{dist.get_rank()}.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    folder = os.environ["TMPDIR"]
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    TorchTrainer(
        worker,
        train_loop_config={"folder": folder},
        torch_config=TorchConfig(backend="gradbus"),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=folder),
    ).fit()
