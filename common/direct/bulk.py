"""The sockets that carry one large value beside a `Transfer` call, as plain bytes. Every failure is an `OSError`.

A port forward may take megabytes at once, and then nothing for a long time. So the sender of an upload cannot tell slow
from silent by itself, and the worker reports with a byte each second that data is arriving.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

from teletensor.common import chunks
from teletensor.common.direct import zero_copy
from teletensor.common.direct.route import Route
from teletensor.common.direct.sockets import NO_SIGPIPE, TIMEOUTS, WAIT_FOR_ALL, Socket, SocketGroup
from teletensor.common.dtypes import DType, HostArray
from teletensor.protos.worker_pb2 import TransferOffer

# From this size, a second socket gains more than its thread costs.
SPLIT_BYTES = 8 << 20
# The caller goes on in chunks after this long without a byte. The worker may only be busy, which gRPC can tell.
SILENT_SECONDS = 6
_WAIT_SECONDS = 1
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
        self._is_caller = False
        self._silent_waits = [0] * len(self.spans)  # Of each socket, since any of them last moved a byte.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cut()
        for sock in list(self._parts.values()):
            sock.close()

    @property
    def is_local(self) -> bool:
        """Whether it has Unix sockets, on which a worker may send without a copy."""
        return any(sock.kind == "unix" for sock in self._parts.values())

    def adopt(self, index: int, sock: Socket) -> None:
        sock.limit_waits(_WAIT_SECONDS)
        self._parts[index] = sock  # First, so that either `__exit__` closes the socket, or this raises.
        self.add(sock)

    def dial(self, route: Route, offer: TransferOffer) -> None:
        if (offer.size, len(offer.parts)) != (self.spans[-1][1], len(self.spans)):
            raise ConnectionError("the offer is not valid")
        self._is_caller = True
        for index, part in enumerate(offer.parts):
            self.adopt(index, route.dial(part, self))

    def send(self, array: HostArray, dtype: DType, meter: chunks.Meter = lambda _: None) -> None:
        """Returns once the other end has hung up, since a cut would lose what TCP still has in flight."""
        # A caller's array is the user's, who may change it after an interruption.
        pages = None if self._is_caller else zero_copy.pages_of(array, dtype, self._parts.values())

        def mover(sock: Socket, begin: int, end: int) -> Iterator[int]:
            if pages is not None:
                yield from zero_copy.send(sock, pages, begin, end)
                return
            for piece in chunks.pieces(array, dtype, begin, end):
                while piece:
                    try:
                        count = sock.send(piece, NO_SIGPIPE)
                    except TIMEOUTS:
                        count = 0
                        if self._is_caller:  # That is a second wait.
                            self._take_reports()
                            yield 0
                    piece = piece[count:]
                    yield count

        if self._move(mover, meter) < array.nbytes:
            raise ConnectionError("the connection broke")
        while self._take_reports():
            self._note_step(0, 0)
        if pages is not None and any(map(zero_copy.has_unread, self._parts.values())):
            raise ConnectionError("the connection was cut before all was read")

    def receive(self, assembly: chunks.Assembly, meter: chunks.Meter = lambda _: None, reports: bool = False) -> None:
        """If a socket breaks, `assembly.filled` is the offset from which to continue."""
        report_at = time.monotonic() + _WAIT_SECONDS

        def mover(sock: Socket, begin: int, end: int) -> Iterator[int]:
            nonlocal report_at
            target = assembly.content()[begin:end]
            while target:
                try:
                    count = sock.recv_into(target[: chunks.CHUNK_BYTES], 0, WAIT_FOR_ALL)
                except TIMEOUTS:
                    yield 0
                    continue
                if not count:
                    raise ConnectionError("the other end has hung up")
                target = target[count:]
                yield count
                if reports and time.monotonic() >= report_at:
                    report_at = time.monotonic() + _WAIT_SECONDS
                    with contextlib.suppress(*TIMEOUTS):
                        self._parts[0].send(b"\0", NO_SIGPIPE)

        reached = self._move(mover, meter)
        assembly.reach(reached - reached % assembly.array.itemsize)
        if assembly.filled < assembly.array.nbytes:
            raise ConnectionError("the connection broke")

    def _take_reports(self) -> bool:
        """Waits a moment for the receiver's reports. Returns False once it has hung up."""
        with contextlib.suppress(*TIMEOUTS):
            if not self._parts[0].recv(_PAGE_BYTES):
                return False
            self._note_step(0, 1)
        return True

    def _note_step(self, index: int, count: int) -> None:
        """Counts waits instead of seconds, so that a process which was itself stalled gives nothing up on waking."""
        if count:
            self._silent_waits = [0] * len(self.spans)
            return
        self._silent_waits[index] += 1
        if self.is_cut.is_set() or (self._is_caller and self._silent_waits[index] * _WAIT_SECONDS > SILENT_SECONDS):
            raise ConnectionError("the connection is silent")

    def _move(self, mover: _Mover, meter: chunks.Meter) -> int:
        """Moves each span on a thread of its own. Returns the offset of the first byte that has not moved."""
        begins, ends = zip(*self.spans, strict=True)
        reached: list[int] = list(begins)

        def move_part(index: int) -> None:
            try:
                with contextlib.suppress(OSError, MemoryError):
                    for count in mover(self._parts[index], begins[index], ends[index]):
                        self._note_step(index, count)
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
