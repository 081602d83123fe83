"""Hugging Face's `Trainer`, for a model under `gradbus.torch.hsdp()`."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME
from transformers.utils import SAFE_WEIGHTS_NAME

from gradbus._errors import InvalidArgumentError
from gradbus._hsdp.unit import unit_of
from gradbus.torch._hsdp.export import rank_0_writes, save_safetensors

_OPTIMIZER_FOLDER = "optimizer"


class Trainer(transformers.Trainer):
    """Trains the model without wrapping it in DDP, and saves its checkpoints from all ranks.

    The weights are saved as `from_pretrained` reads them, and the optimizer as a distributed
    checkpoint.
    """

    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        ranks = self.accelerator.num_processes
        if unit_of(self.model) is None:
            raise InvalidArgumentError("this Trainer needs a model that hsdp() was applied to")
        for unit in filter(None, map(unit_of, self.model.modules())):
            if (sharded_over := unit.schedule.job.world_size) != ranks:
                raise InvalidArgumentError(
                    f"hsdp() spans {sharded_over} ranks, but Trainer splits the data over {ranks}; "
                    "start the script with `gradbus run` or torchrun, and on CPUs set use_cpu=True"
                )
            if not math.isclose(unit.options.scale * ranks, 1):
                raise InvalidArgumentError(
                    f"Trainer needs gradients averaged over the ranks; pass grad_scale=1 / {ranks} "
                    "to hsdp()"
                )
        self.model.set_requires_grad_sync(True)
        # Accelerate prepares a model for evaluation just as for training, but without DDP.
        prepare = self.accelerator.prepare_model
        self.accelerator.prepare_model = lambda model, device_placement=None, **_: prepare(
            model, device_placement, evaluation_mode=True
        )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model, its tokenizer and the arguments. Every rank must call it."""
        folder = Path(output_dir or str(self.args.output_dir))
        folder.mkdir(parents=True, exist_ok=True)
        if hasattr(self.model, "save_pretrained"):
            self.model.save_pretrained(folder)
        else:
            save_safetensors(self.model, folder / SAFE_WEIGHTS_NAME)
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        with rank_0_writes() as attempt:
            if tokenizer is not None:
                attempt(tokenizer.save_pretrained, folder)
            attempt(torch.save, self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        state = get_optimizer_state_dict(self.model, self.optimizer.optimizer)
        dcp.save(state, checkpoint_id=Path(output_dir, _OPTIMIZER_FOLDER))
        if dist.get_rank() == 0:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _OPTIMIZER_FOLDER).is_dir():
            super()._load_optimizer_and_scheduler(checkpoint)  # It may hold whole tensors.
            return
        state = get_optimizer_state_dict(self.model, self.optimizer.optimizer)
        # A parameter that has never had a gradient has no state.
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(state, checkpoint_id=Path(checkpoint, _OPTIMIZER_FOLDER), planner=planner)
        set_optimizer_state_dict(self.model, self.optimizer.optimizer, state)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME)))
