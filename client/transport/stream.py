"""One epoch of a session on one worker: its op stream, resumed over as many connections as it takes.

- Batches are numbered and kept until they are settled, so each applies exactly once however often a connection drops.
  Reads are asked again, and the worker repeats the notices that did not arrive.
- Once `failure` is set, the stream never works again.
- Callers and the stream's threads meet in simple queues and in single dict and set operations, so a signal handler may
  raise, or wait for a worker, wherever it interrupts a caller.
- On the direct connection a caller spends the first moments of a wait doing the I/O itself. Only then does it share
  locks with those threads, and it defers signals meanwhile.
"""

import queue
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

import grpc

from teletensor.client.support.deadline import Deadline
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.transport.batching import Outgoing
from teletensor.client.transport.failures import FailureLog
from teletensor.client.transport.link_state import Event, Intent, LinkState, Phase
from teletensor.common.addresses import Address
from teletensor.common.chunks import Meter
from teletensor.common.dialing import Channel, RetryingCall
from teletensor.common.direct.poller import Poller
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import UnavailableError
from teletensor.common.failure import Failure
from teletensor.common.outages import CallFailed, ConnectionDropped, Stall
from teletensor.common.queues import Inbox
from teletensor.protos import worker_pb2 as pb

T = TypeVar("T")

# The longest that a caller does its own I/O, and so defers signals. In a longer wait, a thread's wake-up does not show.
_OWN_IO_SECONDS = 0.005
_NO_STALL = Stall()


class Transport(Protocol):
    """Carries one stream to its worker. Every method is called on a background thread.

    Attributes:
        channel: For small calls beside the op stream.
        bulk_channel: For transfers, so that ops do not queue behind them.
    """

    channel: Channel
    bulk_channel: Channel

    def serve(self, stream: "Stream", connect_seconds: float) -> NoReturn:
        """Runs one connection, until that raises `ConnectionDropped` or `CallFailed`.

        It sends `stream.opening`, calls `stream.on_opened`, and from then on sends the batches of `stream.outgoing`
        and passes the replies to `stream.on_reply`.
        """

    def interrupt(self, reason: str) -> None:
        """Makes `serve` raise, now and from now on."""

    def close(self, stream: "Stream", farewell_seconds: float) -> None:
        """Called once `serve` has ended for good. Gives the worker that long to free the session."""

    def describe(self, call: RetryingCall, request: pb.DescribeRequest) -> pb.Description: ...

    def upload(
        self, call: RetryingCall, header: pb.UploadRequest.Header, array: HostArray, dtype: DType, meter: Meter
    ) -> None:
        """Moves a large value to where a later Put can claim it."""

    def download(self, call: RetryingCall, request: pb.DownloadRequest, array: HostArray, meter: Meter) -> None:
        """Fills `array` with a large value that a read has shown to be ready."""


class Owner(Protocol):
    """The stream's link. Its methods are called on a background thread, and take no lock."""

    pins: dict[int, object]

    def relocate(self) -> Address: ...

    def on_failure(self, failure: Failure) -> None: ...

    def on_loss(self, stream: "Stream", cause: CallFailed) -> None: ...


class Stream:
    """The transport sets `poller` while the stream is on the direct connection, and `carrier` to that socket's kind."""

    def __init__(
        self,
        owner: Owner,
        transport: Transport,
        state: LinkState,
        opening: pb.Open,
        outgoing: Outgoing,
        failures: FailureLog,
    ) -> None:
        self.transport = transport
        self.state = state
        self.opening = opening
        self.outgoing = outgoing
        self.opened: pb.Opened | None = None
        self.failure: Failure | None = None
        self.poller: Poller | None = None
        self.carrier = "grpc"
        self._owner = owner
        self._failures = failures
        # Each waiting caller has a box, which gets the stream's failure, and the answers to the reads listed here.
        # With None in place of reads, every reply wakes the caller.
        self._boxes: dict[Inbox[Any], Collection[int] | None] = {}
        # What callers leave to the supervisor: a function to call, or the seconds of the farewell that ends it.
        self._chores: queue.SimpleQueue[Callable[[], None] | float] = queue.SimpleQueue()
        self._unanswered = _NO_STALL  # The connections that have brought waiting reads no closer.
        self._weight_at_opening = 0
        self._supervisor = _new_thread(self._supervise)

    def start(self) -> None:
        self._supervisor.start()

    def read_all(self, reads: Sequence[int], deadline: Deadline) -> list[pb.Answer]:
        """Waits until these handles have values, and raises the first failure. A negated key omits the content."""
        box: Inbox[pb.Answer | Failure] = Inbox()
        answers: dict[int, pb.Answer] = {}
        try:
            self._boxes[box] = wanted = set(reads)
            for read in reads:
                self.outgoing.add_awaited(read)
            self._do_own_io(lambda: box.qsize() >= len(wanted), deadline)
            for read in reads:
                while read not in answers:
                    answer = self.failure or deadline.take(box, self._owner)
                    if isinstance(answer, Failure):
                        raise self._failures.report(answer)
                    answers[answer.read] = answer
                    wanted.discard(answer.read)
                if answers[read].HasField("failure"):
                    raise self._failures.report(Failure.from_proto(answers[read].failure))
        finally:
            self._boxes.pop(box, None)
        return [answers[read] for read in reads]

    def call(self, channel: Channel, work: Callable[[RetryingCall], T], deadline: Deadline) -> T:
        """Runs `work` on a background thread, and cancels its call however the wait ends.

        If the stream fails first, this raises `CallFailed`, and the failure does not count as reported.
        """
        if self.failure is not None:  # The supervisor has ended, and would never take a chore.
            raise CallFailed(self.failure.message)
        call = RetryingCall(channel)
        box: Inbox[T | Exception | Failure] = Inbox()
        waiting = [work]  # The threads outlast this call by a moment, and must not keep the arrays that `work` holds.

        def run() -> None:
            try:
                box.put(waiting.pop()(call))
            except Exception as error:
                box.put(error.with_traceback(None))

        def start() -> None:
            try:
                _new_thread(run).start()
            except RuntimeError as error:  # The process is out of threads.
                box.put(error)

        try:
            self._boxes[box] = ()
            self._chores.put(start)
            outcome = self.failure or deadline.take(box, self._owner)
        finally:
            try:
                self._chores.put(call.cancel)
            finally:  # A signal handler may raise between the two steps.
                self._boxes.pop(box, None)
        if isinstance(outcome, Failure):
            raise CallFailed(outcome.message)
        if isinstance(outcome, CallFailed) and outcome.code is grpc.StatusCode.NOT_FOUND:
            raise CallFailed(str(outcome))  # The session is lost there, and this call has learned it before the stream.
        if isinstance(outcome, Exception):
            try:
                raise outcome
            finally:  # A cycle through this frame would keep the callers' tensors until a collection.
                del outcome
        return outcome

    def wait_until(self, condition: Callable[[], object], deadline: Deadline) -> None:
        """Returns once the condition holds or the stream has failed. It is checked after each reply."""
        box: Inbox[Failure | None] = Inbox()
        try:
            self._boxes[box] = None
            if not condition():
                self._do_own_io(condition, deadline)
            while self.failure is None and not condition():
                deadline.take(box, self._owner)
        finally:
            self._boxes.pop(box, None)

    def push(self) -> None:
        """Lets what a busy caller has issued leave."""
        if self.outgoing.is_standing_by:
            with uninterrupted():
                self.outgoing.flush()
        else:
            time.sleep(0)  # Yields the interpreter to the sending thread.

    def check(self) -> None:
        if self.failure is not None:
            raise self._failures.report(self.failure)

    def fail(self, failure: Failure, is_closed: bool = False) -> None:
        """Wakes every waiter. The first failure stays, unless the session is now closed."""
        if is_closed:
            self._apply(Intent.CLOSE)
        if is_closed or self.failure is None:
            self.failure = failure
        for box in self._boxes.copy():
            box.put(self.failure)

    def close(self, farewell_seconds: float) -> None:
        """Gives the worker that long to free the session. If it cannot be told, the lease frees the session."""
        self._chores.put(farewell_seconds)

    def join(self) -> None:
        self._supervisor.join()

    def on_opened(self, opened: pb.Opened) -> None:
        before = self.state
        self._apply(opened)
        if cause := self.state.cause:
            raise cause
        if before.phase is Phase.RECONNECTING:
            if opened.sends_heartbeats:  # Without them, a read whose value does not exist yet would look the same.
                self._fail_hopeless_reads(before.outage.details)
            self.ask_again()
        self.opened = self.opened or opened
        self._wake(answers=())

    def is_waiting(self) -> bool:
        """Whether a caller waits for the worker, or the worker has not acknowledged some batch."""
        return bool(self._boxes) or self.outgoing.has_unsettled

    def note_progress(self) -> None:
        """The worker's replies get through."""
        self._unanswered = _NO_STALL

    def ask_again(self) -> None:
        """Repeats the reads that callers wait for, whose answers may have gone to an earlier connection."""
        for read in set().union(*filter(None, self._boxes.copy().values())):
            self.outgoing.add_awaited(read)

    def on_reply(self, reply: pb.SessionReply) -> None:
        """Callers wake last, so that they find the whole reply applied."""
        if reply.notice > self.outgoing.notices_seen:
            for op_id in reply.copied:
                self._owner.pins.pop(op_id, None)
            for failure in reply.failures:
                self._owner.on_failure(Failure.from_proto(failure))
            self.outgoing.notices_seen = reply.notice
        if reply.settled:
            self.outgoing.acknowledge(reply.settled, reply.finished)
        if reply.answers:
            self._unanswered = _NO_STALL
        self._wake(reply.answers)

    def _fail_hopeless_reads(self, details: str) -> None:
        """Called at each resumption. An answer that never gets through fails its read, and spares the session."""
        readers = [box for box, reads in self._boxes.copy().items() if reads]
        is_stuck = readers and self._weight_at_opening == self.outgoing.settled_weight
        self._weight_at_opening = self.outgoing.settled_weight
        self._unanswered = self._unanswered.after(details, time.monotonic()) if is_stuck else _NO_STALL
        if verdict := self._unanswered.verdict:
            self._unanswered = _NO_STALL
            for box in readers:
                box.put(Failure.of(UnavailableError(f"Reading failed on {self._owner}: {verdict}")))

    def _do_own_io(self, is_done: Callable[[], object], deadline: Deadline) -> None:
        if (poller := self.poller) and self.failure is None:
            with uninterrupted():
                self.outgoing.flush(will_wait=True)
                if poller.wait(is_done, deadline.capped(_OWN_IO_SECONDS)) and len(self._boxes) > 1:
                    poller.hand_back()

    def _wake(self, answers: Collection[pb.Answer]) -> None:
        for box, reads in self._boxes.copy().items():
            if reads is None:
                box.put(None)
            else:
                for answer in answers:
                    if answer.read in reads:
                        box.put(answer)

    def _apply(self, event: Event) -> None:
        """Compare and swap: no other thread or signal handler can run between the test and the assignment."""
        while True:
            before = self.state
            after = before.after(event, time.monotonic())
            if self.state is before:
                self.state = after
                return

    def _supervise(self) -> None:
        """Starts threads and cancels calls for the callers, because Ctrl-C must not land inside either."""
        receiver = _new_thread(self._keep_connected)
        receiver.start()
        while callable(chore := self._chores.get()):
            chore()
        self.transport.interrupt(str(self.state.cause or "the session was closed"))
        receiver.join()
        self.outgoing.abandon()
        self.transport.close(self, chore)
        self.transport.channel.close()
        self.transport.bulk_channel.close()

    def _keep_connected(self) -> None:
        try:
            while (state := self.state).wants_connection:
                time.sleep(state.outage.pause or state.stall.pause or self._unanswered.pause)
                if state.may_have_moved:
                    self.transport.channel.address = self.transport.bulk_channel.address = self._owner.relocate()
                self.opening.epoch, self.opening.resumed_incarnation = state.epoch, state.incarnation
                try:
                    self.transport.serve(self, state.outage.connect_seconds(time.monotonic()))
                except (ConnectionDropped, CallFailed) as error:
                    self._apply(error.with_traceback(None))
        finally:
            # This has an effect only after an unexpected exception, which must not leave callers waiting.
            self._apply(CallFailed("the client failed to process a reply", grpc.StatusCode.INTERNAL))
            if cause := self.state.cause:
                self._owner.on_loss(self, cause)
                self.close(farewell_seconds=0)


def _new_thread(target: Callable[[], None]) -> threading.Thread:
    return threading.Thread(target=target, name="teletensor-link", daemon=True)
