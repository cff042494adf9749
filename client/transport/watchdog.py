"""Notices a worker that is frozen behind an HTTP/2 proxy, which answers gRPC's pings in the worker's place.

Missing heartbeats do not prove it, since a worker that holds the GIL sends none. So the watchdog then makes a call that
the proxy must pass on, and that gRPC's own threads on the worker end, because its time is up. The call has a connection
of its own, with short limits. If the link is clogged or no proxy is in the way, that connection fails, which proves
nothing. Only a call that hangs on a healthy connection does.

It counts ticks instead of seconds, so that a client which was itself stalled gives nobody up on waking.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import grpc

from teletensor.common import heartbeats
from teletensor.common.dialing import Channel, RetryingCall
from teletensor.common.outages import CallFailed, ConnectionDropped

_TICK_SECONDS = 0.5
QUIET_TICKS, PROBE_TICKS = 4, 13
_CONNECT_SECONDS = 2.5
# Together with the 2 s before a ping, a connection that does not work fails well within `PROBE_TICKS`.
_SHORT_LIMITS = (("grpc.keepalive_timeout_ms", 2000), ("grpc.http2.ping_timeout_ms", 2000))
_VERDICT = "it is frozen or unreachable: the proxy in front of it answers, but nothing comes from the worker"


class Watchdog:
    """Watches one connection's stream. Its receiver sets `has_heard` at every reply."""

    def __init__(self, channel: Channel, give_up: Callable[[str], None]) -> None:
        self.has_heard = False
        self._channel = Channel(dataclasses.replace(channel.dialer, options=_SHORT_LIMITS), channel.address)
        self._probe = RetryingCall(self._channel)
        self._give_up = give_up
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="teletensor-watchdog", daemon=True)
        with contextlib.suppress(RuntimeError):  # The process is out of threads.
            self._thread.start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._probe.cancel()
        if self._thread.is_alive():
            self._thread.join()

    def _watch(self) -> None:
        quiet = 0
        with contextlib.closing(self._channel):
            while not self._is_stopped.wait(_TICK_SECONDS):
                quiet, self.has_heard = 0 if self.has_heard else quiet + 1, False
                if quiet >= QUIET_TICKS:
                    quiet = 0
                    with contextlib.suppress(ConnectionDropped, CallFailed):
                        self._probe.try_once(self._start_probe, self._await_probe, _CONNECT_SECONDS)

    def _start_probe(self, channel: grpc.Channel) -> Any:
        return heartbeats.probe(channel, self._probe.metadata)

    def _await_probe(self, call: Any) -> None:
        has_ended = threading.Event()
        call.add_done_callback(lambda _: has_ended.set())
        if any(has_ended.wait(_TICK_SECONDS) or self.has_heard for _ in range(PROBE_TICKS)):
            if call.done():
                call.result()  # Raises, so that a connection which has failed is replaced.
        else:
            self._give_up(_VERDICT)
