"""What a client has issued to one worker and not yet had acknowledged, and when it is sent.

Callers only put entries in a `SimpleQueue`. That is one atomic, reentrant step which also wakes the sender. So Ctrl-C
cannot tear a batch, no wake-up can be lost, and a finalizer may add a release from any thread, whatever lock that
thread holds. The transport's sending thread cuts the queue into numbered batches. That thread gets the interpreter
when the caller waits or pauses, so a lone op leaves at once and a busy caller's ops leave together.

A batch costs the worker as much as a hundred small ops, so one that no caller waits for may be held back to grow.

On the direct connection sending never blocks, so a caller that is about to wait cuts and sends its own batch, with
signals deferred. The sending thread then stands by for a while, since waking it at every op would double a read's time.
"""

import contextlib
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from teletensor.common.queues import get_within
from teletensor.protos.worker_pb2 import Item, SessionRequest

BATCH_BYTES = 2 << 20
_ITEM_BYTES = 64
# Fewer entries are quicker to take one by one, and more could make a batch much larger than `BATCH_BYTES`.
_LEAST_DRAINED, _MOST_DRAINED = 16, 512
# With this many batches unacknowledged, the worker is busy, and the next batch lingers.
_BUSY_BATCHES = 2
_LINGER_SECONDS = 0.005
_INTERVAL_SECONDS = 0.008
# This many batches may leave at once after a wait or a pause, when the workers are most likely idle.
_BURST, _BURST_PER_LINK = 8, 2
_FIRST_GATHERING_SECONDS = 0.0005
# For how long after a wait the sending thread stands by, and how often it then looks for entries that no caller sent.
STANDBY_SECONDS, _NAP_SECONDS = 0.004, 0.001


@dataclass(slots=True)
class Barrier:
    """Learns the number of the batch that holds everything issued before the barrier."""

    sequence: int | None = None

    def passed(self, frontier: int) -> bool:
        return self.sequence is not None and self.sequence <= frontier


class SizedItem(NamedTuple):
    """An item with its size, which its maker knows and protobuf would be slow to work out."""

    item: Item
    size: int = 0


# Packed records are bytes, and reads are ints.
_Entry: TypeAlias = bytes | int | SizedItem | Barrier
_Send: TypeAlias = Callable[[SessionRequest], None]


class Pacer:
    """A token bucket that limits the batches of all of a session's links together.

    Whenever a busy caller lets go of the interpreter, every link sends what it has. Unpaced, 16 workers got ten times
    as many batches as two. There is no lock, since a lost update only makes one batch early or late.
    """

    def __init__(self, links: int) -> None:
        self._credit = (_BURST + _BURST_PER_LINK * links) * _INTERVAL_SECONDS
        self._booked_until = 0.0
        self._senders: set[queue.SimpleQueue[None]] = set()
        self.standing_by: set[Outgoing] = set()

    def wait_for_turn(self, at_least: Callable[[], float]) -> None:
        box: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._senders.add(box)  # First, so that `hurry` either finds the box or has cleared the bookings.
        now = time.monotonic()
        turn = self._booked_until = max(self._booked_until, now) + _INTERVAL_SECONDS
        if (delay := max(turn - self._credit - now, at_least())) > 0:
            with contextlib.suppress(queue.Empty):
                get_within(box, delay)
        self._senders.discard(box)

    def hurry(self, awaited: "Outgoing") -> None:
        """A caller is about to wait for one worker, which may need what is queued for any other."""
        self._booked_until = 0.0
        if self._senders:
            for box in self._senders.copy():
                box.put(None)
        for other in self.standing_by.copy():
            if other is not awaited:
                other.end_nap()


class Outgoing:
    """One stream's queue, and its batches until they are settled.

    Attributes:
        issued: The total weight of the work so far. Callers keep `issued - settled_weight` within a window.
        settled: The last batch whose ops have all ended, or wait on a staging area.
        finished: The last batch whose ops have all ended.
        gathers: The caller lets go of the interpreter at every op, as torch does, and would get a batch for each. So a
            batch waits for more ops: briefly after a read, when the worker is idle, and then twice as long each time.
    """

    def __init__(self, pacer: Pacer) -> None:
        self._pacer = pacer
        self._entries: queue.SimpleQueue[_Entry] = queue.SimpleQueue()
        self.add = self._entries.put
        self.issued = self.settled_weight = 0
        self.settled = self.finished = 0
        self.notices_seen = 0
        self.gathers = False
        self._gathering_seconds = _FIRST_GATHERING_SECONDS
        self._drained: deque[_Entry] = deque()  # Taken from `_entries`, and not in a batch yet.
        self._weights: deque[tuple[int, int]] = deque()  # Batch numbers, and the weight issued up to each.
        self._unsettled: deque[SessionRequest] = deque()
        self._sequence = 0
        self._cutting = threading.Lock()  # Senders may overlap. A caller never waits for it.
        self._sender: object = None
        self._send_directly: _Send | None = None  # Callers may use it while it is also `_sender`.
        self._standby_until = 0.0
        self._naps: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_awaited = self._is_lingering = self._is_behind = False
        self._hurry: queue.SimpleQueue[None] = queue.SimpleQueue()

    def barrier(self) -> Barrier:
        barrier = Barrier()
        self.add_awaited(barrier)
        return barrier

    def add_awaited(self, entry: int | Barrier) -> None:
        """Adds an entry whose caller is about to wait, so nothing is held back any longer."""
        self.add(entry)
        self._is_awaited = True
        self._pacer.hurry(self)
        if self._is_lingering:
            self._hurry.put(None)

    @property
    def has_unsettled(self) -> bool:
        return bool(self._unsettled)

    @property
    def is_standing_by(self) -> bool:
        return time.monotonic() < self._standby_until

    def flush(self, will_wait: bool = False) -> None:
        """Sends on this thread if it can, and else leaves it to the sending thread. No signal handler may run."""
        if will_wait:
            self._standby_until = time.monotonic() + STANDBY_SECONDS
        if self._cutting.acquire(blocking=False):
            try:
                if (send := self._send_directly) and send is self._sender and self._has_entries():
                    send(self._next_batch())
            finally:
                self._cutting.release()
        self.end_nap()

    def end_nap(self) -> None:
        if self._has_entries():
            self._naps.put(None)

    def stop_sending(self) -> None:
        """The current sender ends, after one more batch at most."""
        self._replace_sender(None)

    def pause(self) -> int:
        """Stops the sending, and returns the number of the last batch that the sender took."""
        self.stop_sending()
        with self._cutting:
            return self._sequence

    def abandon(self) -> None:
        """Ends the sending, and drops what has not been sent."""
        self.stop_sending()
        with self._cutting:
            while self._entries.qsize():
                self._entries.get()
            self._drained.clear()
            self._unsettled.clear()

    def acknowledge(self, settled: int, finished: int) -> None:
        while self._weights and self._weights[0][0] <= settled:
            self.settled_weight = self._weights.popleft()[1]
        while self._unsettled and self._unsettled[0].sequence <= settled:
            self._unsettled.popleft()
        self.settled, self.finished = settled, finished
        if self._is_lingering and len(self._unsettled) < _BUSY_BATCHES:
            self._hurry.put(None)

    def batches(self, after: int) -> Iterator[SessionRequest]:
        """The batches with higher numbers, old and new. An earlier sender ends, after one more batch at most."""
        self._replace_sender(sender := object())
        return self._batches(sender, after)

    def direct_sender(self, after: int, send: _Send) -> Callable[[], None]:
        """Like `batches`, for a `send` that never blocks. Returns what the sending thread runs."""
        self._replace_sender(send)
        return partial(self._keep_sending, send, after)

    def _replace_sender(self, sender: object) -> None:
        self._sender = sender
        self.barrier()  # Wakes the earlier sender, and makes the worker report its progress.

    def _missed(self, after: int) -> deque[SessionRequest]:
        return deque(batch for batch in self._unsettled.copy() if batch.sequence > after)

    def _batches(self, sender: object, after: int) -> Iterator[SessionRequest]:
        with self._cutting:
            missed = self._missed(after)
        while missed:
            yield missed.popleft()
        while True:
            with self._cutting:
                if self._sender is not sender:
                    return
                self._await_entries()
                batch = self._next_batch()
            yield batch

    def _keep_sending(self, send: _Send, after: int) -> None:
        with self._cutting:
            missed = self._missed(after)
            while missed:
                send(missed.popleft())
            if self._sender is send:
                self._send_directly = send
        while True:
            self._stand_by()
            with self._cutting:
                if self._sender is not send:
                    return
                if not self.is_standing_by:
                    self._await_entries()
                if self._has_entries():
                    send(self._next_batch())

    def _stand_by(self) -> None:
        """Returns once a nap has passed in which no caller sent a batch, or a caller wants something sent."""
        self._pacer.standing_by.add(self)
        sequence = None
        while sequence != self._sequence and self.is_standing_by and not self._is_behind:
            sequence = self._sequence
            with contextlib.suppress(queue.Empty):
                get_within(self._naps, _NAP_SECONDS)
                break
        self._pacer.standing_by.discard(self)

    def _has_entries(self) -> bool:
        return bool(self._drained) or not self._entries.empty()

    def _await_entries(self) -> None:
        if not self._drained:
            self._drained.append(self._entries.get())
        if not (self._is_awaited or self._is_behind):
            self._hold_back()

    def _next_batch(self) -> SessionRequest:
        if self.gathers:
            doubled = min(2 * self._gathering_seconds, _INTERVAL_SECONDS)
            self._gathering_seconds = _FIRST_GATHERING_SECONDS if self._is_awaited else doubled
        self._is_awaited = False
        self._unsettled.append(batch := self._cut())
        return batch

    def _hold_back(self) -> None:
        self._pacer.wait_for_turn(lambda: self._gathering_seconds if self.gathers and not self._is_awaited else 0)
        self._is_lingering = True
        if len(self._unsettled) >= _BUSY_BATCHES and not self._is_awaited:
            with contextlib.suppress(queue.Empty):
                get_within(self._hurry, _LINGER_SECONDS)
        self._is_lingering = False

    def _drain(self) -> None:
        """Moves entries to `_drained`, and joins each run of records, with no Python code per record."""
        count = min(self._entries.qsize(), _MOST_DRAINED)
        entries: Iterator[Any] = itertools.starmap(self._entries.get, itertools.repeat((), count))
        for kind, run in itertools.groupby(entries, type):
            if kind is bytes:
                self._drained.append(b"".join(run))
            else:
                self._drained.extend(run)

    def _cut(self) -> SessionRequest:
        self._sequence += 1
        issued = self.issued  # Weight is added after its entry, so all of this weight is in the queue already.
        drained, entries = self._drained, self._entries
        items: list[Item] = []
        records: list[bytes] = []
        reads: list[int] = []
        size = 0
        while (waiting := len(drained) or entries.qsize()) and size < BATCH_BYTES:
            if waiting >= _LEAST_DRAINED and not drained:
                self._drain()
            entry = drained.popleft() if drained else entries.get()
            if isinstance(entry, bytes):
                records.append(entry)
                size += len(entry)
            elif isinstance(entry, int):
                reads.append(entry)
            elif isinstance(entry, Barrier):
                entry.sequence = self._sequence
            else:
                if records:
                    items.append(Item(packed=b"".join(records)))
                    records.clear()
                items.append(entry.item)
                size += entry.size + _ITEM_BYTES
        self._is_behind = bool(waiting)
        if not waiting:
            self._weights.append((self._sequence, issued))
        packed, seen = b"".join(records), self.notices_seen
        return SessionRequest(
            sequence=self._sequence, items=items or None, packed=packed, reads=reads, notices_seen=seen
        )
