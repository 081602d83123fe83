"""An operation's event in torch.profiler."""

import threading
from typing import Any

import torch
from torch._C._autograd import _record_function_with_args_enter
from torch.utils._pytree import tree_leaves


class Event:
    """Lasts from its creation until any thread first calls `end`."""

    def __init__(self, name: str, inputs: object) -> None:
        record = _record_function_with_args_enter(f"gradbus:{name}", *tree_leaves(inputs))
        self._lock = threading.RLock()
        # The future's callback carries this thread's profiler over to the one that ends the event.
        self._ended: torch.futures.Future[Any] = torch.futures.Future()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._ended)

    def end(self) -> None:
        with self._lock:
            if not self._ended.done():
                self._ended.set_result(None)
