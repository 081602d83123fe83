"""Fine-tunes a Hugging Face language model that no rank ever holds whole.

    gradbus run -n 4 python fine_tune.py out --shard-size 2 --steps 10
    gradbus run -n 3 python fine_tune.py out --steps 20    # goes on from step 10

`from_pretrained("out/model")` loads the result.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradbus.torch

SEQUENCES, LENGTH = 12, 32  # Of one step, over all ranks.


def shard(model: nn.Module, shard_size: int) -> None:
    gradbus.torch.hsdp(
        model,
        blocks="auto",
        shard_size=shard_size,
        optimizer_level="level3",
        enable_grad_accumulation=True,
        grad_scale=1 / SEQUENCES,
        param_dtype=torch.bfloat16,
    )


def batch_of(windows: Tensor, step: int) -> Tensor:
    generator = torch.Generator().manual_seed(step)
    return windows[torch.randint(len(windows), (SEQUENCES,), generator=generator)]


def train(model: Any, tokens: Tensor, steps: int, checkpoints: Path, rate: float) -> None:
    """Trains up to step `steps`, from the last checkpoint if there is one, and saves another."""
    optimizer, done = torch.optim.AdamW(model.parameters(), rate), 0
    # A checkpoint gets this file once it is complete.
    if saved := sorted(checkpoints.glob("*/.metadata")):
        done = int(saved[-1].parent.name)
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=saved[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    windows = tokens.unfold(0, LENGTH + 1, 1)
    for step in range(done, steps):
        own = batch_of(windows, step)[dist.get_rank() :: dist.get_world_size()]
        total = torch.zeros((), device=tokens.device)
        for index, sequence in enumerate(own):
            model.set_requires_grad_sync(index == len(own) - 1)
            logits = model(sequence[None, :-1]).logits[0]
            loss = nn.functional.cross_entropy(logits.float(), sequence[1:])
            loss.backward()
            total += loss.detach() / SEQUENCES
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total:.4f}, gradient norm {norm:.3f}", flush=True)

    if steps > done:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save(
            {"model": weights, "optimizer": moments}, checkpoint_id=checkpoints / f"{steps:08}"
        )


def main() -> None:
    import transformers  # noqa: PLC0415 - the functions above suit any model

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the checkpoints and the model go")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="a text file; the default is Python's manual")
    parser.add_argument("--shard-size", type=int, default=-1)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args()

    dist.init_process_group("gradbus")
    if SEQUENCES % dist.get_world_size():
        parser.error(f"the number of ranks must divide {SEQUENCES}")
    if torch.cuda.is_available():
        torch.cuda.set_device(dist.get_node_local_rank() % torch.cuda.device_count())

    config = transformers.AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    shard(model, options.shard_size)
    gradbus.torch.load_pretrained(model, options.model)
    model.eval()  # Without dropout, the steps are the same for any number of ranks.

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text() if options.text else topics["types"]
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=model.device)
    train(model, tokens, options.steps, options.folder / "checkpoints", options.learning_rate)

    model.save_pretrained(options.folder / "model")
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(options.folder / "model")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
