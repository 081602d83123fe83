"""Trains one small model from fixed weights, and prints each setting's losses: FRAMEWORK.

Its blocks share a weight, one is called twice, and it has a frozen and an unused parameter.
"""

import itertools
import json
import sys

import numpy as np

import gradbus

LAYERS = {"first": (6, 11), "middle": (11, 11), "twin": (11, 11), "unused": (9, 9), "last": (11, 1)}
SETTINGS = [
    {"optimizer_level": level, "enable_grad_accumulation": accumulates, "shard_size": size}
    for (level, accumulates), size in zip(
        itertools.product(("level1", "level2", "level3"), (False, True)),
        (4, 2, 2, 4, 4, 2),
        strict=True,
    )
]
STEPS, MICRO_STEPS, RANKS = 4, 2, 4


def initial(name):
    inputs, outputs = LAYERS[name]
    random = np.random.default_rng(list(LAYERS).index(name))
    return random.standard_normal((outputs, inputs), np.float32) / 3, random.standard_normal(
        outputs, np.float32
    )


def batches(setting, step, ranks):
    """One for each backward pass."""
    count = MICRO_STEPS if setting["enable_grad_accumulation"] else 1
    return [
        np.concatenate(
            [
                np.random.default_rng([rank, step, micro]).standard_normal((3, 6), np.float32)
                for rank in ranks
            ]
        )
        for micro in range(count)
    ]


def squash(values):
    """The frameworks' own tanh differ in the fifth digit."""
    return values / (1 + values.abs())


def forward(net, inputs):
    hidden = squash(net.middle(squash(net.first(inputs))))
    hidden = squash(net.twin(net.middle(hidden) + net.middle(hidden)))
    return (net.last(hidden)[:, 0] - inputs[:, 0]).square().mean()


def shard(hsdp, net, setting):
    for cell in (net.middle, net.last, net):
        hsdp(cell, threshold=0, grad_scale=1 / RANKS, **setting)


def train_torch(setting, *, alone):
    import torch  # noqa: PLC0415

    import gradbus.torch  # noqa: PLC0415

    net = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, sizes in LAYERS.items():
        setattr(net, name, layer := torch.nn.Linear(*sizes))
        layer.weight.data, layer.bias.data = map(torch.tensor, initial(name))
    net.twin.weight = net.middle.weight
    net.first.bias.requires_grad = False
    if not alone:
        shard(gradbus.torch.hsdp, net, setting)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.02)
    for step in range(STEPS):
        data = batches(setting, step, range(RANKS) if alone else [gradbus.world().rank])
        net.zero_grad() if alone else net.zero_grads()
        for inputs in data:
            if not alone:
                net.set_requires_grad_sync(inputs is data[-1])
            loss = net(torch.tensor(inputs))
            loss.backward()
            yield loss.item()
        optimizer.step()


def train_mindspore(setting, mode):
    import mindspore as ms  # noqa: PLC0415

    import gradbus.mindspore  # noqa: PLC0415

    ms.set_context(mode=ms.GRAPH_MODE if mode == "graph" else ms.PYNATIVE_MODE)

    class Net(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            for name, sizes in LAYERS.items():
                setattr(self, name, ms.nn.Dense(*sizes, *map(ms.Tensor, initial(name))))
            self.twin.weight = self.middle.weight
            self.first.bias.requires_grad = False

        def construct(self, inputs):
            return forward(self, inputs)

    net = Net()
    shard(gradbus.mindspore.hsdp, net, setting)
    net.middle.set_forward_prefetch_cells([net.last])
    net.last.set_backward_prefetch_cells([net.middle])
    assert net.middle.weight.shape[0] <= -(-11 // setting["shard_size"])
    # Nine rows would leave the last of four ranks none.
    assert (net.unused.weight.shape[0] == 9) == (setting["shard_size"] == 4)
    optimizer = ms.nn.SGD(net.trainable_params(), learning_rate=0.02)
    differentiate = ms.value_and_grad(net, None, optimizer.parameters)
    if mode == "jit":
        differentiate = ms.jit(differentiate)
    compiled = []
    for step in range(STEPS):
        data = batches(setting, step, [gradbus.world().rank])
        net.zero_grads()
        for inputs in data:
            net.set_requires_grad_sync(inputs is data[-1])
            loss, gradients = differentiate(ms.Tensor(inputs))
            compiled.append(len(ms.common.api.ms_compile_cache))
            yield float(loss)
        optimizer(gradients)
    assert compiled[0] == compiled[len(data) - 1], "changing the sync flag compiled the graph again"
    assert gradbus.mindspore.full_state_dict(net)["last.weight"].shape == (1, 11)


def main(framework):
    curves = []
    # Each setting takes MindSpore seconds, and jit shares its operators with graph mode.
    for setting in SETTINGS[: 2 if framework == "jit" else None]:
        if framework in ("alone", "torch"):
            losses = list(train_torch(setting, alone=framework == "alone"))
        else:
            losses = list(train_mindspore(setting, framework))
        curves += losses
    mean = np.array(curves)
    gradbus.world().all_reduce(mean, op="average").wait()
    if gradbus.world().rank == 0:
        print("losses", json.dumps(mean.tolist()))


main(sys.argv[1])
