"""One rank of chaos.py: `train_model.py ddp|hsdp|sharded|fsdp2 small|distilgpt2`."""

import sys
from datetime import timedelta
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import gradbus
import reports
from gradbus.torch import hsdp

LENGTH = 16
wrapper, size = sys.argv[1:]
if size == "distilgpt2":
    from transformers import AutoTokenizer, GPT2LMHeadModel

reports.start()
dist.init_process_group("gradbus", timeout=timedelta(seconds=reports.DEADLINE))
ranks = dist.get_world_size()
torch.manual_seed(dist.get_rank())

if size == "distilgpt2":
    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = tokenizer(topics["types"], verbose=False).input_ids
else:
    layers = [nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1)) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(256, 64), *layers, nn.Linear(64, 256))
    tokens = list(topics["types"].encode())

if wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif wrapper == "fsdp2":
    for each in (*layers, model):
        fully_shard(each)
else:
    options = {"optimizer_level": "level3", "threshold": 1, "grad_scale": 1 / ranks}
    hsdp(model, blocks="auto", shard_size=2 if wrapper == "hsdp" else ranks, **options)

windows = torch.tensor(tokens).unfold(0, LENGTH + 1, LENGTH)[: reports.STEPS * ranks]
loader = DataLoader(windows, sampler=DistributedSampler(windows))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, reports.STEPS)
model.train()

state = gradbus.State(model, optimizer, scheduler)
for step in state.steps(loader):
    with step as batch:
        output = model(batch[:, :-1])
        logits = getattr(output, "logits", output)
        nn.functional.cross_entropy(logits[0], batch[0, 1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        reports.finish_step(dist.group.WORLD.group, step.number)

parts = (getattr(each, "_local_tensor", each) for each in model.parameters())
reports.result(each.detach().numpy() for each in parts)
dist.destroy_process_group()
