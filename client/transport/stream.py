"""One life of a session on one worker: its op stream, resumed over as many connections as it takes.

Batches are numbered and kept until they are settled, so after a dropped connection each applies exactly once.
Reads are asked again, and the worker repeats the notices that did not arrive. Once `failure` is set, it is for good.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import grpc

from teletensor.client.support.deadline import Deadline
from teletensor.client.transport.batching import Outgoing
from teletensor.client.transport.failures import FailureLog
from teletensor.client.transport.pace import Pace
from teletensor.common.addresses import Address
from teletensor.common.dialing import Broken, Errand, Line
from teletensor.common.failure import Failure
from teletensor.protos import worker_pb2 as pb
from teletensor.protos.worker_pb2_grpc import WorkerStub


class Owner(Protocol):
    """Its methods are called on the stream's thread."""

    pins: dict[int, object]

    def relocate(self) -> Address: ...

    def on_open(self, stream: "Stream", opened: pb.Opened) -> None: ...

    def on_failure(self, failure: Failure) -> None: ...

    def on_end(self, stream: "Stream", cause: Broken) -> None: ...


class Stream:
    def __init__(self, owner: Owner, line: Line, opening: pb.Open, failures: FailureLog, pace: Pace) -> None:
        """The first epoch waits for a worker that is not up yet, until it is closed. A later one tries once."""
        self.line = line
        self.opening = opening
        self.opened: pb.Opened | None = None
        self.failure: Failure | None = None
        self.outgoing = Outgoing(pace)
        self.errand = Errand(line, is_hasty=opening.epoch > 0)
        self._owner = owner
        self._failures = failures
        # A box gets the answer to its read, if it has one, or else the stream's failure.
        self._boxes: dict[queue.SimpleQueue[Any], int | None] = {}
        self._observers: set[queue.SimpleQueue[None]] = set()
        self._farewell_seconds = 0.0
        self._closings: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._supervisor = threading.Thread(target=self._supervise, name="teletensor-link", daemon=True)

    def start(self) -> None:
        self._supervisor.start()

    def read(self, read: int, deadline: Deadline) -> pb.Answer:
        """Waits until a handle has a value, and raises if it has a failure. A negated key omits the content."""
        box: queue.SimpleQueue[pb.Answer | Failure] = queue.SimpleQueue()
        try:
            self._boxes[box] = read
            self.outgoing.add_awaited(read)
            return self._checked(self._await(box, deadline))
        finally:
            self._boxes.pop(box, None)

    def read_all(self, reads: Sequence[int], deadline: Deadline) -> list[pb.Answer]:
        """Several reads in one round trip."""
        boxes: list[queue.SimpleQueue[pb.Answer | Failure]] = [queue.SimpleQueue() for _ in reads]
        try:
            for read, box in zip(reads, boxes, strict=True):
                self._boxes[box] = read
                self.outgoing.add_awaited(read)
            return [self._checked(self._await(box, deadline)) for box in boxes]
        finally:
            for box in boxes:
                self._boxes.pop(box, None)

    def take(self, box: "queue.SimpleQueue[Any]", deadline: Deadline) -> Any:
        """Waits for what another thread puts in the box, unless the stream fails first."""
        try:
            self._boxes[box] = None
            return self._await(box, deadline)
        finally:
            self._boxes.pop(box, None)

    def wait_until(self, condition: Callable[[], object], deadline: Deadline) -> None:
        """Returns when the condition, which replies change, holds or the stream has failed."""
        if self.failure is not None or condition():
            return
        box: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self._observers.add(box)
            while self.failure is None and not condition():
                deadline.take(box, self._owner)
        finally:
            self._observers.discard(box)

    def describe(self, errand: Errand, request: pb.DescribeRequest) -> pb.Description:
        description: pb.Description = errand.run(
            lambda channel: WorkerStub(channel).Describe.future(request, metadata=errand.metadata),
            lambda call: call.result(),
        )
        return description

    def check(self) -> None:
        if self.failure is not None:
            raise self._failures.report(self.failure)

    def fail(self, failure: Failure) -> None:
        self.failure = self.failure or failure
        for box in self._boxes.copy():
            box.put(self.failure)
        self._notify()

    def close(self, farewell_seconds: float) -> None:
        """Has the worker end the session, and gives it that long to free it. Else its lease will."""
        self._farewell_seconds = farewell_seconds
        self._closings.put(None)

    def join(self) -> None:
        self._supervisor.join()

    def _await(self, box: "queue.SimpleQueue[Any]", deadline: Deadline) -> Any:
        outcome = self.failure or deadline.take(box, self._owner)
        if type(outcome) is Failure:
            raise self._failures.report(outcome)
        return outcome

    def _checked(self, answer: pb.Answer) -> pb.Answer:
        if answer.HasField("failure"):
            raise self._failures.report(Failure.from_proto(answer.failure))
        return answer

    def _supervise(self) -> None:
        """Does the closing, so that no caller's thread is inside gRPC when Ctrl-C comes."""
        receiver = threading.Thread(target=self._keep_up, name="teletensor-link", daemon=True)
        receiver.start()
        self._closings.get()
        self.errand.cancel()
        receiver.join()
        if self._farewell_seconds:
            self._say_farewell(Deadline(self._farewell_seconds))
        self.line.close()

    def _say_farewell(self, deadline: Deadline) -> None:
        request = pb.EndRequest(session_id=self.opening.session_id, task=self.opening.task)
        errand = Errand(self.line, is_hasty=self.opened is None)
        with contextlib.suppress(Broken):
            errand.run(
                lambda channel: WorkerStub(channel).End.future(request, deadline.remaining(), errand.metadata),
                lambda call: call.result(),
            )

    def _keep_up(self) -> None:
        cause = Broken(grpc.StatusCode.INTERNAL, "the client failed to take in a reply")
        try:
            while True:
                if self.opening.epoch or self.errand.last_failure:  # The worker may have been restarted elsewhere.
                    self.line.move(self._owner.relocate())
                try:
                    self.errand.run(self._connect, self._receive)
                except Broken as broken:
                    if self.opened or self.opening.epoch or not broken.may_pass:
                        cause = broken.with_traceback(None)
                        return
                    self.errand.progressed()
        finally:
            if self.failure is None:
                self._owner.on_end(self, cause)
            self.outgoing.abandon()
            self._closings.put(None)

    def _connect(self, channel: grpc.Channel) -> Any:
        if self.opened is not None:
            self.opening.resumed_incarnation = self.opened.incarnation
        first = pb.SessionRequest(open=self.opening, notices_seen=self.outgoing.notices_seen)
        self._batches: queue.SimpleQueue[Iterable[pb.SessionRequest]] = queue.SimpleQueue()
        return WorkerStub(channel).Session(_requests(first, self._batches), metadata=self.errand.metadata)

    def _receive(self, replies: Iterator[pb.SessionReply]) -> None:
        try:
            for reply in replies:
                self._begin(reply.opened)
                break
            for reply in replies:
                self._take(reply)
        finally:
            self._batches.put(())

    def _begin(self, opened: pb.Opened) -> None:
        self.errand.progressed()
        self._batches.put(self.outgoing.batches(after=opened.received))
        if self.opened is None:
            self._announce(opened)
        else:
            for read in filter(None, self._boxes.copy().values()):
                self.outgoing.add_awaited(read)

    def _announce(self, opened: pb.Opened) -> None:
        self._owner.on_open(self, opened)
        self.opened = opened
        self._notify()

    def _take(self, reply: pb.SessionReply) -> None:
        """Answers come last, so that whoever wakes finds everything else in this reply counted in."""
        if reply.notice:
            for op_id in reply.copied:
                self._owner.pins.pop(op_id, None)
            for failure in reply.failures:
                self._owner.on_failure(Failure.from_proto(failure))
            self.outgoing.notices_seen = reply.notice
        if reply.settled:
            self.outgoing.acknowledge(reply.settled, reply.finished)
        if self._observers:
            self._notify()
        for answer in reply.answers:
            read = answer.read
            for box, wanted in self._boxes.copy().items():
                if wanted == read:
                    box.put(answer)

    def _notify(self) -> None:
        for box in self._observers.copy():
            box.put(None)


def _requests(
    first: pb.SessionRequest, batches: "queue.SimpleQueue[Iterable[pb.SessionRequest]]"
) -> Iterator[pb.SessionRequest]:
    yield first
    yield from batches.get()  # Once the worker has said which it lacks.
