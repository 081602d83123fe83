"""Fits a linear model whose weights are sharded. Run: gradbus run -n 4 python train_jax.py"""

import jax
import jax.numpy as jnp

import gradbus.jax

FEATURES = 10
TRUTH = jnp.arange(FEATURES, dtype=jnp.float32)


def loss_of(weights: jax.Array, inputs: jax.Array) -> jax.Array:
    return jnp.mean((inputs @ weights - inputs @ TRUTH) ** 2)


@jax.jit
def step(own_weights: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    weights = gradbus.jax.all_gather(own_weights, like=TRUTH)
    loss, gradient = jax.value_and_grad(loss_of)(weights, jax.random.normal(key, (16, FEATURES)))
    return own_weights - 0.1 * gradbus.jax.reduce_scatter(gradient, op="average"), loss


group = gradbus.world()
own_weights = jnp.zeros(FEATURES)[group.chunk(FEATURES)]
for key in jax.random.split(jax.random.key(group.rank), 100):
    own_weights, loss = step(own_weights, key)
loss = gradbus.jax.all_reduce(loss, op="average")
if group.rank == 0:
    print(f"final loss {loss:.4f}")
