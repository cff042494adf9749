"""Keeps signal handlers out of the few steps that must happen together or not at all.

CPython runs a handler on the main thread, and only when a Python function starts, a loop repeats or a call into C
returns. A run of plain assignments that ends in one C call is therefore atomic, which is all that the hot paths need.
Longer steps use `uninterrupted`.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each result in an enum, at 30 times the cost.
import contextlib
import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Handler: TypeAlias = Callable[[int, FrameType | None], object]

_SIGNALS = list(_signal.valid_signals())


class _Depth(threading.local):
    value = 0


_depth = _Depth()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defers Ctrl-C and every other Python signal handler until the block ends. Nothing in it may wait for long."""
    deferred: dict[int, Callable[[], object]] = {}
    try:
        with intercepting(deferred.__setitem__):
            _depth.value += 1
            try:
                yield
            finally:
                _depth.value -= 1
    finally:
        if deferred:
            with contextlib.ExitStack() as handlers:  # Each runs even if an earlier one raises.
                for handler in deferred.values():
                    handlers.callback(handler)


def is_uninterrupted() -> bool:
    return _depth.value > 0


@contextlib.contextmanager
def intercepting(intercept: Callable[[int, Callable[[], object]], object]) -> Iterator[None]:
    """Within the block, a signal calls `intercept` with its number and a function that runs its Python handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))
    handlers: dict[int, Handler] = {number: _signal.getsignal(number) for number in numbers}
    is_active = True

    def stand_in(number: int, frame: FrameType | None) -> None:
        if is_active:
            intercept(number, functools.partial(handlers[number], number, frame))
        else:  # Another signal's handler raised before this one was restored.
            _signal.signal(number, handlers[number])
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, stand_in)
        yield
    finally:
        is_active = False
        for number, handler in handlers.items():
            if _signal.getsignal(number) is stand_in:
                _signal.signal(number, handler)


def call_holding(locks: Sequence[threading.RLock], function: Callable[[], T]) -> T:
    """Calls `function` with all the locks held. Taking and releasing them are one C call each, so none can leak.

    It holds none while it waits, since a signal handler takes locks in no fixed order.
    """
    while True:
        held: list[threading.RLock] = []
        releases = map(operator.methodcaller("release"), held)
        try:
            held.extend(itertools.takewhile(operator.methodcaller("acquire", False), locks))
            if len(held) == len(locks):
                return function()
        finally:
            list(releases)
        with locks[len(held)]:
            pass


def popping(variable: ContextVar[Any], link: str) -> Callable[..., None]:
    """An `__exit__` that sets `variable` to the attribute `link` of its value.

    Ctrl-C can arrive as a Python function starts, before any `try`. So this one is built from C functions alone.
    `str.format` is there because it ignores the arguments of `__exit__`, and returns the false value "".
    """
    pops = map(variable.set, map(operator.attrgetter(link), iter(variable.get, None)))
    popper = type("Popper", (), {"pop": property(functools.partial(next, pops))})()
    return functools.partial("{0.pop.var.name:.0}".format, popper)  # type: ignore[return-value]
