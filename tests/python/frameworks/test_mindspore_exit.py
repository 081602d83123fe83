"""A MindSpore rank drops no failure when it exits, and reports none twice."""

import sys

import pytest

from harness import run

RANK = """
import os, gradbus.mindspore, mindspore as ms, numpy
layers = [gradbus.mindspore.hsdp(ms.nn.Dense(4, size), threshold=0) for size in (4, 8)]
rank = int(os.environ["GRADBUS_RANK"])
"""
# Only the reduction of the gradients differs, and it fails inside an operator.
CAUGHT = """
layers = [gradbus.mindspore.hsdp(ms.nn.Dense(4, 4), grad_scale=scale) for scale in (1.0, 2.0)]
layer, inputs = layers[rank], ms.Tensor(numpy.ones((1, 4), "f"))
try:
    for gradient in ms.grad(layer, None, layer.trainable_params())(inputs):
        gradient.asnumpy()
except RuntimeError:
    print("caught")
"""


@pytest.mark.parametrize(
    ("ending", "code"), [("layers[rank].prefetch()", 70), (CAUGHT, 0)], ids=["dropped", "caught"]
)
def test_the_exit_code_tells_of_a_failure_that_was_not_caught(daemon, folder, ending, code):
    done = run("gradbus", "run", "-n", "2", sys.executable, "-c", RANK + ending, cwd=folder)
    assert done.returncode == code, done.stderr[-4000:]
    assert done.stdout.count("caught") == (0 if code else 2)
