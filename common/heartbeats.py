"""Heartbeats: small messages that a worker sends twice a second on each connection.

gRPC pings a connection that has been quiet for 2 s, and drops it if the answer takes 6 s. A port forward may buffer
megabytes, so on a slow link the ping, or its answer, can wait for longer than that behind data. But anything that
arrives postpones the ping. With heartbeats, gRPC pings only a worker that has stopped sending. That leaves a worker
which sends but receives nothing, and a `Monitor` looks out for that.

`Session` and `Exchange` carry their own. A connection for transfers gets them from a `Heartbeat` call.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

import grpc

from teletensor.common.transport import SERVICE, Metadata
from teletensor.protos.worker_pb2 import Heartbeat, HeartbeatReply, HeartbeatRequest

SECONDS = 0.5
METHOD = f"/{SERVICE}/Heartbeat"
# The heartbeats before a probe, and those for which it may go unanswered. They match the times of gRPC's pings.
QUIET_BEATS, PROBE_BEATS = 4, 12
# Between two heartbeats: more than pings and a probe, and less than one full packet.
_LEAST_DATA_BYTES = 512
_CLOCK_DRIFT = 0.001
# As metadata, a timeout binds only the worker. A real deadline would also end the call at this end.
_EXPIRES = ("grpc-timeout", "100m")


def probe(channel: grpc.Channel, metadata: Metadata) -> Any:
    """Starts a call that ends once it has reached the worker. gRPC's own threads end it, if the GIL is held."""
    method: Any = channel.unary_stream(METHOD)
    return method(b"", metadata=(*metadata, _EXPIRES))


class Monitor:
    """Reads one call's heartbeats, and drops the connection if this side's bytes have stopped reaching the worker.

    It sends a probe, and gives up if that goes unanswered for `PROBE_BEATS` heartbeats. One counts only if:

    - The worker sent the heartbeat after the probe left. On a slow link, heartbeats may be many seconds old.
    - The heartbeat shows that no data has arrived. Otherwise the probe is queued behind that data.
    - No other probe of this process is so queued. A tunnel may put its connections to all workers into one queue.
    - It did not come in a burst, as to a process that was stalled.
    """

    _queue_seen_at: ClassVar[float] = -math.inf

    def __init__(
        self,
        start_probe: Callable[[], Any],
        is_waiting: Callable[[], object],
        drop: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`is_waiting` tells whether anything depends on the connection now. An idle one gets no probes."""
        self._start_probe, self._is_waiting, self._drop, self._clock = start_probe, is_waiting, drop, clock
        self._probe: Any = None
        self._beats = self._bytes_received = 0
        self._heard_at = self._counted_at = clock()
        self._worker_time = self._probed_at = -math.inf  # These two are on the worker's clock.

    def note(self, heartbeat: Heartbeat) -> None:
        now = self._clock()
        self._worker_time = max(heartbeat.seconds, self._worker_time + (now - self._heard_at) * (1 - _CLOCK_DRIFT))
        has_data = abs(heartbeat.bytes_received - self._bytes_received) >= _LEAST_DATA_BYTES
        self._heard_at, self._bytes_received = now, heartbeat.bytes_received
        if not heartbeat.bytes_received or (self._probe is not None and self._probe.done()):
            self._probe, self._beats = None, 0
        elif self._probe is None:
            # Data that nobody waits for, as after Ctrl-C, may still hold up other connections.
            self._beats += bool(has_data or self._is_waiting())
            if self._beats >= QUIET_BEATS:
                with contextlib.suppress(ValueError):  # The channel is closed.
                    self._probe = self._start_probe()
                self._beats, self._probed_at, self._counted_at = 0, self._worker_time, now
        elif has_data:
            self._beats, self._counted_at, Monitor._queue_seen_at = 0, now, now
        elif heartbeat.seconds > self._probed_at and now - self._counted_at > SECONDS / 2:
            self._beats = 0 if Monitor._queue_seen_at > self._counted_at else self._beats + 1
            self._counted_at = now
            if self._beats >= PROBE_BEATS:
                self._drop()


class Listener:
    """Receives heartbeats until the connection ends.

    Attributes:
        has_begun: Set at the first heartbeat, or when none will come.
        was_cut: The call has ended, and another may do better. gRPC reconnects an idle channel without telling anyone.
    """

    def __init__(self, channel: grpc.Channel, request: HeartbeatRequest, metadata: Metadata, monitor: Monitor) -> None:
        self.has_begun = threading.Event()
        self.was_cut = False
        self._monitor = monitor
        method: Any = channel.unary_stream(METHOD, HeartbeatRequest.SerializeToString, HeartbeatReply.FromString)
        self._call = method(request, metadata=metadata)
        try:
            threading.Thread(target=self._receive, name="teletensor-heartbeat", daemon=True).start()
        except RuntimeError:  # The process is out of threads.
            self._call.cancel()
            self._end()

    def _receive(self) -> None:
        with contextlib.suppress(grpc.RpcError):
            for reply in self._call:
                self.has_begun.set()
                self._monitor.note(reply.heartbeat)
        self._end()

    def _end(self) -> None:
        self.was_cut = self._call.code() is not grpc.StatusCode.UNIMPLEMENTED  # As on a worker of the first release.
        self.has_begun.set()
