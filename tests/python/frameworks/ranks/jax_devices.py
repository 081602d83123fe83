"""One of two ranks that check gradbus.jax in programs for several local devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gradbus.jax
from gradbus.jax import all_gather, all_reduce, broadcast, reduce_scatter

jax.config.update("jax_num_cpu_devices", 4)
group = gradbus.world()
rank = group.rank
mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
values = np.arange(64, dtype=np.float32).reshape(2, 8, 4)
total = values.sum(0)


def same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def placed(array, spec, mesh=mesh):
    return jax.device_put(array, NamedSharding(mesh, spec))


def all_kinds(x):
    gradient = jax.grad(lambda y: (all_reduce(y) * y).sum())(x)
    return all_reduce(x), reduce_scatter(x), all_gather(x), broadcast(x, root=1), gradient


# A sharded array counts as a whole, however each rank has laid it out.
expected = total, total[group.chunk(8)], values.reshape(16, 4), values[1], 2 * total
same(jax.jit(all_kinds)(placed(values[rank], P("a", "b"))), expected)
same(jax.jit(all_kinds)(placed(values[0], P("b")) if rank == 0 else values[1]), expected)
loop = jax.jit(lambda x: jax.lax.scan(lambda y, _: (all_reduce(y), y.sum()), x, length=3))
same(loop(placed(values[rank], P("a")))[0], 4 * total)
explicit = jax.make_mesh((4,), ("d",), (AxisType.Explicit,))
with jax.set_mesh(explicit):
    results = jax.jit(all_kinds)(placed(values[rank], P("d"), explicit))
    same(results, expected)
    assert results[0].sharding.is_equivalent_to(NamedSharding(explicit, P("d")), 2)

# Eager calls work too, also on leaves of different devices, and a copy keeps every bit.
assert np.signbit(broadcast(placed(np.full(4, -0.0, jnp.bfloat16), P("a")))).all()
same(all_reduce([jax.device_put(1.0, device) for device in jax.devices()]), [2.0] * 4)


# Under shard_map each device's block meets the same block of the other rank.
def blocks(x):
    gradient = jax.grad(lambda y: (all_reduce(y) * y).sum())(x)
    return *all_reduce((x, jax.lax.psum(x, "a"))), gradient


def mapped(function, in_specs, out_specs, **options):
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)
    )


spec = P("a", "b")
for check_vma in (True, False):
    step = mapped(blocks, spec, (spec, P(None, "b"), spec), check_vma=check_vma)
    for _ in range(10):
        same(step(placed(values[rank], spec)), (total, total[:4] + total[4:], 2 * total))
with pytest.raises(gradbus.UnsupportedError, match="map them all"):
    mapped(all_reduce, P("a"), P("a"), axis_names={"a"})(total)
same(jax.pmap(all_gather)(values[rank].reshape(4, 2, 4)), np.hstack(values.reshape(2, 4, 2, 4)))

# A failure ends the program on every device.
step = jax.jit(lambda x: all_reduce(x).sum())
with pytest.raises(jax.errors.JaxRuntimeError, match="disagree on the element count"):
    step(placed(np.ones(4 + 4 * rank), P("a"))).block_until_ready()
group.rejoin()
same(step(placed(np.ones(4), P("a"))), 8)
print("checked")
