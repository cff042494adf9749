"""Sockets that any thread may shut down, and that a forked child does not keep open."""

import contextlib
import functools
import math
import os
import socket
import struct
import sys
import threading
import weakref
from pathlib import Path

NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)
_UNIX_BUFFER_BYTES = 1 << 20
_TCP_INFO_RTT = struct.Struct("68xI")  # `tcpi_rtt` in `struct tcp_info`, in microseconds.
_ONE = (1).to_bytes(8, sys.byteorder)  # As an eventfd counts.

# Ensures that a fork sees every open socket, and that no thread meets a descriptor that was closed and reused.
_lock = threading.RLock()
_open: set["Socket"] = set()


@functools.cache
def place() -> str:
    """Identifies the host and the namespace of its abstract Unix sockets. Empty on a platform without those.

    An address would not do: a port on loopback may be forwarded to another host, and a public one may be this host's.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
        return f"{boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return ""


def unix_address(name: bytes) -> str:
    """An offer supplies only the suffix, so it cannot name any other program's socket."""
    return f"\0teletensor-direct-{name.hex()}"


class Socket(socket.socket):
    def __init__(self, family: int = -1, fileno: int | None = None) -> None:
        with _lock:
            super().__init__(family, socket.SOCK_STREAM, fileno=fileno)
            _open.add(self)

    @property
    def kind(self) -> str:
        return "unix" if self.family == socket.AF_UNIX else "tcp"

    def round_trip(self) -> float:
        """In seconds, as Linux has timed it, which a busy interpreter does not inflate. Infinite where it has not."""
        if sys.platform == "linux" and self.family != socket.AF_UNIX:
            with contextlib.suppress(OSError, struct.error):
                info = self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_RTT.size)
                return int(_TCP_INFO_RTT.unpack(info)[0]) / 1e6
        return math.inf

    def tune(self) -> None:
        if self.family == socket.AF_UNIX:
            self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER_BYTES)  # TCP sizes its own.
        else:
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def fill(self, target: memoryview) -> None:
        while target:
            if not (count := self.recv_into(target, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other end has hung up")
            target = target[count:]

    def cut(self) -> None:
        """Ends every wait at both ends."""
        with _lock, contextlib.suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with _lock:
            _open.discard(self)
            super().close()


class SocketGroup:
    """The sockets of one call, which are cut when it ends. Whoever uses a socket closes it."""

    def __init__(self) -> None:
        self.is_cut = threading.Event()
        self._sockets: weakref.WeakSet[Socket] = weakref.WeakSet()

    def __contains__(self, sock: Socket) -> bool:
        return sock in self._sockets

    def add(self, sock: Socket) -> None:
        with _lock:
            if self.is_cut.is_set():
                raise ConnectionError("the call has ended")
            self._sockets.add(sock)

    def cut(self) -> None:
        with _lock:
            self.is_cut.set()
            for sock in self._sockets:
                sock.cut()


class Bell:
    """Wakes a thread from `poll`. That thread arms the bell, then looks for work once more, and then polls."""

    def __init__(self) -> None:
        self.is_armed = self._is_closed = False
        self.fileno, self._writer = (os.eventfd(0),) * 2 if hasattr(os, "eventfd") else os.pipe()
        os.set_blocking(self.fileno, False)

    def ring(self) -> None:
        if self.is_armed:
            self.is_armed = False
            with _lock:
                if not self._is_closed:
                    os.write(self._writer, _ONE)

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.fileno, 4096)

    def close(self) -> None:
        with _lock:
            self._is_closed = True
            for descriptor in {self.fileno, self._writer}:
                os.close(descriptor)


def _disown_all() -> None:
    """Closes a forked child's copies of the sockets, which would hide its parent's death from the other end."""
    while _open:
        _open.pop().close()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_disown_all)
