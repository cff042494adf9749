"""Spaces out the batches that no caller waits for, so that their number does not grow with a session's workers.

Whenever a busy caller lets go of the interpreter, every link sends what it has. With 16 workers, that made ten times as
many batches as with two, and each costs as much as a hundred small ops.
"""

import contextlib
import queue
import time

_INTERVAL_SECONDS = 0.008
# These may leave at once after a wait or a pause, when the workers are most likely idle.
_FREE_BATCHES, _FREE_BATCHES_PER_LINK = 8, 2


class Pace:
    """A token bucket. It takes no lock, since a lost update only makes one batch early or late."""

    def __init__(self, links: int) -> None:
        self._credit = (_FREE_BATCHES + _FREE_BATCHES_PER_LINK * links) * _INTERVAL_SECONDS
        self._booked_until = 0.0
        self._senders: set[queue.SimpleQueue[None]] = set()

    def wait_for_turn(self) -> None:
        box: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._senders.add(box)  # First, so that `hurry` either finds it or has cleared the bookings.
        now = time.monotonic()
        turn = self._booked_until = max(self._booked_until, now) + _INTERVAL_SECONDS
        if (delay := turn - self._credit - now) > 0:
            with contextlib.suppress(queue.Empty):
                box.get(timeout=delay)
        self._senders.discard(box)

    def hurry(self) -> None:
        """A caller is about to wait for one worker, which may need what is queued for any other."""
        self._booked_until = 0.0
        if self._senders:
            for box in self._senders.copy():
                box.put(None)
