"""The time at which a wait gives up."""

import math
import numbers
import queue
import time
from typing import TypeVar

from teletensor.common.errors import DeadlineExceededError, InvalidArgumentError
from teletensor.common.queues import Inbox

T = TypeVar("T")

# The kernel may deliver a signal to another thread. Its Python handler then runs only once the main thread wakes.
_WAKE_SECONDS = 0.25


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise InvalidArgumentError(f"A timeout is None, or zero or more seconds, not {timeout!r}.")
        self._timeout = timeout
        # gRPC and locks both overflow on longer timeouts, which mean "never" anyway.
        self._end = None if timeout is None or timeout > 10**8 else time.monotonic() + timeout

    def remaining(self) -> float | None:
        return None if self._end is None else max(self._end - time.monotonic(), 0.0)

    def capped(self, seconds: float) -> float:
        """The time that remains, or `seconds` if that is less."""
        return seconds if self._end is None else min(max(self._end - time.monotonic(), 0.0), seconds)

    def take(self, box: Inbox[T], waiting_for: object) -> T:
        while True:
            left = math.inf if self._end is None else self._end - time.monotonic()
            try:
                return box.get_within(_WAKE_SECONDS if left > _WAKE_SECONDS else max(left, 0))
            except queue.Empty:
                if left <= _WAKE_SECONDS:
                    raise self.exceeded(waiting_for) from None

    def exceeded(self, waiting_for: object) -> DeadlineExceededError:
        return DeadlineExceededError(f"Timed out after {self._timeout} s, waiting for {waiting_for}.")


NEVER = Deadline(None)
