"""One rank of chaos.py, on plain arrays: `train_arrays.py host|gpu`."""

import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))  # For simulated_gpu.py.

import gradbus
import reports
from simulated_gpu import Gpu

COUNT = 1 << 16

reports.start()
group = gradbus.connect().join(timeout=reports.DEADLINE)
noise = np.random.default_rng(group.rank)
if sys.argv[1] == "gpu":
    gpu = Gpu()
    stream = gpu.new_stream()
    weights, gradient = gpu.array(np.ones(COUNT)), gpu.array(np.zeros(COUNT))
else:
    weights = np.ones(COUNT, "float32")

for step in gradbus.State(weights, noise).steps(reports.STEPS):
    with step:
        if sys.argv[1] == "gpu":
            gradient.write(weights.numpy() * noise.normal(size=COUNT))
            group.all_reduce(gradient, op="average", stream=stream).wait_on(stream)
            # As an optimizer's kernel would, this runs whether or not the reduction has failed.
            gpu.copy(weights.address, gradient.address, 4 * COUNT, stream)
            gpu.synchronize(stream)
            weights.write(np.tanh(weights.numpy()) + 1)
        else:
            gradient = weights * noise.normal(size=COUNT)
            group.all_reduce(gradient, op="average").wait()
            weights -= 0.1 * gradient
        reports.finish_step(group, step.number)

reports.result([weights.numpy() if sys.argv[1] == "gpu" else weights])
