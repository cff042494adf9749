"""The transport to a teletensor worker: one `Session` call per connection, and transfers beside it."""

import contextlib
from typing import NoReturn

from teletensor.client.support.deadline import Deadline
from teletensor.client.transport.session_call import SessionCall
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
        self.channel, self.bulk_channel = Channel.pair(dialer, address)
        self._call = RetryingCall(self.channel)

    def serve(self, stream: Stream, connect_seconds: float) -> NoReturn:
        call = SessionCall(stream, self._call, self.bulk_channel.route)
        try:
            self._call.try_once(
                lambda channel: WorkerStub(channel).Session(call.requests(), metadata=self._call.metadata),
                call.receive,
                connect_seconds,
            )
        finally:
            call.close()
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
