"""Messages on a non-blocking socket, each after its length in four little-endian bytes. An empty frame is a ping."""

import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator

from google.protobuf.message import Message

from teletensor.common.direct.sockets import NO_SIGPIPE, Socket
from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.transport import MAX_MESSAGE_BYTES

_LENGTH = struct.Struct("<I")


def frame(payload: bytes) -> bytes:
    return _LENGTH.pack(len(payload)) + payload


def _nothing(*_: object) -> None:
    pass


class FrameSplitter:
    """Holds only the bytes that have arrived, whatever length a frame claims."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> Iterator[bytes]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > MAX_MESSAGE_BYTES:
                raise ResourceExhaustedError(f"a message has {length:,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}")
            if len(buffer) < (end := _LENGTH.size + length):
                return
            payload = bytes(memoryview(buffer)[_LENGTH.size : end])
            del buffer[:end]
            yield payload


class FramedSocket:
    """One end of a stream. A `Poller` reads and writes it, and calls its functions one at a time.

    Args:
        on_frame: Takes each payload. If it raises, the stream ends.
        on_end: Called once, last, with that exception, or with None if the socket broke or was cut.
        is_caller: This end pings, and the other one answers.

    Attributes:
        source: Gives the next message to send, or None. It is asked after a `wake`, and only while the socket keeps up.
        unanswered: How many checks for silence have passed since a byte arrived.
    """

    def __init__(
        self,
        sock: Socket,
        on_frame: Callable[[bytes], None],
        on_end: Callable[[Exception | None], None],
        *,
        is_caller: bool,
    ) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.is_caller = is_caller
        self.source: Callable[[], Message | None] = _nothing
        self.wake: Callable[[], None] = _nothing
        self.unanswered = 0
        self._on_frame = on_frame
        self._on_end = on_end
        self._splitter = FrameSplitter()
        self._sending = threading.Lock()
        self._unsent: deque[memoryview] = deque()

    def send(self, message: Message) -> None:
        """Never waits or raises, and any thread may call it. What the socket does not take is left to the poller."""
        self._send(frame(message.SerializeToString()))

    def ping(self) -> None:
        if not self._unsent:
            self._send(frame(b""))

    def flush(self) -> bool:
        """Returns whether the socket has taken everything."""
        if self._unsent:
            with self._sending:
                while self._unsent and (count := self._write(self._unsent[0])):
                    self._unsent[0] = self._unsent[0][count:]
                    if not self._unsent[0]:
                        self._unsent.popleft()
        return not self._unsent

    def receive(self, scratch: memoryview) -> bool:
        """Reads once, and returns whether the socket is still open."""
        try:
            count = self.socket.recv_into(scratch)
        except BlockingIOError:
            return True
        except OSError:
            return False
        self.unanswered = 0
        for payload in self._splitter.feed(scratch[:count]):
            if payload:
                self._on_frame(payload)
            elif not self.is_caller:
                self.ping()
        return count > 0

    def end(self, error: Exception | None = None) -> None:
        """Also drops the functions, since a cycle through them would keep tensors until some later collection."""
        with self._sending:
            self.socket.close()
            self._unsent.clear()
        on_end, self._splitter = self._on_end, FrameSplitter()
        self.source = self._on_frame = self._on_end = _nothing
        on_end(error)

    def _send(self, data: bytes) -> None:
        with self._sending:
            count = 0 if self._unsent else self._write(data)
            if count == len(data):
                return
            self._unsent.append(memoryview(data)[count:])
        self.wake()

    def _write(self, data: bytes | memoryview) -> int:
        try:
            return self.socket.send(data, NO_SIGPIPE)
        except BlockingIOError:
            return 0
        except OSError:
            self.socket.cut()  # So that the next read ends the stream.
            return len(data)
