"""Delivers a real signal at each point of the client's code in turn, or at random moments."""

import contextlib
import dis
import gc
import itertools
import signal
import sys

TRANSPORT = (
    "client/transport/",
    "support/progress.py",
    "support/deadline.py",
    "common/queues.py",
    "support/waits.py",
    "common/dialing.py",
)


class Interrupt(KeyboardInterrupt):
    """As Ctrl-C, but one that escapes is told apart from the user's."""


def interrupt():
    raise Interrupt


@contextlib.contextmanager
def without_collections():
    """A garbage collection runs Hypothesis's callback and earlier tests' finalizers, which swallow an interrupt."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def signal_at(point, handler, files=TRANSPORT):
    """Runs `handler` as a signal handler at the `point`-th function start or return from C, as CPython would.

    Yields a list, which stays empty if the block has fewer points.
    """
    count, delivered = itertools.count(), []

    def profile(frame, event, _):
        is_point = event in ("call", "c_return") and any(name in frame.f_code.co_filename for name in files)
        # A generator that is being closed shows as a call too, but CPython checks for signals only at RESUME.
        is_point &= event != "call" or dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RESUME"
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


def at_every_point(action, handler, files=TRANSPORT, points=None):
    """Repeats `action` with the signal at each point in turn, and yields where that was and whether it raised."""
    for point in points or itertools.count():
        has_raised = False
        try:
            with without_collections(), signal_at(point, handler, files) as delivered:
                action()
        except Interrupt:
            has_raised = True
        if not delivered:
            assert point >= 5, "the action hardly reaches these files"
            return
        yield delivered[0], has_raised


@contextlib.contextmanager
def alarm_after(seconds, handler):
    """Runs `handler` from a real timer. It displaces pytest-timeout's, so mark the test to use a thread for that."""
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0)
        finally:
            signal.signal(signal.SIGALRM, previous)
