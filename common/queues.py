"""Waits on a `SimpleQueue` for a limited time. Use this in place of its own `get(timeout=...)`."""

import queue
from typing import TypeVar

T = TypeVar("T")


def get_within(box: "queue.SimpleQueue[T]", seconds: float | None) -> T:
    """Raises `queue.Empty` if nothing comes in time. The queue must have one consumer at a time.

    In CPython 3.11, `get` first takes the queue's lock if that is free, and then works out how much time is left. For
    a thread that was preempted in between, that is negative, which means for ever. A `get_nowait` that finds nothing
    leaves the lock taken, so that step is skipped.
    """
    try:
        return box.get_nowait()
    except queue.Empty:
        pass
    return box.get(timeout=seconds)
