"""Counts the bytes that reach this worker on a caller's connections, for its heartbeats.

gRPC shows only whole messages, and on a slow link one of those can take minutes. So the counts come from Linux. They
need neither the GIL nor a thread that reads the call. Where there are none, heartbeats have 0.
"""

import contextlib
import ctypes
import ipaddress
import re
import socket
import struct
import sys
import time
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Self

import grpc

from teletensor.protos.worker_pb2 import Heartbeat
from teletensor.server.sessions.session import Session

# gRPC owns its descriptors, so no socket object may wrap one. PyDLL keeps the GIL: beside a busy thread, a search that
# let go of it for each descriptor would take seconds.
_LIBC = ctypes.PyDLL(None) if sys.platform == "linux" else None
_BYTES_RECEIVED = struct.Struct("128xQ")  # `tcpi_bytes_received` in `struct tcp_info`.
_SOCKADDR_BYTES = 128
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"


class Connection:
    """A TCP connection of this process, known by its other end. It may close at any time."""

    def __init__(self, peer: bytes | None, descriptor: int | None = None) -> None:
        self._peer, self._descriptor = peer, descriptor

    @classmethod
    def of_socket(cls, sock: socket.socket) -> Self:
        return cls(_peer_of(sock.fileno()), sock.fileno())

    @classmethod
    def of_client(cls, client: str) -> Self:
        """`client` is its address, such as "[::1]:51234". The descriptor is looked for when it is first needed."""
        host, _, port = client.rpartition(":")
        try:
            packed = ipaddress.ip_address(host.strip("[]")).packed
            return cls(int(port).to_bytes(2) + packed.removeprefix(_IPV4_IN_IPV6))
        except ValueError:
            return cls(None)

    def bytes_received(self) -> int:
        if _LIBC is None or self._peer is None:
            return 0
        if self._descriptor is None:
            self._descriptor = next((it for it in _descriptors() if _peer_of(it) == self._peer), -1)
        info, size = ctypes.create_string_buffer(_BYTES_RECEIVED.size), ctypes.c_uint(_BYTES_RECEIVED.size)
        _LIBC.getsockopt(self._descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
        # The descriptor may have been closed, and used again.
        return int(_BYTES_RECEIVED.unpack(info)[0]) if _peer_of(self._descriptor) == self._peer else 0


class Inflow:
    """Makes one call's heartbeats.

    Attributes:
        beside: The caller's other connections that count, since its bytes on this one may wait behind theirs.
    """

    def __init__(self, connection: Connection, beside: set[Connection] | None = None) -> None:
        self.beside = set() if beside is None else beside
        self._connection = connection
        self._began = time.monotonic()

    def heartbeat(self) -> Heartbeat:
        seconds, count = time.monotonic() - self._began, self._connection.bytes_received()
        others = sum(other.bytes_received() for other in self.beside.copy())
        return Heartbeat(seconds=seconds, bytes_received=count and count + others)


class UploadConnections:
    """The connections of each session's uploads. Behind a proxy, even one on gRPC has a connection of its own."""

    def __init__(self) -> None:
        self._sets: weakref.WeakKeyDictionary[Session, set[Connection]] = weakref.WeakKeyDictionary()

    def of(self, session: Session) -> set[Connection]:
        """The set stays up to date."""
        return self._sets.setdefault(session, set())

    def add(self, session: Session, call: grpc.ServicerContext, connection: Connection) -> None:
        """It counts until the call ends."""
        (connections := self.of(session)).add(connection)
        if not call.add_callback(forget := partial(connections.discard, connection)):
            forget()


def _descriptors() -> Iterator[int]:
    with contextlib.suppress(OSError):
        if table := re.search(rb"^FDSize:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE):
            yield from range(int(table[1]))


def _peer_of(descriptor: int) -> bytes | None:
    """Returns the port and the IP address, as they are on the wire."""
    address, size = ctypes.create_string_buffer(_SOCKADDR_BYTES), ctypes.c_uint(_SOCKADDR_BYTES)
    if _LIBC is None or _LIBC.getpeername(descriptor, address, ctypes.byref(size)):
        return None
    raw = address.raw
    hosts: dict[int, bytes] = {socket.AF_INET: raw[4:8], socket.AF_INET6: raw[8:24].removeprefix(_IPV4_IN_IPV6)}
    host = hosts.get(int.from_bytes(raw[:2], sys.byteorder))
    return host and raw[2:4] + host
