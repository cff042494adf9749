"""The sockets that carry one large value beside a `Transfer` call, as plain bytes. Every failure is an `OSError`."""

import contextlib
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Self

from teletensor.common import chunks
from teletensor.common.direct.route import Route
from teletensor.common.direct.sockets import NO_SIGPIPE, Socket, SocketGroup
from teletensor.common.dtypes import DType, HostArray
from teletensor.protos.worker_pb2 import TransferOffer

# From this size, a second socket gains more than its thread costs.
SPLIT_BYTES = 8 << 20
# The caller goes on in chunks after this long without a byte. The worker may only be busy, which gRPC can tell.
SILENT_SECONDS = 6
_PAGE_BYTES = 4096

# Moves the bytes from one offset to another through a socket, and yields the number moved by each step.
_Mover = Callable[[Socket, int, int], Iterator[int]]


class BulkSockets(SocketGroup):
    """One end of a transfer of the bytes from `begin` to `end`. It gets a socket for each span, and then moves them."""

    def __init__(self, begin: int, end: int) -> None:
        super().__init__()
        middle = begin + (end - begin) // 2 // _PAGE_BYTES * _PAGE_BYTES
        self.spans = [(begin, end)] if end - begin < SPLIT_BYTES else [(begin, middle), (middle, end)]
        self._parts: dict[int, Socket] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cut()
        for sock in list(self._parts.values()):
            sock.close()

    def adopt(self, index: int, sock: Socket) -> None:
        sock.setblocking(True)
        self._parts[index] = sock  # First, so that either `__exit__` closes the socket, or this raises.
        self.add(sock)

    def dial(self, route: Route, offer: TransferOffer) -> None:
        if (offer.size, len(offer.parts)) != (self.spans[-1][1], len(self.spans)):
            raise ConnectionError("the offer is not valid")
        for index, part in enumerate(offer.parts):
            self.adopt(index, sock := route.dial(part, self))
            for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:  # Python's own timeouts would poll for every call.
                sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", SILENT_SECONDS, 0))

    def send(self, array: HostArray, dtype: DType, meter: chunks.Meter = lambda _: None) -> None:
        """Returns once the other end has hung up, since a cut would lose what TCP still has in flight."""

        def mover(sock: Socket, begin: int, end: int) -> Iterator[int]:
            for piece in chunks.pieces(array, dtype, begin, end):
                sock.sendall(piece, NO_SIGPIPE)
                yield len(piece)

        if self._move(mover, meter) < array.nbytes:
            raise ConnectionError("the connection broke")
        self._parts[0].recv(1)

    def receive(self, assembly: chunks.Assembly, meter: chunks.Meter = lambda _: None) -> None:
        """If a socket breaks, `assembly.filled` is the offset from which to continue."""

        def mover(sock: Socket, begin: int, end: int) -> Iterator[int]:
            target = assembly.content()[:end]
            for offset in range(begin, end, chunks.CHUNK_BYTES):
                sock.fill(piece := target[offset : offset + chunks.CHUNK_BYTES])
                yield len(piece)

        assembly.reach(self._move(mover, meter))
        if assembly.filled < assembly.array.nbytes:
            raise ConnectionError("the connection broke")

    def _move(self, mover: _Mover, meter: chunks.Meter) -> int:
        """Moves each span on a thread of its own. Returns the offset of the first byte that has not moved."""
        begins, ends = zip(*self.spans, strict=True)
        reached: list[int] = list(begins)

        def move_part(index: int) -> None:
            try:
                with contextlib.suppress(OSError, MemoryError):
                    for count in mover(self._parts[index], begins[index], ends[index]):
                        reached[index] += count
                        meter(sum(reached) - sum(begins[1:]))
            finally:
                if reached[index] < ends[index]:
                    self.cut()

        helpers = [
            threading.Thread(target=move_part, args=(index,), name="teletensor-transfer", daemon=True)
            for index in range(1, len(begins))
        ]
        try:
            for helper in helpers:
                helper.start()
        except RuntimeError as error:  # Out of threads. Chunks need none.
            raise ConnectionError(str(error)) from None
        move_part(0)
        for helper in helpers:
            helper.join()
        return reached[0] if reached[0] < ends[0] else reached[-1]
