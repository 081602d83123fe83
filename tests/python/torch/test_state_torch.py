"""With `gradbus.State`, a killed rank changes no bit of what PyTorch trains."""

import copy
import multiprocessing
import os
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader

import gradbus
from gradbus.torch import hsdp
from harness import die, run_job, run_processes
from hsdp_models import Language, tokens_for


@pytest.fixture
def launch(daemon, folder):
    """Runs `body(rank, fault)` on each rank, and replaces a rank that `fault()` has killed.

    It forks where `gradbus run` would start Python, which saves each rank's imports.
    """

    def launch(ranks, body, victim=None, mode="replace"):
        finishers = ranks - (victim is not None and mode == "shrink")
        finished = multiprocessing.get_context("fork").Barrier(finishers)

        def script(rank):
            def fault():
                if rank == victim and os.environ["GRADBUS_REPLACEMENT"] == "0":
                    die()

            torch.set_num_threads(1)
            torch.manual_seed(rank)
            store, timeout = dist.FileStore(str(folder / "recovering")), timedelta(seconds=30)
            dist.init_process_group(
                "gradbus", store=store, rank=rank, world_size=ranks, timeout=timeout
            )
            outcome = body(rank, fault)
            # A rank that is still within a step would wait for this one to be replaced.
            finished.wait(timeout.total_seconds())
            return outcome

        def keep_running(rank):
            os.environ.update(GRADBUS_RECOVERY=mode, GRADBUS_REPLACEMENT="0")
            (outcome,) = run_processes(1, lambda _: script(rank))
            assert (outcome is None) == (rank == victim)
            if outcome is None and mode == "replace":
                os.environ.update(GRADBUS_REPLACEMENT="1", GRADBUS_RESTART_COUNT="1")
                (outcome,) = run_processes(1, lambda _: script(rank))
            return outcome

        return run_job(ranks, keep_running)

    return launch


@pytest.fixture
def disturb(launch):
    def disturb(ranks, body, victim=0):
        def unprotected(rank):
            torch.set_num_threads(1)
            torch.manual_seed(rank)
            dist.init_process_group("gradbus", store=store, rank=rank, world_size=ranks)
            return body(rank, lambda: None)

        store = dist.FileStore(f"{os.environ['TMPDIR']}/store")
        assert launch(ranks, body, victim) == run_job(ranks, unprotected)

    return disturb


def bits_of(*modules):
    tensors = [each for module in modules for each in (*module.parameters(), *module.buffers())]
    return [getattr(each, "_local_tensor", each).tolist() for each in tensors]


def sharded_by_fsdp2(model):
    for each in (*model.blocks, model):
        fully_shard(each)
    return model


WRAPPERS = {
    "ddp": lambda model: DistributedDataParallel(model, bucket_cap_mb=1e-3),
    "ddp with views": lambda model: DistributedDataParallel(
        model, gradient_as_bucket_view=True, find_unused_parameters=True
    ),
    "hsdp": lambda model: hsdp(model, 2, 0, "level3", blocks="auto"),
    "hsdp level 1": lambda model: hsdp(model, threshold=0),
    "fsdp2": sharded_by_fsdp2,
}


@pytest.mark.parametrize(
    ("wrapper", "moment"),
    [
        *((wrapper, "backward") for wrapper in WRAPPERS),
        ("ddp", "optimizer"),
        ("hsdp", "forward"),
        ("fsdp2", "forward"),
    ],
)
def test_a_kill_at_any_moment_of_a_step(disturb, wrapper, moment):
    if wrapper == "fsdp2" and not hasattr(FSDPModule, "reset_iter_state"):
        pytest.skip("this PyTorch's FSDP2 recovers only by restarting all ranks")

    def body(rank, fault):
        def at(now):
            if (now, step.number) == (moment, 3):
                fault()

        def call(block, hidden):
            if block is language.blocks[1]:
                at("forward")
                hidden.register_hook(lambda _: at("backward"))
            return nn.functional.dropout(block(hidden), 0.2)

        language = Language(call=call)
        model = WRAPPERS[wrapper](language)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)
        for step in gradbus.State(model, optimizer, scheduler).steps(6):
            with step as number:
                model(tokens_for(rank, number)).backward()
                optimizer.step()
                at("optimizer")
                optimizer.zero_grad()
                scheduler.step()
        return bits_of(model)

    disturb(4 if wrapper == "hsdp" else 2, body, victim=int(moment == "backward"))


@pytest.mark.every_torch
def test_a_loop_with_the_stock_tools(disturb):
    def body(rank, fault):
        layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(12, 1)
        inner = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        model, average = DistributedDataParallel(inner), swa_utils.AveragedModel(inner)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        warm_up = lr_scheduler.LinearLR(optimizer, total_iters=2)
        decay = lr_scheduler.ExponentialLR(optimizer, 0.9)
        scheduler = lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [2])
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        loader = DataLoader(torch.randn(12, 2, 3, 3), batch_size=2, shuffle=True)
        objects = {"model": model, "optimizer": optimizer, "rest": [scheduler, scaler, average]}
        state = gradbus.State(objects)
        for epoch in state.epochs(3):
            model.train()
            for step in state.steps(loader):
                with step as batch:
                    syncs = step.index % 3 == 2
                    with nullcontext() if syncs else model.no_sync():
                        scaler.scale(model(batch).square().mean()).backward()
                    if syncs:
                        scaler.unscale_(optimizer)
                        if (epoch, step.index) == (1, 5):
                            fault()
                        scaler.step(optimizer)
                        scaler.update()
                        optimizer.zero_grad(set_to_none=False)
                        scheduler.step()
                        average.update_parameters(inner)
            model.eval()
        return bits_of(model, average), scaler.get_scale()

    disturb(2, body)


def test_tensors_that_a_script_reduces_itself(disturb):
    def body(rank, fault):
        weights = {"matrix": torch.randn(3, 4).T.requires_grad_(), "steps": torch.zeros(0)}
        for step in gradbus.State(weights).steps(4):
            with step as number:
                weights["steps"] = torch.cat([weights["steps"], torch.rand(1)])
                (weights["matrix"] * torch.rand(4, 3)).square().sum().backward()
                if number == 2:
                    fault()
                dist.all_reduce(weights["matrix"].grad)
                weights["matrix"].data -= 0.1 * weights["matrix"].grad
                weights["matrix"].grad.zero_()
        return [each.tolist() for each in weights.values()]

    disturb(2, body)


def test_ddp_ranks_that_drift_apart_keep_their_own_values(disturb):
    def body(rank, fault):
        model = DistributedDataParallel(Language())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for step in gradbus.State(model, optimizer).steps(5):
            with step as number, model.no_sync():
                optimizer.zero_grad()
                model(tokens_for(rank, number)).backward()
                optimizer.step()
                if number == 3:
                    fault()
                dist.barrier()
        return bits_of(model)

    disturb(2, body)


def test_ddp_goes_on_smaller(launch):
    def body(rank, fault):
        torch.manual_seed(0)
        reference = Language().double()
        model = DistributedDataParallel(copy.deepcopy(reference))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in gradbus.State(model, optimizer).steps(4):
            with step as number:
                if number == 2:
                    fault()
                optimizer.zero_grad()
                model(tokens_for(dist.get_rank(), number)).backward()
                optimizer.step()
        for number, ranks in enumerate((3, 3, 2, 2)):
            reference.zero_grad()
            (sum(reference(tokens_for(r, number)) for r in range(ranks)) / ranks).backward()
            torch.optim.SGD(reference.parameters(), 0.1).step()
        torch.testing.assert_close(model.module.state_dict(), reference.state_dict())
        return dist.get_rank(), dist.get_world_size()

    assert launch(3, body, 0, "shrink") == [None, (0, 2), (1, 2)]


@pytest.mark.parametrize("left_out", ["Adam", "StepLR", "GradScaler", "AveragedModel"])
def test_what_the_script_leaves_out_is_named(launch, left_out):
    def body(rank, fault):
        model = Language()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        second = torch.optim.Adam(model.head.parameters())
        objects = optimizer, second, lr_scheduler.StepLR(optimizer, 2), torch.amp.GradScaler("cpu")
        objects += (swa_utils.AveragedModel(model),)
        state = gradbus.State(model, *(o for o in objects if type(o).__name__ != left_out))
        with pytest.raises(gradbus.InvalidArgumentError, match=f"script's {left_out} would"):
            take_steps(state, second.step)
        return True

    launch(1, body)


def take_steps(state, action):
    for step in state.steps(2):
        with step:
            action()


@pytest.mark.parametrize("wrapper", ["hsdp", "fsdp2"])
def test_a_step_must_not_end_while_a_sharded_model_accumulates(launch, wrapper):
    def body(rank, fault):
        if wrapper == "hsdp":
            model = hsdp(Language(), threshold=0, enable_grad_accumulation=True)
        else:
            model = sharded_by_fsdp2(Language())
            model.set_requires_gradient_sync(False)
        with pytest.raises(gradbus.InvalidArgumentError, match="within one step"):
            take_steps(gradbus.State(model), lambda: model(tokens_for(rank, 0)).backward())
        return True

    launch(2, body)
