"""The threads that wait for operations on behalf of their futures."""

import queue
import select
import threading
from collections.abc import Callable

from gradbus._fence import Fence
from gradbus._threads import reset_after_fork, start_thread

_Task = Callable[[], object]


class Completer:
    """Runs tasks in the order they were added, on a thread that starts with the first."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # A signal handler may call stop().
        self._thread: threading.Thread | None = None
        self._message_threads: list[threading.Thread] = []
        self._stopped = False
        reset_after_fork(self, Completer._forget_threads)

    def add(self, task: _Task) -> None:
        with self._lock:
            # A callback that waits for a further operation would wait for its own thread.
            if not self._stopped and threading.current_thread() is not self._thread:
                if self._thread is None:
                    self._thread = start_thread(self._run)
                self._tasks.put(task)
                return
        task()

    def add_after(self, message: Fence, task: _Task) -> None:
        """Runs a task once a message has ended, on a thread of its own: they end in any order."""
        with self._lock:
            if not self._stopped and not message._is_finished():
                # Unlike a wait, the descriptor does not start the message's deadline.
                ended = select.poll()
                ended.register(message, select.POLLIN)
                self._message_threads = [each for each in self._message_threads if each.is_alive()]
                self._message_threads.append(start_thread(lambda: (ended.poll(), task())))
                return
        task()

    def awaits_messages(self) -> bool:
        return any(thread.is_alive() for thread in self._message_threads)

    def drain(self) -> None:
        """Waits for the tasks so far, which may submit further operations."""
        if self._thread is not None:
            reached = threading.Event()
            self.add(reached.set)
            reached.wait()

    def stop(self) -> None:
        """Stops the threads. The group must have been left, so that no task blocks."""
        with self._lock:
            self._stopped = True
            self._tasks.put(None)
        for thread in (self._thread, *self._message_threads):
            if thread is not None and thread is not threading.current_thread():
                thread.join()

    def _forget_threads(self) -> None:
        self._lock, self._thread, self._message_threads = threading.RLock(), None, []
        self._stopped = True

    def _run(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            del task  # It holds the operation's tensors.
