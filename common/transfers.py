"""Moves a large value over a `Channel`: by the local lane if there is one, and otherwise in chunks.

After a broken lane or a dropped connection, chunks continue from where the transfer stopped.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grpc

from teletensor.common import chunks, lanes
from teletensor.common.chunks import Meter
from teletensor.common.dialing import RetryingCall
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.outages import GRACE_SECONDS, CallFailed, ConnectionDropped
from teletensor.common.transport import SERVICE
from teletensor.protos.worker_pb2 import DownloadRequest, LaneOffer, LaneRequest, UploadReply, UploadRequest

# How long a channel keeps to chunks after a lane was declined or broke. Not for ever, since the cause may pass.
LANE_REST_SECONDS = 60
# An upload fails after this long without progress. Noticing one silent connection takes most of a grace period.
_STUCK_SECONDS = 3 * GRACE_SECONDS


def download(call: RetryingCall, request: DownloadRequest, array: HostArray, meter: Meter = lambda _: None) -> None:
    """Fills all of `array`, or raises."""
    assembly = chunks.Assembly(array)

    def receive(lane: lanes.Lane) -> None:
        request.for_peer = False  # The worker has counted the bytes by now.
        lane.receive(assembly, meter)

    if _by_lane(call, LaneRequest(download=request), array.nbytes, receive):
        return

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
        assembly.result()

    call.run(start, finish)


def upload(call: RetryingCall, header: UploadRequest.Header, array: HostArray, dtype: DType, meter: Meter) -> None:
    arrived = 0
    must_ask = False  # After a broken try, the next call sends nothing, and only asks how much has arrived.

    def send(lane: lanes.Lane) -> None:
        nonlocal must_ask
        must_ask = True
        lane.send(array, dtype, meter)

    if _by_lane(call, LaneRequest(upload=header), array.nbytes, send):
        return

    def metered(offset: int) -> Iterator[bytes]:
        for number, chunk in enumerate(chunks.split(array, dtype, offset)):
            meter(offset + number * chunks.CHUNK_BYTES)
            yield chunk

    def start(channel: grpc.Channel) -> Any:
        nonlocal must_ask
        header.offset, header.resumable = arrived, True
        first = UploadRequest(header=header).SerializeToString()
        requests = itertools.chain([first], () if must_ask else metered(arrived))
        must_ask = True
        method: Any = channel.stream_unary(f"/{SERVICE}/Upload", None, UploadReply.FromString)
        return method.future(requests, metadata=call.metadata)

    advanced_at = time.monotonic()
    while (received := call.run(start, lambda reply: reply.result().received)) < array.nbytes:
        # Now, because the next call may last for hours and reports its progress only at its end.
        call.note_contact()
        if received > arrived:
            advanced_at = time.monotonic()
        elif time.monotonic() - advanced_at > _STUCK_SECONDS:
            raise CallFailed("its connections keep dropping before a single chunk gets through")
        arrived, must_ask = received, False


def _by_lane(call: RetryingCall, request: LaneRequest, size: int, move: Callable[[lanes.Lane], None]) -> bool:
    """Tries the lane once, and returns whether the whole value has moved."""
    if time.monotonic() < call.channel.lane_due or not lanes.place():
        return False
    request.place, request.pid = lanes.place(), os.getpid()

    def start(channel: grpc.Channel) -> Any:
        method: Any = channel.unary_stream(f"/{SERVICE}/Lane", LaneRequest.SerializeToString, LaneOffer.FromString)
        return method(request, metadata=call.metadata)

    def finish(offers: Any) -> bool:
        if (offer := next(offers, None)) is None:
            return False
        call.note_contact()
        with lanes.Lane() as lane:
            offers.add_done_callback(lambda _: lane.cut())
            try:
                lane.dial(offer, size)
                move(lane)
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
    call.channel.lane_due = time.monotonic() + LANE_REST_SECONDS
    return False
