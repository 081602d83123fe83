"""One of three ranks that check gradbus.jax."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradbus.jax

group = gradbus.world()
rank = group.rank


def same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def tree_of(factor):
    rows = jnp.arange(8.0).reshape(4, 2) * factor
    return {"rows": rows, "more": [rows.astype(jnp.bfloat16), jnp.arange(6) * factor], "none": None}


def round_trip(tree):
    chunks = gradbus.jax.reduce_scatter(tree)
    return chunks, gradbus.jax.all_gather(chunks, like=tree), gradbus.jax.all_reduce(tree, op="max")


for function in (round_trip, jax.jit(round_trip)):
    chunks, gathered, largest = function(tree_of(rank + 1))
    same(chunks, jax.tree.map(lambda leaf: leaf[group.chunk(len(leaf))], tree_of(6)))
    same(gathered, tree_of(6))
    same(largest, tree_of(3))

same(gradbus.jax.all_gather(jnp.array([rank])), jnp.arange(3))
same(gradbus.jax.all_reduce(1.0 + 2**-10, scale=2, reduce_dtype=jnp.bfloat16), jnp.float32(6))


# Collectives keep their order in a loop, without data between them, and next to eager ones.
@jax.jit
def loop(value):
    def body(carry, _):
        gradbus.jax.all_reduce(jnp.ones(5))
        return gradbus.jax.all_reduce(carry), gradbus.jax.all_reduce(np.int32(1))

    return jax.lax.scan(body, value, length=4)


for _ in range(20):
    compiled = loop(1.0)
    same(gradbus.jax.all_reduce(jnp.ones(2)), jnp.full(2, 3, jnp.float32))
    same(compiled, (jnp.float32(81), jnp.full(4, 3, jnp.int32)))

with pytest.raises(gradbus.InvalidArgumentError, match=r"\['loss'\].* is a scalar"):
    gradbus.jax.reduce_scatter({"loss": 1.0})
with pytest.raises(gradbus.InvalidArgumentError, match="like is"):
    gradbus.jax.all_gather([jnp.ones(1)], like={})
with pytest.raises(jax.errors.JaxRuntimeError, match="disagree on the element count"):
    jax.jit(gradbus.jax.all_reduce)(jnp.ones(rank + 1)).block_until_ready()
group.rejoin()

# JAX runs ahead of Python. What it still has queued must not meet a later generation's collectives.
slowly = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: y @ x, x)[0, 0])
total = jax.jit(gradbus.jax.all_reduce)
for rejoin in (gradbus.rejoin, group.rejoin):
    same(total(slowly(jnp.eye(500))), jnp.float32(3))
    group.barrier().wait()
    if rank == 0:
        with contextlib.suppress(RuntimeError):  # JAX may run it at once after all.
            total(slowly(jnp.eye(500)))
    rejoin()
    same(total(jnp.float32(5)), jnp.float32(15))
    same(gradbus.jax.all_reduce(7.0), jnp.float32(21))
print("checked")
