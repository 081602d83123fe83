"""Starts the package's background threads."""

import threading
from collections.abc import Callable


def start_thread(target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Runs `target` on a new thread, which never keeps the process from exiting."""
    thread = threading.Thread(target=target, args=arguments, name="gradbus", daemon=True)
    thread.start()
    return thread
