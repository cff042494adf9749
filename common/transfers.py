"""Moves a large value to or from a worker: on the direct connection while that suits, and otherwise in gRPC chunks.

Either way continues from where the other stopped.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from teletensor.common import chunks
from teletensor.common.chunks import Meter
from teletensor.common.dialing import RetryingCall
from teletensor.common.direct.bulk import BulkSockets
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.outages import GRACE_SECONDS, CallFailed, ConnectionDropped
from teletensor.common.transport import SERVICE
from teletensor.protos.worker_pb2 import DownloadRequest, TransferOffer, TransferRequest, UploadReply, UploadRequest

# An upload fails after this long without progress. Noticing one silent connection takes most of a grace period.
_STUCK_SECONDS = 3 * GRACE_SECONDS


def download(call: RetryingCall, request: DownloadRequest, array: HostArray, meter: Meter = lambda _: None) -> None:
    """Fills all of `array`, or raises."""
    assembly, route = chunks.Assembly(array), call.channel.route

    def receive(sockets: BulkSockets, offer: TransferOffer) -> None:
        request.for_peer = False  # The worker has counted the bytes by now.
        sockets.dial(route, offer)
        sockets.receive(assembly, meter)

    def start(channel: grpc.Channel) -> Any:
        request.offset = assembly.filled
        return channel.unary_stream(f"/{SERVICE}/Download", DownloadRequest.SerializeToString)(
            request, metadata=call.metadata
        )

    def finish(replies: Iterable[bytes]) -> None:
        for chunk in replies:
            assembly.write(assembly.filled, chunk)
            call.note_contact()
            meter(assembly.filled)
            if route.suits(array.nbytes - assembly.filled):
                return
        assembly.result()

    while assembly.filled < array.nbytes:
        if route.suits(array.nbytes - assembly.filled):
            request.offset = assembly.filled
            _directly(call, TransferRequest(download=request), BulkSockets(request.offset, array.nbytes), receive)
        if assembly.filled < array.nbytes:
            call.run(start, finish)


def upload(call: RetryingCall, header: UploadRequest.Header, array: HostArray, dtype: DType, meter: Meter) -> None:
    arrived, route, header.resumable = 0, call.channel.route, True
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

    def start(channel: grpc.Channel) -> Any:
        nonlocal must_ask
        first = UploadRequest(header=header).SerializeToString()
        requests = itertools.chain([first], () if must_ask else metered(arrived))
        must_ask = True
        method: Any = channel.stream_unary(f"/{SERVICE}/Upload", None, UploadReply.FromString)
        return method.future(requests, metadata=call.metadata)

    advanced_at = time.monotonic()
    while arrived < array.nbytes:
        header.offset, must_ask = arrived, False
        if route.suits(array.nbytes - arrived):
            if _directly(call, TransferRequest(upload=header), BulkSockets(arrived, array.nbytes), send):
                return
            advanced_at = time.monotonic()
        received = call.run(start, lambda reply: reply.result().received)
        # Now, because the next call may last for hours and reports its progress only at its end.
        call.note_contact()
        if received > arrived:
            advanced_at = time.monotonic()
        elif time.monotonic() - advanced_at > _STUCK_SECONDS:
            raise CallFailed("its connections keep dropping before a single chunk gets through")
        arrived = received


def _directly(
    call: RetryingCall,
    request: TransferRequest,
    sockets: BulkSockets,
    move: Callable[[BulkSockets, TransferOffer], None],
) -> bool:
    """Tries the direct connection once, and returns whether all the rest has moved."""

    def start(channel: grpc.Channel) -> Any:
        serialize, parse = TransferRequest.SerializeToString, TransferOffer.FromString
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
