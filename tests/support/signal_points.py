"""Delivers a real signal at a chosen point in the transport's code, so that a test can go through all of them."""

import contextlib
import itertools
import signal
import sys

_FILES = ("client/transport/", "support/progress.py", "support/deadline.py", "support/waits.py", "common/dialing.py")


class Interrupt(KeyboardInterrupt):
    """As Ctrl-C, but one that escapes is told apart from the user's."""


def interrupt():
    raise Interrupt


@contextlib.contextmanager
def signal_at(point, handler):
    """Runs `handler` as a signal handler at the `point`-th function start or return from C, as CPython would.

    Yields a list, which stays empty if the block has fewer points.
    """
    count, delivered = itertools.count(), []

    def profile(frame, event, _):
        is_point = event in ("call", "c_return") and any(name in frame.f_code.co_filename for name in _FILES)
        if is_point and next(count) == point:
            delivered.append(f"{frame.f_code.co_qualname}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        sys.setprofile(profile)
        yield delivered
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, previous)


def at_every_point(action, handler):
    """Repeats `action` with the signal at each point in turn, and yields where that was and whether it raised."""
    for point in itertools.count():
        has_raised = False
        try:
            with signal_at(point, handler) as delivered:
                action()
        except Interrupt:
            has_raised = True
        if not delivered:
            assert point >= 5, "the action hardly reaches the transport"
            return
        yield delivered[0], has_raised
