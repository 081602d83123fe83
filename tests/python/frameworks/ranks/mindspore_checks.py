"""One of two ranks that check what is particular to gradbus.mindspore."""

import contextlib

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import gradbus.mindspore
from gradbus.mindspore import hsdp

inputs = ms.Tensor(np.ones((1, 4), np.float32))


def dense():
    return nn.Dense(4, 4, weight_init="ones", has_bias=False)


# The CPU build has no bfloat16 arithmetic, so such parameters are refused.
with pytest.raises(TypeError, match="Unsupported data type"):
    ops.matmul(*[ops.ones((2, 2), ms.bfloat16)] * 2).asnumpy()
halved = dense()
halved.weight.set_dtype(ms.bfloat16)
with pytest.raises(gradbus.UnsupportedError, match="'weight' is bfloat16"):
    hsdp(halved)
with pytest.raises(
    gradbus.MismatchError, match=r"'weight': rank 0 has float32 \[4, 4\] but rank 1"
):
    hsdp(nn.Dense(4, 4 + gradbus.world().rank))

layer = hsdp(dense(), threshold=0, reduce_dtype=ms.bfloat16)
for call in (layer.prefetch, layer.prefetch, layer.unshard, layer.unshard):
    call()
assert layer.weight.shape == (4, 4)
layer.shard()
layer.shard()
assert layer.weight.shape == (2, 4)
(gradient,) = ms.grad(layer, None, layer.trainable_params())(inputs * (1 + 2**-10))
assert (gradient.asnumpy() == 2).all()


class Peeking(nn.Cell):
    def __init__(self):
        super().__init__()
        self.dense, self.seen = dense(), []

    def construct(self, values):
        self.seen.append(self.dense.weight)
        return self.dense(values)


for level, bytes_after_forward in (("level2", 64), ("level3", 0)):
    first = hsdp(dense(), threshold=0, optimizer_level=level)
    second = hsdp(Peeking(), threshold=0, optimizer_level=level)
    idle = hsdp(dense(), threshold=0)

    def loss(values, first=first, second=second, expected=bytes_after_forward):
        output = second(first(values)).sum()
        assert second.seen[0].untyped_storage().size() == expected
        return output

    # The first layer's gradient needs the second's whole weight again.
    used, unused = ms.grad(loss, None, [first.weight, idle.weight])(inputs)
    assert (used.asnumpy() == 8).all()
    assert unused.asnumpy().tolist() == [[0] * 4] * 2

# After a failure the accumulated steps are forgotten.
layer = hsdp(dense(), threshold=0, optimizer_level="level3", enable_grad_accumulation=True)
step = ms.grad(layer, None, layer.trainable_params())
step(inputs)[0].asnumpy()
gradbus.world().barrier().wait()
if gradbus.world().rank == 0:
    with pytest.raises(RuntimeError, match="aborted the group"):
        step(inputs)[0].asnumpy()
gradbus.rejoin()
layer.set_requires_grad_sync(True)
assert (step(inputs)[0].asnumpy() == 2).all()

# So is a reduction that MindSpore still has queued, with the work that depends on it.
layer = hsdp(dense(), threshold=0, optimizer_level="level2")
step = ms.grad(layer, None, layer.trainable_params())
if gradbus.world().rank == 0:
    layer(inputs).asnumpy()
else:
    with contextlib.suppress(RuntimeError):  # MindSpore may report the failure at once after all.
        (step(5 * inputs)[0] + 1).sum()
gradbus.rejoin()
assert (step(inputs)[0].asnumpy() == 2).all()

for mode in (ms.PYNATIVE_MODE, ms.GRAPH_MODE):
    ms.set_context(mode=mode)
    layer = hsdp(dense(), threshold=0, optimizer_level="level3")
    nn.TrainOneStepCell(layer, nn.SGD(layer.trainable_params(), 0.25))(inputs)
    assert (layer(inputs).asnumpy() == 2).all()
print("checked")
