"""The port and the Unix socket of the direct connection, and the offers that admit callers to them.

Anyone may connect. Until a caller has proved an offer's secret it is a stranger, which costs one descriptor and a few
bytes for a few seconds. One thread serves all strangers, and never waits for any of them.
"""

import contextlib
import hmac
import select
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from teletensor.common.addresses import Address
from teletensor.common.direct import handshake, sockets
from teletensor.common.direct.sockets import NO_SIGPIPE, Bell, Socket, SocketGroup
from teletensor.common.errors import UnavailableError
from teletensor.protos.worker_pb2 import DirectOffer

MAX_STRANGERS = 128
# After each refusal, so that a flood takes little of the interpreter's time.
_PAUSE_SECONDS = 0.001


class Invitation(SocketGroup):
    """An offer, and the socket that it has admitted."""

    def __init__(self, offer: DirectOffer, admit: Callable[[Socket], None], forget: Callable[[], object]) -> None:
        super().__init__()
        self.offer, self.admit, self._forget = offer, admit, forget

    def withdraw(self) -> None:
        self._forget()
        self.cut()


@dataclass(slots=True)
class _Stranger:
    socket: Socket
    deadline: float
    received: bytes = b""
    ticket: bytes = b""  # Once it has named an offer.
    expected_proof: bytes = b""


class Listener:
    def __init__(self) -> None:
        self._endpoints = DirectOffer(name=handshake.new_token())
        self._invitations: dict[bytes, Invitation] = {}
        self._listening: dict[int, Socket] = {}
        self._strangers: dict[int, _Stranger] = {}  # Oldest first.
        self._poll = select.poll()
        self._thread = threading.Thread(target=self._serve, name="teletensor-listener", daemon=True)

    def start(self, address: Address) -> Address:
        """Listens there, and returns the address with its port."""
        listeners = [_listen_on_host(address)]
        self._endpoints.port, self._endpoints.port_is_fixed = listeners[0].getsockname()[1], bool(address.port)
        if sockets.place():
            with contextlib.suppress(OSError):  # A sandbox may forbid it.
                listeners.append(_listen(socket.AF_UNIX, sockets.unix_address(self._endpoints.name)))
                self._endpoints.place = sockets.place()
        self._listening = {listener.fileno(): listener for listener in listeners}
        self._stop = Bell()
        self._stop.is_armed = True
        for descriptor in *self._listening, self._stop.fileno:
            self._poll.register(descriptor, select.POLLIN)
        self._thread.start()
        return address._replace(port=self._endpoints.port)

    def stop(self) -> None:
        self._stop.ring()
        self._thread.join()
        for stranger in self._strangers.values():
            stranger.socket.close()
        for listener in self._listening.values():
            listener.close()
        self._stop.close()

    def invite(self, admit: Callable[[Socket], None]) -> Invitation:
        """`admit` takes over the socket of the caller that proves the secret, or raises `OSError`. It must not wait."""
        ticket = handshake.new_token()
        offer = DirectOffer(ticket=ticket, secret=handshake.new_token())
        offer.MergeFrom(self._endpoints)
        invitation = self._invitations[ticket] = Invitation(offer, admit, lambda: self._invitations.pop(ticket, None))
        return invitation

    def _serve(self) -> None:
        while self._stop.fileno not in (ready := self._await_callers()):
            for descriptor in ready & self._strangers.keys():
                try:
                    self._hear(descriptor)
                except (OSError, MemoryError):
                    self._refuse(descriptor)
            for descriptor in ready & self._listening.keys():
                self._accept(self._listening[descriptor])
            now = time.monotonic()
            for descriptor in [key for key, stranger in self._strangers.items() if stranger.deadline <= now]:
                self._refuse(descriptor)

    def _await_callers(self) -> set[int]:
        oldest = next(iter(self._strangers.values()), None)
        milliseconds = None if oldest is None else max(1000 * (oldest.deadline - time.monotonic()), 0)
        return {descriptor for descriptor, _ in self._poll.poll(milliseconds)}

    def _accept(self, listener: Socket) -> None:
        try:
            sock = Socket(fileno=listener.accept()[0].detach())
        except OSError:  # The caller has left, or the process is out of descriptors.
            time.sleep(_PAUSE_SECONDS)
            return
        if len(self._strangers) >= MAX_STRANGERS:
            self._refuse(min(self._strangers, key=lambda key: bool(self._strangers[key].ticket)))
        sock.setblocking(False)
        self._strangers[sock.fileno()] = _Stranger(sock, time.monotonic() + handshake.SECONDS)
        self._poll.register(sock, select.POLLIN)

    def _hear(self, descriptor: int) -> None:
        stranger = self._strangers[descriptor]
        if not (data := stranger.socket.recv(handshake.MESSAGE_BYTES - len(stranger.received))):
            raise ConnectionError("it has hung up")
        stranger.received += data
        if len(stranger.received) < handshake.MESSAGE_BYTES:
            return
        message, stranger.received = stranger.received, b""
        ticket = stranger.ticket or message[: handshake.TOKEN_BYTES]
        if (invitation := self._invitations.get(ticket)) is None:
            raise ConnectionError("it has no offer")
        if not stranger.ticket:
            answer, stranger.expected_proof = handshake.answer(message, invitation.offer.secret)
            stranger.ticket = ticket
            stranger.socket.tune()
            stranger.socket.sendall(answer, NO_SIGPIPE)
        elif hmac.compare_digest(message, stranger.expected_proof):
            self._invitations.pop(ticket, None)
            invitation.add(stranger.socket)
            invitation.admit(stranger.socket)
            self._forget(descriptor)
        else:
            raise ConnectionError("it does not know the secret")

    def _forget(self, descriptor: int) -> Socket:
        self._poll.unregister(descriptor)
        return self._strangers.pop(descriptor).socket

    def _refuse(self, descriptor: int) -> None:
        self._forget(descriptor).close()
        time.sleep(_PAUSE_SECONDS)


def _listen_on_host(address: Address) -> Socket:
    """A caller tries each address of a name, so one is enough."""
    with contextlib.suppress(OSError):
        for family, *_, endpoint in socket.getaddrinfo(address.host.strip("[]"), address.port, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError):
                return _listen(family, endpoint)
    if address.host == "[::]":  # Without IPv6, gRPC takes that for every IPv4 address.
        return _listen_on_host(address._replace(host="0.0.0.0"))
    raise UnavailableError(
        f"Cannot listen on {address} for the direct connection: address in use. Choose another --direct-port, leave it "
        "out to take a free one, or pass --no-direct."
    )


def _listen(family: int, endpoint: object) -> Socket:
    listener = Socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(endpoint)  # type: ignore[arg-type]
        listener.listen(MAX_STRANGERS)
        listener.setblocking(False)
    except OSError:
        listener.close()
        raise
    return listener
