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


class Listener:
    """Receives heartbeats until the connection ends.

    Attributes:
        has_begun: Set at the first heartbeat, or when none will come.
        was_cut: The call has ended, and another may do better. gRPC reconnects an idle channel without telling anyone.
    """

    def __init__(self, channel: grpc.Channel, request: HeartbeatRequest, metadata: Metadata) -> None:
        self.has_begun = threading.Event()
        self.was_cut = False
        method: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(METHOD)
        self._call = method(request.SerializeToString(), metadata=metadata)
        try:
            threading.Thread(target=self._receive, name="teletensor-heartbeat", daemon=True).start()
        except RuntimeError:  # The process is out of threads.
            self._call.cancel()
            self._end()

    def _receive(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            for _ in self._call:
                self.has_begun.set()
        self._end()

    def _end(self) -> None:
        self.was_cut = self._call.code() is not grpc.StatusCode.UNIMPLEMENTED  # As on a worker of the first release.
        self.has_begun.set()
