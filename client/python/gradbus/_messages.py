"""Messages between two ranks of a group, matched by their tag and then in order.

Each sender, receiver and tag has a lane: a group of those two ranks, joined on first use. A message
is a barrier and then a scatter. The barrier lets a receiver find out who is sending.
"""

import collections
import contextlib
import ctypes
import functools
import math
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from gradbus._channel import Part, Request
from gradbus._client import Client
from gradbus._errors import (
    AbortedError,
    DeadlineExceededError,
    GradbusError,
    InvalidArgumentError,
    RankLostError,
    UnsupportedError,
)
from gradbus._fence import Fence
from gradbus._group import Group
from gradbus._native import SCATTER, lib, to_milliseconds
from gradbus._views import View

# Some programs number their messages by tag, so the lanes of other tags carry only one.
_LASTING_TAGS = range(8)
# How soon a wait notices that the whole group has failed.
_LOOK_MS = 50
_LOOK_SECONDS = _LOOK_MS / 1000


class _Route(NamedTuple):
    ends: tuple[int, int]  # The sender and the receiver.
    tag: int
    side: int  # Which of the ends this is. A rank may send to itself.

    @property
    def peer(self) -> int:
        return self.ends[1 - self.side]


class _Lane:
    def __init__(self, route: _Route, group: Group, rejoins: int) -> None:
        self.route = route
        self.group = group
        self.rejoins = rejoins  # Those that its rank had begun when it was opened.
        self.knock: Fence | None = None  # The next message's barrier, if it has been submitted.

    def submit(self, data: View, request: Request) -> tuple[int, int]:
        """Returns the fences of the barrier and of the scatter."""
        channel, code, count = self.group._channel, data.dtype.code, data.count
        if not self.route.side:
            part = Part(data, None, count, count, 1)
        elif data.readonly:
            raise self.group._parts.read_only_output()
        else:
            part = Part(None, data, count, count, 1)
        knock = self.knock._number if self.knock else channel.knock(request.timeout_ms)
        try:
            fence = channel.submit(request, code, code, (part,))
        except BaseException:
            # The barrier is left for the next message.
            self.knock = self.knock or Fence(self.group, channel, knock)
            raise
        self.knock = None
        return knock, fence

    def translate(self, error: GradbusError) -> GradbusError:
        sender, receiver = self.route.ends
        message = (
            f"the message from rank {sender} to rank {receiver}, which are its ranks 0 and 1, "
            f"has failed: {error}"
        )
        return type(error)(message, tuple(self.route.ends[r] for r in error.ranks), error.touched)


class _Message(Fence):
    def __init__(self, post: "Post", lane: _Lane, knock: int, data: int) -> None:
        super().__init__(lane.group, lane.group._channel, data)
        self._post, self._lane, self._knock = post, lane, knock
        self._source = lane.route.ends[0]
        # The daemon has a deadline too, but not for a lane that a receive from any rank has opened.
        self._deadline = time.monotonic() + post.timeout + 2 * _LOOK_SECONDS
        self._outcome: GradbusError | bool = False

    def done(self) -> bool:
        return self._finish(0)

    def wait(self, timeout: float | None = None) -> None:
        if timeout is None:
            while not self._finish(_LOOK_MS):
                pass
            return
        end = time.monotonic() + timeout
        while not self._finish(math.ceil(min(_LOOK_MS, max(0, 1000 * (end - time.monotonic()))))):
            if time.monotonic() >= end:
                raise TimeoutError(f"the message is still on its way after {timeout} s")

    def wait_on(self, stream: object = None) -> None:
        if self.done():
            return
        try:
            super().wait_on(stream)
        except GradbusError:
            # It may have ended meanwhile, and another thread may have left its lane.
            if not self.done():
                raise

    def _finish(self, milliseconds: int) -> bool:
        if self._outcome is False:
            try:
                self._outcome = self._arrived(milliseconds) or self._look_around()
            except GradbusError as error:
                # Another thread may have finished it, and left the lane.
                self._outcome = self._outcome or error
            if self._outcome is not False and self._lane.route.tag not in _LASTING_TAGS:
                self._lane.group.leave(wait=False)
        if isinstance(self._outcome, GradbusError):
            raise self._outcome
        return self._outcome

    def _arrived(self, milliseconds: int) -> bool:
        try:
            return self._channel.wait_briefly(self._number, milliseconds)
        except GradbusError as error:
            raise self._post.explain(self._lane, error) from None

    def _look_around(self) -> bool:
        """Ends the wait for a peer that will not come, of which the lane may know nothing."""
        peer = self._lane.route.peer
        try:
            self._post.check(peer if self._channel.seat()[2] == 0 else None)
            if time.monotonic() > self._deadline and not self._channel.wait_briefly(self._knock, 0):
                raise self._post.overdue([peer])
        except GradbusError as error:
            if self._arrived(0):
                return True
            # If a stream waits for the message, this ends the process, and says why.
            with contextlib.suppress(GradbusError):
                self._lane.group.abort(str(error))
            self._lane.group.leave(wait=False)
            raise
        return False


class _AnyMessage(Fence):
    """Stands for the message that `find` returns on a thread, since its sender is waiting."""

    def __init__(self, find: Callable[[], _Message]) -> None:
        self._found: Future[_Message] = Future()
        threading.Thread(target=self._find, args=(find,), name="gradbus", daemon=True).start()

    def _find(self, find: Callable[[], _Message]) -> None:
        try:
            message = find()
            self._source = message._source
            self._found.set_result(message)
        except Exception as error:
            self._found.set_exception(error)

    def done(self) -> bool:
        return self._found.done() and self._found.result().done()

    def wait(self, timeout: float | None = None) -> None:
        self._found.result(timeout).wait(timeout)


class Post:
    """One rank's lanes. Any thread may call it."""

    def __init__(self, client: Client, ticket: str, group: Group, timeout: float) -> None:
        self._client, self._ticket, self._group = client, ticket, group
        self.timeout = timeout
        self._request = Request(SCATTER, to_milliseconds(timeout))
        self._lock = threading.RLock()
        self._generation = group.generation
        self._rejoins = 0
        self._lanes: dict[_Route, _Lane] = {}
        self._opened: collections.Counter[_Route] = collections.Counter()
        self._passing: collections.deque[_Message] = collections.deque()  # On lanes of their own.

    def send(self, data: View, receiver: int, tag: int, stream: int | None) -> Fence:
        return self._submit(_Route((self._group.rank, receiver), tag, 0), data, stream)

    def receive(self, data: View, sender: int | None, tag: int, stream: int | None) -> Fence:
        if sender is not None:
            return self._submit(_Route((sender, self._group.rank), tag, 1), data, stream)
        if data.on_gpu:
            # By the time the sender is known, the stream may be waiting for that sender.
            raise UnsupportedError("a receive into GPU memory needs its source; pass src")
        return _AnyMessage(functools.partial(self._receive_any, data, tag, self._rejoins))

    def abandon(self) -> None:
        """Fails every unfinished message, before the group is re-formed."""
        with self._lock:
            self._rejoins += 1
            self.close()

    def close(self) -> None:
        with self._lock:
            for lane in (*self._lanes.values(), *(message._lane for message in self._passing)):
                lane.group.leave(wait=False)
            self._lanes.clear()
            self._opened.clear()
            self._passing.clear()

    def check(self, needed: int | None) -> tuple[int, ...]:
        """Raises if the whole group has failed, or `needed` has left. Returns others who have."""
        closing = ctypes.c_int()
        try:
            self._group._channel.call(lib.gradbus_group_check, closing)
        except GradbusError as error:
            if not closing or needed in error.ranks:
                raise
            return error.ranks
        return ()

    def explain(self, lane: _Lane, error: GradbusError) -> GradbusError:
        if lane.rejoins != self._rejoins:
            return self._abandoned()
        if isinstance(error, (RankLostError, AbortedError)):
            # A peer also ends its lanes when the whole group fails, and is then not the culprit.
            try:
                self.check(None)
            except GradbusError as cause:
                return cause
        return lane.translate(error)

    def overdue(self, peers: list[int]) -> GradbusError:
        return DeadlineExceededError(
            f"rank {self._group.rank} of group {self._group.name!r}: rank "
            f"{' or '.join(map(str, peers))} did not match its message within {self.timeout} s; "
            "look for a stuck process or another tag, or raise the timeout",
            tuple(peers[:16]),
        )

    def _abandoned(self) -> GradbusError:
        rank = self._group.rank
        return AbortedError(
            f"rank {rank} of group {self._group.name!r} began to rejoin before this message had "
            "arrived; send and receive it again",
            (rank,),
        )

    def _lane(self, route: _Route, timeout: float) -> _Lane:
        group = self._group
        if self._generation != group.generation:
            self.close()
            self._generation = group.generation
        if (lane := self._lanes.get(route)) is not None:
            return lane
        if not 0 <= route.peer < group.world_size:
            raise InvalidArgumentError(
                f"the peer is {route.peer}, but the group has ranks 0 to {group.world_size - 1}"
            )
        number = f"{group.generation}.{self._opened[route]}"
        name = f"{group.name}: {route.ends[0]} to {route.ends[1]}, tag {route.tag}, lane {number}"
        channel, _ = self._client._begin_join(self._ticket, route.side, 2, name, timeout=timeout)
        self._opened[route] += 1
        channel.owner = group._channel
        lane = self._lanes[route] = _Lane(route, Group(channel, name), self._rejoins)
        return lane

    def _submit(self, route: _Route, data: View, stream: int | None) -> _Message:
        request = self._request._replace(stream=stream) if stream else self._request
        with self._lock:
            lane = self._lane(route, self.timeout)
            try:
                message = _Message(self, lane, *lane.submit(data, request))
            except GradbusError as error:
                raise self.explain(lane, error) from None
            if route.tag not in _LASTING_TAGS:
                del self._lanes[route]
                self._keep_until_done(message)
            return message

    def _keep_until_done(self, message: _Message) -> None:
        """The caller need not, and a lane that is collected is left."""
        for _ in range(min(len(self._passing), 2)):
            earlier = self._passing.popleft()
            if not earlier._is_over():
                self._passing.append(earlier)
        self._passing.append(message)

    def _receive_any(self, data: View, tag: int, rejoins: int) -> _Message:
        rank, deadline = self._group.rank, time.monotonic() + self.timeout
        senders = [sender for sender in range(self._group.world_size) if sender != rank]
        while senders and time.monotonic() < deadline:
            knocks = select.poll()
            with self._lock:
                if rejoins != self._rejoins:
                    raise self._abandoned()
                for sender in list(senders):
                    lane = self._lane(_Route((sender, rank), tag, 1), math.inf)
                    try:
                        lane.knock = lane.knock or lane.group.barrier(timeout=math.inf)
                        if lane.knock.done():
                            return self._submit(lane.route, data, None)
                        knocks.register(lane.knock, select.POLLIN)
                    except GradbusError as error:
                        senders.remove(sender)
                        if not senders:
                            raise self.explain(lane, error) from None
            left = self.check(senders[0] if len(senders) == 1 else None)
            senders = [sender for sender in senders if sender not in left]
            knocks.poll(_LOOK_MS)
        raise self.overdue(senders or [rank])
