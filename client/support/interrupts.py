"""Keeps signal handlers out of the few steps that must happen together or not at all.

CPython runs a handler on the main thread, and only when a Python function starts, a loop repeats or a call into C
returns. A run of plain assignments that ends in one C call is therefore atomic, which is all that the hot paths need.
Longer steps use `uninterrupted`.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, at 30 times the cost.
import contextlib
import itertools
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNALS = list(_signal.valid_signals())


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers Ctrl-C and every other Python signal handler until the block ends. Nothing in it may wait for long."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))
    handlers = {number: _signal.getsignal(number) for number in numbers}
    deferred: dict[int, FrameType | None] = {}
    is_deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            deferred[number] = frame
        else:  # Another signal's handler raised before this one was restored.
            _signal.signal(number, handlers[number])
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, defer)
        yield
    finally:
        is_deferring = False
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        if deferred:
            with contextlib.ExitStack() as calls:  # Each runs even if an earlier one raises.
                for number, frame in deferred.items():
                    calls.callback(handlers[number], number, frame)
