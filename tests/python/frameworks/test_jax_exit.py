"""A JAX rank runs its queued collectives before it leaves, and drops none of their failures."""

import subprocess
import sys

import numpy as np
import pytest

import gradbus

RANK = """
import sys, gradbus, gradbus.jax, jax, jax.numpy as jnp
group = gradbus.connect().join(sys.argv[1], 0, 2)
slow = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, a: jnp.tanh(a @ a), x)[0, :2])
reduce = jax.jit(lambda x: gradbus.jax.all_reduce(x, group=group))
queue = lambda: reduce(slow(jnp.ones((768, 768))))
"""


@pytest.mark.parametrize(
    ("ending", "elements", "code"),
    [
        ("queue()", 2, 0),
        ("with group: queue()", 2, 0),
        ("queue()", 3, 70),
        ("with group: queue()", 3, 1),
        ("try: queue().block_until_ready()\nexcept RuntimeError: pass", 3, 0),
    ],
)
def test_the_last_collective_runs_and_its_failure_is_reported_once(daemon, ending, elements, code):
    ticket = gradbus.connect().ticket()
    command = [sys.executable, "-c", RANK + ending, ticket]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    data = np.ones(elements, "f")
    fence = gradbus.connect().join(ticket, 1, 2).all_reduce(data)
    if elements == 2:
        fence.wait()
        assert data.tolist() == [2, 2]
    else:
        with pytest.raises(gradbus.MismatchError):
            fence.wait()
    errors = process.communicate()[1]
    assert process.returncode == code, errors
    assert ("disagree" in errors) == (elements == 3)  # JAX logs whatever a callback raises.
