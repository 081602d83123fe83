"""Collectives on pytrees of JAX arrays, inside `jit` and outside.

    gradients = gradbus.jax.all_reduce(gradients, op="average")

They run in program order, and work under `grad`, `vmap`, `scan` and `shard_map`. `group` is a
`gradbus.Group`; by default `gradbus.world()`. Leaves of one type travel in one operation.
"""

import jax

if jax.__version_info__ < (0, 10):
    raise ImportError(f"gradbus.jax needs JAX 0.10 or later, but this is {jax.__version__}")

from gradbus.jax._api import all_gather, all_reduce, broadcast, reduce_scatter

__all__ = ["all_gather", "all_reduce", "broadcast", "reduce_scatter"]
