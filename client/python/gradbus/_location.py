"""Tells the daemon where in Python this rank is, for `gradbus why`.

A thread samples the stack all the time, since a rank that is stopped could not answer a question.
"""

import gc
import os
import sys
import sysconfig
import threading
import time
import traceback
import weakref
from pathlib import PurePath
from types import FrameType

from gradbus._group_handle import GroupHandle
from gradbus._threads import start_thread

_INTERVAL_SECONDS = 0.25
_CALLERS = 3
_LIBRARIES = ("<frozen ", f"{sysconfig.get_path('stdlib')}/", f"{PurePath(__file__).parent}/")


class _Sampler:
    """Runs for as long as any group is open."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The thread that has joined each group.
        self._threads: weakref.WeakKeyDictionary[GroupHandle, int] = weakref.WeakKeyDictionary()
        self._running = False

    def add(self, handle: GroupHandle) -> None:
        with self._lock:
            self._threads[handle] = threading.get_ident()
            if not self._running:
                start_thread(self._run)
                self._running = True

    def _run(self) -> None:
        time.sleep(_INTERVAL_SECONDS)
        while self._sample():
            time.sleep(_INTERVAL_SECONDS)

    def _sample(self) -> bool:
        with self._lock:
            threads = {handle: ident for handle, ident in self._threads.items() if handle.is_open}
            self._running = bool(threads)
        locations = _locations({*threads.values(), main := threading.main_thread().ident})
        for handle, ident in threads.items():
            handle.set_location(locations.get(ident) or locations.get(main, b""))
        return bool(threads)


_samplers: dict[int, _Sampler] = {}  # By process, so that a forked child gets its own.


def publish_location(handle: GroupHandle) -> None:
    """From now on, tells the group where the calling thread is, or the main one after its end."""
    _samplers.setdefault(os.getpid(), _Sampler()).add(handle)


def _locations(threads: set[int | None]) -> dict[int | None, bytes]:
    # No variable holds the frames, which include this one and would keep their tensors in a cycle.
    return {
        ident: _describe(frame).encode(errors="replace").replace(b"\0", b"?")
        for ident, frame in _current_frames().items()
        if ident in threads
    }


def _current_frames() -> dict[int, FrameType]:
    # Python 3.11 may collect garbage within this call, which deadlocks in its earlier releases.
    pauses = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pauses:
            gc.enable()


def _describe(innermost: FrameType) -> str:
    """Names the innermost call, and the nearest of its callers that are in no library."""
    first, *callers = ((frame.f_code, line) for frame, line in traceback.walk_stack(innermost))
    own = [caller for caller in callers if not _is_library(caller[0].co_filename)]
    return ", from ".join(
        f"{_shorten(code.co_filename)}:{line} in {code.co_name}"
        for code, line in [first, *(own or callers)[:_CALLERS]]
    )


def _is_library(path: str) -> bool:
    return path.startswith(_LIBRARIES) or "-packages/" in path


def _shorten(path: str) -> str:
    return "/".join(PurePath(path).parts[-2:]) if _is_library(path) else PurePath(path).name
