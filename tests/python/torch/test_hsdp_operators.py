"""Operators and autograd's functions on the parameters of hsdp(), each against one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn import functional

from gradbus import InvalidArgumentError, UnsupportedError
from gradbus.torch import hsdp
from harness import run_job
from hsdp_models import (
    Mixed,
    assert_same,
    assert_same_gradients,
    gradients_for,
    seeded,
    sharded_pair,
    tokens_for,
    whole,
)

pytestmark = pytest.mark.usefixtures("daemon")


@pytest.mark.every_torch
def test_a_loss_on_parameters_and_its_gradient_count_every_element_alike():
    losses_of = (
        functional.mse_loss,
        functional.huber_loss,
        lambda first, second: (first - second).norm(torch.inf),
        lambda first, second: (first * second).sum(dim=(), keepdim=True),
    )

    def body(_rank):
        model, reference = hsdp(seeded(Mixed), 2, 1), seeded(Mixed)
        for loss_of in losses_of:
            losses = []
            for net in (model, reference):
                loss = sum(loss_of(each, each.detach().cos()) for each in (net.even, net.uneven))
                loss.backward()
                losses.append(loss.item())
            assert losses[0] == pytest.approx(losses[1])
            assert_same_gradients(model, reference)

    run_job(2, body)


@pytest.mark.every_torch
def test_every_random_operator_draws_rank_0s_values_of_one_process():
    draws = (
        torch.Tensor.exponential_,
        torch.Tensor.log_normal_,
        lambda each: each.copy_(torch.bernoulli(each.sin().abs())),
        lambda each: each.copy_(torch.normal(each, 2.0)),
        lambda each: each.copy_(functional.dropout(each)),
        lambda each: each.add_(torch.multinomial(each.abs() + 1, 1)),
        lambda each: nn.init.sparse_(each, 0.5),
        lambda each: nn.init.eye_(each),  # hsdp() replaces the function.
    )

    def body(rank):
        model, reference = hsdp(seeded(Mixed), 2, 1), seeded(Mixed)
        for draw in draws:
            for net, seed in ((model, rank), (reference, 0)):
                torch.manual_seed(seed)
                draw(net.uneven.detach())
            assert_same(model, reference)

    run_job(4, body)


@pytest.mark.every_torch
def test_a_gradient_through_full_tensor_is_the_mean_of_the_ranks():
    def loss_of(net, rank):
        data = gradients_for(net, rank, 0)
        penalty = whole(net.even.square().sum())
        return penalty + sum((whole(p) * data[name]).sum() for name, p in net.named_parameters())

    def body(rank):
        model, reference = hsdp(seeded(Mixed), 2, 1, grad_scale=0.25), seeded(Mixed)
        loss_of(model, rank).backward()
        (sum(loss_of(reference, other) for other in range(4)) / 4).backward()
        assert all(each.grad.placements == each.placements for each in model.parameters())
        assert_same_gradients(model, reference)

    run_job(4, body)


@pytest.mark.every_torch
def test_backward_with_inputs_gives_gradients_to_just_those():
    def body(rank):
        model, reference = sharded_pair(2)
        for net, ranks in ((model, [rank]), (reference, [0, 1])):
            loss = sum(net(tokens_for(each, 0)) for each in ranks) / len(ranks)
            loss.backward(inputs=[*net.blocks[1].parameters(), net.head.weight])
        assert model.embed.weight.grad is None
        assert_same_gradients(model, reference)
        (gradient,) = torch.autograd.grad(model.head.weight.sum(), model.head.weight)
        assert whole(gradient).eq(1).all()

    run_job(2, body)


@pytest.mark.parametrize("level", ["level1", "level3"])
def test_backward_refuses_parameters_that_have_changed_since_forward(level):
    def body(rank):
        for net in sharded_pair(2, optimizer_level=level):
            earlier = net(tokens_for(rank, 0))
            net(tokens_for(rank, 1)).backward()
            torch.optim.SGD(net.parameters()).step()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                earlier.backward()

    run_job(2, body)


def test_what_would_be_wrong_or_crash_raises_with_the_fix(tmp_path):
    tokens = tokens_for(0, 0)

    def differentiate(model):
        torch.autograd.grad(model(tokens), list(model.parameters()), materialize_grads=True)

    def save_alone(model):
        dcp.save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)

    def step_in_backward(model):
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {})
        model(tokens)

    def body(_rank):
        for action, text in (
            (differentiate, r"hsdp.*backward\(\)"),
            (step_in_backward, "hsdp.*register_post_accumulate_grad_hook"),
            (lambda model: replicate(model)(tokens), "hsdp.*shard_size=1"),
            (lambda model: model.share_memory(), "hsdp.*full_tensor"),
            (lambda model: torch.from_dlpack(model.head.weight.data), "hsdp.*full_tensor"),
            (save_alone, "hsdp.*without no_dist"),
            (lambda model: torch.eye(11, 8, out=model.head.weight.data), "hsdp.*unsharded"),
            (lambda model: torch.distributed.broadcast(model.head.weight.data, 0), "hsdp.*leave"),
        ):
            with pytest.raises((InvalidArgumentError, UnsupportedError), match=text):
                action(sharded_pair(2)[0])

    run_job(2, body)
