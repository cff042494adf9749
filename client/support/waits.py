"""Where the client's threads wait for workers, noted while a profile is open."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from teletensor.client.support import callsite
from teletensor.common.specs import TensorSpec

MAX_WAITS = 250_000
_NOT_NOTED = contextlib.nullcontext()


class Wait(NamedTuple):
    """Times are in nanoseconds. `key` and `spec` are those of the tensor that it is about, if any."""

    kind: str
    source: int
    thread: threading.Thread
    start: int
    end: int
    key: int
    spec: TensorSpec | None


class WaitLog:
    """`totals` has the count and nanoseconds by kind and source, of those that were dropped too."""

    def __init__(self) -> None:
        self.waits: list[Wait] = []
        self.totals: dict[tuple[str, int], tuple[int, int]] = {}
        self._lock = threading.RLock()

    def add(self, kind: str, source: int, start: int, key: int = 0, spec: TensorSpec | None = None) -> None:
        """Notes a wait that ends now."""
        end = time.monotonic_ns()
        with self._lock:
            count, nanoseconds = self.totals.get((kind, source), (0, 0))
            self.totals[kind, source] = count + 1, nanoseconds + end - start
            if len(self.waits) < MAX_WAITS:
                self.waits.append(Wait(kind, source, threading.current_thread(), start, end, key, spec))


def waiting(
    log: WaitLog | None, kind: str, key: int = 0, spec: TensorSpec | None = None
) -> contextlib.AbstractContextManager[None]:
    return _NOT_NOTED if log is None else _noting(log, kind, callsite.caller(), key, spec)


@contextlib.contextmanager
def _noting(log: WaitLog, kind: str, source: int, key: int, spec: TensorSpec | None) -> Iterator[None]:
    start = time.monotonic_ns()
    try:
        yield
    finally:
        log.add(kind, source, start, key, spec)
