"""A session's way to one worker: issuing within a window, and starting afresh on a worker that was lost.

Only callers take the issuer's lock, never a stream's threads: a signal handler may be waiting for those threads while
the caller that it interrupted holds the lock. So a stream's thread only marks a loss, and a caller adopts the stream
that replaces the lost one.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import grpc

from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.support.interrupts import is_uninterrupted, uninterrupted
from teletensor.client.support.waits import WaitLog, waiting
from teletensor.client.transport.batching import Outgoing, Pacer, SizedItem
from teletensor.client.transport.failures import FailureLog
from teletensor.client.transport.link_state import Intent, LinkState, Phase
from teletensor.client.transport.stream import Stream, Transport
from teletensor.client.transport.templates import OP_WEIGHT, Template
from teletensor.common.addresses import Address
from teletensor.common.errors import FailedPreconditionError, UnavailableError, UnimplementedError
from teletensor.common.failure import Failure
from teletensor.common.outages import CallFailed
from teletensor.common.packed import MAX_OP_ID, key_of, split_key
from teletensor.protos import worker_pb2 as pb
from teletensor.protos.operation_pb2 import PreparedOperation

T = TypeVar("T")

# The most weight in flight: about 32,000 ops, or 32 MiB of values.
WINDOW = 32 << 20
SLOTS = 4096
_SLOT_BYTES = 2 << 20  # Slots are reused sooner if their ops are large, since the worker keeps what is in them.
# A busy caller keeps the interpreter for 5 ms at a time, and sending takes several turns. So the caller yields the
# interpreter whenever it has issued this much, which keeps the worker fed.
_YIELD_WEIGHT = 1024 * OP_WEIGHT
# After a read the worker is most likely idle, so the first yield comes soon, and each later one twice as late.
_FIRST_YIELD_WEIGHT = 16 * OP_WEIGHT
# While a new stream opens, a thread may still queue an op on the old one. So the worker is told that this many more
# ids are lost, which is more than can be taken meanwhile, and the session skips what is left of them.
_REOPENING_IDS = 10**8
_OUT_OF_MEMORY = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]


@dataclass(slots=True)
class Issuer:
    """What all links of a session share.

    Op ids must rise on every stream, so a thread takes an id and queues its op under `lock`. A signal handler can still
    come between those two steps. They therefore run either in `uninterrupted`, or as an attempt for `Link.try_issue`.
    """

    session_id: bytes
    failures: FailureLog
    pacer: Pacer
    locate: Callable[[str], Address]
    new_transport: Callable[[Address], Transport]
    links: list["Link"] = field(default_factory=list)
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


class _NoPins(dict[int, object]):
    """A lost worker reports no copies, and other workers may wait for the release of what was pinned for it."""

    def __setitem__(self, op_id: int, pin: object) -> None:
        pass


class Link:
    """While `stream` has failed, each op first tries to open another, and raises the failure if it cannot.

    Attributes:
        newest: `stream`, or a later attempt to replace it that no caller has adopted.
        pins: Handles on other workers, by the id of the op here that needs them. They are kept alive because their
            release could overtake this worker's request for them.
        takes_views: Whether the worker accepts views as operands, and updates in place. Older ones do not.
        lost_work: Whether the last loss left ops unacknowledged.
        first_key: The tensors with lower keys went with an earlier stream.
        first_trusted_key: A copy or upload with a lower key may be lost or have failed, so it is made again.
    """

    def __init__(self, address: Address, issuer: Issuer, opening: pb.Open) -> None:
        self.task = opening.task
        self.address = address
        self.issuer = issuer
        self.takes_views = self.lost_work = False
        self.ops = self.bytes_sent = 0
        self.pins: dict[int, object] = {}
        self.first_key = self.first_trusted_key = 0
        self._packers: dict[Template, Callable[..., bytes]] = {}  # Each packs records for its template's slot.
        self._slot_bytes = 0
        # Ops go through `make_room` once this weight is issued. A failed stream sets it to -1, which spares the hot
        # path a test of its own.
        self._next_yield = 0
        self._yield_weight = _FIRST_YIELD_WEIGHT
        self._loss = ""
        self.stream = self.newest = self._new_stream(LinkState(), opening)
        self.outgoing = self.stream.outgoing

    def __str__(self) -> str:
        return f"{self.task} at {self.address}"

    @property
    def recovers(self) -> bool:
        """Whether the worker keeps last good values, and can cancel all ops."""
        return self.stream.opened is not None and self.stream.opened.recovers

    def try_issue(
        self, template: Template, fields: Sequence[Any], output: Output[T], handle: T, pin: object = None
    ) -> bool:
        """Queues an op's record and sets `output.handle`, in one step that no signal handler can split.

        Hold the issuer's lock from taking the op id until this returns. False means that nothing was done: either a
        signal handler has taken a later id, so `fields` may be stale, or the window needs a look. Then release the
        lock, call `make_room`, and try again with a new id.

        Args:
            fields: The record's op id, source and operands.
            pin: Kept alive until the worker has fetched the op's input from its peer.
        """
        record, outgoing = (self._packers.get(template) or self._prepare(template))(*fields), self.outgoing
        if self.issuer.last_id != fields[0] or outgoing.issued > self._next_yield:
            return False
        if pin is not None:
            self.pins[fields[0]] = pin
        _replaced = output.handle  # Its release must be queued after the record.
        output.handle = handle
        outgoing.add(record)
        outgoing.issued += template.weight
        self.ops += template.counts_as
        if template.payload:
            self.bytes_sent += template.payload
        return True

    def send(self, item: pb.Item, size: int = 0, weight: int = 0) -> None:
        """Queues an item. Hold the issuer's lock if it has an op id or a weight."""
        self.outgoing.add(SizedItem(item, size))
        self.outgoing.issued += weight

    def stop_waiting(self, key: int) -> None:
        """Cancels the op of this handle if it waits on a staging area, now or later."""
        self.send(pb.Item(stop_waiting=split_key(key)[0]))

    def cancel(self, key: int) -> None:
        """Cancels the op of this handle, whatever it waits for."""
        self.send(pb.Item(cancel=split_key(key)[0]))

    def cancel_before(self, op_id: int) -> None:
        """Cancels the ops below this id that have not started. Hold the issuer's lock."""
        self.first_trusted_key = max(self.first_trusted_key, key_of(op_id))
        self.send(pb.Item(cancel_before=op_id))
        self.outgoing.barrier()  # Nothing is held back any longer.

    def make_room(self, deadline: Deadline = NEVER) -> None:
        """Waits while the window is full. If Ctrl-C could not end that wait, it lets the window overflow instead."""
        if self.outgoing.issued > self._next_yield:
            if self.stream.failure is None:
                self.stream.push()
            stream = self.revived(deadline)
            window = math.inf if is_uninterrupted() else WINDOW
            while stream.failure is None and stream.outgoing.issued - stream.outgoing.settled_weight >= window:
                with waiting(self.issuer.waits, "full window"):
                    _wait_for_credit(stream, deadline)
            self._yield_after(min(2 * self._yield_weight, _YIELD_WEIGHT))
            stream.check()

    def expect_idle(self) -> None:
        """Call it after a read. If little is in flight, the worker has run out of work and should get more soon."""
        if self.outgoing.issued - self.outgoing.settled_weight < _FIRST_YIELD_WEIGHT:
            self._yield_after(_FIRST_YIELD_WEIGHT)

    def revived(self, deadline: Deadline) -> Stream:
        """Returns the stream, after one quick try at a new one if it has failed."""
        if self.stream.failure is not None:
            with uninterrupted(), self.issuer.lock:
                state = self.newest.state.after(Intent.WORK, time.monotonic())
                if self.newest.failure is not None and state.phase is Phase.REOPENING:
                    opening = pb.Open()
                    opening.CopyFrom(self.newest.opening)
                    opening.last_lost_op_id, opening.loss = self.issuer.take_ids() + _REOPENING_IDS, self._loss
                    self.newest = self._new_stream(state, opening)
                    self.newest.start()
                attempt = self.newest
            attempt.wait_until(lambda: attempt.opened, deadline)
            with uninterrupted(), self.issuer.lock:
                if attempt.opened is not None and attempt is not self.stream:
                    self._adopt(attempt, attempt.opened)
        return self.stream

    def introduce(self, peers: Sequence["Link"]) -> None:
        """Tells this link's worker where the other workers are, and which of them are lost."""
        addresses = {it.task: (it.stream.opened or pb.Opened()).peer_address or str(it.address) for it in peers}
        self.send(pb.Item(peers=pb.Peers(addresses=addresses)))
        for peer in peers:
            if not peer.stream.state.wants_connection:
                self.send(pb.Item(lost_task=peer.task))

    def check_recovers(self, feature: str) -> None:
        if not self.recovers:
            raise UnimplementedError(f"{feature} needs a newer teletensor worker than {self}. Upgrade that worker.")

    def check_runs_pytorch(self, device: str) -> None:
        if device not in (self.stream.opened or pb.Opened()).pytorch_devices:
            raise FailedPreconditionError(
                f"{device} at {self.address} does not run PyTorch's operators. Start its worker with `teletensor "
                'worker --pytorch --device cuda:0` (or torch:cpu), or use LocalCluster(devices=["torch:cpu"], '
                "pytorch=True)."
            )

    def fail(self, failure: Failure) -> None:
        """Fails the link for good: the session is closed, or belongs to another process."""
        for stream in (self.stream, self.newest):
            stream.fail(failure, is_closed=True)
        self._next_yield = -1
        self.pins.clear()

    def relocate(self) -> Address:
        self.address = self.issuer.locate(self.task)
        return self.address

    def on_failure(self, failure: Failure) -> None:
        # These causes may pass, so a cached copy or upload that failed for one of them is made again.
        if failure.op_type in ("Identity", "put") and (failure.lost_task or failure.code == _OUT_OF_MEMORY):
            self.first_trusted_key = max(self.first_trusted_key, key_of(failure.op_id + 1))
        self.issuer.failures.notice(failure)

    def on_loss(self, stream: Stream, cause: CallFailed) -> None:
        """The stream fails last, since from then on a caller may replace it."""
        if stream.opened is None or stream is not self.stream:
            stream.fail(Failure.of(cause.as_error(f"Cannot open a session on {self}")))
            return
        outgoing = stream.outgoing
        self.lost_work = outgoing.issued > outgoing.settled_weight or outgoing.finished < outgoing.settled
        outcome = ", and the outcome of its unacknowledged ops is unknown" if self.lost_work else ""
        self._loss = f"Lost {self} ({cause}). The tensors that it had are gone{outcome}"
        remedy = "The other workers carry on, and this one takes new work once it is back"
        failure = Failure.of(UnavailableError(f"{self._loss}. {remedy}"), lost_task=self.task)
        self.issuer.failures.notice(failure)
        self.first_trusted_key = key_of(MAX_OP_ID)
        self.pins = _NoPins()
        # The lost worker may still answer its peers, and leave them waiting for ops that it will never get.
        for link in self.issuer.links:
            link.send(pb.Item(lost_task=self.task))
        # Without a call between them, so that no caller sees the failure and still gets an op through.
        stream.failure, self._next_yield = stream.failure or failure, -1
        stream.fail(failure)

    def _adopt(self, stream: Stream, opened: pb.Opened) -> None:
        """Switches to a stream that has opened. Taking an id makes an interrupted `try_issue` start over."""
        issuer = self.issuer
        issuer.last_id = max(stream.opening.last_lost_op_id, issuer.last_id)
        first_id = issuer.take_ids()
        first_key = key_of(first_id)
        issuer.failures.forget_loss(self.task, first_id)
        # No call from this test to the last assignment, so `on_loss` runs either before the switch or after all of it.
        if stream.state.phase is Phase.OPEN or stream.state.phase is Phase.RECONNECTING:
            self.stream, self.outgoing, self._packers, self.pins = stream, stream.outgoing, {}, {}
            self.first_key = self.first_trusted_key = first_key
            self.takes_views, self._next_yield = opened.takes_views, 0
            for link in issuer.links:
                link.introduce(issuer.links if link is self else [self])

    def _yield_after(self, weight: int) -> None:
        self._yield_weight = weight
        self._next_yield = -1 if self.stream.failure is not None else self.outgoing.issued + weight

    def _new_stream(self, state: LinkState, opening: pb.Open) -> Stream:
        issuer = self.issuer
        return Stream(self, issuer.new_transport(self.address), state, opening, Outgoing(issuer.pacer), issuer.failures)

    def _prepare(self, template: Template) -> Callable[..., bytes]:
        if template.needs_views and not self.takes_views:
            raise FailedPreconditionError(f"{self} has come back as an older release. Open a new session to use it.")
        if template.message.HasField("pytorch"):
            self.check_runs_pytorch(template.message.device)
            self.outgoing.gathers = True
        with uninterrupted():
            if len(self._packers) >= SLOTS or self._slot_bytes > _SLOT_BYTES:
                self._packers.clear()
                self._slot_bytes = 0
            self._slot_bytes += template.message.ByteSize()
            slot = len(self._packers) + 1
            self.send(pb.Item(prepare=PreparedOperation(slot=slot, operation=template.message)))
            packer = self._packers[template] = functools.partial(template.pack, slot)
        return packer


def _wait_for_credit(stream: Stream, deadline: Deadline) -> None:
    # An op is queued before its weight is added, so its batch may not count it. The barrier's batch counts all weight.
    outgoing = stream.outgoing
    barrier = outgoing.barrier()
    stream.wait_until(
        lambda: outgoing.issued - outgoing.settled_weight < WINDOW or barrier.passed(outgoing.settled), deadline
    )
