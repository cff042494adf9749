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
Intercept: TypeAlias = Callable[[int, Callable[[], object]], object]

_SIGNALS = list(_signal.valid_signals())


class _Depth(threading.local):
    value = 0


_depth = _Depth()


class _StandIn:
    """Takes the place of every Python signal handler, and passes each signal to `intercept`.

    The caller sets `is_active` to False before it calls `restore`, since another handler may raise at that call.
    """

    __slots__ = ("_handlers", "_intercept", "is_active")

    def __init__(self, intercept: Intercept) -> None:
        self._intercept = intercept
        self._handlers: dict[int, Handler] = {}
        self.is_active = True

    def install(self) -> None:
        if threading.get_ident() == threading.main_thread().ident:
            for number in itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
                self._handlers[number] = _signal.getsignal(number)
                _signal.signal(number, self)

    def restore(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        handler = self._handlers[number]
        if self.is_active:
            self._intercept(number, functools.partial(handler, number, frame))
        else:  # Another signal's handler raised before this one was restored.
            _signal.signal(number, handler)
            handler(number, frame)


class _Uninterrupted:
    """Not a generator, which would cost as much again. Every read on the direct connection pays for one of these."""

    __slots__ = ("_deferred", "_stand_in")

    def __enter__(self) -> None:
        self._deferred: dict[int, Callable[[], object]] = {}
        self._stand_in = _StandIn(self._deferred.__setitem__)
        try:
            self._stand_in.install()
        except BaseException:
            self._stand_in.is_active = False
            self._release()
            raise
        _depth.value += 1

    def __exit__(self, *_: object) -> None:
        _depth.value -= 1
        self._release()

    def _release(self) -> None:
        try:
            self._stand_in.is_active = False
            self._stand_in.restore()
        finally:
            if self._deferred:
                _run_all(self._deferred)


def _run_all(handlers: dict[int, Callable[[], object]]) -> None:
    """Each runs even if an earlier one raises. An `ExitStack` would tie the exception and its frames into a cycle."""
    try:
        handlers.popitem()[1]()
    finally:
        if handlers:
            _run_all(handlers)


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """Defers Ctrl-C and every other Python signal handler until the block ends. Nothing in it may wait for long."""
    return _Uninterrupted()


def is_uninterrupted() -> bool:
    return _depth.value > 0


@contextlib.contextmanager
def intercepting(intercept: Intercept) -> Iterator[None]:
    """Within the block, a signal calls `intercept` with its number and a function that runs its Python handler."""
    stand_in = _StandIn(intercept)
    try:
        stand_in.install()
        yield
    finally:
        stand_in.is_active = False
        stand_in.restore()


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
