"""Heartbeats: empty messages that a worker sends on each connection while it has nothing else to send.

gRPC pings a connection that has been quiet for 2 s, and drops it if the answer takes 6 s. A port forward may buffer
megabytes, so on a slow link the ping, or its answer, can wait for longer than that behind data. But anything that
arrives postpones the ping. With heartbeats, gRPC pings only a worker that has stopped sending.

`Session` and `Exchange` carry their own. A connection for transfers gets them from a `Heartbeat` call.
"""

import contextlib
import threading

import grpc

from teletensor.common.transport import SERVICE, Metadata
from teletensor.protos.worker_pb2 import HeartbeatRequest

SECONDS = 0.5
METHOD = f"/{SERVICE}/Heartbeat"


def listen(channel: grpc.Channel, request: HeartbeatRequest, metadata: Metadata) -> threading.Event:
    """Receives heartbeats until the channel closes. The event is set at the first one, or when none will come."""
    has_begun = threading.Event()
    call: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(METHOD)
    beats = call(request.SerializeToString(), metadata=metadata)

    def receive() -> None:
        with contextlib.suppress(grpc.RpcError):  # A worker of the first release has no such call.
            for _ in beats:
                has_begun.set()
        has_begun.set()

    try:
        threading.Thread(target=receive, name="teletensor-heartbeat", daemon=True).start()
    except RuntimeError:  # The process is out of threads.
        beats.cancel()
        has_begun.set()
    return has_begun
