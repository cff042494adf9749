"""Waits of a limited time, for one consumer. Use these in place of `SimpleQueue.get(timeout=...)`.

In CPython 3.11 that method works out again how much time is left: after it has taken the queue's free lock, and after
a signal. If the time is up by then, the result is negative, which means for ever.
"""

import queue
import threading
import time
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


def get_within(box: "queue.SimpleQueue[T]", seconds: float | None) -> T:
    """Raises `queue.Empty` if nothing comes in time. It is for background threads, which run no signal handlers."""
    try:
        return box.get_nowait()  # If that finds nothing, it leaves the lock taken.
    except queue.Empty:
        pass
    return box.get(timeout=seconds)


class Inbox(Generic[T]):
    """A queue that the main thread may wait on. Like a `SimpleQueue`, it has no lock that Ctrl-C could leave held."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._silence = threading.Lock()  # Released to wake the consumer.

    def qsize(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._silence.locked():
            try:  # noqa: SIM105 (`suppress` would double the cost of a put.)
                self._silence.release()
            except RuntimeError:  # Another producer was quicker.
                pass

    def get_within(self, seconds: float) -> T:
        """Raises `queue.Empty` if nothing comes in time."""
        if not self._items:
            end = time.monotonic() + seconds
            while self._silence.acquire(timeout=max(end - time.monotonic(), 0)) and not self._items:
                pass
            if not self._items:
                raise queue.Empty
        return self._items.popleft()
