"""A staging area: a bounded first-in, first-out queue that any number of sessions share.

A request that must wait gets a future, and holds no thread. After every change, waiters are served in order until none
can proceed. So between calls, no connected client waits to get while the area has an element.

A get that had to wait may be served long after its client was suspended. Its reservation lapses unless the client
confirms it, and the client uses the element only once the confirmation has succeeded. A get that is served at once has
just shown that its client runs, and is spared that round trip.
"""

import bisect
import itertools
import math
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from teletensor.common import errors
from teletensor.common.dtypes import DType
from teletensor.common.ops.attrs import show
from teletensor.common.ops.registry import Array
from teletensor.common.ops.state import Outcome

T = TypeVar("T")

# A waiting put holds its tensors. Blocking callers are few, but asynchronous puts can pile up, so a put is refused once
# both limits are reached.
MAX_WAITING_PUTS = 64
MAX_WAITING_BYTES = 256 << 20
# Three seconds of `Worker.tick`. Counting ticks, a worker that was itself suspended lets nothing lapse on waking.
RESERVATION_TICKS = 12


class _Element(NamedTuple):
    number: int
    values: tuple[Array, ...]
    nbytes: int


class _Request(NamedTuple):
    is_ready: Callable[[], bool]
    fulfil: Callable[[], list[Array]]
    nbytes: int = 0
    taker: "Presence | None" = None

    @property
    def is_paused(self) -> bool:
        return self.taker is not None and not self.taker.is_present


_Waiters: TypeAlias = OrderedDict[Future[list[Array]], _Request]


class Wait(Future[list[Array]]):
    """A future with a description of what it waits for, which `teletensor status` shows."""

    def __init__(self, awaited: str) -> None:
        super().__init__()
        self.awaited = awaited


@dataclass(slots=True, eq=False)
class _Reservation:
    element: _Element | None  # None once it has lapsed.
    taker: "Presence | None"
    ticks_left: float
    is_confirmed: bool

    @property
    def may_come_back(self) -> bool:
        """A connected client that sits on a confirmed element is suspended, and will use the element on waking."""
        return self.ticks_left > 0 or (self.taker is not None and not self.taker.is_present)


class Receipt:
    """Stands for a reserved element. When it is dropped, the element goes back to the area unless `is_kept` is set."""

    nbytes = 0

    def __init__(self, area: "StagingArea", reservation: _Reservation) -> None:
        self._area = area
        self._reservation = reservation
        self.is_kept = False

    def confirm(self) -> bool:
        """Keeps the reservation from lapsing. Returns False if it is too late."""
        return self._area.confirm(self._reservation)

    def __del__(self) -> None:
        self._area.end_reservation(self._reservation, self.is_kept)


class Presence:
    """Whether a session's client is connected. A disconnected one may be dead, so its gets pause until it is back."""

    def __init__(self) -> None:
        self.is_present = True
        self._areas: weakref.WeakSet[StagingArea] = weakref.WeakSet()
        self._lock = threading.Lock()

    def note_area(self, area: "StagingArea") -> None:
        if area not in self._areas:
            with self._lock:
                self._areas.add(area)

    def set(self, is_present: bool) -> None:
        with self._lock:
            self.is_present = is_present
            areas = list(self._areas)
        for area in areas:
            area.serve()

    def age_reservations(self) -> None:
        with self._lock:
            areas = [area for area in self._areas if area.reserved_count]
        for area in areas:
            area.age_reservations(self)


class StagingArea:
    def __init__(self, name: str) -> None:
        self.name = name
        self.capacity = 0
        self.memory_limit = 0
        self.nbytes = 0
        self.is_closed = False
        # Reentrant, since a receipt may be dropped, and a cancelled future's callback run, in the middle of a change.
        self._lock = threading.RLock()
        self._is_changing = False
        self._elements: deque[_Element] = deque()
        self._numbers = itertools.count()
        self._reservations: set[_Reservation] = set()
        self._ended_reservations: deque[tuple[_Reservation, bool]] = deque()  # With whether the element was kept.
        self._putters: _Waiters = OrderedDict()
        self._getters: _Waiters = OrderedDict()
        self._peekers: _Waiters = OrderedDict()
        self._waiting_bytes = 0

    def limit(self, capacity: int, memory_limit: int) -> None:
        """The first caller with a nonzero limit sets it, so a consumer without limits may open the area first."""
        if capacity in (0, self.capacity) and memory_limit in (0, self.memory_limit):
            return
        with self._lock:
            for label, current, wanted in (
                ("capacity", self.capacity, capacity),
                ("memory_limit", self.memory_limit, memory_limit),
            ):
                if current and wanted and current != wanted:
                    raise errors.InvalidArgumentError(
                        f"{self.name} has {label} {current}, not {wanted}. Give the same, or 0 to accept the area's"
                    )
            self.capacity, self.memory_limit = self.capacity or capacity, self.memory_limit or memory_limit
            self.serve()

    def put(self, values: Sequence[Array]) -> Outcome:
        nbytes = sum(value.nbytes for value in values)

        def can_never_fit() -> bool:
            return 0 < self.memory_limit < nbytes

        def is_ready() -> bool:
            is_full = 0 < self.capacity <= len(self._elements) or 0 < self.memory_limit < self.nbytes + nbytes
            return not is_full or self.is_closed or can_never_fit()

        def fulfil() -> list[Array]:
            if self.is_closed:
                raise errors.FailedPreconditionError(f"{self.name} is closed. To use its name again, delete it")
            if can_never_fit():
                raise errors.ResourceExhaustedError(
                    f"the element has {nbytes:,} bytes, but the memory_limit of {self.name} is {self.memory_limit:,}"
                )
            self._elements.append(_Element(next(self._numbers), tuple(values), nbytes))
            self.nbytes += nbytes
            return []

        if can_never_fit():
            return fulfil()  # Raises at once, even if other puts are waiting.
        return self._change(lambda: self._request(self._putters, _Request(is_ready, fulfil, nbytes)))

    def take(self, dtypes: Sequence[DType], reserve: bool, taker: Presence | None = None) -> Outcome:
        def receipts(element: _Element, _: bool) -> list[Array]:
            return [self._reserve(_Reservation(element, taker, math.inf, True))] if reserve else []

        return self._take(dtypes, taker, receipts)

    def reserve(self, dtypes: Sequence[DType], taker: Presence) -> Outcome:
        def receipts(element: _Element, has_waited: bool) -> list[Array]:
            reservation = _Reservation(element, taker, RESERVATION_TICKS, is_confirmed=not has_waited)
            return [self._reserve(reservation), np.bool_(reservation.is_confirmed)]

        return self._take(dtypes, taker, receipts)

    def confirm(self, reservation: _Reservation) -> bool:
        with self._lock:
            if reservation.element is not None:
                reservation.is_confirmed, reservation.ticks_left = True, max(reservation.ticks_left, RESERVATION_TICKS)
            return reservation.is_confirmed

    def end_reservation(self, reservation: _Reservation, is_kept: bool) -> None:
        self._ended_reservations.append((reservation, is_kept))
        self.serve()

    def age_reservations(self, taker: Presence) -> None:
        def age() -> None:
            for reservation in [it for it in self._reservations if it.taker is taker]:
                reservation.ticks_left -= 1
                if reservation.ticks_left <= 0 and not reservation.is_confirmed:
                    self._release(reservation, is_kept=False)

        self._change(age)

    @property
    def reserved_count(self) -> int:
        return len(self._reservations)

    def peek(self, index: int, dtypes: Sequence[DType]) -> Outcome:
        request = _Request(lambda: self._can_answer(index), lambda: self._values_at(index, dtypes))
        return self._change(lambda: self._request(self._peekers, request))

    def size(self) -> int:
        with self._lock:
            return len(self._elements)

    def held(self) -> list[Array]:
        """The arrays in the area, and a None for each element, whose bookkeeping takes memory too."""
        return [value for element in self._elements.copy() for value in (None, *element.values)]

    def held_count(self) -> int:
        return len(self._elements)

    def clear(self) -> None:
        def drop_all() -> None:
            self._elements.clear()
            self.nbytes = 0

        self._change(drop_all)

    def close(self) -> None:
        self._change(lambda: setattr(self, "is_closed", True))

    def serve(self) -> None:
        self._change(lambda: None)

    def _take(
        self, dtypes: Sequence[DType], taker: Presence | None, receipts: Callable[[_Element, bool], list[Array]]
    ) -> Outcome:
        """`receipts` gives the outputs that come before the values, from the element and whether the get has waited."""
        has_waited = False

        def fulfil() -> list[Array]:
            values = self._values_at(0, dtypes)
            element = self._elements.popleft()
            self.nbytes -= element.nbytes
            return receipts(element, has_waited) + values

        def ask() -> Outcome:
            nonlocal has_waited
            outcome = self._request(self._getters, _Request(lambda: self._can_answer(0), fulfil, taker=taker))
            has_waited = True
            return outcome

        if taker is not None:
            taker.note_area(self)
        return self._change(ask)

    def _reserve(self, reservation: _Reservation) -> Receipt:
        self._reservations.add(reservation)
        return Receipt(self, reservation)

    def _release(self, reservation: _Reservation, is_kept: bool) -> None:
        self._reservations.discard(reservation)
        element, reservation.element = reservation.element, None
        if element is not None and not is_kept:
            bisect.insort(self._elements, element, key=lambda other: other.number)
            self.nbytes += element.nbytes

    def _can_answer(self, index: int) -> bool:
        """A closed area is not exhausted while a reserved element may still come back."""
        if index < len(self._elements):
            return True
        return self.is_closed and not any(reservation.may_come_back for reservation in self._reservations)

    def _values_at(self, index: int, dtypes: Sequence[DType]) -> list[Array]:
        if index >= len(self._elements):
            raise errors.OutOfRangeError(f"{self.name} is closed, and has {len(self._elements)} elements left")
        values = self._elements[index].values
        if (found := tuple(value.dtype for value in values)) != tuple(dtypes):
            raise errors.InvalidTypeError(
                f"the element in {self.name} is {show(found)}, not {show(tuple(dtypes))}. It stays in the area"
            )
        return list(values)

    def _request(self, waiters: _Waiters, request: _Request) -> Outcome:
        if (not waiters or waiters is self._peekers) and not request.is_paused and request.is_ready():
            return request.fulfil()
        if waiters is self._putters and len(waiters) >= MAX_WAITING_PUTS and self._waiting_bytes >= MAX_WAITING_BYTES:
            raise errors.ResourceExhaustedError(
                f"{len(waiters):,} puts with {self._waiting_bytes >> 20:,} MiB already wait for room in {self.name}. "
                "Let the consumer catch up, or use StagingArea.put, which waits"
            )
        future = Wait(f"{'room in' if waiters is self._putters else 'an element from'} {self.name}")
        waiters[future] = request
        self._waiting_bytes += request.nbytes
        future.add_done_callback(lambda done: done.cancelled() and self._change(lambda: self._remove(waiters, done)))
        return future

    def _remove(self, waiters: _Waiters, future: Future[list[Array]]) -> None:
        if request := waiters.pop(future, None):
            self._waiting_bytes -= request.nbytes

    def _change(self, change: Callable[[], T]) -> T:
        with self._lock:
            if self._is_changing:
                return change()
            self._is_changing = True
            try:
                return change()
            finally:
                while self._ended_reservations or (
                    (self._peekers or self._getters or self._putters) and self._serve_one()
                ):
                    self._restore_unkept()
                self._is_changing = False

    def _restore_unkept(self) -> None:
        while self._ended_reservations:
            self._release(*self._ended_reservations.popleft())

    def _serve_one(self) -> bool:
        """Peekers go first, or a waiting getter would take an element before they saw it."""
        for waiters in (self._peekers, self._getters, self._putters):
            in_line = (waiter for waiter in waiters.items() if not waiter[1].is_paused)
            for future, request in itertools.islice(in_line, None if waiters is self._peekers else 1):
                if request.is_ready():
                    self._remove(waiters, future)
                    if future.set_running_or_notify_cancel():
                        try:
                            future.set_result(request.fulfil())
                        except errors.Error as error:
                            future.set_exception(error.with_traceback(None))
                    return True
        return False
