"""Makes calls on other threads, because an exception from a signal handler can leave gRPC's locks held for good."""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from teletensor.client.support.deadline import Deadline
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.transport.stream import Stream
from teletensor.common.dialing import Errand, Line

T = TypeVar("T")


def run_errand(stream: Stream, line: Line, work: Callable[[Errand], T], deadline: Deadline) -> T:
    """The wait ends with the work, the deadline, Ctrl-C or the stream, and cancels the errand."""
    return run_aside(line, work, lambda outcomes: stream.take(outcomes, deadline))


def run_aside(line: Line, work: Callable[[Errand], T], take: Callable[["queue.SimpleQueue[Any]"], Any]) -> T:
    """`take` waits for the outcome. However that ends, the errand is cancelled."""
    errand = Errand(line)
    outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcomes.put(work(errand))
        except Exception as error:
            outcomes.put(error.with_traceback(None))

    def supervise() -> None:
        threading.Thread(target=run, name="teletensor-errand", daemon=True).start()
        ended.get()
        errand.cancel()

    try:
        with uninterrupted():
            threading.Thread(target=supervise, name="teletensor-errand", daemon=True).start()
        outcome: T | Exception = take(outcomes)
    finally:
        ended.put(None)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
