"""Keeps collectives in program order, and waits for those that JAX has queued.

JAX orders the equations of an ordered effect by a token, which each thread passes from one program
to the next. A program that fails leaves failed tokens, and JAX skips the programs that take those.
Every collective has two such effects:

- `ORDER` is common to all groups. Handlers block, so ranks must agree on the order across groups.
- The other is its group's. A group whose collective was skipped thus stays unusable until it
  rejoins, and never pairs a later collective with the one that the other ranks are waiting in.

JAX has no public interface for ordered effects.
"""

import contextlib
from typing import Any

from jax._src import effects
from jax._src.dispatch import runtime_tokens
from jax.extend.core import Effect

from gradbus._threads import unreported

# The attributes of `runtime_tokens` in each thread that may have run a collective, by their id().
_threads: dict[int, dict[str, Any]] = {}


class CollectiveEffect(Effect):
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name

    def __hash__(self) -> int:
        """Also notes the thread. Looking up its token is the only sign that it runs a program."""
        state = vars(runtime_tokens)
        _threads[id(state)] = state
        return id(self)

    def wait_in_this_thread(self) -> None:
        """Waits for what this thread has queued, and raises its failure."""
        if token := runtime_tokens.current_tokens.get(self):
            token.block_until_ready()

    def wait(self) -> None:
        """Waits for what any thread has queued, and raises no failure."""
        for state in list(_threads.values()):
            _has_failed(state["current_tokens"].get(self))

    def is_idle(self) -> bool:
        tokens = (state["current_tokens"].get(self) for state in list(_threads.values()))
        with unreported, contextlib.suppress(RuntimeError):
            return all(token is None or token._buf.is_ready() for token in tokens)
        return True

    def reset(self) -> None:
        """Waits like `wait`, and clears a failure, which `jax.effects_barrier()` does not."""
        for state in list(_threads.values()):
            if not _has_failed(state["current_tokens"].pop(self, None)):
                continue
            # The failure has spread to the program's other tokens. Only other groups keep it.
            for tokens in (state["current_tokens"], state["output_runtime_tokens"]):
                for key, token in list(tokens.items()):
                    if (key is ORDER or not isinstance(key, CollectiveEffect)) and _has_failed(
                        token
                    ):
                        tokens.pop(key, None)


def _has_failed(token: Any) -> bool:
    with unreported, contextlib.suppress(RuntimeError):
        if token is not None:
            token.block_until_ready()
        return False
    return True


for _allowed in (
    effects.ordered_effects,
    effects.shardable_ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(CollectiveEffect)

ORDER = CollectiveEffect("gradbus")
