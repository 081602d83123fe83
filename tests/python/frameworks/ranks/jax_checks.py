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


def state_of(rank):
    return {"tree": tree_of(rank), "flag": jnp.array(rank == 2), "key": jax.random.key(rank)}


state = gradbus.jax.broadcast(state_of(rank), root=2)
assert state.pop("key") == jax.random.key(2)
same(state, {"tree": tree_of(2), "flag": jnp.array(True)})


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

# They also keep it across groups, and next to the group's own operations, however late their
# operands are on one rank.
slowly = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: y @ x, x)[0, 0])
other = gradbus.connect().join(name="other")


@jax.jit
def unrelated(first, second):
    return (
        gradbus.jax.all_reduce(slowly(first)),
        gradbus.jax.all_reduce(10 * slowly(second), group=other),
        gradbus.jax.all_reduce(100 * slowly(second)),
    )


queued = unrelated(jnp.eye(300 if rank == 0 else 2), jnp.eye(300 if rank == 1 else 2))
plain = np.ones(1, np.float32)
group.all_reduce(plain).wait()
assert (*map(float, queued), *plain) == (3, 30, 300, 3)

with pytest.raises(gradbus.InvalidArgumentError, match="root is 3; it must be a rank"):
    gradbus.jax.broadcast(1.0, root=3)
with pytest.raises(gradbus.InvalidArgumentError, match="op is 'mean'"):
    gradbus.jax.all_reduce(1.0, op="mean")
with pytest.raises(gradbus.InvalidArgumentError, match=r"rows of \(9,\) have the shape \(3,\)"):
    gradbus.jax.all_gather(jnp.ones(2), like=jnp.ones(9))
with pytest.raises(gradbus.InvalidArgumentError, match=r"\['loss'\].* is a scalar"):
    gradbus.jax.reduce_scatter({"loss": 1.0})
with pytest.raises(gradbus.InvalidArgumentError, match="like is"):
    gradbus.jax.all_gather([jnp.ones(1)], like={})
with pytest.raises(jax.errors.JaxRuntimeError, match="disagree on the element count"):
    jax.jit(gradbus.jax.all_reduce)(jnp.ones(rank + 1)).block_until_ready()
group.rejoin()

# Outside jit a failure has its own class, and spares other groups.
with pytest.raises(gradbus.MismatchError):
    gradbus.jax.all_reduce(jnp.ones(rank + 1))
same(gradbus.jax.all_reduce(1.0, group=other), jnp.float32(3))
group.rejoin()


# A group whose collective JAX has skipped after a failure stays unusable until it rejoins too.
@jax.jit
def both(x, matrix):
    return gradbus.jax.all_reduce(gradbus.jax.all_reduce(x * slowly(matrix)), group=other)


queued = both(jnp.ones(rank + 1), jnp.eye(300))
with pytest.raises(jax.errors.JaxRuntimeError, match="disagree"):
    queued.block_until_ready()
group.rejoin()
with pytest.raises(jax.errors.JaxRuntimeError, match="disagree"):
    gradbus.jax.all_reduce(1.0, group=other)
other.rejoin()
same(both(1.0, jnp.eye(2)), jnp.float32(9))

# A program may outlive its group.
other.leave()
with pytest.raises(jax.errors.JaxRuntimeError, match="has left the group"):
    both(1.0, jnp.eye(2)).block_until_ready()
group.rejoin()

# JAX runs ahead of Python. What it still has queued must not meet a later generation's collectives.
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
