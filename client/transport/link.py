"""A session's way to one worker: issuing within a window, and starting afresh on a worker that was lost."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import grpc

from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.support.waits import WaitLog, waiting
from teletensor.client.transport.batching import Parcel
from teletensor.client.transport.failures import FailureLog
from teletensor.client.transport.pace import Pace
from teletensor.client.transport.stream import Stream
from teletensor.client.transport.templates import OP_WEIGHT, Template
from teletensor.common.addresses import Address
from teletensor.common.dialing import Broken, Dialer, Line
from teletensor.common.errors import UnavailableError
from teletensor.common.failure import Failure
from teletensor.common.packed import MAX_OP_ID, key_of, split_key
from teletensor.protos import worker_pb2 as pb
from teletensor.protos.operation_pb2 import PreparedOperation

T = TypeVar("T")

# About 32,000 ops, or 32 MiB of values.
WINDOW = 32 << 20
SLOTS = 4096
_SLOT_BYTES = 2 << 20  # Slots are reused sooner if their ops are large, since the worker keeps what is in them.
# A busy caller keeps the interpreter for 5 ms at a time, and sending takes several turns. Offering it this often keeps
# the worker fed.
_YIELD_WEIGHT = 1024 * OP_WEIGHT
# After a read the worker is most likely idle, so the first offer comes soon, and each later one twice as late.
_FIRST_YIELD_WEIGHT = 16 * OP_WEIGHT
# While a new stream opens, a thread may still queue an op on the old one. More ids than can be taken in that time
# count as lost, and what is left of them is skipped.
_REOPENING_IDS = 10**8
_OUT_OF_MEMORY = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]


@dataclass(slots=True)
class Issuer:
    """What all links of a session share.

    Op ids must rise on every stream, so a thread takes an id and queues its op under `lock`. A signal handler can still
    come between those two steps. They therefore run either in `uninterrupted`, or as an attempt for `Link.try_issue`.
    """

    session_id: bytes
    dialer: Dialer
    failures: FailureLog
    pace: Pace
    locate: Callable[[str], Address]
    on_loss: Callable[["Link"], None]
    on_return: Callable[["Link"], None]
    new_stream: Callable[["Link", Line, pb.Open, FailureLog, Pace], Stream]
    lock: threading.RLock = field(default_factory=threading.RLock)
    last_id: int = 0
    waits: WaitLog | None = None  # While a profile is open.

    def take_ids(self, count: int = 1) -> int:
        """Takes `count` consecutive op ids and returns the first. Hold the lock."""
        self.last_id = last = self.last_id + count
        return last - count + 1


class Output(Protocol[T]):
    """Where an op's first output goes."""

    handle: T


class Link:
    """While `stream` has failed, each op first tries to open another, and raises the failure if it cannot.

    Attributes:
        pins: Handles on other workers, by the id of the op here that needs them. A release would overtake its request.
        takes_views: Whether the worker accepts views as operands, and updates in place. Older ones do not.
        first_key: The tensors with lower keys went with an earlier stream.
        first_trusted_key: A copy or upload with a lower key may be lost or have failed, so it is made again.
    """

    def __init__(self, task: str, address: Address, issuer: Issuer, opening: pb.Open) -> None:
        self.task = task
        self.address = address
        self.peer_address = str(address)
        self.issuer = issuer
        self.takes_views = False
        self.lost_work = False
        self.ops = 0
        self.bytes_sent = 0
        self.pins: dict[int, object] = {}
        self.first_key = self.first_trusted_key = 0
        self._slots: dict[Template, int] = {}
        self._slot_bytes = 0
        self._next_yield = 0
        self._yield_weight = _FIRST_YIELD_WEIGHT
        self._loss = ""
        self._is_closed = False
        self.stream = self._newest = self._new_stream(opening)
        self.outgoing = self.stream.outgoing

    def __str__(self) -> str:
        return f"{self.task} at {self.address}"

    def try_issue(
        self, op_id: int, template: Template, fields: Sequence[object], output: Output[T], handle: T, pin: object = None
    ) -> bool:
        """Queues an op's record and sets `output.handle`, in one step that no signal handler can split.

        Hold the issuer's lock from taking `op_id` until this returns. False means that nothing was done: either a
        signal handler has taken a later id, so `fields` may be stale, or the window needs a look. Then release the
        lock, call `make_room`, and try again with a new id.

        Args:
            fields: The record's source and operands.
            pin: Kept alive until the worker has fetched the op's input from its peer.
        """
        record = template.pack(self._slots.get(template) or self._prepare(template), op_id, *fields)
        outgoing = self.outgoing
        if self.issuer.last_id != op_id or outgoing.issued > self._next_yield:
            return False
        if pin is not None:
            self.pins[op_id] = pin
        _replaced = output.handle  # Its release must be queued after the record.
        output.handle = handle
        outgoing.add(record)
        outgoing.issued += template.weight
        self.ops += template.counts_as
        self.bytes_sent += template.payload
        return True

    def issue(self, template: Template, source: int, operands: Sequence[int | bytes]) -> int:
        """Queues one run of an op, and gives its id. It may wait for room, so do not hold the issuer's lock."""
        if self.outgoing.issued > self._next_yield:
            self.make_room()
        with self.issuer.lock:
            outgoing = self.outgoing
            slot = self._slots.get(template) or self._prepare(template)
            op_id = self.issuer.take_ids()
            outgoing.add(template.pack(slot, op_id, source, *operands))
            outgoing.issued += template.weight
            self.ops += template.counts_as
            self.bytes_sent += template.payload
        return op_id

    def issue_copy(self, template: Template, source: int, key: int, pin: object, weight: int) -> int:
        """`issue` for a caller that has made room and holds the lock. `pin` is kept until the worker has the value."""
        slot = self._slots.get(template) or self._prepare(template)
        op_id = self.issuer.take_ids()
        if pin is not None:
            self.pins[op_id] = pin
        self.outgoing.add(template.pack(slot, op_id, source, key))
        self.outgoing.issued += template.weight + weight
        self.ops += template.counts_as
        return op_id

    def issue_in_place(
        self, template: Template, source: int, operands: Sequence[int | bytes], box: list[T], output: Callable[[int], T]
    ) -> None:
        """As `issue_copy`. The op may consume what `box` holds, so no Ctrl-C must come between it and the swap."""
        slot = self._slots.get(template) or self._prepare(template)
        op_id = self.issuer.take_ids()
        record, result, add = template.pack(slot, op_id, source, *operands), output(op_id), self.outgoing.add
        try:
            add(record)
        finally:
            box[0] = result
        self.outgoing.issued += template.weight
        self.ops += template.counts_as
        self.bytes_sent += template.payload

    def send(self, item: pb.Item, size: int = 0, weight: int = 0) -> None:
        """Queues an item. Hold the issuer's lock if it has an op id or a weight."""
        self.outgoing.add(Parcel(item, size))
        if weight:
            self.outgoing.issued += weight

    def stop_waiting(self, key: int) -> None:
        """Cancels the op of this handle if it waits on a staging area, now or later."""
        self.send(pb.Item(stop_waiting=split_key(key)[0]))

    def cancel(self, key: int) -> None:
        """Cancels the op of this handle, whatever it waits for."""
        self.send(pb.Item(cancel=split_key(key)[0]))

    def make_room(self, deadline: Deadline = NEVER) -> None:
        """Waits, interruptibly, while the window is full. Never call it with the issuer's lock held."""
        if self.outgoing.issued > self._next_yield:
            if self.stream.failure is None:
                time.sleep(0)
            stream = self.revived(deadline)
            outgoing = stream.outgoing
            while stream.failure is None and outgoing.issued - outgoing.settled_weight >= WINDOW:
                with waiting(self.issuer.waits, "full window"):
                    _wait_for_credit(stream, deadline)
            self._yield_weight = min(2 * self._yield_weight, _YIELD_WEIGHT)
            self._next_yield = outgoing.issued + self._yield_weight
            if stream.failure is not None:
                self._next_yield = -1  # Sends every later call here, with no test of its own on the hot path.
                stream.check()

    def expect_idle(self) -> None:
        if self.outgoing.issued - self.outgoing.settled_weight < _FIRST_YIELD_WEIGHT:
            self._yield_weight = _FIRST_YIELD_WEIGHT
            self._next_yield = self.outgoing.issued + _FIRST_YIELD_WEIGHT
            if self.stream.failure is not None:
                self._next_yield = -1

    def revived(self, deadline: Deadline) -> Stream:
        """The stream, after one quick try at a new one if it has failed."""
        if self.stream.failure is not None and not self._is_closed:
            with uninterrupted(), self.issuer.lock:
                if self._newest.failure is not None and not self._is_closed:
                    opening = pb.Open()
                    opening.CopyFrom(self._newest.opening)
                    opening.epoch, opening.resumed_incarnation = opening.epoch + 1, 0
                    opening.last_lost_op_id, opening.loss = self.issuer.take_ids() + _REOPENING_IDS, self._loss
                    self._newest = self._new_stream(opening)
                    self._newest.start()
                attempt = self._newest
            attempt.wait_until(lambda: attempt.opened, deadline)
        return self.stream

    def fail(self, failure: Failure) -> None:
        """For good: the session is closed, or belongs to another process."""
        self._is_closed = True
        for stream in (self.stream, self._newest):
            stream.fail(failure)
            stream.failure = failure
        self._next_yield = -1

    def close(self, farewell_seconds: float) -> Stream:
        """Call it after `fail`. Gives the stream to join."""
        with self.issuer.lock:
            self._newest.close(farewell_seconds)
            self.pins.clear()
            return self._newest

    def relocate(self) -> Address:
        self.address = self.issuer.locate(self.task)
        return self.address

    def on_open(self, stream: Stream, opened: pb.Opened) -> None:
        self.peer_address = opened.peer_address or str(self.address)
        self.takes_views = opened.takes_views
        with self.issuer.lock:
            if stream is not self.stream and not self._is_closed:
                self._slots.clear()
                self.pins.clear()
                self.issuer.last_id = max(stream.opening.last_lost_op_id, self.issuer.last_id)
                first_id = self.issuer.take_ids()
                self.first_key = self.first_trusted_key = key_of(first_id)
                self.stream, self.outgoing, self._next_yield = stream, stream.outgoing, 0
                self.issuer.on_return(self)

    def on_failure(self, failure: Failure) -> None:
        if failure.op_type in ("Identity", "put") and (failure.lost_task or failure.code == _OUT_OF_MEMORY):
            self.first_trusted_key = max(self.first_trusted_key, key_of(failure.op_id + 1))  # Its cause may pass.
        self.issuer.failures.notice(failure)

    def on_end(self, stream: Stream, cause: Broken) -> None:
        if stream.opened is None:
            stream.fail(Failure.of(cause.as_error(f"Cannot open a session on {self}")))
            return
        outgoing = stream.outgoing
        with self.issuer.lock:
            self.lost_work = outgoing.issued > outgoing.settled_weight or outgoing.finished < outgoing.settled
            outcome = ", and the outcome of its unacknowledged ops is unknown" if self.lost_work else ""
            self._loss = f"Lost {self} ({cause}). The tensors that it had are gone{outcome}"
            remedy = "The other workers carry on, and this one takes new work once it is back"
            failure = Failure.of(UnavailableError(f"{self._loss}. {remedy}"), lost_task=self.task)
            self.issuer.failures.notice(failure)
            stream.fail(failure)
            self._next_yield, self.first_trusted_key = -1, key_of(MAX_OP_ID)
            self.pins.clear()
            self.issuer.on_loss(self)

    def _new_stream(self, opening: pb.Open) -> Stream:
        issuer = self.issuer
        return issuer.new_stream(self, Line(issuer.dialer, self.address), opening, issuer.failures, issuer.pace)

    def _prepare(self, template: Template) -> int:
        with uninterrupted():
            if len(self._slots) >= SLOTS or self._slot_bytes > _SLOT_BYTES:
                self._slots.clear()
                self._slot_bytes = 0
            self._slot_bytes += template.message.ByteSize()
            slot = len(self._slots) + 1
            self.send(pb.Item(prepare=PreparedOperation(slot=slot, operation=template.message)))
            self._slots[template] = slot
        return slot


def _wait_for_credit(stream: Stream, deadline: Deadline) -> None:
    # The barrier's batch accounts for all weight so far, even that of an op which was sent before it was weighed.
    outgoing = stream.outgoing
    barrier = outgoing.barrier()
    stream.wait_until(
        lambda: outgoing.issued - outgoing.settled_weight < WINDOW or barrier.passed(outgoing.settled), deadline
    )
