"""Training goes on after a failure, from Python and under each way of using PyTorch."""

import copy
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradbus
import gradbus.torch
from harness import ROOT, die, eventually, run, run_group, run_processes, status
from hsdp_models import Language, tokens_for, whole


def test_survivors_shrink(daemon):
    def body(group):
        if group.rank == 1:
            die()
        data = np.ones(4)
        with pytest.raises(gradbus.RankLostError) as caught:
            group.all_reduce(data[::2]).wait()
        assert not caught.value.touched
        group.rejoin(shrink=True)
        group.all_reduce(data[::2]).wait()
        return group.rank, group.world_size, group.generation, data.tolist()

    assert run_group(3, body) == [(0, 2, 2, [2, 1, 2, 1]), None, (1, 2, 2, [2, 1, 2, 1])]


def test_a_failed_fence_stays_failed_when_later_ones_succeed(daemon):
    def body(group):
        failed = group.all_reduce(np.ones(1 + group.rank))
        with pytest.raises(gradbus.MismatchError):
            failed.wait()
        group.rejoin()
        for _ in range(3):
            group.barrier().wait()
        with pytest.raises(gradbus.MismatchError):
            failed.wait()

    run_group(2, body)


def test_rejoin_frees_a_rank_that_waits_in_a_group_that_had_not_failed(daemon):
    ticket = gradbus.Client().ticket()

    def body(rank):
        first, second = (gradbus.connect().join(ticket, rank, 2, name=name) for name in "ab")
        if rank == 1:
            with pytest.raises(gradbus.AbortedError, match=r"call gradbus\.rejoin"):
                second.barrier().wait()
        gradbus.rejoin()
        second.barrier().wait()
        return first.generation, second.generation

    assert run_processes(2, body) == [(2, 2), (2, 2)]


def test_a_private_daemon_that_dies_is_started_again_by_rejoining(no_daemon):
    def body(group):
        data = gradbus.connect().empty(1000)
        data[:] = 1
        if group.rank == 0:
            os.kill(status()["daemon"]["pid"], signal.SIGKILL)
        with pytest.raises(gradbus.DaemonLostError):
            group.all_reduce(data).wait()
        gradbus.rejoin()
        group.all_reduce(data).wait()
        staged = [rank["staged_bytes"] for rank in status()["jobs"][0]["groups"][0]["ranks"]]
        group.barrier().wait()
        return set(data), staged

    assert run_group(2, body) == [({2}, [0, 0])] * 2


@pytest.mark.parametrize("waits_for", ["a rank", "a daemon"])
def test_ctrl_c_ends_a_rejoin(daemon, waits_for):
    ticket = gradbus.connect().ticket()
    script = f"""
import gradbus, signal
group = gradbus.connect().join({ticket!r}, 0, 2)
input()
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.05)
group.rejoin()
"""
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as trainer:
        gradbus.connect().join(ticket, 1, 2).leave()
        if waits_for == "a daemon":
            daemon.stop()
        assert b"KeyboardInterrupt" in trainer.communicate(b"\n")[1]


def sharded(level, **options):
    def wrap(model):
        for module in (*model.blocks, model):
            gradbus.torch.hsdp(module, threshold=0, optimizer_level=level, **options)
        model.set_requires_grad_sync(True)
        return model

    return wrap


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "level 1": sharded("level1", comm_async=True),
    "level 2": sharded("level2", enable_grad_accumulation=True),
    "level 3": sharded("level3"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_pytorch_repeats_the_step_in_which_the_daemon_died(no_daemon, wrapper, fails_in):
    def train(model, rank, *, disturbed):
        pending = [status()["daemon"]["pid"]] if disturbed else []

        def kill_daemon(*_):
            if step == 2 and pending:
                pid = pending.pop()
                if rank == 0:
                    os.kill(pid, signal.SIGKILL)
                eventually(lambda: not watcher.connected)

        watcher, layer = gradbus.Client(), model.blocks[1].up
        hook = (
            layer.register_forward_hook
            if fails_in == "forward"
            else layer.register_full_backward_hook
        )
        hook(kill_daemon)
        wrapped = WRAPPERS[wrapper](model)
        optimizer, step, failures = torch.optim.Adam(model.parameters(), 0.01), 0, 0
        while step < 4:
            try:
                getattr(model, "zero_grads", model.zero_grad)()
                wrapped(tokens_for(rank, step)).backward()
                optimizer.step()
                step += 1
                dist.barrier()
            except RuntimeError:
                failures += 1
                gradbus.rejoin()
        assert failures == disturbed
        return [whole(each) for each in model.parameters()]

    def body(rank):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        dist.init_process_group("gradbus", f"file://{no_daemon}/store", rank=rank, world_size=2)
        model = Language()
        expected = train(copy.deepcopy(model), rank, disturbed=False)
        torch.testing.assert_close(train(model, rank, disturbed=True), expected, rtol=0, atol=0)

    run_processes(2, body)


@pytest.mark.parametrize("of_a_later_group", [False, True])
def test_a_late_callback_of_a_future_stays_out_of_the_next_generation(run_ranks, of_a_later_group):
    def body(rank):
        side, rejoined = dist.new_group(), threading.Event()
        first = dist.new_group() if of_a_later_group else None

        def reduce_again(_):
            rejoined.wait(1)  # It ends early only if rejoin has not waited for this callback.
            dist.all_reduce(torch.full((1,), 100.0))

        if rank == 0:
            late = dist.barrier(first, async_op=True).get_future().then(reduce_again)
        dist.barrier(side)
        if rank == 1:
            dist.barrier(first)
        dist.barrier(side)
        gradbus.rejoin()
        rejoined.set()
        data = torch.ones(1)
        if rank == 0:
            with pytest.raises(RuntimeError, match="aborted the group"):
                late.wait()
        dist.all_reduce(data)
        return data.item()

    assert run_ranks(2, body) == [2, 2]


def test_the_example_ends_with_the_weights_of_an_undisturbed_run(no_daemon):
    outcome = run(sys.executable, ROOT / "examples/recover.py")
    assert "the final loss equals" in outcome.stdout, outcome.stderr
    assert "resuming at step" in outcome.stderr


def test_torchrun_restarts_a_job_on_the_same_daemon(daemon, folder):
    (folder / "train.py").write_text("""
import os, signal, torch, torch.distributed as dist, gradbus.torch
dist.init_process_group("gradbus")
attempt, model = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), torch.nn.Linear(4, 4)
gradbus.torch.hsdp(model, threshold=0)
if attempt == 0 and dist.get_rank() == 1:
    os.kill(os.getpid(), signal.SIGKILL)
model(torch.ones(4)).sum().backward()
gradbus.world().barrier().wait()
os.write(1, f"attempt {attempt}: {model.bias.grad.tolist()}\\n".encode())
""")
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", "--max-restarts=1", folder / "train.py"]
    outcome = run(sys.executable, "-m", "torch.distributed.run", *launch)
    assert outcome.stdout == "attempt 1: [2.0, 2.0, 2.0, 2.0]\n" * 2, outcome.stderr


@pytest.mark.timeout(600)
def test_a_minute_of_random_faults(folder):
    outcome = run(sys.executable, ROOT / "tests/python/soak/soak.py")
    print(outcome.stdout)
    assert outcome.returncode == 0, outcome.stderr[-6000:]
