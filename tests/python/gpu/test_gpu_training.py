"""A language model learns from real text through the CUDA engine, on four GPUs of two nodes.

The driver is simulated, so NumPy does the model's own arithmetic. Gradients and parameters lie in
GPU memory, and take the path of sharded training: a gradient reduction, a step on each rank's
chunks, and an all-gather.
"""

import json
import os
import pydoc_data.topics

import numpy as np
import pytest

import gradbus
from harness import run, run_processes
from simulated_gpu import Gpu

RANKS, STEPS, BATCH, CONTEXT, WIDTH = 4, 120, 64, 3, 48
TEXT = np.frombuffer("\n".join(pydoc_data.topics.topics.values()).encode(), "uint8") % 128


def initial_parameters():
    random = np.random.default_rng(0)
    shapes = ((CONTEXT * 128, WIDTH), (WIDTH, 128), (128,))
    return [random.normal(0, 0.1, shape).astype("float32") for shape in shapes]


def loss_and_gradients(parameters, step, rank):
    """A perceptron that predicts the next character from the last few."""
    embedding, head, bias = parameters
    starts = np.random.default_rng([step, rank]).integers(len(TEXT) - CONTEXT, size=BATCH)
    rows = np.stack([128 * i + TEXT[starts + i].astype(int) for i in range(CONTEXT)])
    expected = np.eye(128, dtype="float32")[TEXT[starts + CONTEXT]]
    hidden = np.tanh(embedding[rows].sum(axis=0))
    odds = np.exp(hidden @ head + bias)
    chances = odds / odds.sum(axis=1, keepdims=True)
    error = (chances - expected) / BATCH
    of_embedding = np.zeros_like(embedding)
    np.add.at(of_embedding, rows, error @ head.T * (1 - hidden**2))
    loss = -np.log((chances * expected).sum(axis=1)).mean()
    return loss, [of_embedding, hidden.T @ error, error.sum(axis=0)]


def train_in_one_process():
    parameters, losses = initial_parameters(), []
    for step in range(STEPS):
        each = [loss_and_gradients(parameters, step, rank) for rank in range(RANKS)]
        losses.append(np.mean([loss for loss, _ in each]))
        for index, parameter in enumerate(parameters):
            parameter -= sum(gradients[index] for _, gradients in each) / RANKS
    return losses


def train_as_rank(group, gpu, kind, shard_size):
    stream, initial = gpu.new_stream(), initial_parameters()
    wholes, gradients = ([gpu.array(each, kind) for each in initial] for _ in range(2))
    chunks, reduced = (
        [gpu.array(each[group.chunk(len(each), shard_size)], kind) for each in initial]
        for _ in range(2)
    )
    mean_loss, losses = gpu.array([0], kind), []
    for step in range(STEPS):
        loss, own = loss_and_gradients([whole.numpy() for whole in wholes], step, group.rank)
        for target, values in zip([mean_loss, *gradients], [[loss], *own], strict=True):
            target.write(values)
        group.all_reduce(mean_loss, op="average", stream=stream)
        group.reduce_gradients(
            gradients, reduced, shard_size=shard_size, scale=1 / RANKS, stream=stream
        ).wait_on(stream)
        gpu.synchronize(stream)
        losses += mean_loss.read()
        for chunk, gradient in zip(chunks, reduced, strict=True):
            chunk.write(chunk.numpy() - gradient.numpy())
        group.all_gather(chunks, wholes, shard_size=shard_size, stream=stream).wait_on(stream)
        gpu.synchronize(stream)
    return losses


@pytest.mark.parametrize(("kind", "shard_size"), [("shared", 2), ("pooled", 4)])
def test_learns_as_one_process_does(simulation, start_daemon, folder, kind, shard_size):
    sockets = [os.environ["GRADBUS_SOCKET"], f"{folder}/second.sock"]
    daemons = [
        start_daemon("--socket", socket, env=os.environ | {"CUDA_VISIBLE_DEVICES": gpus})
        for socket, gpus in zip(sockets, ("0,1", "2,3"), strict=True)
    ]
    ticket = gradbus.Client().ticket()

    def body(rank):
        os.environ["GRADBUS_SOCKET"] = sockets[rank // 2]
        with gradbus.connect().join(ticket, rank, RANKS) as group:
            return train_as_rank(group, Gpu(rank), kind, shard_size)

    losses, *others = run_processes(RANKS, body)
    assert others == [losses] * 3
    assert losses == pytest.approx(train_in_one_process(), rel=1e-4)
    # No model that ignores the context does better than the characters' own entropy.
    shares = np.unique(TEXT, return_counts=True)[1] / len(TEXT)
    assert np.mean(losses[-10:]) < 0.85 * -(shares * np.log(shares)).sum()
    for socket, daemon in zip(sockets, daemons, strict=True):
        report = json.loads(run("gradbus", "status", "--json", "--socket", socket).stdout)
        assert len(report["daemon"]["gpus"]) == 2
        # Each GPU shares one with its counterpart on the other node.
        assert daemon.stop().count("made a communicator for 2 GPUs") == 2
