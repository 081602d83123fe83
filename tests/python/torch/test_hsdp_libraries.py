"""hsdp() under Transformers, PEFT and Lightning, and the example, each against one process."""

import json
import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradbus.torch
from gradbus.torch import hsdp, load_pretrained, unsharded
from harness import ROOT, run, run_job, run_processes
from hsdp_models import assert_same, seeded, tokens_for

pytestmark = pytest.mark.usefixtures("daemon")
SMALL = {"vocab_size": 101, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
LLAMA = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "gpt2": {
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
    },
    "llama": LLAMA,  # It has buffers that no checkpoint holds.
    "mixtral": {**LLAMA, "num_local_experts": 4},  # Its experts are stacked while it loads.
}


@pytest.fixture(scope="module")
def hf():
    """Transformers, imported once for all ranks. It starts no thread until it loads a model."""
    import peft  # noqa: F401, PLC0415
    import transformers  # noqa: PLC0415

    import gradbus.transformers  # noqa: F401, PLC0415

    for kind in CONFIGS:
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]]
    return transformers


def new_model(hf, kind="gpt2", **options):
    config = hf.AutoConfig.for_model(kind, **{**SMALL, **CONFIGS[kind], **options})
    return seeded(lambda: hf.AutoModelForCausalLM.from_config(config)).eval()


def shard(model, **options):
    scale = 1 / gradbus.world().world_size
    return hsdp(
        model,
        **{
            "threshold": 0,
            "optimizer_level": "level3",
            "grad_scale": scale,
            "blocks": "auto",
            **options,
        },
    )


def generate(model, rank):
    """Ranks stop at different lengths."""
    output = model.generate(
        input_ids=torch.tensor([[5, 6, 7 + rank]]),
        max_new_tokens=2 + 2 * rank,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences, output.logits


@pytest.mark.parametrize("kind", CONFIGS)
def test_loads_into_chunks_generates_and_saves_what_from_pretrained_loads(hf, folder, kind):
    run_processes(1, lambda _: new_model(hf, kind).bfloat16().save_pretrained(folder / "first"))

    def body(rank):
        reference = hf.AutoModelForCausalLM.from_pretrained(folder / "first", dtype=torch.float32)
        with torch.device("meta"):
            model = new_model(hf, kind)
        load_pretrained(shard(model, shard_size=2), folder / "first")
        assert_same(model, reference, rtol=0, atol=0)
        torch.testing.assert_close(generate(model, rank), generate(reference, rank))
        with unsharded(model, write_back=False):
            if rank == 0:
                torch.testing.assert_close(generate(model, 0), generate(reference, 0))
        for size in ("1GB", "8KB", "1GB"):
            for net in (model, reference):
                next(net.parameters()).data.mul_(2)
            model.save_pretrained(folder / "second", max_shard_size=size)
            assert (len(list(folder.glob("second/*.safetensors"))) > 1) == (size == "8KB")
            loaded = hf.AutoModelForCausalLM.from_pretrained(folder / "second")
            torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), rtol=0, atol=0)

    run_job(4, body)


def test_what_a_checkpoint_lacks_is_initialized_alike_on_every_rank(hf, folder):
    run_processes(1, lambda _: new_model(hf).save_pretrained(folder))

    def body(rank):
        with torch.device("meta"):
            model = hf.GPT2ForSequenceClassification(
                hf.AutoConfig.from_pretrained(folder, num_labels=4)
            )
        torch.manual_seed(rank)
        state = gradbus.torch.full_state_dict(load_pretrained(shard(model, shard_size=2), folder))
        assert torch.equal(state["transformer.wte.weight"], new_model(hf).lm_head.weight)
        assert 0.01 < state["score.weight"].std() < 0.04
        assert len(state["score.weight"].unique(dim=0)) == 4
        return state["score.weight"].tolist()

    first, *others = run_job(4, body)
    assert others == [first] * 3


@pytest.mark.parametrize("base_first", [False, True])
def test_peft_trains_generates_and_saves(hf, folder, base_first):
    import peft  # noqa: PLC0415

    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig("CAUSAL_LM", r=4, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(model, config).eval()

    def body(rank):
        reference = with_lora(new_model(hf))
        model = with_lora(shard(new_model(hf)) if base_first else new_model(hf))
        if base_first:
            with pytest.raises(ValueError, match=r"lora_A.* was added after hsdp"):
                model.get_base_model()(tokens_for(0, 0))
        shard(model)
        for net, ranks in ((model, [rank]), (reference, range(2))):
            optimizer = torch.optim.SGD(net.parameters(), 1.0)
            for step in range(2):
                for tokens in (tokens_for(each, step) for each in ranks):
                    (net(tokens, labels=tokens).loss / len(ranks)).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert_same(model, reference)
        torch.testing.assert_close(generate(model, rank), generate(reference, rank))
        model.save_pretrained(folder / "adapter")
        loaded = peft.PeftModel.from_pretrained(new_model(hf), folder / "adapter")
        torch.testing.assert_close(loaded.state_dict(), reference.state_dict())

    run_job(2, body)


def test_trainer_trains_evaluates_and_resumes_as_one_process(hf, run_ranks, folder, monkeypatch):
    data = [{"input_ids": row, "labels": row} for step in range(16) for row in tokens_for(0, step)]

    def train(kind, model, ranks, name, resume=None):
        arguments = hf.TrainingArguments(
            folder / name,
            use_cpu=True,
            per_device_train_batch_size=4 // ranks,
            gradient_accumulation_steps=2,
            max_steps=4,
            save_steps=2,
            logging_steps=1,
            learning_rate=0.01,
            adam_epsilon=1e-4,
            max_grad_norm=0.1,
            disable_tqdm=True,
        )
        trainer = kind(model, arguments, train_dataset=data, eval_dataset=data[:8])
        trainer.train(resume)
        norms = [
            float(each["grad_norm"]) for each in trainer.state.log_history if "grad_norm" in each
        ]
        loss = trainer.evaluate()["eval_loss"]
        trainer.save_model(folder / name / "final")
        final = hf.AutoModelForCausalLM.from_pretrained(folder / name / "final")
        return [*norms, loss, *nn.utils.parameters_to_vector(final.parameters()).tolist()]

    def body(rank):
        for name, value in {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": 2,
            "LOCAL_WORLD_SIZE": 2,
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        ours = gradbus.transformers.Trainer
        with pytest.raises(ValueError, match=r"hsdp.*gradbus\.transformers\.Trainer"):
            train(hf.Trainer, sharded(), 2, "stock")
        with pytest.raises(ValueError, match="grad_scale=1 / 2"):
            train(ours, sharded(grad_scale=1), 2, "summed")
        first = train(ours, sharded(enable_grad_accumulation=True), 2, "sharded")
        return first, train(
            ours, sharded(shard_size=1), 2, "resumed", str(folder / "sharded/checkpoint-2")
        )

    def sharded(grad_scale=0.5, **options):
        return hsdp(new_model(hf), threshold=0, grad_scale=grad_scale, blocks="auto", **options)

    (expected,) = run_processes(1, lambda _: train(hf.Trainer, new_model(hf), 1, "alone"))
    for outcomes in run_ranks(2, body):
        assert outcomes == (pytest.approx(expected, abs=1e-5),) * 2


def test_lightning_trains_and_resumes_as_one_process(folder):
    script = ROOT / "tests/python/torch/lightning_with_hsdp.py"
    done = run("gradbus", "run", "-n", "2", sys.executable, script, folder)
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("equal to one process") == 2


def test_the_example_resumes_on_three_ranks_along_the_curve_of_one(hf, folder, monkeypatch, capfd):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import fine_tune  # noqa: PLC0415

    def prepare(_rank):
        new_model(hf, vocab_size=384, n_embd=128).save_pretrained(folder / "small")
        hf.ByT5Tokenizer().save_pretrained(folder / "small")

    def losses(ranks, name, *flags):
        def body(rank):
            torch.set_num_threads(1)
            store = f"file://{folder}/store-{ranks}"
            initialize = dist.init_process_group
            dist.init_process_group = lambda name: initialize(
                name, store, rank=rank, world_size=ranks
            )
            sys.argv = [
                "fine_tune.py",
                str(folder / name),
                f"--model={folder}/small",
                "--learning-rate=0.003",
                *flags,
            ]
            fine_tune.main()

        run_processes(ranks, body)
        return list(map(float, re.findall(r"loss ([\d.]+)", capfd.readouterr().out)))

    run_processes(1, prepare)
    expected = losses(1, "alone", "--steps=4")
    curve = losses(4, "out", "--steps=2", "--shard-size=2") + losses(3, "out", "--steps=4")
    assert curve == pytest.approx(expected, rel=2e-3)
    assert expected[3] < 0.9 * expected[0]
    assert json.loads((folder / "out/model/config.json").read_text())["dtype"] == "float32"

    def compare(_rank):
        torch.set_num_threads(1)
        tokens = torch.tensor(
            [
                hf.AutoTokenizer.from_pretrained(folder / "out/model")(
                    "An object has a type"
                ).input_ids
            ]
        )
        models = map(
            hf.AutoModelForCausalLM.from_pretrained, (folder / "out/model", folder / "alone/model")
        )
        return [model(tokens, labels=tokens).loss.item() for model in models]

    ((resumed, alone),) = run_processes(1, compare)
    assert resumed == pytest.approx(alone, rel=2e-3)


def test_distilgpt2_fine_tunes_from_the_meta_device_along_the_curve_of_one_process(hf):
    name = "distilbert/distilgpt2"

    def train(model, own):
        text = " ".join((ROOT / "LICENSE").read_text().split()[:400])
        tokens = hf.AutoTokenizer.from_pretrained(name)(text).input_ids
        batches = torch.tensor(tokens[: 3 * 2 * 48]).view(3, 2, 48)[:, own]
        optimizer, losses = torch.optim.AdamW(model.eval().parameters(), 1e-4, fused=True), []
        for batch in (*batches, *batches):
            loss = model(batch, labels=batch).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def alone(_rank):
        try:
            return train(hf.AutoModelForCausalLM.from_pretrained(name), slice(None))
        except OSError as error:
            return str(error)

    def sharded(rank):
        torch.set_num_threads(1)
        with torch.device("meta"):
            model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(name))
        load_pretrained(shard(model, threshold=64), name)
        assert model.lm_head.weight.to_local().shape == (25129 - rank, 768)
        return train(model, slice(rank, rank + 1))

    (expected,) = run_processes(1, alone)
    if isinstance(expected, str):
        pytest.skip(f"cannot download distilgpt2: {expected}")
    curve = torch.tensor(run_job(2, sharded)).mean(dim=0).tolist()
    assert curve == pytest.approx(expected, rel=1e-4)
    assert expected[3] < 0.9 * expected[0]
