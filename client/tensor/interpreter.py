"""Whether ops are being issued, traced or taped. `Eager.interpret` acts on it.

A trace belongs to one thread or task. A tape follows the data into any thread. Both are in `RECORDERS` while they are
open, so an empty set is all that an op has to see to know that it is plainly eager.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from teletensor.client.dispatch.handles import Device
from teletensor.client.tensor.storage import Input, Region, Storage
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import FailedPreconditionError
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.binding import BoundOp
from teletensor.common.ops.registry import Op
from teletensor.common.specs import Shape

T = TypeVar("T")


class Recorder:
    """A trace or a tape."""

    def note_outside_use(self, storage: Storage, is_new: bool) -> None:
        """An op that is not being traced has used or made this storage."""


class Supply(Protocol):
    """State on the client that each call of a trace advances, and whose value it feeds to `placeholder`, if any."""

    placeholder: Storage | None

    def supply(self) -> HostArray: ...


class Tracer(Recorder):
    """Takes down ops in place of their being issued.

    Attributes:
        arrays: The NumPy arrays whose values it has taken, by id.
        checks: Values that fail if a write would, and that a call waits for before it writes.
        supplies: In the order in which a call asks them.
        generators: The random generators that the function has made. All replays would share them.
    """

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.arrays: dict[int, HostArray] = {}
        self.checks: list[Storage] = []
        self.supplies: list[Supply] = []
        self.generators: list[weakref.ref[Any]] = []

    def placeholder(self, dtype: DType, shape: Shape, device: Device, is_placed: bool) -> Storage:
        """A value that each call feeds. One that is not placed goes to wherever it is used."""
        raise NotImplementedError

    def adopt(self, region: Region) -> Region:
        """What stands for a tensor in the trace."""
        raise NotImplementedError

    def record(
        self,
        op: Op,
        inputs: Sequence[Input],
        attrs: Attrs,
        device: Device | None,
        controls: Sequence[Storage],
        on: Device,
    ) -> tuple[BoundOp, Device, list[Storage]]:
        """Returns the op's outputs, or if it has none, its completion. `on` is any device of the session."""
        raise NotImplementedError

    def note_reshape(self, source: Storage, result: Storage) -> None:
        """A reshape has joined axes, so whether it made a view depends on the strides of `source`."""
        raise NotImplementedError


RECORDERS: set[Recorder] = set()
TRACE: ContextVar[Tracer | None] = ContextVar("teletensor_trace", default=None)


class Untraceable(BaseException):
    """Abandons a trace, in favour of calling the function as it is. The function's own handlers must not catch it."""


def is_tracing() -> bool:
    return TRACE.get() is not None


def with_trace(trace: Tracer | None, function: Callable[[], T]) -> T:
    """Calls `function` in a trace, or for None, outside of the current one."""
    outer = TRACE.get()
    try:
        TRACE.set(trace)
        return function()
    finally:
        TRACE.set(outer)


def adopted(region: Region, is_new: bool = False) -> Region:
    """What the current interpreter works on in place of `region`."""
    if RECORDERS:
        if trace := TRACE.get():
            return trace.adopt(region)
        for recorder in RECORDERS.copy():
            recorder.note_outside_use(region.storage, is_new)
    return region


def noted(array: HostArray) -> HostArray:
    """Tells the function that is being traced, if any, that it depends on the array's values."""
    if trace := TRACE.get():
        trace.arrays[id(array)] = array
    return array


def refuse_in_trace(what: str, remedy: str) -> None:
    if TRACE.get() is not None:
        raise FailedPreconditionError(f"A tt.function runs its Python code only once, so it cannot {what}. {remedy}.")
