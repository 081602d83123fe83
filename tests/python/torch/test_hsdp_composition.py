"""hsdp() with whole parameters on demand, mixed precision, tensor parallelism and Dynamo."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, parallel

import gradbus.torch
from gradbus.torch import hsdp, unsharded
from harness import run_job, status
from hsdp_models import (
    Block,
    Language,
    assert_same,
    assert_same_gradients,
    backward,
    seeded,
    sharded_pair,
    tokens_for,
    whole,
)

pytestmark = pytest.mark.usefixtures("daemon")


def test_unsharded_lends_an_ordinary_model_and_writes_rank_0s_changes_back():
    def change(net, seed):
        torch.manual_seed(seed)
        nn.init.orthogonal_(net.head.weight)
        net.blocks[1].norm.bias.data = torch.randn(8)

    def body(rank):
        model, reference = sharded_pair(4, shard_size=2)
        with unsharded(model, write_back=False):
            if rank == 1:
                assert model(tokens_for(0, 0)) == reference(tokens_for(0, 0))
            change(model, rank)
            with pytest.raises(ValueError, match="register_forward_method"):
                model(tokens_for(0, 0)).backward()
            with pytest.raises(ValueError, match=r"step it outside unsharded"):
                torch.optim.SGD(model.parameters()).step()
        assert_same(model, reference)
        with unsharded(model.head), unsharded(model):
            change(model, rank)
        change(reference, 0)
        assert_same(model, reference)
        with unsharded(model.blocks[0]):
            assert isinstance(model.head.weight, DTensor)
            assert type(model.blocks[0].up.weight) is nn.Parameter
        backward(model, 0, rank)
        backward(reference, 0, None, 4)
        assert_same_gradients(model, reference)

    run_job(4, body)


class OtherMethods(Language):
    def calling_submodules(self, tokens):
        return self.head(self.blocks[1].mlp(self.embed(tokens))).square().mean() + self(tokens)

    def using_a_weight(self, tokens):
        return (self.blocks[1](self.embed(tokens)) @ self.embed.weight.T).square().mean()


@pytest.mark.parametrize("method", ["calling_submodules", "using_a_weight"])
def test_another_method_trains_like_forward(method):
    def body(rank):
        model, reference = sharded_pair(2, OtherMethods)
        gradbus.torch.register_forward_method(model, "using_a_weight")
        model = copy.deepcopy(model)
        getattr(model, method)(tokens_for(rank, 0)).backward()
        for other in range(2):
            (getattr(reference, method)(tokens_for(other, 0)) / 2).backward()
        assert_same_gradients(model, reference)

    run_job(2, body)


@pytest.mark.parametrize("level", ["level1", "level3"])
def test_param_dtype_computes_in_bfloat16_and_sums_in_float32(level):
    def body(rank):
        options = {"optimizer_level": level, "enable_grad_accumulation": True}
        model, reference = sharded_pair(2, param_dtype=torch.bfloat16, **options)
        optimizers = [torch.optim.SGD(net.parameters(), 0.1) for net in (model, reference)]
        for step in (0, 2):
            with model.no_sync():
                backward(model, step, rank)
            backward(model, step + 1, rank)
            for tokens in (tokens_for(r, s) for r in range(2) for s in (step, step + 1)):
                rounded = {name: each.bfloat16() for name, each in reference.named_parameters()}
                (torch.func.functional_call(reference, rounded, tokens) / 2).backward()
            assert_same_gradients(model, reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert model.blocks[0](torch.ones(8)).dtype is torch.bfloat16

    run_job(2, body)


def test_one_call_shards_by_blocks_fuses_and_prefetches():
    def operations():
        gradbus.world().barrier().wait()
        counts = {g["name"]: g["counts"]["operations"] for g in status()["jobs"][0]["groups"]}
        gradbus.world().barrier().wait()
        return counts["torch gradients"]

    def body(rank):
        for choose in (lambda _: "auto", lambda _: Block, lambda model: model.blocks):
            model, held = seeded(), []
            hsdp(model, threshold=0, optimizer_level="level3", blocks=choose(model))

            def note(*_, model=model, held=held):
                held.append([each._gradbus_unit.weights._present for each in model.blocks])

            model.blocks[1].up.register_forward_hook(note)
            model.blocks[1].up.register_full_backward_pre_hook(note)
            before = operations()
            backward(model, 0, rank)
            gradbus.torch.hsdp_sync_stream()
            assert operations() - before == 4
            assert held == [[False, True, True], [True, True, False]]

    run_job(2, body)


class EvenBlock(Block):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 14), nn.Linear(14, 8)


@pytest.mark.parametrize("shape", [(2, 2), (2, 1, 2)])
def test_tensor_parallelism_on_a_larger_mesh(run_ranks, folder, shape):
    def make():
        return Language([EvenBlock() for _ in range(3)])

    def body(rank):
        names = ("replicate", "shard", "tensor")[-len(shape) :]
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        model, reference = seeded(make), seeded(make)
        for block in model.blocks:
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(block, mesh["tensor"], plan)
        with pytest.raises(ValueError, match=r"hsdp\(mesh=...\)"):
            hsdp(model)
        hsdp(model, -1, 0, "level3", grad_scale=0.5, blocks="auto", mesh=mesh[names[:-1]])
        norms = []
        for net, own in ((model, rank // 2), (reference, None)):
            optimizer = torch.optim.AdamW(net.parameters(), 0.01, eps=1e-4, foreach=True)
            for step in range(2):
                optimizer.zero_grad()
                backward(net, step, own, 2)
                norms.append(nn.utils.clip_grad_norm_(net.parameters(), 0.1))
                optimizer.step()
        torch.testing.assert_close(norms[:2], norms[2:])
        assert_same_gradients(model, reference)
        assert_same(model, reference)
        with unsharded(model):
            torch.testing.assert_close(model(tokens_for(0, 0)), reference(tokens_for(0, 0)))
        dcp.save(model.state_dict(), checkpoint_id=folder / "saved")
        plain, _ = sharded_pair(4, make)
        dcp.load(plain.state_dict(), checkpoint_id=folder / "saved")
        assert_same(plain, reference)
        model.load_state_dict(seeded(make, 1).state_dict())
        assert_same(model, seeded(make, 1))

    run_ranks(4, body)


@pytest.mark.parametrize("compiles", ["each block", "the model", "the step"])
def test_dynamo_compiles_the_blocks_once_and_none_of_gradbus(compiles):
    def body(rank):
        model, reference = sharded_pair(2)
        counter = CompileCounterWithBackend("aot_eager")
        torch._dynamo.config.error_on_recompile = compiles != "the step"

        def step(net, optimizer, tokens):
            for each in tokens:
                (net(each) / len(tokens)).backward()
            optimizer.step()
            optimizer.zero_grad()

        runs, steps = model, step
        if compiles == "each block":
            for block in model.blocks:
                block.compile(backend=counter)
        elif compiles == "the model":
            runs = torch.compile(model, backend=counter)
        else:
            steps = torch.compile(step, backend=counter)
        mine, theirs = (torch.optim.SGD(net.parameters(), 0.1) for net in (model, reference))
        frames = []
        for number in range(4):
            steps(runs, mine, [tokens_for(rank, number)])
            step(reference, theirs, [tokens_for(other, number) for other in range(2)])
            frames.append(counter.frame_count)
        assert_same(model, reference)
        assert 0 < frames[0] == frames[-1]
        traced = {
            code.co_filename
            for code in torch._dynamo.convert_frame.input_codes.seen
            for code in [code()]
            if code
        }
        assert not [name for name in traced if "/gradbus/torch/" in name]

    run_job(2, body)


def test_fsdp2_beside_it_keeps_its_own_behaviour(run_ranks):
    def body(rank):
        model, other = sharded_pair(2)
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
        dist.fsdp.fully_shard(other, mesh=mesh)
        norms = []
        for net in (model, other):
            backward(net, 0, rank)
            norms.append(nn.utils.clip_grad_norm_(net.parameters(), 1))
        assert isinstance(norms[1], DTensor)
        torch.testing.assert_close(norms[0], whole(norms[1]))

    run_ranks(2, body)
