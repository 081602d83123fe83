"""hsdp() on what real PyTorch models have, and the tools around it."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradbus
import gradbus.torch
from gradbus.torch import hsdp
from harness import die, run_job, run_processes, status
from hsdp_models import Block, Language, Output, assert_trains_like_one_process, tokens_for

pytestmark = pytest.mark.usefixtures("daemon")
LEVELS = ("level1", "level2", "level3")


def shard_blocks(model, level, world_size, *, root=True, extra=(), **options):
    options = {"threshold": 0, "optimizer_level": level, "grad_scale": 1 / world_size, **options}
    for module in [*model.blocks, *(getattr(model, name) for name in extra), *[model] * root]:
        hsdp(module, **options)
    return model


def tied():
    model = Language()
    model.head.weight = model.embed.weight
    model.blocks[2].up.weight = model.blocks[0].up.weight
    return model


def frozen():
    model = Language()
    model.blocks[1].requires_grad_(False)
    model.blocks[2].norm.requires_grad_(False)
    return model


class Branching(Block):
    """Its spare layer is used by no rank, and its extra one by some."""

    def __init__(self):
        super().__init__()
        self.extra, self.spare = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, hidden):
        return super().forward(self.extra(hidden) if hidden[0, 0, 0] > 0 else hidden)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(9, 8))

    def forward(self, hidden):
        return self.table[: hidden.shape[1]]


class Routed(Block):
    """Keeps a loss aside after its output is computed, as a mixture of experts may."""

    def __init__(self):
        super().__init__()
        self.router = nn.LayerNorm(8)

    def forward(self, hidden):
        output = super().forward(hidden)
        self.balance = self.router(hidden)[..., 0].mean()
        return output


def checkpointed(reentrant):
    return Language(call=lambda block, hidden: checkpoint(block, hidden, use_reentrant=reentrant))


MODELS = {
    "plain": Language,
    "tied": tied,
    "frozen": frozen,
    "unused": lambda: Language([Branching() for _ in range(4)]),
    "called twice": lambda: Language(route=(0, 1, 0, 2, 1, 1)),
    "dict": lambda: Language(
        [Block(lambda hidden: {"out": [None, (hidden,)]}) for _ in range(3)],
        lambda block, hidden: block(hidden)["out"][1][0],
    ),
    "dataclass": lambda: Language(
        [Block(Output) for _ in range(3)], lambda block, hidden: block(hidden).hidden
    ),
    "changed in place": lambda: Language(
        [nn.Linear(8, 8) for _ in range(3)], lambda block, hidden: block(hidden).relu_()
    ),
    "returns its parameter": lambda: Language(
        [Positions(), Block(), Positions()], lambda block, hidden: hidden * block(hidden)
    ),
    "loss kept aside": lambda: Language(
        [Routed() for _ in range(3)], lambda block, hidden: block(hidden) + block.balance
    ),
    "checkpoint around": lambda: checkpointed(False),
    "reentrant checkpoint around": lambda: checkpointed(True),
    "checkpoint within": lambda: Language([Block(inner_checkpoint=False) for _ in range(3)]),
    "reentrant checkpoint within": lambda: Language(
        [Block(inner_checkpoint=True) for _ in range(3)]
    ),
}


def build(name="plain"):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return MODELS[name]()


def whole_bytes(module):
    """What the wholes of a unit's sharded parameters take up now."""
    return sum(each.untyped_storage().nbytes() for each in module._gradbus_unit.weights._gathered)


@pytest.mark.parametrize("name", MODELS)
def test_trains_like_one_process(name):
    def body(rank):
        for level in LEVELS:
            for shard in (
                lambda model, level=level: hsdp(model, 2, 0, level, grad_scale=0.25),
                functools.partial(shard_blocks, level=level, world_size=4, shard_size=2),
                functools.partial(
                    shard_blocks,
                    level=level,
                    world_size=4,
                    shard_size=2,
                    root=False,
                    extra=("embed", "head"),
                    comm_fusion=True,
                ),
            ):
                assert_trains_like_one_process(build(name), shard, rank, 4, 2)

    run_job(4, body)


def test_under_autocast():
    def run(net, rank, step):
        with torch.autocast("cpu", torch.bfloat16):
            return net(tokens_for(rank, step))

    def body(rank):
        shard = functools.partial(shard_blocks, level="level3", world_size=2)
        assert_trains_like_one_process(build("called twice"), shard, rank, 2, 2, run)

    run_job(2, body)


def test_with_a_gradient_penalty():
    def run(net, rank, step):
        hidden = torch.randn(2, 8, generator=torch.Generator().manual_seed(10 * rank + step))
        output = net(hidden.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), hidden, create_graph=True)
        return output.mean() + slope.square().mean()

    def shard(model):
        for module in (*model, model):
            hsdp(module, threshold=0, optimizer_level="level3", grad_scale=0.5)

    def body(rank):
        assert_trains_like_one_process(nn.Sequential(*build().blocks), shard, rank, 2, 2, run)

    run_job(2, body)


def test_with_prefetching_and_evaluation_between_steps():
    def shard(model):
        shard_blocks(model, "level3", 2)
        for index in range(3):
            model.blocks[index].set_forward_prefetch_cells(model.blocks[index + 1 :])
            model.blocks[index].set_backward_prefetch_cells(list(model.blocks[:index]))

    def run(net, rank, step):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                net(tokens_for(rank, 9))
        # The last block sits every other step out, though it is prefetched.
        net.route = (0, 1, 2)[: 3 - step % 2]
        return net(tokens_for(rank, step))

    run_job(
        2, lambda rank: assert_trains_like_one_process(build(), shard, rank, 2, 2, run) and None
    )


@pytest.mark.parametrize("name", ["plain", "checkpoint around", "reentrant checkpoint around"])
def test_level_3_holds_one_blocks_parameters_at_a_time(name):
    def body(rank):
        model, whole_blocks = shard_blocks(build(name), "level3", 2), []

        def count(*_):
            whole_blocks.append(sum(whole_bytes(block) > 0 for block in model.blocks))

        for block in model.blocks:
            block.up.register_forward_hook(count)
            block.up.register_full_backward_pre_hook(count)
        loss = model(tokens_for(rank, 0))
        assert whole_bytes(model) == 0
        loss.backward()
        assert [whole_bytes(unit) for unit in (model, *model.blocks)] == [0] * 4
        return set(whole_blocks)

    assert run_job(2, body) == [{1}, {1}]


@pytest.mark.parametrize("level", LEVELS)
def test_shard_unshard_and_prefetch_may_be_called_twice(level):
    def gathers():
        return status()["jobs"][0]["groups"][1]["counts"]["operations"]

    def body(rank):
        layer = build().head
        whole = layer.weight.detach().clone()
        chunk = hsdp(layer, threshold=0, optimizer_level=level).weight
        gradbus.world().barrier().wait()
        before = gathers()
        gradbus.world().barrier().wait()
        for call in (layer.prefetch, layer.prefetch, layer.unshard, layer.unshard):
            call()
        assert gathers() == before + 1
        gradbus.world().barrier().wait()
        assert torch.equal(layer.weight, whole)
        assert layer.weight.grad_fn is None
        layer.shard()
        layer.shard()
        assert layer.weight is chunk
        layer.prefetch()
        layer.unshard()
        layer.shard()
        layer.prefetch()
        gradbus.world().barrier().wait()
        with torch.no_grad():
            chunk.fill_(2)
        assert layer(torch.ones(8)).eq(16).all()

    run_job(2, body)


def test_a_unit_that_the_sync_step_skips_still_delivers_and_frozen_ones_accumulate_nothing():
    def body(rank):
        model = build("frozen")
        reference = copy.deepcopy(model)
        shard_blocks(model, "level2", 1, enable_grad_accumulation=True)
        for step, route in enumerate([(0, 1, 2), (1, 2)]):
            model.route = reference.route = route
            model.set_requires_grad_sync(step == 1)
            model(tokens_for(0, step)).backward()
            (reference(tokens_for(0, step)) * 2).backward()
        expected = reference.blocks[0].up.weight.grad[7 * rank :][:7]
        torch.testing.assert_close(model.blocks[0].up.weight.grad.to_local(), expected)
        assert model.blocks[1].up.weight.to_local().shape == (7 - rank, 8)
        assert all(
            shard.accumulator is None for shard in model.blocks[1]._gradbus_unit.weights.shards
        )

    run_job(2, body)


def test_goes_on_after_forward_or_backward_raised():
    def fail(*_):
        raise KeyError

    def body(rank):
        def run(net, rank, step):
            if hasattr(net, "unshard"):
                for register in ("register_forward_hook", "register_full_backward_pre_hook"):
                    with getattr(net.blocks[1].up, register)(fail), pytest.raises(KeyError):
                        net(tokens_for(rank, step)).backward()
                net.zero_grads()
            return net(tokens_for(rank, step))

        shard = functools.partial(shard_blocks, level="level3", world_size=2)
        assert_trains_like_one_process(build(), shard, rank, 2, 2, run)

    run_job(2, body)


def test_clipping_and_the_overflow_check_use_what_the_daemon_measured():
    def body(rank):
        model = build("unused")
        reference = copy.deepcopy(model)
        shard_blocks(model, "level3", 4, shard_size=2)
        model(tokens_for(rank, 0)).backward()
        for other in range(4):
            (reference(tokens_for(other, 0)) / 4).backward()
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        with torch.profiler.profile() as profile:
            assert not gradbus.torch.has_nonfinite_grads(model)
            norm = gradbus.torch.clip_grad_norm_(model.parameters(), 1e9)
        assert not [
            event for event in profile.events() if "norm" in event.name or "finite" in event.name
        ]
        torch.testing.assert_close(norm, expected)
        gradbus.torch.clip_grad_norm_(model, 0.1)
        torch.testing.assert_close(model.head.weight.grad.full_tensor(), reference.head.weight.grad)
        # The gradients have changed, so this takes a pass after all.
        assert gradbus.torch.clip_grad_norm_(model, 1).item() == pytest.approx(0.1, rel=1e-4)

        model.zero_grads()
        (model(tokens_for(rank, 0)) * (math.inf if rank == 3 else 1)).backward()
        with pytest.raises(RuntimeError, match="norm is nan"):
            gradbus.torch.clip_grad_norm_(model, 1, error_if_nonfinite=True)
        return gradbus.torch.has_nonfinite_grads(model)

    assert run_job(4, body) == [True] * 4


def test_a_checkpoint_goes_on_under_another_world_size_and_shard_size(folder):
    def train(model, optimizer, steps):
        for step in steps:
            model(tokens_for(0, step)).backward()
            optimizer.step()
            optimizer.zero_grad()

    def first(rank):
        model = shard_blocks(build("tied"), "level3", 4, shard_size=2)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        train(model, optimizer, range(2))
        saved = (
            gradbus.torch.full_state_dict(model),
            gradbus.torch.full_optimizer_state_dict(optimizer),
        )
        if rank == 0:
            torch.save(saved, folder / "checkpoint")

    def second(_rank):
        model = shard_blocks(build("tied"), "level1", 3)
        optimizer = torch.optim.Adam(model.parameters(), 0.5)
        weights, state = torch.load(folder / "checkpoint")
        with pytest.raises(
            ValueError, match=r"'embed.weight' has shape \[[34], 8\] in the state dict"
        ):
            gradbus.torch.load_full_state_dict(
                model, {name: each.to_local() for name, each in model.state_dict().items()}
            )
        gradbus.torch.load_full_state_dict(model, weights)
        gradbus.torch.load_full_optimizer_state_dict(optimizer, state)
        train(model, optimizer, range(2, 4))
        reference = build("tied")
        train(reference, torch.optim.Adam(reference.parameters(), 0.01), range(4))
        torch.testing.assert_close(gradbus.torch.full_state_dict(model), reference.state_dict())
        reference.load_state_dict(weights)

    run_job(4, first)
    run_job(3, second)


@pytest.mark.parametrize("backend", ["gradbus", "gloo"])
def test_takes_its_ranks_from_torch_distributed_and_its_values_from_rank_0(backend, folder):
    def body(rank):
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
        layer = nn.Linear(2, 2, bias=False)
        nn.init.constant_(layer.weight, rank + 1)
        weight = hsdp(layer, threshold=0).weight.to_local().tolist()
        dist.barrier()
        return weight

    assert run_processes(2, body) == [[[1, 1]]] * 2


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"shard_size": 0}, "shard_size is 0; it must be -1 or a divisor"),
        ({"shard_size": 1.0}, "shard_size is 1.0"),
        ({"threshold": -1}, "threshold is -1; it must be a whole number of KiB"),
        ({"optimizer_level": 3}, "optimizer_level is 3; it must be 'level1', 'level2' or"),
        (
            {"enable_grad_accumulation": "no"},
            "enable_grad_accumulation is 'no'; it must be True or",
        ),
        ({"grad_scale": math.nan}, "grad_scale is nan; it must be a finite number"),
        ({"reduce_dtype": torch.int32}, "reduce_dtype is torch.int32; it must be None, float32"),
        ({"comm_async": 1}, "comm_async is 1"),
        ({"bucket_size": -2}, "bucket_size is -2"),
        ({"module": [1]}, "module is <class 'list'>; it must be a torch.nn.Module"),
        ({"param_dtype": torch.int8}, "param_dtype is torch.int8; it must be None, bfloat16"),
        ({"mesh": (1, 1)}, r"mesh is \(1, 1\); it must be the data-parallel DeviceMesh"),
        ({"blocks": "layers"}, "blocks is 'layers'; it must be 'auto', a class"),
        ({"blocks": [nn.ReLU()]}, "an element of blocks is .*ReLU"),
        ({"blocks": nn.Conv2d}, "blocks matches nothing in this Linear"),
        ({"module": nn.LazyLinear(1)}, "parameter 'weight' has no values"),
    ],
)
def test_a_wrong_argument_names_itself(arguments, text):
    def body(_rank):
        with pytest.raises(gradbus.InvalidArgumentError, match=text):
            hsdp(**{"module": nn.Linear(1, 1), **arguments})

    run_job(1, body)


def test_a_modules_methods_refuse_by_name():
    def body(_rank):
        layer = hsdp(nn.Linear(4, 4), threshold=0)
        for call, text in (
            (lambda: hsdp(layer), "already applied to this Linear"),
            (lambda: layer.set_requires_grad_sync(1), "requires_grad_sync is 1"),
            (lambda: layer.set_forward_prefetch_cells([nn.ReLU()]), r"cells\[0\] is .*ReLU"),
            (lambda: layer.set_backward_prefetch_cells(layer), "must be a list of modules"),
            (lambda: gradbus.torch.clip_grad_norm_(nn.Linear(1, 1), 1), "not managed by hsdp"),
            (lambda: gradbus.torch.register_forward_method(layer, "bias"), "a method of Linear"),
        ):
            with pytest.raises(gradbus.InvalidArgumentError, match=text):
                call()

    run_job(2, body)


def test_ranks_whose_models_differ_are_told_with_the_parameters_name():
    def body(rank):
        for model, options, text in (
            (
                nn.Linear(2, 3 + rank // 2),
                {},
                r"'weight': rank 0 has float32 \[3, 2\] but rank 2 has",
            ),
            (nn.Linear(2, 3, bias=rank == 1), {}, "'bias': rank 0 has none but rank 1 has float32"),
            (nn.Linear(2, 3).requires_grad_(rank != 1), {}, r"rank 1 has float32 \[3, 2\], frozen"),
            (
                nn.Linear(2, 3),
                {"grad_scale": rank},
                "grad_scale: rank 0 has 0.0 but rank 1 has 1.0",
            ),
        ):
            with pytest.raises(gradbus.MismatchError, match=text):
                hsdp(model, **options)
            assert not hasattr(model, "unshard")

    run_job(3, body)


def test_a_rank_that_dies_is_named_in_backward():
    def body(rank):
        loss = shard_blocks(build(), "level2", 2)(tokens_for(rank, 0))
        gradbus.world().barrier().wait()
        if rank == 1:
            die()
        with pytest.raises(RuntimeError, match=r"rank 1 \(pid \d+\) died"):
            loss.backward()

    run_job(2, body)
