"""The order of work at exit: sessions finish their last ops before clusters stop their workers."""

from collections.abc import Callable

# A cluster whose exit handler would run before the sessions' handler calls these first.
BEFORE_WORKERS_STOP: list[Callable[[], None]] = []
