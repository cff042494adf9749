"""Sends an array to a process on the same host with no copy: the socket queues its pages, and the receiver copies.

The receiver thus sees what the pages hold when it reads them. So the sender must keep the array unchanged until then,
and a receiver must discard what it has read unless the sender confirms that it did. A receiver could also keep the
pages and watch them being reused, so they go only to processes of the same user and container.
"""

import contextlib
import ctypes
import functools
import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator

import numpy as np

from teletensor.common.device_arrays import DeviceArray
from teletensor.common.direct.sockets import TCP_FAMILIES, TIMEOUTS
from teletensor.common.dtypes import DType, HostArray

if sys.platform == "linux":
    import fcntl
    import termios

_PIPE_BYTES = 1 << 20
_CREDENTIALS = struct.Struct("iII")  # `struct ucred`: the process, its user and its group.


def pages_of(value: HostArray | DeviceArray, dtype: DType, sockets: Iterable[socket.socket]) -> HostArray | None:
    """The memory to `send`, or None if this value cannot go to these sockets without a copy."""
    array = value.on_host() if isinstance(value, DeviceArray) else value
    is_plain = array is not None and array.flags.c_contiguous and array.dtype == dtype
    return array if is_plain and _is_supported() and all(map(_is_trusted, sockets)) else None


def send(sock: socket.socket, array: HostArray, begin: int, end: int) -> Iterator[int]:
    """Sends the bytes between two offsets. Yields how many each step has queued, which is 0 after a timeout."""
    reader, writer = os.pipe()  # Pages reach a socket only by way of a pipe.
    try:
        with contextlib.suppress(OSError):  # A smaller pipe only takes more steps.
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        while begin < end:
            piped = _vmsplice(writer, array.ctypes.data + begin, min(end - begin, _PIPE_BYTES))
            begin += piped
            while piped:
                try:
                    count = os.splice(reader, sock.fileno(), piped)
                except TIMEOUTS:
                    count = 0
                piped -= count
                yield count
    finally:
        os.close(reader)
        os.close(writer)


def has_unread(sock: socket.socket) -> bool:
    """Whether the receiver could still read some of what was sent."""
    return any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))


def _is_trusted(sock: socket.socket) -> bool:
    """Whether it leads to a process of this user, in this container."""
    if sock.family in TCP_FAMILIES:
        return False
    process, user, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    with contextlib.suppress(OSError):  # The process may be hidden from this one.
        return bool(user == os.geteuid()) and os.path.samefile(f"/proc/{process}/ns/pid", "/proc/self/ns/pid")
    return False


def _vmsplice(pipe: int, address: int, size: int) -> int:
    span = (ctypes.c_size_t * 2)(address, size)
    count: int = _libc().vmsplice(pipe, span, ctypes.c_size_t(1), os.SPLICE_F_NONBLOCK)
    if count < 0:
        raise OSError(ctypes.get_errno(), "vmsplice failed")
    return count


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@functools.cache
def _is_supported() -> bool:
    """Some sandboxes forbid these calls."""
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        sender, _ = map(cleanup.enter_context, socket.socketpair())
        return sum(send(sender, np.zeros(1, np.uint8), 0, 1)) == 1 and has_unread(sender)
    return False
