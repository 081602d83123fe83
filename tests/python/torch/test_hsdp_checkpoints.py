"""Saving, loading and initializing a model under hsdp() without holding it whole."""

import resource

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradbus.torch
from gradbus.torch import hsdp
from harness import run_job
from hsdp_models import Language, assert_same, backward, seeded, sharded_pair, tokens_for

pytestmark = pytest.mark.usefixtures("daemon")


def tied():
    model = Language()
    model.head.weight = model.embed.weight
    model.embed.padding_idx = 7
    model.blocks[0].gate = nn.Linear(8, 1).requires_grad_(False)  # Some chunks are empty.
    return model


def train(model, optimizer, steps):
    for step in steps:
        model(tokens_for(0, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-4)


def trained_alone(steps):
    reference = seeded(tied)
    return train(reference, adam(reference), range(steps))


def on_meta(make=tied, **options):
    with torch.device("meta"):
        return hsdp(make(), threshold=0, blocks="auto", **options)


def with_fsdp2(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.every_torch
def test_a_distributed_checkpoint_passes_between_layouts_and_fsdp2(run_ranks, folder):
    def go_on(number, make):
        def body(_rank):
            model = make()
            optimizer = adam(model)
            if number:
                weights, moments = get_state_dict(model, optimizer)
                dcp.load({"m": weights, "o": moments}, checkpoint_id=folder / str(number - 1))
                set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
            train(model, optimizer, [number])
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            saving = dcp.async_save(state, checkpoint_id=folder / str(number))
            if hasattr(model, "zero_grads"):  # Training goes on beside the save.
                backward(model, 0, 0)
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
            saving.result()

        return body

    run_ranks(4, go_on(0, lambda: sharded_pair(4, tied, shard_size=2)[0]))
    run_job(3, go_on(1, lambda: on_meta(grad_scale=1 / 3).to_empty(device="cpu")))
    run_ranks(2, go_on(2, lambda: with_fsdp2(seeded(tied, 1))), backend="gloo")
    run_ranks(4, go_on(3, lambda: sharded_pair(4, tied)[0]), backend="gloo")

    def alone(_rank):
        model = seeded(tied, 2)
        dcp.load({"m": model.state_dict()}, checkpoint_id=folder / "3", no_dist=True)
        torch.testing.assert_close(model.state_dict(), trained_alone(4).state_dict())

    run_job(1, alone)


def test_whole_state_dicts_go_out_and_come_in_by_every_stock_way():
    def body(rank):
        model, reference = sharded_pair(4, tied, shard_size=2)
        state = reference.state_dict()
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        torch.testing.assert_close(
            get_model_state_dict(model, options=options), {} if rank else state
        )
        torch.testing.assert_close(
            gradbus.torch.full_state_dict(model, rank0_only=True), {} if rank else state
        )
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        for load in (
            lambda net: net.to_empty(device="cpu").load_state_dict(state),
            lambda net: net.load_state_dict(state, assign=True),
            lambda net: set_model_state_dict(net, {} if rank else dict(state), options=options),
        ):
            loaded = on_meta(shard_size=2, grad_scale=0.25)
            load(loaded)
            loaded.blocks[0].gate.requires_grad_(False)
            assert loaded.head.weight is loaded.embed.weight
            assert_same(train(loaded, adam(loaded), range(2)), trained_alone(2))
        torch.testing.assert_close(state, seeded(tied).state_dict())

    run_job(4, body)


def test_a_file_of_one_ranks_chunks_loads_on_that_rank_alone(folder):
    def body(rank):
        model, _ = sharded_pair(2, tied)
        optimizer = adam(model)
        train(model, optimizer, range(2))
        torch.save((model.state_dict(), optimizer.state_dict()), folder / str(rank))
        dist.barrier()
        for saver in (1 - rank, rank):
            weights, moments = torch.load(folder / str(saver))
            model, _ = sharded_pair(2, tied)
            optimizer = adam(model)
            optimizer.load_state_dict(moments)
            for use in (optimizer.step, lambda: model.load_state_dict(weights)):  # noqa: B023
                if saver == rank:
                    use()
                    continue
                with pytest.raises(ValueError, match=r"hsdp.*chunk of another rank"):
                    use()
        assert_same(train(model, optimizer, [2]), trained_alone(3))

    run_job(2, body)


@pytest.mark.every_torch
def test_initializing_after_the_meta_device_draws_rank_0s_values_of_one_process():
    def initialize(model, seed):
        torch.manual_seed(seed)
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
        nn.init.trunc_normal_(model.blocks[1].up.weight)
        model.blocks[2].up.weight.data.add_(torch.randn_like(model.blocks[2].up.weight))
        return model

    def body(rank):
        model = on_meta(shard_size=2)
        with pytest.raises(ValueError, match=r"hsdp.*on the meta device; call to_empty"):
            model(tokens_for(0, 0))
        reference = initialize(tied(), 0)
        assert_same(initialize(model.to_empty(device="cpu"), rank), reference)
        torch.testing.assert_close(model(tokens_for(0, 0)), reference(tokens_for(0, 0)))

    run_job(4, body)


def test_no_rank_holds_the_whole_model_from_the_start_to_the_export(folder):
    def make(layers=48):
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))

    def round_trip(layers):
        model = on_meta(lambda: make(layers), optimizer_level="level3").to_empty(device="cpu")
        for layer in model:
            layer.reset_parameters()
        dcp.save(model.state_dict(), checkpoint_id=folder / "saved")
        dcp.load(model.state_dict(), checkpoint_id=folder / "saved")
        gradbus.torch.save_safetensors(model, folder / "model.safetensors")
        with torch.no_grad():
            return model(torch.ones(1024)).tolist()

    def body(_rank):
        torch.set_num_threads(1)
        round_trip(1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        output = round_trip(48)
        return output, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024

    def alone(_rank):
        torch.set_num_threads(1)
        model = make()
        safetensors.torch.load_model(model, folder / "model.safetensors")
        return model(torch.ones(1024)).tolist()

    outputs, mebibytes = zip(*run_job(4, body), strict=True)
    assert max(mebibytes) < 0.75 * 48 * 4
    assert list(outputs) == run_job(1, alone) * 4


def test_an_export_that_fails_or_that_rank_0_calls_alone_raises(folder):
    def body(rank):
        model, _ = sharded_pair(2)
        with pytest.raises(FileNotFoundError):
            gradbus.torch.save_safetensors(model, folder / "missing/model.safetensors")
        if rank == 0:
            with pytest.raises(gradbus.RankLostError, match=r"under hsdp\(\), every rank must"):
                gradbus.torch.save_safetensors(model, folder / "model.safetensors")
        else:
            model._gradbus_unit.schedule.job.parameters.leave()

    run_job(2, body)
    assert not list(folder.glob("*safetensors*"))
