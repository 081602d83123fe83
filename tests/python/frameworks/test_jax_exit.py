"""A JAX rank runs its queued collectives before it leaves, and drops none of their failures."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import gradbus
from harness import eventually, run

RANK = """
import sys, threading, gradbus, gradbus.jax, jax, jax.numpy as jnp
group = gradbus.connect().join(sys.argv[1], 0, 2)
slow = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, a: jnp.tanh(a @ a), x)[0, :2])
reduce = jax.jit(lambda x: gradbus.jax.all_reduce(x, group=group))
queue = lambda: reduce(slow(jnp.ones((768, 768))))
def from_another_thread():
    compiled = reduce.lower(jnp.ones(2)).compile()
    threading.Thread(target=lambda: compiled(slow(jnp.ones((768, 768))))).start()
"""


def start(ending):
    """Starts rank 0, and returns it and the group of rank 1."""
    ticket = gradbus.connect().ticket()
    command = [sys.executable, "-c", RANK + ending, ticket]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    return process, gradbus.connect().join(ticket, 1, 2)


@pytest.mark.parametrize(
    ("ending", "elements", "code"),
    [
        ("queue()", 2, 0),
        ("with group: queue()", 2, 0),
        ("queue(); del group", 2, 0),
        ("from_another_thread()", 2, 0),
        ("queue()", 3, 70),
        ("with group: queue()", 3, 1),
        ("try: queue().block_until_ready()\nexcept RuntimeError: pass", 3, 0),
    ],
)
def test_the_last_collective_runs_and_its_failure_is_reported_once(daemon, ending, elements, code):
    process, group = start(ending)
    data = np.ones(elements, "f")
    fence = group.all_reduce(data)
    if elements == 2:
        fence.wait()
        assert data.tolist() == [2, 2]
    else:
        with pytest.raises(gradbus.MismatchError):
            fence.wait()
    errors = process.communicate()[1]
    assert process.returncode == code, errors
    assert ("disagree" in errors) == (code != 0)


@pytest.mark.parametrize(
    "call", ["reduce(jnp.ones(2))", "gradbus.jax.all_reduce(1.0, group=group)"]
)
def test_ctrl_c_ends_a_rank_that_waits_in_a_collective(daemon, call):
    handler = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    process, group = start(f"{handler}\n{call}.block_until_ready()")
    eventually(lambda: "all-reduce" in run("gradbus", "why").stdout)
    process.send_signal(signal.SIGINT)
    errors = process.communicate()[1]
    assert process.returncode == -signal.SIGINT, errors
    with pytest.raises((gradbus.AbortedError, gradbus.RankLostError)):
        group.barrier().wait()


def test_a_rank_may_leave_while_a_handler_waits(daemon):
    process, group = start("""
result = jax.jit(lambda x: reduce(slow(x)))(jnp.ones((256, 256)))
input()
group.leave(wait=False)
try: result.block_until_ready()
except RuntimeError as error: print(error)
""")
    eventually(lambda: "all-reduce" in run("gradbus", "why").stdout)
    output, errors = process.communicate("\n")
    assert (process.returncode, "has left the group" in output) == (0, True), errors
    with pytest.raises(gradbus.RankLostError, match="left the group"):
        group.barrier().wait()


def test_after_a_shrink_only_programs_that_depend_on_the_size_are_refused(daemon):
    process, group = start("""
gather = jax.jit(lambda x: gradbus.jax.all_gather(x, group=group))
for function in (reduce, gather):
    try: function(jnp.ones(2)).block_until_ready()
    except RuntimeError: pass
group.rejoin(shrink=True)
print(reduce(jnp.ones(2)))
try: gather(jnp.ones(2)).block_until_ready()
except RuntimeError as error: print(error)
jax.clear_caches()
print(gather(jnp.ones(2)))
""")
    group.leave()
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    reduced, refusal, gathered = output.splitlines()
    assert reduced == gathered == "[1. 1.]"
    assert "compiled for 2 ranks, but its group has shrunk to 1" in refusal
