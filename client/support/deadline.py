"""The end of a wait."""

import math
import numbers
import queue
import time
from typing import TypeVar

from teletensor.common.errors import DeadlineExceededError, InvalidArgumentError

T = TypeVar("T")


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise InvalidArgumentError(f"A timeout is None, or zero or more seconds, not {timeout!r}.")
        self._timeout = timeout
        # gRPC and locks both overflow on longer ones, which mean "never" anyway.
        self._end = math.inf if timeout is None or timeout > 10**8 else time.monotonic() + timeout

    def remaining(self) -> float | None:
        return None if self._end == math.inf else max(self._end - time.monotonic(), 0.0)

    def take(self, box: "queue.SimpleQueue[T]", waiting_for: object) -> T:
        """Callers wait on queues, which take no lock that Ctrl-C could leave held."""
        try:
            return box.get(timeout=self.remaining())
        except queue.Empty:
            raise self.exceeded(waiting_for) from None

    def exceeded(self, waiting_for: object) -> DeadlineExceededError:
        return DeadlineExceededError(f"Timed out after {self._timeout} s, waiting for {waiting_for}.")


NEVER = Deadline(None)
