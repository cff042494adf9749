"""The local lane: Unix sockets that carry one large value between two processes on one host, beside a `Lane` call.

The worker listens under a new abstract name, which needs no file. Any local process can see that name and call it, or
take it once it is free. So each end asks the kernel which process the other is before it reads or writes a byte, and
then both show a secret that came over gRPC. Any other process is disconnected at once, and never waited for.

The sockets have no keepalive, so they are shut down when the gRPC call ends. Every failure here is an `OSError`.
"""

import contextlib
import functools
import hmac
import os
import secrets
import select
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from teletensor.common import chunks
from teletensor.common.dtypes import DType, HostArray
from teletensor.protos.worker_pb2 import LaneOffer

# From this size, a second socket gains more than its thread costs.
SPLIT_BYTES = 8 << 20
MAX_STRANGERS = 16
_DIAL_SECONDS = 10
_SECRET_BYTES = 16
_PAGE_BYTES = 4096
_BUFFER_BYTES = 1 << 20

# Moves the bytes from one offset to another through a socket, and yields the number moved by each step.
_Mover = Callable[[socket.socket, int, int], Iterator[int]]

# Ensures that a fork sees every open socket, and that `cut` never meets a descriptor that was closed and reused.
_lock = threading.RLock()
_open: set[socket.socket] = set()


@functools.cache
def place() -> str:
    """Identifies the host and the namespaces of socket names and process ids. Empty on a platform without lanes.

    An address would not do: a port on loopback may be forwarded to another host, and a public one may be this host's.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
        return " ".join([boot, os.readlink("/proc/self/ns/net"), os.readlink("/proc/self/ns/pid")])
    except OSError:
        return ""


class Lane:
    """One end of a lane. The worker calls `offer` and `admit`, the caller `dial`, and then one end sends."""

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []
        self._parts: list[socket.socket] = []  # The connected sockets, in the order of their parts of the content.
        self._is_cut = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            self.cut()
            _open.difference_update(self._sockets)
            while self._sockets:
                self._sockets.pop().close()

    def cut(self) -> None:
        """Ends every wait at both ends. What has been sent can still be received. Any thread may call it."""
        with _lock:
            self._is_cut = True
            for sock in self._sockets:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def offer(self, size: int) -> LaneOffer:
        offer = LaneOffer(name=_secret(), pid=os.getpid(), size=size)
        for _ in range(1 if size < SPLIT_BYTES else 2):
            offer.parts.add(caller_secret=_secret(), worker_secret=_secret())
        self._listener = self._own(_new_socket)
        self._listener.setblocking(False)
        self._listener.bind(address_of(offer))
        self._listener.listen(MAX_STRANGERS)
        return offer

    def admit(self, offer: LaneOffer, pid: int) -> None:
        for part in offer.parts:
            sock = self._accept(pid)
            _expect(sock, part.caller_secret)
            sock.sendall(part.worker_secret, socket.MSG_NOSIGNAL)
        self._listener.shutdown(socket.SHUT_RDWR)

    def dial(self, offer: LaneOffer, size: int) -> None:
        lengths = {len(it) for part in offer.parts for it in (offer.name, part.caller_secret, part.worker_secret)}
        if offer.size != size or lengths != {_SECRET_BYTES} or len(offer.parts) > 2:
            raise ConnectionError("the offer is not valid")
        for part in offer.parts:
            sock = self._own(_new_socket)
            sock.setblocking(False)  # Otherwise a full backlog would cause a wait that `cut` cannot end.
            sock.connect(address_of(offer))
            if _pid_behind(sock) != offer.pid:
                raise ConnectionError("another process listens in the worker's place")
            self._add_part(sock)
            sock.sendall(part.caller_secret, socket.MSG_NOSIGNAL)
        for sock, part in zip(self._parts, offer.parts, strict=True):
            _expect(sock, part.worker_secret)

    def send(self, array: HostArray, dtype: DType, meter: chunks.Meter = lambda _: None) -> None:
        def mover(sock: socket.socket, begin: int, end: int) -> Iterator[int]:
            for piece in chunks.pieces(array, dtype, begin, end):
                sock.sendall(piece, socket.MSG_NOSIGNAL)
                yield len(piece)

        if self._move(mover, array.nbytes, meter) < array.nbytes:
            raise ConnectionError("the lane broke")

    def receive(self, assembly: chunks.Assembly, meter: chunks.Meter = lambda _: None) -> None:
        """If the lane breaks, `assembly.filled` is the offset from which chunks can continue."""

        def mover(sock: socket.socket, begin: int, end: int) -> Iterator[int]:
            target = assembly.content()[:end]
            for offset in range(begin, end, chunks.CHUNK_BYTES):
                _fill(piece := target[offset : offset + chunks.CHUNK_BYTES], sock)
                yield len(piece)

        assembly.reach(self._move(mover, assembly.array.nbytes, meter))
        if assembly.filled < assembly.array.nbytes:
            raise ConnectionError("the lane broke")

    def _move(self, mover: _Mover, size: int, meter: chunks.Meter) -> int:
        """Moves each part on a thread of its own. Returns the offset of the first byte that has not moved."""
        middle = [size // 2 // _PAGE_BYTES * _PAGE_BYTES] if len(self._parts) == 2 else []
        begins, ends = [0, *middle], [*middle, size]
        reached = begins.copy()

        def move_part(index: int) -> None:
            try:
                with contextlib.suppress(OSError):
                    for count in mover(self._parts[index], begins[index], ends[index]):
                        reached[index] += count
                        meter(sum(reached) - sum(begins))
            finally:
                if reached[index] < ends[index]:
                    self.cut()

        helpers = [threading.Thread(target=move_part, args=(1,), name="teletensor-lane", daemon=True) for _ in middle]
        for helper in helpers:
            helper.start()
        move_part(0)
        for helper in helpers:
            helper.join()
        return reached[0] if reached[0] < ends[0] else reached[-1]

    def _accept(self, pid: int) -> socket.socket:
        arrivals = select.poll()
        arrivals.register(self._listener, select.POLLIN)
        for _ in range(MAX_STRANGERS):
            arrivals.poll(1000 * _DIAL_SECONDS)  # After a cut or that long, `accept` finds nobody and raises.
            with self._listener.accept()[0] as caller:
                if _pid_behind(caller) == pid:
                    return self._add_part(self._own(caller.dup))
        raise ConnectionError("too many strangers have called")

    def _add_part(self, sock: socket.socket) -> socket.socket:
        sock.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._parts.append(sock)
        return sock

    def _own(self, make: Callable[[], socket.socket]) -> socket.socket:
        with _lock:
            if self._is_cut:
                raise ConnectionError("the call has ended")
            self._sockets.append(sock := make())
            _open.add(sock)
        return sock


def address_of(offer: LaneOffer) -> str:
    """An offer supplies only the suffix, so it cannot name any other program's socket."""
    return f"\0teletensor-lane-{offer.name.hex()}"


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)


def _secret() -> bytes:
    return secrets.token_bytes(_SECRET_BYTES)


def _pid_behind(sock: socket.socket) -> int:
    return sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)  # The first field of `struct ucred`.


def _expect(sock: socket.socket, secret: bytes) -> None:
    _fill(shown := memoryview(bytearray(len(secret))), sock)
    if not hmac.compare_digest(shown, secret):
        raise ConnectionError("the other end does not know the secret")


def _fill(target: memoryview, sock: socket.socket) -> None:
    while target:
        if not (count := sock.recv_into(target, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the other end has hung up")
        target = target[count:]


def _disown_all() -> None:
    """Closes a forked child's copies of the sockets, which would hide its parent's death from the other end."""
    while _open:
        _open.pop().close()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_disown_all)
