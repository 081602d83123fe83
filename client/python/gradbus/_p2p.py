"""Point-to-point messages between two ranks of a group, matched by tag and then in order.

Each sender, receiver and tag has a pair: a group of those two ranks, joined on first use. A message
is a barrier and then a scatter. The barrier lets a receiver find out who is sending.
"""

import collections
import contextlib
import ctypes
import functools
import math
import os
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from typing import NamedTuple

from gradbus._client import Client
from gradbus._errors import (
    AbortedError,
    DeadlineExceededError,
    GradbusError,
    InvalidArgumentError,
    RankLostError,
    UnsupportedError,
)
from gradbus._exit import GRACE_SECONDS
from gradbus._fence import Fence
from gradbus._group import Group
from gradbus._group_handle import Request, poll_for
from gradbus._in_flight import TensorArg
from gradbus._native import SCATTER, lib, to_milliseconds
from gradbus._threads import reset_after_fork, start_thread, unreported
from gradbus._views import View

# Pairs with these tags are kept. Others carry one message, since some programs number by tag.
_REUSED_TAGS = range(8)
# How soon a wait notices that the whole group has failed.
_POLL_MS = 50
_POLL_SECONDS = _POLL_MS / 1000


class _Route(NamedTuple):
    ends: tuple[int, int]  # The sender and the receiver.
    tag: int
    side: int  # Which of the ends this is. A rank may send to itself.

    @property
    def peer(self) -> int:
        return self.ends[1 - self.side]


class _PairGroup:
    def __init__(self, route: _Route, group: Group, rejoins: int) -> None:
        self.route = route
        self.group = group
        self.rejoins = rejoins  # How many rejoins this rank had begun when the pair was opened.
        self.barrier: Fence | None = None  # The next message's barrier, if it has been submitted.

    def submit(self, data: View, request: Request) -> tuple[int, int]:
        """Submits one message, and returns the fences of its barrier and of its scatter."""
        handle, code, count = self.group._handle, data.dtype.code, data.count
        if not self.route.side:
            arg = TensorArg(data, None, count, count, 1)
        elif data.readonly:
            raise self.group._args.read_only_output()
        else:
            arg = TensorArg(None, data, count, count, 1)
        barrier = (
            self.barrier._number if self.barrier else handle.submit_barrier(request.timeout_ms)
        )
        try:
            fence = handle.submit(request, code, code, (arg,))
        except BaseException:
            # The barrier is left for the next message.
            self.barrier = self.barrier or Fence(self.group, handle, barrier)
            raise
        self.barrier = None
        return barrier, fence

    def translate(self, error: GradbusError) -> GradbusError:
        sender, receiver = self.route.ends
        message = (
            f"the message from rank {sender} to rank {receiver}, which are its ranks 0 and 1, "
            f"has failed: {error}"
        )
        return type(error)(message, tuple(self.route.ends[r] for r in error.ranks), error.touched)


class _Message(Fence):
    def __init__(self, p2p: "PointToPoint", pair: _PairGroup, barrier: int, data: int) -> None:
        super().__init__(pair.group, pair.group._handle, data)
        self._p2p, self._pair, self._barrier = p2p, pair, barrier
        self._source = pair.route.ends[0]
        # The daemon has a deadline too, but not for a pair that a receive from any rank has opened.
        self._deadline = time.monotonic() + p2p.timeout + 2 * _POLL_SECONDS
        self._outcome: GradbusError | bool = False
        self.awaited = False  # Whether a stream waits for it.
        self.given_up = False  # Whether the last wait for it has timed out or was interrupted.

    def done(self) -> bool:
        return self._finish(0)

    def wait(self, timeout: float | None = None) -> None:
        try:
            if not poll_for(math.inf if timeout is None else timeout, self._finish, _POLL_MS):
                raise TimeoutError(f"the message is still on its way after {timeout} s")
        finally:
            self.given_up = self._outcome is False and not unreported.depth

    def wait_on(self, stream: object = None) -> None:
        if self.done():
            return
        self.awaited = True
        try:
            super().wait_on(stream)
        except GradbusError:
            # It may have finished meanwhile, and another thread may have left its pair.
            if not self.done():
                raise

    def is_matched(self, timeout: float) -> bool:
        """Waits up to `timeout` for the peer to post its side, and returns whether it has."""

        def matched(milliseconds: int) -> bool:
            if self._finish(milliseconds):
                return True
            with contextlib.suppress(GradbusError):  # wait() explains it.
                return self._handle.wait_briefly(self._barrier, 0)
            return True

        return poll_for(timeout, matched, _POLL_MS)

    def _finish(self, milliseconds: int) -> bool:
        if self._outcome is False:
            try:
                self._outcome = self._arrived(milliseconds) or self._check_peer()
            except GradbusError as error:
                # Another thread may have finished it, and left the pair.
                self._outcome = self._outcome or error
            if self._outcome is not False and self._pair.route.tag not in _REUSED_TAGS:
                self._handle.close()
                if self._outcome is True:
                    self._p2p.last_messages.pop(self._pair, None)
        if isinstance(self._outcome, GradbusError):
            self._handle.note_failure_reported()
            raise self._outcome
        return self._outcome

    def _arrived(self, milliseconds: int) -> bool:
        try:
            return self._handle.wait_briefly(self._number, milliseconds)
        except GradbusError as error:
            raise self._p2p.explain(self._pair, error) from None

    def _check_peer(self) -> bool:
        """Fails the message if its peer will not come, which the pair's own group may not know."""
        peer = self._pair.route.peer
        try:
            self._p2p.check(peer if self._handle.assignment()[2] == 0 else None)
            if time.monotonic() > self._deadline and not self._handle.wait_briefly(
                self._barrier, 0
            ):
                raise self._p2p.timeout_error([peer])
        except GradbusError as error:
            if self._arrived(0):
                return True
            # If a stream waits for the message, this ends the process, and says why.
            with unreported, contextlib.suppress(GradbusError):
                self._pair.group.abort(str(error))
            self._handle.close()
            raise
        return False


class _AnyMessage(Fence):
    """A receive from any rank. `find` runs on a thread, since the sender is waiting meanwhile."""

    def __init__(self, find: Callable[[], _Message], unmatched: set["_AnyMessage"]) -> None:
        """It stays in `unmatched` until it has a sender, or the program has waited for one."""
        self._found: Future[_Message] = Future()
        self._pid = os.getpid()
        self._unmatched = unmatched
        unmatched.add(self)
        start_thread(self._find, find)

    def _find(self, find: Callable[[], _Message]) -> None:
        try:
            with unreported:
                message = find()
            self._source = message._source
            self._unmatched.discard(self)
            self._found.set_result(message)
        except Exception as error:
            self._found.set_exception(error)

    def done(self) -> bool:
        self._check_process()
        return self._found.done() and self._message(None).done()

    def wait(self, timeout: float | None = None) -> None:
        self._check_process()
        self._message(timeout).wait(timeout)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise InvalidArgumentError(
                "this receive belongs to the process that forked this one; wait for it there"
            )

    def _message(self, timeout: float | None) -> _Message:
        try:
            return self._found.result(timeout)
        finally:
            if not unreported.depth:
                self._unmatched.discard(self)


class PointToPoint:
    """Sends and receives one rank's messages, and owns its pairs. Any thread may call it."""

    def __init__(self, client: Client, ticket: str | None, group: Group, timeout: float) -> None:
        self._client, self._ticket, self._group = client, ticket, group
        self.timeout = timeout
        self._request = Request(SCATTER, to_milliseconds(timeout))
        self._lock = threading.RLock()
        self._generation = group.generation
        self._rejoins = 0
        self._pairs: dict[_Route, _PairGroup] = {}
        self._opened: collections.Counter[_Route] = collections.Counter()
        self._single_use: collections.deque[_Message] = collections.deque()  # Unfinished messages.
        # A pair's last message fails if any has. Both of these keep a message that has failed.
        self.last_messages: dict[_PairGroup, _Message] = {}
        self._any_messages: set[_AnyMessage] = set()
        reset_after_fork(self, PointToPoint._renew_lock)

    def send(self, data: View, receiver: int, tag: int, stream: int | None) -> Fence:
        return self._submit(_Route((self._group.rank, receiver), tag, 0), data, stream)

    def receive(self, data: View, sender: int | None, tag: int, stream: int | None) -> Fence:
        if sender is not None:
            return self._submit(_Route((sender, self._group.rank), tag, 1), data, stream)
        if data.on_gpu:
            # By the time the sender is known, the stream may be waiting for that sender.
            raise UnsupportedError("a receive into GPU memory needs its source; pass src")
        find = functools.partial(self._receive_any, data, tag, self._rejoins)
        return _AnyMessage(find, self._any_messages)

    def flush(self, timeout: float | None) -> None:
        """Waits for every message so far, and raises a failure that has not been reported.

        A receive that no send matches fails soon, since its peer may be waiting here as well.
        """
        try:
            with unreported:
                self._flush(time.monotonic(), math.inf if timeout is None else timeout)
        except (GradbusError, TimeoutError, FutureTimeoutError) as error:
            if self._group._handle.failure_reported:
                return
            if isinstance(error, GradbusError):
                raise
            rank = self._group.rank
            raise AbortedError(
                f"rank {rank} leaves group {self._group.name!r} with a send or receive that has "
                "not finished; post its other side, and wait for it first",
                (rank,),
            ) from None

    def abandon(self) -> None:
        """Fails every unfinished message, before the group is re-formed."""
        with self._lock:
            self._rejoins += 1
            self.close()

    def close(self) -> None:
        with self._lock:
            for pair in (*self._pairs.values(), *(message._pair for message in self._single_use)):
                pair.group._handle.close()
            self.last_messages.clear()
            self._any_messages.clear()
            self._pairs.clear()
            self._opened.clear()
            self._single_use.clear()

    def check(self, needed: int | None) -> tuple[int, ...]:
        """Raises if the whole group has failed, or `needed` has left. Returns others who have."""
        closing = ctypes.c_int()
        try:
            with unreported:
                self._group._handle.call(lib.gradbus_group_check, closing)
        except GradbusError as error:
            if not closing or needed in error.ranks:
                self._group._handle.note_failure_reported()
                raise
            return error.ranks
        return ()

    def explain(self, pair: _PairGroup, error: GradbusError) -> GradbusError:
        if pair.rejoins != self._rejoins:
            return self._abandoned()
        if isinstance(error, (RankLostError, AbortedError)):
            # A peer also leaves its pairs when the whole group fails, and is then not at fault.
            try:
                self.check(None)
            except GradbusError as cause:
                return cause
        return pair.translate(error)

    def timeout_error(self, peers: list[int]) -> GradbusError:
        return DeadlineExceededError(
            f"rank {self._group.rank} of group {self._group.name!r}: rank "
            f"{' or '.join(map(str, peers))} did not match its message within {self.timeout} s; "
            "look for a stuck process or another tag, or raise the timeout",
            tuple(peers[:16]),
        )

    def _flush(self, start: float, timeout: float) -> None:
        def left(seconds: float) -> float:
            return max(0, start + seconds - time.monotonic())

        if self._group._handle.failure_reported:
            return
        for receive in list(self._any_messages):
            receive._found.result(left(GRACE_SECONDS))
        for pair, message in self.last_messages.copy().items():
            if message._handle.failure_reported or message.given_up:
                continue
            optional = pair.route.side and not message.awaited
            if optional and not message.is_matched(left(GRACE_SECONDS)):
                raise TimeoutError
            message.wait(left(timeout))

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def _abandoned(self) -> GradbusError:
        rank = self._group.rank
        return AbortedError(
            f"rank {rank} of group {self._group.name!r} began to rejoin before this message had "
            "arrived; send and receive it again",
            (rank,),
        )

    def _pair(self, route: _Route, timeout: float) -> _PairGroup:
        group = self._group
        if self._generation != group.generation:
            self.close()
            self._generation = group.generation
        if (pair := self._pairs.get(route)) is not None:
            return pair
        if not 0 <= route.peer < group.world_size:
            raise InvalidArgumentError(
                f"the peer is {route.peer}, but the group has ranks 0 to {group.world_size - 1}"
            )
        number = f"{group.generation}.{self._opened[route]}"
        name = f"{group.name}: {route.ends[0]} to {route.ends[1]}, tag {route.tag}, pair {number}"
        handle, _ = self._client._begin_join(self._ticket, route.side, 2, name, timeout=timeout)
        self._opened[route] += 1
        handle.owner = group._handle
        pair = self._pairs[route] = _PairGroup(route, Group(handle, name), self._rejoins)
        return pair

    def _submit(self, route: _Route, data: View, stream: int | None) -> _Message:
        request = self._request._replace(stream=stream) if stream else self._request
        with self._lock:
            pair = self._pair(route, self.timeout)
            try:
                message = _Message(self, pair, *pair.submit(data, request))
            except GradbusError as error:
                raise self.explain(pair, error) from None
            self.last_messages[pair] = message
            if route.tag not in _REUSED_TAGS:
                del self._pairs[route]
                self._keep_until_done(message)
            return message

    def _keep_until_done(self, message: _Message) -> None:
        """Holds on to a message that the caller may drop, since a pair that is collected leaves."""
        for _ in range(min(len(self._single_use), 2)):
            earlier = self._single_use.popleft()
            if not earlier._is_finished():
                self._single_use.append(earlier)
        self._single_use.append(message)

    def _receive_any(self, data: View, tag: int, rejoins: int) -> _Message:
        rank, deadline = self._group.rank, time.monotonic() + self.timeout
        senders = [sender for sender in range(self._group.world_size) if sender != rank]
        while senders and time.monotonic() < deadline:
            barriers = select.poll()
            with self._lock:
                if rejoins != self._rejoins:
                    raise self._abandoned()
                for sender in list(senders):
                    pair = self._pair(_Route((sender, rank), tag, 1), math.inf)
                    try:
                        pair.barrier = pair.barrier or pair.group.barrier(timeout=math.inf)
                        if pair.barrier.done():
                            return self._submit(pair.route, data, None)
                        barriers.register(pair.barrier, select.POLLIN)
                    except GradbusError as error:
                        senders.remove(sender)
                        if not senders:
                            raise self.explain(pair, error) from None
            left = self.check(senders[0] if len(senders) == 1 else None)
            senders = [sender for sender in senders if sender not in left]
            barriers.poll(_POLL_MS)
        raise self.timeout_error(senders or [rank])
