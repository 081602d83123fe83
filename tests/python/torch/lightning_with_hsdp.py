"""One rank of the manual's recipe for Lightning: FOLDER. It compares itself with a plain loop."""

import sys

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

import gradbus.torch
from hsdp_models import assert_same, seeded, tokens_for


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-4)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = seeded()

    def configure_model(self):
        if not hasattr(self.model, "zero_grads"):
            scale = 1 / self.trainer.world_size
            gradbus.torch.hsdp(self.model, threshold=0, blocks="auto", grad_scale=scale)

    def configure_optimizers(self):
        return adam(self)

    def training_step(self, _batch, index):
        return self.model(tokens_for(self.global_rank, 2 * self.global_step + index % 2))


def fit(epochs, checkpoint=None):
    strategy = ModelParallelStrategy(2, 1, process_group_backend="gradbus")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(range(8)), ckpt_path=checkpoint)
    trainer.save_checkpoint(f"{sys.argv[1]}/{epochs}")
    return module.model


fit(1)
model, reference = fit(2, f"{sys.argv[1]}/1"), seeded()
optimizer = adam(reference)
for step in range(4):
    for tokens in (tokens_for(rank, 2 * step + part) for rank in range(2) for part in range(2)):
        (reference(tokens) / 4).backward()
    torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
assert_same(model, reference)
print("equal to one process")
