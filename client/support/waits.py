"""Where the client's threads wait for workers, recorded while a profile is open."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from teletensor.client.support import callsite
from teletensor.common.specs import TensorSpec

MAX_WAITS = 250_000
_NOT_RECORDED = contextlib.nullcontext()


class Wait(NamedTuple):
    """Times are in nanoseconds. `key` and `spec` are those of the awaited tensor, if there is one."""

    kind: str
    source: int
    thread: threading.Thread
    start: int
    end: int
    key: int
    spec: TensorSpec | None


class WaitLog:
    """The first `MAX_WAITS` waits, and in `totals` the count and nanoseconds of all waits by kind and source."""

    def __init__(self) -> None:
        self.waits: list[Wait] = []
        self.totals: dict[tuple[str, int], list[int]] = {}

    def add(self, kind: str, source: int, start: int, key: int = 0, spec: TensorSpec | None = None) -> None:
        """Records a wait that ends now."""
        end = time.monotonic_ns()
        total = self.totals.setdefault((kind, source), [0, 0])
        total[:] = total[0] + 1, total[1] + end - start  # It makes no call, so it needs no lock.
        if len(self.waits) < MAX_WAITS:
            self.waits.append(Wait(kind, source, threading.current_thread(), start, end, key, spec))


def waiting(
    log: WaitLog | None, kind: str, key: int = 0, spec: TensorSpec | None = None
) -> contextlib.AbstractContextManager[None]:
    return _NOT_RECORDED if log is None else _recording(log, kind, callsite.caller(), key, spec)


@contextlib.contextmanager
def _recording(log: WaitLog, kind: str, source: int, key: int, spec: TensorSpec | None) -> Iterator[None]:
    start = time.monotonic_ns()
    try:
        yield
    finally:
        log.add(kind, source, start, key, spec)
