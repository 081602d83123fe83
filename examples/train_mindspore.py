"""Trains a sharded network. Run: gradbus run -n 4 python train_mindspore.py (or use msrun)"""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

import gradbus.mindspore

group = gradbus.world()
ms.set_context(mode=ms.GRAPH_MODE)
net = nn.SequentialCell(
    nn.Dense(8, 256), nn.ReLU(), nn.Dense(256, 256), nn.ReLU(), nn.Dense(256, 1)
)
gradbus.mindspore.hsdp(net, optimizer_level="level3", grad_scale=1 / group.world_size)
optimizer = nn.Adam(net.trainable_params(), learning_rate=1e-3)


def loss_of(inputs: Any) -> Any:
    return (net(inputs) - inputs.sum(axis=1, keepdims=True)).square().mean()


loss_and_gradients = ms.value_and_grad(loss_of, None, optimizer.parameters)
random = np.random.default_rng(group.rank)
for _ in range(150):
    loss, gradients = loss_and_gradients(ms.Tensor(random.standard_normal((32, 8), np.float32)))
    optimizer(gradients)

if group.rank == 0:
    print(f"final loss {float(loss):.4f}")
