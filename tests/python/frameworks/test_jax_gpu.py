"""The GPU handler of gradbus.jax on the simulated driver, with the attributes that JAX lowers."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from harness import eventually, run, run_job
from simulated_gpu import Gpu
from xla_call_frame import Call

TYPES = {"i32": np.int32, "i64": np.int64, "f64": np.float64}


def handler_and_attributes(function, shape):
    import jax  # noqa: PLC0415 - its threads must not precede the fork

    from gradbus import _xla  # noqa: PLC0415

    traced = jax.jit(function).trace(np.zeros(shape, np.float32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    (line,) = (line for line in text.splitlines() if "custom_call @gradbus_collective" in line)
    found = re.findall(r"(\w+) = (\S+) : (i32|i64|f64)", line)
    return _xla.handlers()["CUDA"], {name: TYPES[kind](value) for name, value, kind in found}


def test_the_gpu_handler_follows_its_stream_and_returns_results_and_failures(gpu_daemon):
    values = np.arange(12, dtype=np.float32).reshape(2, 3, 2)

    def body(rank):
        import gradbus.jax  # noqa: PLC0415

        gpu, group = Gpu(), gradbus.world()
        stream, own = gpu.new_stream(), group.chunk(3)

        def prepare(function, given, shape, *, ordinal=0, **changes):
            """XLA's allocator shares nothing with the daemon, so the arrays are staged."""
            handler, attributes = handler_and_attributes(function, given.like.shape)
            output = gpu.array(np.zeros(shape), "plain")
            arguments = handler, [given], [output], attributes | changes
            return output, functools.partial(Call, *arguments, stream=stream, ordinal=ordinal)

        for function, given, expected in (
            (lambda x: gradbus.jax.all_reduce(x, op="average"), values[rank], values.mean(0)),
            (gradbus.jax.reduce_scatter, values[rank], values.sum(0)[own]),
            (lambda x: gradbus.jax.all_gather(x, like=values[0]), values[0, own], values[0]),
            (lambda x: gradbus.jax.broadcast(x, root=1), values[rank], values[1]),
        ):
            output, begin = prepare(function, gpu.array(given, "plain"), expected.shape)
            assert (begin().wait(), output.read()) == (None, expected.tolist())

        # The input is read only once the stream has written it.
        late, source = gpu.array([0], "plain"), gpu.array([rank + 1], "plain")
        output, begin = prepare(gradbus.jax.all_reduce, late, 1)
        if rank == 1:
            gpu.pause(stream)
        gpu.copy(late.address, source.address, 4, stream)
        with ThreadPoolExecutor() as pool:
            call = pool.submit(begin)
            if rank == 1:
                eventually(lambda: "for rank 1 to hand over data" in run("gradbus", "why").stdout)
                gpu.resume()
        assert (call.result().wait(), output.read()) == (None, [3])

        # Of several devices only the first takes part.
        devices = [
            prepare(gradbus.jax.all_reduce, source, 1, ordinal=ordinal, devices=np.int32(2))
            for ordinal in (1, 0)
        ]
        assert [call.wait() for call in [begin() for _, begin in devices]] == [None, None]
        assert [output.read() for output, _ in devices] == [[0], [3]]

        _, begin = prepare(gradbus.jax.all_reduce, gpu.array([1] * (rank + 1), "plain"), rank + 1)
        assert "disagree on the element count" in begin().wait()
        group.rejoin()

    run_job(2, body)
