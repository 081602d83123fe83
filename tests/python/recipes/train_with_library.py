"""A rank that trains with one library three times: on Gloo, on "gradbus" by name, and redirected.

Importing a library takes longer than training, so each run is a fork of this process. It writes
what each run returns to LIBRARY-RANK.json.
"""

# ruff: noqa: PLC0415 - each function imports its own library

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import _gradbus_autoload
import gradbus
from harness import run_processes


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def make_batches():
    data = torch.randn(32, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.DataLoader(data, batch_size=4)


def loss_of(model, batch):
    return (model(batch) - batch).square().mean()


def weights_of(model):
    return [parameter.tolist() for parameter in model.parameters()]


def trainer():
    from transformers import (
        GPT2Config,
        GPT2LMHeadModel,
        HfArgumentParser,
        Trainer,
        TrainingArguments,
    )

    def train(backend):
        flags = "--use_cpu --max_steps 4 --per_device_train_batch_size 2 --logging_steps 1"
        flags += " --gradient_accumulation_steps 2 --learning_rate 0.01 --save_strategy no"
        flags += f" --ddp_backend {backend}" if backend else ""
        (arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(
            flags.split()
        )
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
        data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 8))]
        trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:7])
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return [*losses, trainer.evaluate()["eval_loss"]], weights_of(model)

    return train


def accelerate():
    from accelerate import Accelerator, InitProcessGroupKwargs

    def train(backend):
        handlers = [InitProcessGroupKwargs(backend=backend)] if backend else []
        accelerator, model = Accelerator(cpu=True, kwargs_handlers=handlers), make_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        model, optimizer, batches = accelerator.prepare(model, optimizer, make_batches())
        losses = []
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(loss := loss_of(model, batch))
            optimizer.step()
            losses += accelerator.gather(loss.detach()).tolist()
        return losses, weights_of(model)

    return train


def lightning():
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.losses = make_model(), []

        def training_step(self, batch):
            loss = loss_of(self.model, batch)
            self.losses += self.all_gather(loss.detach()).tolist()
            return loss

        def validation_step(self, batch):
            self.log("loss", loss_of(self.model, batch), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def train(backend):
        strategy = DDPStrategy(process_group_backend=backend) if backend else "ddp"
        trainer = Trainer(
            accelerator="cpu",
            devices=2,
            strategy=strategy,
            max_epochs=1,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(module := Module(), make_batches(), make_batches())
        return [*module.losses, trainer.callback_metrics["loss"].item()], weights_of(module)

    return train


def deepspeed():
    import deepspeed

    # Only inference uses this operator, and compiling it takes a minute.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    def train(backend):
        if backend:
            deepspeed.init_distributed(dist_backend=backend)
        losses, weights = [], []
        for stage in (1, 2, 3):
            model = make_model()
            config = {
                "train_micro_batch_size_per_gpu": 4,
                "gradient_clipping": 0.1,
                "zero_optimization": {
                    "stage": stage,
                    "reduce_bucket_size": 1000,
                    "allgather_bucket_size": 1000,
                },
            }
            optimizer = torch.optim.Adam(model.parameters(), 0.01)
            engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
            for batch in list(make_batches())[dist.get_rank() :: 2]:
                engine.backward(loss := loss_of(engine, batch))
                engine.step()
                losses.append(loss.item())
            with deepspeed.zero.GatheredParameters(list(model.parameters())):
                weights.append(weights_of(model))
        return losses, weights

    return train


def main(library):
    train = globals()[library]()

    def run(backend):
        if backend is None:
            os.environ["GRADBUS_REDIRECT"] = "1"
            _gradbus_autoload.register()
        losses, weights = train(backend)
        dist.barrier()
        return {"backend": dist.group.WORLD.name(), "losses": losses, "weights": weights}

    runs = []
    for backend in ("gloo", "gradbus", None):
        runs += run_processes(1, lambda _, backend=backend: run(backend))
        # No rank may reach the store of the run before.
        gradbus.world().barrier().wait()
    Path(f"{library}-{gradbus.world().rank}.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    main(sys.argv[1])
