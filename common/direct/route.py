"""Dials one worker's direct connection, and remembers what works.

A filtered port takes seconds to fail, so only a background thread tries one out. Transfers use an endpoint once it is
known to answer.
"""

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from teletensor.common.addresses import Address
from teletensor.common.direct import handshake, sockets
from teletensor.common.direct.sockets import Socket, SocketGroup
from teletensor.common.transport import INLINE_BYTES
from teletensor.protos.worker_pb2 import DirectOffer

# How long transfers keep to chunks after one broke, and the longest pause between dials. The cause may pass.
REST_SECONDS = 60.0
_FIRST_PAUSE_SECONDS, _PAUSE_GROWTH = 0.1, 4
# New sockets cost several round trips, in which gRPC's open connection moves about this much per second.
CHUNKED_BYTES_PER_SECOND = 1e9
# A Unix socket has no port for a rule to match, so it takes a rule that allows every local port.
_THIS_HOST = [Address(host, 0) for host in ("127.0.0.1", "[::1]", "localhost")]


class Endpoint(NamedTuple):
    family: int
    address: Any


class Route:
    def __init__(self, may_dial: Callable[[Address], bool]) -> None:
        self._may_dial = may_dial
        self._endpoint: Endpoint | None = None
        self._round_trip = math.inf
        self._rested_at = self._dialed_at = -math.inf
        self._pause = 0.0

    def accept(self, offer: DirectOffer, worker: Address, group: SocketGroup, use: Callable[[Socket], None]) -> None:
        """Acts on a stream's offer. If it leads to a socket, `use` takes that over, on a thread of its own."""

        def run() -> None:
            if sock := self.pursue(offer, worker, group):
                use(sock)

        if self.learn(offer, worker):
            with contextlib.suppress(RuntimeError):  # The process is out of threads, or exiting.
                threading.Thread(target=run, name="teletensor-direct", daemon=True).start()

    def learn(self, offer: DirectOffer, worker: Address) -> bool:
        """Takes note of a stream's offer, and returns whether to `pursue` it."""
        self._endpoint = None
        if {len(offer.ticket), len(offer.secret), len(offer.name)} != {handshake.TOKEN_BYTES}:
            return False
        if self._is_local(offer):
            self._endpoint, self._round_trip = Endpoint(socket.AF_UNIX, sockets.unix_address(offer.name)), 0
            return True
        # Nobody can have forwarded a port that the worker picked at random, so only a stranger would answer there.
        is_forwarded = worker.is_loopback and offer.place != sockets.place()
        is_plausible = 0 < offer.port <= 65535 and (offer.port_is_fixed or not is_forwarded)
        return is_plausible and self._may_dial(worker._replace(port=offer.port))

    def pursue(self, offer: DirectOffer, worker: Address, group: SocketGroup) -> Socket | None:
        """Dials, with growing pauses, until it has a socket or the group is cut."""
        if time.monotonic() - self._dialed_at > REST_SECONDS:
            self._pause = 0
        while not group.is_cut.wait(self._pause):
            self._dialed_at = time.monotonic()
            self._pause = min(self._pause * _PAUSE_GROWTH or _FIRST_PAUSE_SECONDS, REST_SECONDS)
            for endpoint in self._endpoints(offer, worker):
                with contextlib.suppress(OSError):
                    sock = self._connect(endpoint, offer, group)
                    self._endpoint = endpoint
                    return sock
        return None

    @property
    def is_local(self) -> bool:
        return self._endpoint is not None and self._endpoint.family not in sockets.TCP_FAMILIES

    def suits(self, size: int) -> bool:
        """Whether a transfer of that many bytes should go this way now."""
        is_worthwhile = size > INLINE_BYTES and size > self._round_trip * CHUNKED_BYTES_PER_SECOND
        return is_worthwhile and self._endpoint is not None and time.monotonic() >= self._rested_at

    def dial(self, offer: DirectOffer, group: SocketGroup) -> Socket:
        """Dials once, for a transfer. Every failure is an `OSError`."""
        if (endpoint := self._endpoint) is None:
            raise ConnectionError("the route has closed")
        return self._connect(endpoint, offer, group)

    def rest(self) -> None:
        self._rested_at = time.monotonic() + REST_SECONDS

    def _is_local(self, offer: DirectOffer) -> bool:
        return bool(offer.place) and offer.place == sockets.place() and any(map(self._may_dial, _THIS_HOST))

    def _endpoints(self, offer: DirectOffer, worker: Address) -> Iterator[Endpoint]:
        if self._is_local(offer):
            yield Endpoint(socket.AF_UNIX, sockets.unix_address(offer.name))
            return
        with contextlib.suppress(OSError, UnicodeError):
            for family, *_, address in socket.getaddrinfo(worker.host.strip("[]"), offer.port, type=socket.SOCK_STREAM):
                yield Endpoint(family, address)

    def _connect(self, endpoint: Endpoint, offer: DirectOffer, group: SocketGroup) -> Socket:
        sock = Socket(endpoint.family)
        try:
            group.add(sock)
            sock.settimeout(handshake.SECONDS)
            began = time.monotonic()
            sock.connect(endpoint.address)
            self._round_trip = min(self._round_trip, time.monotonic() - began, sock.round_trip())
            group.add(sock)  # A cut does nothing to a socket that has not begun to connect.
            sock.tune()
            handshake.greet(sock, offer)
        except BaseException:
            sock.close()
            raise
        return sock
