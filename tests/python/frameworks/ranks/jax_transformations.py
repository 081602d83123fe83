"""One of three ranks that check gradbus.jax under JAX's transformations, against one process.

That process computes all ranks' functions at once, as a batch whose first axis is the rank.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradbus.jax
from gradbus.jax import all_gather, all_reduce, broadcast, reduce_scatter

group = gradbus.world()
rank, RANKS = group.rank, 3
random = np.random.default_rng(0)
values, directions = random.standard_normal((2, RANKS, 4, 2), np.float32)
values[1, 0] = values[2, 0] = 9  # Two ranks hold a maximum.
own = group.chunk(4)  # Two rows, two rows and none.
weights = np.arange(1.0, RANKS + 1, dtype=np.float32)


def close(actual, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), actual, expected
    )


def on_ranks(x):
    chunk = jnp.sin(reduce_scatter(x, op="average", scale=2))
    total, _ = all_reduce((x * x, jnp.ones(2)), scale=0.5)
    largest = all_reduce(x, op="max", scale=3) + all_reduce(np.int32(1))
    return all_gather(chunk, like=x) * total + broadcast(x, root=1) * jnp.cos(largest)


def alone(xs):
    gathered, total = jnp.sin(2 * xs.mean(0)), 0.5 * (xs * xs).sum(0)
    return gathered * total + xs[1] * jnp.cos(3 * xs.max(0) + RANKS)


def loss(function):
    return lambda x: (function(x) ** 2).sum()


def own_loss(x):
    return weights[rank] * loss(on_ranks)(x)


def total_loss(xs):
    return weights.sum() * loss(alone)(xs)


def derivatives(forward, objective, x, direction):
    gradient = jax.grad(objective)
    return {
        "forward": jax.jvp(forward, (x,), (direction,)),
        "backward": gradient(x),
        "second": jax.jvp(gradient, (x,), (direction,))[1],
        "rematerialized": jax.grad(jax.checkpoint(objective))(x),
    }


expected = jax.jit(functools.partial(derivatives, alone, total_loss))(values, directions)
expected = {name: each if name == "forward" else each[rank] for name, each in expected.items()}
step = jax.jit(functools.partial(derivatives, on_ranks, own_loss))
close(step(values[rank], directions[rank]), expected)
close(jax.grad(lambda x: all_reduce(x).sum() * weights[rank])(values[rank]), weights.sum())

# A rank that does not use a result still takes part in its backward pass.
unused = jax.jit(jax.grad(lambda x: [all_reduce(x), 0.0, 0.0][rank]))
close(unused(1.0), 1.0)

with pytest.raises(gradbus.UnsupportedError, match="'product' has no derivative"):
    jax.make_jaxpr(jax.grad(functools.partial(all_reduce, op="product")))(1.0)

# A batch is one collective, on whichever axis it lies.
batch = np.stack([values, directions], axis=1)
mapped = jax.jit(jax.vmap(lambda x: (on_ranks(x), jax.grad(own_loss)(x))))(batch[rank])
outputs, gradients = jax.jit(jax.vmap(lambda xs: (alone(xs), jax.grad(total_loss)(xs)), 1))(batch)
close(mapped, (outputs, gradients[:, rank]))
close(
    jax.vmap(lambda x: reduce_scatter((x, values[rank])), 1, (1, None))(values[rank]),
    (values.sum(0)[own],) * 2,
)


def in_loops(average, x):
    def body(carry, factor):
        turn = jax.lax.cond(factor > 0, average, lambda y: average(y * y), carry)
        return jnp.tanh(turn + factor * x), None

    return jax.lax.scan(body, x, jnp.array([1.0, -1.0, 2.0]))[0].sum()


def mean(xs):
    return jnp.broadcast_to(xs.mean(0), xs.shape)


average = functools.partial(all_reduce, op="average")
close(
    jax.jit(jax.grad(functools.partial(in_loops, average)))(values[rank]),
    jax.jit(jax.grad(functools.partial(in_loops, mean)))(values)[rank],
)
close(jax.lax.while_loop(lambda x: all_reduce(x) < 30, lambda x: x + rank, 0), 10 * rank)
print("checked")
