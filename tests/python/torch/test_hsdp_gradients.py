"""Checks what hsdp() computes at every level and shard size, to the bit."""

import functools
import itertools

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from gradbus.torch import hsdp, hsdp_sync_stream
from harness import eventually, run_job, status
from hsdp_models import Mixed, gradients_for

pytestmark = pytest.mark.usefixtures("daemon")
LEVELS = ("level1", "level2", "level3")


def in_order(terms):
    return functools.reduce(torch.add, terms)


def expected_gradient(steps, run, accumulates, dtype, scale):
    """`steps` holds each step's gradient of each rank. `run` ranks share an accumulator."""
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    steps = [[gradient.to(dtype).to(wide) for gradient in step] for step in steps]
    terms = steps[-1]
    if accumulates:
        terms = []
        for first in range(0, len(steps[0]), run):
            held = torch.zeros_like(steps[0][0])
            for step in steps:
                held = (held + in_order(step[first : first + run])).to(dtype).to(wide)
            terms.append(held)
    return (in_order(terms) * torch.tensor(scale, dtype=wide)).float()


@pytest.mark.parametrize("world_size", [1, 2, 4, 6])
def test_every_cell_equals_the_reference(world_size):
    reference = Mixed()
    inputs = [
        [gradients_for(reference, rank, step) for rank in range(world_size)] for step in range(3)
    ]
    cells = list(
        itertools.product(
            [size for size in range(1, world_size + 1) if world_size % size == 0],
            LEVELS,
            [False, True],
            [None, torch.float32, torch.bfloat16, torch.float16, torch.float64],
        )
    )

    def body(rank):
        torch.set_num_threads(1)
        for number, (size, level, accumulates, dtype) in enumerate(cells):
            fusion = {"comm_fusion": number % 3 != 0, "bucket_size": (-1, 2)[number % 2]}
            model = hsdp(
                Mixed(), size, 1, level, accumulates, 0.3, dtype, number % 7 == 0, **fusion
            )
            for step in range(3):
                if not accumulates:
                    model.zero_grads()
                model.set_requires_grad_sync(step == 2)
                model(inputs[step][rank]).backward()
                if number % 7 == 0:
                    hsdp_sync_stream()
            for name, chunk in model.named_parameters():
                shards = 1 if name in ("small", "scalar") else size
                steps = [[each[name] for each in step] for step in inputs]
                run = 1 if level == "level1" else shards
                whole = expected_gradient(steps, run, accumulates, dtype or torch.float32, 0.3)
                count = -(-len(whole) // shards) if shards > 1 else 0
                rows = slice(rank % shards * count, (rank % shards + 1) * count) if count else ...
                assert isinstance(chunk, nn.Parameter)
                assert type(chunk) is type(chunk.grad) is DTensor
                assert chunk.device_mesh.shape == (world_size // size, size)
                assert torch.equal(chunk.to_local(), getattr(reference, name)[rows])
                assert torch.equal(chunk.grad.to_local(), whole[rows]), (name, cells[number])
        return len(cells)

    assert run_job(world_size, body) == [len(cells)] * world_size


def test_one_model_holds_all_three_placements():
    def body(rank):
        model = Mixed()
        model.even.hsdp_shard_size, model.uneven.hsdp_shard_size = 2, 1
        hsdp(model, threshold=1, optimizer_level="level2", enable_grad_accumulation=True)
        model.set_requires_grad_sync(True)
        model({name: torch.tensor(1.0) for name, _ in model.named_parameters()}).backward()
        assert all(value.grad.full_tensor().eq(4).all() for value in model.parameters())
        return [tuple(value.grad.to_local().shape) for value in model.parameters()][:3]

    first, *others = run_job(4, body)
    assert first == [(6, 40), (7, 50), (1, 300)]
    assert others == [[(6, 40), (7, 50), (0, 300)]] * 3


def ones(model):
    return model({name: torch.tensor(1.0) for name, _ in model.named_parameters()})


def test_without_accumulation_backward_passes_add_up_as_in_autograd():
    def body(_rank):
        model = hsdp(Mixed(), threshold=1)
        ones(model).backward()
        ones(model).backward()
        return model.uneven.grad.to_local().unique().tolist()

    assert run_job(2, body) == [[4], [4]]


def test_one_rank_scales_once():
    def body(_rank):
        model = hsdp(Mixed(), grad_scale=3)
        ones(model).backward()
        return model.even.grad.to_local().unique().tolist()

    assert run_job(1, body) == [[3]]


@pytest.mark.parametrize("level", LEVELS)
def test_a_second_sync_does_not_count_earlier_steps_again(level):
    def body(_rank):
        model, seen = hsdp(Mixed(), 2, 1, level, enable_grad_accumulation=True), []
        model.set_requires_grad_sync(True)
        for step in range(3):
            if step == 2:
                model.zero_grads()
            ones(model).backward()
            seen.append(
                torch.cat([model.even.grad.to_local().flatten(), model.small.grad.to_local()])
                .unique()
                .item()
            )
        return seen

    assert run_job(4, body) == [[4, 8, 4]] * 4


def test_a_half_precision_sum_is_scaled_before_it_is_rounded():
    def body(_rank):
        model = hsdp(Mixed().half(), threshold=0, grad_scale=0.25)
        (ones(model) * 60000).backward()
        return model.even.grad.to_local().unique().tolist()

    assert run_job(4, body) == [[60000]] * 4


def test_the_trainer_is_never_blocked_between_stages(folder):
    """Rank 0 gets through its whole backward pass before the others begin theirs."""

    def body(rank):
        model = hsdp(Mixed(), shard_size=2, threshold=1, comm_async=True)
        loss = ones(model)
        if rank != 0:
            eventually((folder / "returned").exists)
        loss.backward()
        (folder / "returned").touch()
        return model.even.grad.to_local().unique().item()

    assert run_job(4, body) == [4] * 4


def test_rows_that_the_shard_size_does_not_divide_are_sharded_all_the_same():
    def body(rank):
        torch.manual_seed(0)
        embedding = nn.Embedding(50257, 2)
        whole = embedding.weight.detach().clone()
        chunk = hsdp(embedding).weight.to_local()
        assert torch.equal(chunk, whole.chunk(4)[rank])
        return len(chunk)

    assert run_job(4, body) == [12565, 12565, 12565, 12562]


def test_a_shard_size_that_does_not_divide_the_ranks_is_refused():
    def body(_rank):
        with pytest.raises(ValueError, match=r"shard_size is 3; .* world size, 4: 1, 2, 4"):
            hsdp(Mixed(), shard_size=3)

    run_job(4, body)


def test_buckets_set_the_number_of_operations():
    def operations():
        groups = status()["jobs"][0]["groups"]
        return next(group for group in groups if "gradients" in group["name"])["counts"][
            "operations"
        ]

    def body(_rank):
        counts = []
        for fusion, size in ((False, -1), (True, 0), (True, -1), (True, 2)):
            model = hsdp(Mixed(), comm_fusion=fusion, bucket_size=size)
            before = operations()
            ones(model).backward()
            counts.append(operations() - before)
        return counts

    assert run_job(1, body) == [[5, 5, 1, 3]]


def test_gradients_are_reduced_while_backward_goes_on():
    def body(_rank):
        model = hsdp(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
        reduced = lambda: status()["jobs"][0]["groups"][0]["counts"]["operations"]  # noqa: E731
        model[0].register_full_backward_pre_hook(
            lambda *_: seen.append(eventually(lambda: reduced() == 2))
        )
        seen = []
        model(torch.ones(3, requires_grad=True)).sum().backward()
        return seen

    assert run_job(1, body) == [[True]]
