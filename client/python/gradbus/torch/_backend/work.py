"""c10d's handle on an operation."""

import contextlib
import functools
import sys
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from gradbus import _C
from gradbus._errors import GradbusError, UnsupportedError
from gradbus._fence import Fence
from gradbus._group import Group
from gradbus._threads import unreported
from gradbus.torch._backend.completer import Completer
from gradbus.torch._backend.future_errors import restore_error, wait_for_future, wait_for_pytorch
from gradbus.torch._backend.profiling import Event
from gradbus.torch._backend.unsupported import refuse_inherited
from gradbus.torch._patches.futures import watch_futures

Future = torch.futures.Future[Any]
_init_base = dist.Work.__init__


class WaitTimeoutError(TimeoutError, RuntimeError):
    """A wait has timed out, and the operation goes on. Gloo raises a RuntimeError for that."""


@refuse_inherited(dist.Work)
class Work(dist.Work):
    """An operation on host tensors. `outputs` is a tensor, or lists of them."""

    source = _C.ANY_SOURCE  # The sender, if it is a receive that names one.
    _event: Event | None = None
    _future: Future | None = None

    def __init__(self, group: Group, number: int, outputs: Any, completer: Completer) -> None:
        _init_base(self)
        self._group = group
        self._number = number
        self._outputs = outputs
        self._completer = completer

    @functools.cached_property
    def fence(self) -> Fence:
        return Fence(self._group, self._group._handle, self._number, self.source)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None  # c10d spells "no limit" as zero.
        if not self._group._handle.wait(self._number, seconds):
            raise WaitTimeoutError(f"the operation is still running after {seconds} s")
        if self._event is not None:
            self._event.end()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def exception(self) -> GradbusError | None:
        try:
            self.fence.done()
        except GradbusError as error:
            return error
        return None

    def is_completed(self) -> bool:
        return self.fence._is_finished()

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return tree_leaves(self._outputs)

    def source_rank(self) -> int:
        return self.fence.source()

    _source_rank = source_rank

    def get_future(self) -> Future:
        if self._future is None:
            fence, outputs = self.fence, tree_leaves(self._outputs)
            # PyTorch's own C++ always reads its futures, but a program may not.
            caller = sys._getframe().f_back
            asked_by_python = caller is not None and "get_future" in caller.f_code.co_names
            wait = wait_for_future if asked_by_python else wait_for_pytorch
            if asked_by_python:
                watch_futures(restore_error)

            def finish(_: Future) -> list[torch.Tensor]:
                wait(fence)
                return outputs

            # Only an exception raised in a callback reaches C++ callers, such as DDP, as an error.
            trigger: Future = torch.futures.Future()
            self._future = trigger.then(finish)
            if _C.is_message(self._number):
                self._completer.add_after(fence, lambda: trigger.set_result(None))
            else:
                self._completer.add(lambda: trigger.set_result(None))
        return self._future

    def record(self, event: Event, asynchronous: bool) -> None:
        """Ends the event with the operation, or else with the wait for it, as Gloo does."""
        self._event, fence = event, self.fence

        def end_in_time() -> None:
            with unreported, contextlib.suppress(GradbusError):
                fence.wait()
            event.end()

        if asynchronous:
            self._completer.add(end_in_time)


@refuse_inherited(dist.Work)
class AllOf(dist.Work):
    """One `Work` for several operations, such as those under c10d's coalescing manager."""

    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            work.wait(timeout or timedelta())
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def exception(self) -> Any:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def get_future(self) -> Future:
        futures: list[Any] = [work.get_future() for work in self._works]
        return torch.futures.collect_all(futures).then(
            lambda _: [tensor for future in futures for tensor in future.wait()]
        )


class _Finished(AllOf):
    """Stands for a blocking call that has already returned, of which c10d asks only for a wait."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def result(self) -> NoReturn:
        raise UnsupportedError("a blocking call keeps no result; read its tensor, or set asyncOp")

    get_future = result


FINISHED = _Finished([])
