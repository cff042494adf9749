"""What this thread or task is in the middle of: tracing a function, or differentiating one."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from teletensor.common.errors import FailedPreconditionError

# The `Trace` that takes ops down in place of their being issued.
TRACE: ContextVar[Any] = ContextVar("teletensor_trace", default=None)

# Inside `grad`, a variable's resource tensor has a stand-in, by its handle, so that each thread tracks it on its own.
STAND_INS: ContextVar[dict[Any, Any] | None] = ContextVar("teletensor_stand_ins", default=None)


class Untraceable(BaseException):
    """Abandons a trace, in favour of calling the function as it is. The function's own handlers must not catch it."""


@contextlib.contextmanager
def tracing(trace: Any) -> Iterator[None]:
    """None steps out of the trace."""
    outer = TRACE.get()
    try:
        TRACE.set(trace)
        yield
    finally:
        TRACE.set(outer)


def refuse_in_trace(what: str, remedy: str) -> None:
    if TRACE.get() is not None:
        raise FailedPreconditionError(f"A tt.function runs its Python code only once, so it cannot {what}. {remedy}.")
