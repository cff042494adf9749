"""What a client has issued to one worker and not yet had acknowledged.

Callers only put entries in a `SimpleQueue`. That is one atomic, reentrant step which also wakes the sender: so Ctrl-C
cannot tear a batch, no wake-up can be lost, and a finalizer may add a release from any thread, whatever lock that
thread holds. gRPC's sending thread cuts the queue into numbered batches. It gets the interpreter when the caller waits
or pauses, so a lone op leaves at once and a busy caller's ops leave in batches.
"""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from teletensor.client.transport.pace import Pace
from teletensor.protos.worker_pb2 import Item, SessionRequest

BATCH_BYTES = 2 << 20
_ITEM_BYTES = 64
_BUSY_BATCHES = 2
_LINGER_SECONDS = 0.005


@dataclass(slots=True)
class Barrier:
    """Learns the number of the batch that holds everything issued before it."""

    sequence: int | None = None

    def passed(self, frontier: int) -> bool:
        return self.sequence is not None and self.sequence <= frontier


@dataclass(frozen=True, slots=True)
class Parcel:
    """An item and its size, which is known when it is made and costly to ask of protobuf."""

    item: Item
    size: int = 0


class Outgoing:
    """Work has a weight. `issued - settled_weight` is the weight in flight, which the caller keeps within a window."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        # Packed records are bytes and reads are ints.
        self._entries: queue.SimpleQueue[bytes | Parcel | int | Barrier] = queue.SimpleQueue()
        self.add = self._entries.put
        self.issued = 0
        self.settled_weight = 0
        self.settled = 0
        self.finished = 0
        self.notices_seen = 0
        self._weights: deque[tuple[int, int]] = deque()  # Batch numbers, and the weight issued up to each.
        self._unsettled: deque[SessionRequest] = deque()
        self._sequence = 0
        self._cutting = threading.Lock()
        self._sender: object = None
        self._is_awaited = self._is_lingering = self._is_behind = False
        self._hurry: queue.SimpleQueue[None] = queue.SimpleQueue()

    def barrier(self) -> Barrier:
        barrier = Barrier()
        self.add_awaited(barrier)
        return barrier

    def add_awaited(self, entry: int | Barrier) -> None:
        """For an entry whose caller is about to wait."""
        self.add(entry)
        self._is_awaited = True
        self._pace.hurry()
        if self._is_lingering:
            self._hurry.put(None)

    def abandon(self) -> None:
        """Drops what has not been sent, and ends the sending."""
        self._sender = None
        with contextlib.suppress(queue.Empty):
            while True:
                self._entries.get_nowait()
        self.barrier()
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
        """Those with higher numbers, old and new. An iterator from an earlier call ends, after one more at most."""
        sender = self._sender = object()
        self.barrier()  # Wakes that iterator, and has the worker say how far it is.

        def generate() -> Iterator[SessionRequest]:
            with self._cutting:
                missed = deque(batch for batch in self._unsettled.copy() if batch.sequence > after)
            while missed:
                yield missed.popleft()
            while True:
                with self._cutting:
                    if self._sender is not sender:
                        return
                    first = self._entries.get()
                    if not (self._is_awaited or self._is_behind):
                        self._pace.wait_for_turn()
                        if len(self._unsettled) >= _BUSY_BATCHES:
                            self._linger()
                    self._is_awaited = False
                    batch = self._next_batch(first)
                    self._unsettled.append(batch)
                yield batch

        return generate()

    def _linger(self) -> None:
        """The worker has work in hand, so the batch can grow a little. Each costs it as much as a hundred small ops."""
        self._is_lingering = True
        if not self._is_awaited:
            with contextlib.suppress(queue.Empty):
                self._hurry.get(timeout=_LINGER_SECONDS)
        self._is_lingering = False

    def _next_batch(self, entry: bytes | Parcel | int | Barrier) -> SessionRequest:
        self._sequence += 1
        issued = self.issued  # Weight is added after its entry, so all of this is in the queue already.
        items: list[Item] = []
        records: list[bytes] = []
        reads: list[int] = []
        size = 0
        while True:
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
            if self._entries.empty():
                self._weights.append((self._sequence, issued))
                break
            if size >= BATCH_BYTES:
                break
            entry = self._entries.get()
        self._is_behind = size >= BATCH_BYTES
        packed, seen = b"".join(records), self.notices_seen
        return SessionRequest(
            sequence=self._sequence, items=items or None, packed=packed, reads=reads, notices_seen=seen
        )
