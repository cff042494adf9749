"""Moves a large value to or from a worker: on the direct connection while that suits, and otherwise in gRPC chunks.

Either way continues from where the other stopped.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from teletensor.common import chunks
from teletensor.common.chunks import Meter
from teletensor.common.dialing import RetryingCall
from teletensor.common.direct.bulk import BulkSockets
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.outages import CallFailed, ConnectionDropped
from teletensor.common.transport import SERVICE
from teletensor.protos.worker_pb2 import (
    DownloadRequest,
    HeartbeatRequest,
    TransferOffer,
    TransferRequest,
    UploadReply,
    UploadRequest,
)


def download(call: RetryingCall, request: DownloadRequest, array: HostArray, meter: Meter = lambda _: None) -> None:
    """Fills all of `array`, or raises."""
    assembly, route = chunks.Assembly(array), call.channel.route
    beats = HeartbeatRequest(session_id=request.session_id, for_peer=request.for_peer)

    def receive(sockets: BulkSockets, offer: TransferOffer) -> None:
        request.for_peer = False  # The worker has counted the bytes by now.
        sockets.dial(route, offer)
        sockets.receive(assembly, meter)

    def start(channel: grpc.Channel) -> Any:
        request.offset = assembly.filled
        call.channel.heartbeat(channel, beats)
        return channel.unary_stream(f"/{SERVICE}/Download", DownloadRequest.SerializeToString)(
            request, metadata=call.metadata
        )

    def finish(replies: Any) -> None:
        replies.initial_metadata()  # Waits for the worker's first bytes. A whole chunk may take too long.
        if not replies.done():
            call.bear_witness()
        for chunk in replies:
            assembly.write(assembly.filled, chunk)
            call.note_progress()
            meter(assembly.filled)
            if route.suits(array.nbytes - assembly.filled):
                return
        assembly.result()

    while assembly.filled < array.nbytes:
        if route.suits(array.nbytes - assembly.filled):
            request.offset = assembly.filled
            sockets = BulkSockets(request.offset, array.nbytes)
            if not _directly(call, beats, TransferRequest(download=request), sockets, receive) and sockets.is_local:
                assembly.filled = request.offset  # The worker has not confirmed that its pages stayed the same.
        if assembly.filled < array.nbytes:
            call.run(start, finish)


def upload(call: RetryingCall, header: UploadRequest.Header, array: HostArray, dtype: DType, meter: Meter) -> None:
    arrived, route, header.resumable = 0, call.channel.route, True
    beats = HeartbeatRequest(session_id=header.session_id)
    must_ask = False  # After a broken try, the next call sends nothing, and only asks how much has arrived.

    def send(sockets: BulkSockets, offer: TransferOffer) -> None:
        nonlocal must_ask
        sockets.dial(route, offer)
        must_ask = True
        sockets.send(array, dtype, meter)

    def metered(offset: int) -> Iterator[bytes]:
        for chunk in chunks.split(array, dtype, offset):
            meter(offset)
            yield chunk
            offset += chunks.CHUNK_BYTES
            if route.suits(array.nbytes - offset):
                return

    def requests(first: bytes, heartbeat: threading.Event, data: Iterable[bytes]) -> Iterator[bytes]:
        yield first
        heartbeat.wait()  # Or else the request for heartbeats might queue behind the data.
        yield from data

    def start(channel: grpc.Channel) -> Any:
        nonlocal must_ask
        first, data = UploadRequest(header=header).SerializeToString(), () if must_ask else metered(arrived)
        must_ask = True
        heartbeat = call.channel.heartbeat(channel, beats)
        method: Any = channel.stream_unary(f"/{SERVICE}/Upload", None, UploadReply.FromString)
        return method.future(requests(first, heartbeat, data), metadata=call.metadata)

    while arrived < array.nbytes:
        header.offset, must_ask = arrived, False
        suits = route.suits(array.nbytes - arrived)
        if suits and _directly(call, beats, TransferRequest(upload=header), BulkSockets(arrived, array.nbytes), send):
            return
        received = call.run(start, lambda reply: reply.result().received)
        # Now, because the next call may last for hours and reports its progress only at its end.
        if received > arrived:
            call.note_progress()
        else:
            call.note_contact()
        arrived = received


def _directly(
    call: RetryingCall,
    beats: HeartbeatRequest,
    request: TransferRequest,
    sockets: BulkSockets,
    move: Callable[[BulkSockets, TransferOffer], None],
) -> bool:
    """Tries the direct connection once, and returns whether all the rest has moved."""

    def start(channel: grpc.Channel) -> Any:
        serialize, parse = TransferRequest.SerializeToString, TransferOffer.FromString
        if not call.channel.route.is_local:
            call.channel.heartbeat(channel, beats)
        method: Any = channel.unary_stream(f"/{SERVICE}/Transfer", serialize, parse)
        return method(request, metadata=call.metadata)

    def finish(offers: Any) -> bool:
        if (offer := next(offers, None)) is None:
            return False
        call.note_contact()
        with sockets:
            offers.add_done_callback(lambda _: sockets.cut())
            try:
                move(sockets, offer)
            except OSError:
                if offers.done():
                    next(offers, None)  # Raises why the call ended, which tells how long the worker has been gone.
                return False
        return next(offers, None) is None

    try:
        if call.try_once(start, finish):
            return True
    except ConnectionDropped as drop:
        call.back_off(drop)
    except CallFailed as failed:
        if failed.code not in (grpc.StatusCode.UNIMPLEMENTED, grpc.StatusCode.ABORTED):
            raise
    call.channel.route.rest()
    return False
