"""The transport to a teletensor worker: one `Session` call per connection, and transfers by lane or in chunks."""

import contextlib
import queue
from collections.abc import Iterable, Iterator
from typing import NoReturn

from teletensor.client.support.deadline import Deadline
from teletensor.client.transport.stream import Stream
from teletensor.common import transfers
from teletensor.common.addresses import Address
from teletensor.common.dialing import Channel, Dialer, RetryingCall
from teletensor.common.outages import CallFailed, ConnectionDropped, Symptom
from teletensor.protos import worker_pb2 as pb
from teletensor.protos.worker_pb2_grpc import WorkerStub


class GrpcTransport:
    upload = staticmethod(transfers.upload)
    download = staticmethod(transfers.download)

    def __init__(self, dialer: Dialer, address: Address) -> None:
        self.channel, self.bulk_channel = Channel(dialer, address), Channel(dialer, address)
        self._call = RetryingCall(self.channel)

    def serve(self, stream: Stream, connect_seconds: float) -> NoReturn:
        first = pb.SessionRequest(open=stream.opening, notices_seen=stream.outgoing.notices_seen)
        batches: queue.SimpleQueue[Iterable[pb.SessionRequest]] = queue.SimpleQueue()

        def requests() -> Iterator[pb.SessionRequest]:
            yield first
            yield from batches.get()  # Once the worker has said which batches it lacks.

        def receive(replies: Iterator[pb.SessionReply]) -> None:
            if reply := next(replies, None):
                batches.put(stream.outgoing.batches(after=reply.opened.received))
                stream.on_opened(reply.opened)
            for reply in replies:
                stream.on_reply(reply)

        try:
            self._call.try_once(
                lambda channel: WorkerStub(channel).Session(requests(), metadata=self._call.metadata),
                receive,
                connect_seconds,
            )
        finally:
            batches.put(())
        raise ConnectionDropped(Symptom.BROKEN, "it ended the stream")

    def interrupt(self, reason: str) -> None:
        self._call.cancel()

    def close(self, stream: Stream, farewell_seconds: float) -> None:
        if farewell_seconds:
            request = pb.EndRequest(session_id=stream.opening.session_id, task=stream.opening.task)
            call, deadline = RetryingCall(self.channel, tries_once=stream.opened is None), Deadline(farewell_seconds)
            with contextlib.suppress(CallFailed):
                call.run(lambda channel: WorkerStub(channel).End.future(request, deadline.remaining(), call.metadata))

    def describe(self, call: RetryingCall, request: pb.DescribeRequest) -> pb.Description:
        return call.run(lambda channel: WorkerStub(channel).Describe.future(request, metadata=call.metadata))
