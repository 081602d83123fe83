"""PyTorch's stock tools on a model under hsdp(), each against one process."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import gradbus.torch
from gradbus import InvalidArgumentError, UnsupportedError
from gradbus.torch import hsdp
from harness import run_job
from hsdp_models import (
    Language,
    Mixed,
    assert_same,
    assert_same_gradients,
    backward,
    gradients_for,
    seeded,
    sharded_pair,
    tokens_for,
    whole,
)

pytestmark = pytest.mark.usefixtures("daemon")


def mixed_pair(rank, **options):
    """On four ranks, with empty chunks, two meshes and replicas, and with gradients."""
    model, reference = seeded(Mixed), seeded(Mixed)
    model.even.hsdp_shard_size = 2
    hsdp(model, threshold=1, grad_scale=0.25, **options)
    model(gradients_for(reference, rank, 0)).backward()
    for other in range(4):
        (reference(gradients_for(reference, other, 0)) / 4).backward()
    return model, reference


@pytest.mark.every_torch
def test_stock_clipping_takes_the_norm_of_the_whole_gradient():
    def body(rank):
        for order in (2, 1, 3.5, 0, -1, "inf", -math.inf):
            for clip in (nn.utils.clip_grad_norm_, gradbus.torch.clip_grad_norm_):
                model, reference = mixed_pair(rank, comm_async=True)
                norm = clip(model.parameters(), 1e-6, order)
                expected = nn.utils.clip_grad_norm_(reference.parameters(), 1e-6, order)
                assert type(norm) is torch.Tensor
                torch.testing.assert_close(norm, expected, rtol=1e-5, atol=0)
                for mine, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                    torch.testing.assert_close(whole(mine.grad), theirs.grad, rtol=1e-3, atol=1e-12)
        model, reference = mixed_pair(rank)
        for net in (model, reference):
            nn.utils.clip_grad_value_(net.parameters(), 0.1)
        assert_same_gradients(model, reference)
        if rank == 2:
            model.uneven.grad.to_local()[0, 0] = math.nan
        assert gradbus.torch.has_nonfinite_grads(model)
        with pytest.raises(RuntimeError, match="is non-finite, so it cannot be clipped"):
            nn.utils.clip_grad_norm_(model.parameters(), 1, "inf", error_if_nonfinite=True)

    run_job(4, body)


def test_the_daemons_norm_is_not_used_once_any_rank_could_have_changed_a_gradient():
    def through_data(parameter):
        parameter.grad.data.mul_(8)

    def through_numpy(parameter):
        gradient = parameter.grad
        getattr(gradient, "_local_tensor", gradient).numpy()[:] *= 8

    def through_autograd(parameter):
        parameter.backward(torch.ones_like(parameter))

    def body(rank):
        for change in (through_data, through_numpy, through_autograd, None):
            model, reference = mixed_pair(rank)
            if change:
                change(model.uneven)
                change(reference.uneven)
            elif rank == 0:
                assert model.uneven.grad is not None
            torch.testing.assert_close(
                gradbus.torch.clip_grad_norm_(model, 1),
                nn.utils.clip_grad_norm_(reference.parameters(), 1),
            )

    run_job(4, body)


@pytest.mark.every_torch
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_unscales_and_skips_an_overflow_in_one_chunk_everywhere(fused):
    def train(net, ranks, clip):
        scaler, norms = torch.amp.GradScaler("cpu"), []
        # A replicated parameter comes first, from which DTensor would conclude that all are.
        optimizer = torch.optim.Adam(list(net.parameters())[::-1], 0.1, fused=fused)
        for step in range(3):
            for rank in ranks:
                gradients = gradients_for(net, rank, step)
                gradients["uneven"][6, 0] = 1e37 if step == 1 else 1
                scaler.scale(net(gradients) / len(ranks)).backward()
            if step != 1:
                scaler.unscale_(optimizer)
                norms.append(clip(net.parameters(), 1.0).item())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return norms, scaler.get_scale()

    def body(rank):
        model, reference = hsdp(seeded(Mixed), 2, 1, grad_scale=0.25, comm_async=True), Mixed()
        expected = train(reference, range(4), nn.utils.clip_grad_norm_)
        assert expected[1] == 32768
        got = train(model, [rank], gradbus.torch.clip_grad_norm_)
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=0)
        assert_same(model, reference)

    run_job(4, body)


OPTIMIZERS = {
    "Muon": lambda each: torch.optim.Muon([p for p in each if p.ndim == 2], 0.1),
    "Adafactor": lambda each: torch.optim.Adafactor(each, 0.1),
    "Adafactor, foreach": lambda each: torch.optim.Adafactor(each, 0.1, foreach=True),
    "AdamW, foreach": lambda each: torch.optim.AdamW(each, 0.1, foreach=True),
    "AdamW, fused": lambda each: torch.optim.AdamW(each, 0.1, fused=True),
    "SGD, fused": lambda each: torch.optim.SGD(each, 0.1, 0.9, fused=True),
    "Rprop": lambda each: torch.optim.Rprop([p for p in each if p.ndim]),
    **{
        name: getattr(torch.optim, name)
        for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop")
    },
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_steps_and_resumes_as_in_one_process(name):
    def body(rank):
        model, reference = seeded(Mixed), seeded(Mixed)
        model.even.hsdp_shard_size = 1
        hsdp(model, 2, 1, grad_scale=0.25)
        mine, theirs = (OPTIMIZERS[name](list(net.parameters())) for net in (model, reference))
        for step in range(3):
            for net, optimizer in ((model, mine), (reference, theirs)):
                net(gradients_for(net, 0, step)).backward()
                optimizer.step()
                net.zero_grad()
            saved = gradbus.torch.full_optimizer_state_dict(mine)
            torch.testing.assert_close(saved["state"], theirs.state_dict()["state"])
            mine = OPTIMIZERS[name](list(model.parameters()))
            if step:
                mine.load_state_dict(saved)
            else:
                gradbus.torch.load_full_optimizer_state_dict(mine, saved)
        assert_same(model, reference)

    run_job(4, body)


@pytest.mark.every_torch
def test_a_number_read_from_a_sharded_tensor_is_that_of_the_whole():
    def read(tensors):
        total = sum(each.norm() ** 2 for each in tensors) + 1
        numbers = [total.sqrt().item(), *(each.item() for each in torch._foreach_norm(tensors))]
        for each in tensors:
            numbers += [each.sum().item(), each.mean().item(), float(each.abs().max())]
            numbers += [int((each > 0).sum()), bool((each > 2.6).any()), bool((each > -2.6).all())]
        flat = nn.utils.parameters_to_vector(tensors)
        numbers += [*tensors[1].tolist()[6], *tensors[0].numpy()[11]]
        return [*numbers, flat.dot(flat).item(), float(f"{flat.mean():.6f}")]

    def body(rank):
        model, reference = seeded(Mixed), seeded(Mixed)
        hsdp(model, 2, 1)
        got, expected = (
            read([n.even.detach(), n.uneven.detach(), n.small.detach()]) for n in (model, reference)
        )
        assert got == pytest.approx(expected, rel=1e-6, abs=1e-4)

    run_job(4, body)


def each_parameter(action):
    return lambda model, _: [action(parameter) for parameter in model.parameters()]


ZEROINGS = [
    lambda _, optimizer: optimizer.zero_grad(),
    lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
    lambda model, _: torch.optim.SGD(model.parameters(), foreach=True).zero_grad(False),
    lambda model, _: model.zero_grad(),
    lambda model, _: model.zero_grad(set_to_none=False),
    lambda model, _: getattr(model, "zero_grads", model.zero_grad)(),
    lambda model, _: model.blocks[1].zero_grad(),
    each_parameter(lambda parameter: setattr(parameter, "grad", None)),
    each_parameter(lambda parameter: delattr(parameter, "grad")),
    each_parameter(lambda parameter: setattr(parameter, "grad", torch.zeros(parameter.shape))),
    each_parameter(lambda parameter: setattr(parameter, "grad", torch.zeros_like(parameter.grad))),
    each_parameter(lambda parameter: parameter.grad.zero_()),
    each_parameter(lambda parameter: parameter.grad.data.zero_()),
    each_parameter(lambda parameter: parameter.grad.detach().fill_(0)),
    each_parameter(lambda parameter: parameter.grad.mul_(0)),
]


@pytest.mark.parametrize(
    ("level", "accumulates"), [("level1", True), ("level3", True), ("level2", False)]
)
def test_every_way_of_zeroing_works_after_a_sync_and_before_one(level, accumulates):
    def body(rank):
        model, reference = sharded_pair(
            2, optimizer_level=level, enable_grad_accumulation=accumulates
        )
        for zero in ZEROINGS:
            for net, own in ((model, rank), (reference, None)):
                optimizer = torch.optim.SGD(net.parameters())
                for step, (syncs, zeroes) in enumerate([(1, 1), (0, 1), (1, 0), (0, 0), (1, 0)]):
                    if net is model:
                        net.set_requires_grad_sync(bool(syncs))
                    backward(net, step, own, 2)
                    if zeroes:
                        zero(net, optimizer)
            assert_same_gradients(model, reference)

    run_job(2, body)


def test_a_gradient_that_is_still_accumulating_cannot_be_read():
    def body(rank):
        model, reference = sharded_pair(2, enable_grad_accumulation=True)
        with model.no_sync():
            backward(model, 0, rank)
        for read in (
            torch.optim.AdamW(model.parameters(), foreach=True).step,
            torch.optim.SGD(model.parameters()).step,
            lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
            lambda: gradbus.torch.clip_grad_norm_(model, 1),
            lambda: model.head.weight.grad.mul_(0.5),
        ):
            with pytest.raises(InvalidArgumentError, match=r"hsdp.*set_requires_grad_sync\(True"):
                read()
        backward(model, 1, rank)
        for step in range(2):
            backward(reference, step, None, 2)
        assert_same_gradients(model, reference)

    run_job(2, body)


def test_zeroing_discards_a_backward_pass_that_raised():
    def fail(*_):
        raise KeyError

    def body(rank):
        for accumulates in (False, True):
            model, reference = sharded_pair(2, enable_grad_accumulation=accumulates)
            model.set_requires_grad_sync(True)
            with model.blocks[0].up.register_full_backward_pre_hook(fail), pytest.raises(KeyError):
                backward(model, 0, rank)
            model.zero_grad()
            backward(model, 1, rank)
            backward(reference, 1, None, 2)
            assert_same_gradients(model, reference)

    run_job(2, body)


def test_a_deep_copy_is_a_sharded_model_of_its_own_and_averages_weights():
    def tied():
        model = Language()
        model.head.weight = model.embed.weight
        return model

    def body(rank):
        outcomes = []
        for net, own in zip(sharded_pair(4, tied, shard_size=2), (rank, None), strict=True):
            averages = [
                AveragedModel(net),
                AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5)),
            ]
            optimizer = torch.optim.SGD(net.parameters(), 0.5)
            for step in range(3):
                backward(net, step, own, 4)
                optimizer.step()
                twin, block = copy.deepcopy(net), copy.deepcopy(net.blocks[1])
                optimizer.zero_grad()
                for average in averages:
                    average.update_parameters(net)
            backward(twin, 3, own, 4)
            assert net.head.weight.grad is None
            assert twin.head.weight is twin.embed.weight
            losses = [each(tokens_for(0, 9)) for each in (net, twin, *averages)]
            outcomes.append((losses, whole(twin.head.weight.grad), block(torch.ones(8))))
        torch.testing.assert_close(*outcomes)

    run_job(4, body)


def test_what_held_the_parameters_before_hsdp_goes_on_with_the_sharded_ones():
    def body(rank):
        model, reference = seeded(), seeded()
        for net, own in ((model, rank), (reference, None)):
            parameters, calls = list(net.parameters()), []
            optimizer = torch.optim.Adam(parameters, 0.1, eps=1e-3)
            net.head.weight.register_hook(lambda gradient: gradient * 0.5)
            net.embed.weight.register_post_accumulate_grad_hook(calls.append)
            net.head.weight.decays = False
            if net is model:
                hsdp(net, threshold=0, grad_scale=0.5, blocks="auto")
            for step in range(2):
                optimizer.zero_grad()
                backward(net, step, own, 2)
                assert calls[-1] is net.embed.weight
                nn.utils.clip_grad_norm_(parameters, 0.1)
                optimizer.step()
            assert net.head.weight.decays is False
        assert_same(model, reference)

    run_job(2, body)


def test_every_way_of_writing_a_parameter_reaches_its_chunks():
    def write(net):
        weight = net.head.weight
        weight.data = weight.data * 2
        weight.data -= 1
        net.embed.weight.data = torch.arange(88.0).view(11, 8) / 88
        late = net.embed.weight.data[9]
        with torch.no_grad():
            net.embed.weight.mul_(3)
            net.embed.weight[2] = 5
            net.embed.weight[4:8, 1].mul_(-1)
            weight[:, 3] = 0
        late.zero_()
        weight.data.view(-1)[40:60:3].add_(1)
        net.blocks[0].up.bias.data[5:9].fill_(7)
        return whole(weight.data[7]).tolist(), net(tokens_for(0, 0))

    def body(_rank):
        model, reference = sharded_pair(4, shard_size=2)
        model(tokens_for(0, 0))
        torch.testing.assert_close(write(model), write(reference))
        assert_same(model, reference)

    run_job(4, body)


def test_a_block_that_was_prefetched_but_skipped_is_gathered_again():
    def body(_rank):
        losses = []
        for net in sharded_pair(2):
            with torch.no_grad():
                net.route = (0,)
                net(tokens_for(0, 0))
                net.blocks[1].up.weight.data.mul_(3)
                net.route = (0, 1)
                losses.append(net(tokens_for(0, 0)))
        torch.testing.assert_close(*losses)

    run_job(2, body)


def test_a_cast_after_hsdp_is_followed():
    def body(rank):
        model, reference = sharded_pair(2, enable_grad_accumulation=True)
        model.set_requires_grad_sync(True)
        for net, own in ((model, rank), (reference, None)):
            backward(net, 0, own, 2)
            net.to("cpu").double()
            backward(net, 1, own, 2)
        for mine, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(whole(mine.grad), theirs.grad, rtol=1e-4, atol=1e-6)

    run_job(2, body)


def test_what_cannot_be_right_raises_with_the_fix():
    def add_a_layer(model):
        model.blocks[0].extra = nn.Linear(2, 2)
        model(tokens_for(0, 0))

    def replace_a_parameter(model):
        model.head.weight = nn.Parameter(torch.zeros(12, 8))
        model(tokens_for(0, 0))

    def renormalize_in_forward(model):
        model.embed.max_norm = 0.1
        model(tokens_for(0, 0))

    def write_after_unshard(model):
        model.unshard()
        nn.init.zeros_(model.head.weight)
        model.shard()

    def call_with_others(model):
        torch.func.functional_call(model, {"head.weight": torch.zeros(11, 8)}, tokens_for(0, 0))

    def body(_rank):
        for action, text in (
            (DistributedDataParallel, "cannot wrap a model under hsdp"),
            (lambda model: DistributedDataParallel(nn.Sequential(model)), "model under hsdp"),
            (lambda model: model.head.weight.unique(), r"under hsdp.*unsharded\(model\)"),
            (lambda model: torch.save(model, io.BytesIO()), "hsdp.*full_state_dict"),
            (add_a_layer, "'blocks.0.extra.weight' was added after hsdp"),
            (replace_a_parameter, "'head.weight' was replaced after hsdp"),
            (renormalize_in_forward, "hsdp.*'embed.weight' was changed in place"),
            (write_after_unshard, "hsdp.*'head.weight' was changed in place"),
            (call_with_others, "hsdp.*'head.weight' replaced"),
            (lambda _: dist.new_group(backend="gloo"), r"init_process_group\(\) before hsdp"),
        ):
            with pytest.raises((InvalidArgumentError, UnsupportedError, RuntimeError), match=text):
                action(sharded_pair(2)[0])

    run_job(2, body)
