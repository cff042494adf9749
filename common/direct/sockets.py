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
from collections.abc import Callable
from pathlib import Path

from teletensor.common.forks import register_at_fork

TCP_FAMILIES = (socket.AF_INET, socket.AF_INET6)
NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)
WAIT_FOR_ALL: int = socket.MSG_WAITALL if sys.platform == "linux" else 0
TIMEOUTS = (BlockingIOError, TimeoutError)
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
    if sys.platform != "linux":
        return ""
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
        return "tcp" if self.family in TCP_FAMILIES else "unix"

    def round_trip(self) -> float:
        """In seconds, as Linux has timed it, which a busy interpreter does not inflate. Infinite where it has not."""
        if sys.platform == "linux" and self.family in TCP_FAMILIES:
            with contextlib.suppress(OSError, struct.error):
                info = self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_RTT.size)
                return int(_TCP_INFO_RTT.unpack(info)[0]) / 1e6
        return math.inf

    def tune(self) -> None:
        if self.family not in TCP_FAMILIES:
            self.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_BUFFER_BYTES)  # TCP sizes its own.
        else:
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def limit_waits(self, seconds: int) -> None:
        """After that long, a call returns what it has moved, or raises one of `TIMEOUTS` if that is nothing."""
        if sys.platform == "linux":  # Python's own timeouts poll before every call, and rule out MSG_WAITALL.
            self.setblocking(True)
            for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
                self.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))
        else:  # Windows leaves a socket unusable once one of those options has timed out.
            self.settimeout(seconds)

    def fill(self, target: memoryview) -> None:
        while target:
            if not (count := self.recv_into(target)):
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
        self._read: Callable[[int], bytes]
        self._write: Callable[[bytes], int]
        self._closing = contextlib.ExitStack()
        if hasattr(os, "eventfd"):
            self.fileno = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._closing.callback(os.close, self.fileno)
            self._read, self._write = functools.partial(os.read, self.fileno), functools.partial(os.write, self.fileno)
        else:  # Windows cannot wait for a pipe together with sockets.
            reader, writer = map(self._closing.enter_context, socket.socketpair())
            reader.setblocking(False)
            if writer.family in TCP_FAMILIES:
                writer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.fileno, self._read, self._write = reader.fileno(), reader.recv, writer.send

    def ring(self) -> None:
        if self.is_armed:
            self.is_armed = False
            with _lock:
                if not self._is_closed:
                    self._write(_ONE)

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._read(4096)

    def close(self) -> None:
        with _lock:
            self._is_closed = True
            self._closing.close()


def _disown_all() -> None:
    """Closes a forked child's copies of the sockets, which would hide its parent's death from the other end."""
    while _open:
        _open.pop().close()
    _lock.release()


register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_disown_all)
