"""Reads and writes framed sockets: on the thread that waits for them if there is one, and else on a standby thread.

Handing a message to another thread costs as much as the rest of a round trip. So a thread with nothing else to do calls
`wait`, and does the I/O itself. The standby thread then naps, and takes over once that thread has stayed away for a
nap's length. Whichever thread holds `_turn` calls the sockets' functions, which therefore must not block for long.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from teletensor.common.direct.frames import FramedSocket
from teletensor.common.direct.polling import POLLIN, POLLOUT, new_poll
from teletensor.common.direct.sockets import Bell
from teletensor.common.queues import get_within

# A caller drops a socket that stays silent for this many checks. The worker may only be busy, which gRPC can tell.
CHECK_SECONDS, SILENT_CHECKS = 1.5, 4
# Falling asleep and waking take longer than a small op's answer, so a waiting thread first polls for this long.
_SPIN_SECONDS = 0.0002
_MOST_SKIPPED_SPINS = 63
_READ_BYTES = 256 << 10
_MESSAGES_PER_TURN = 4

_Events = list[tuple[int, int]]


class _Watch:
    """What one thread polls."""

    def __init__(self) -> None:
        self.bell, self.sockets = Bell(), new_poll()
        self.sockets.register(self.bell.fileno, POLLIN)

    def close(self) -> None:
        self.bell.close()


class Poller:
    """It has no thread or descriptor until its first socket. Any thread may call any method."""

    def __init__(self, nap_seconds: float) -> None:
        self._nap_seconds = nap_seconds
        self._streams: dict[int, FramedSocket] = {}
        self._due: set[int] = set()  # The descriptors with something to send.
        self._blocked: set[int] = set()  # Those that are polled for room.
        self._watches: tuple[_Watch, ...] = ()  # The waiting thread's, and the standby thread's.
        self._scratch = memoryview(b"")
        self._membership = threading.Lock()
        self._turn = threading.Lock()
        self._naps: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_closed = self._is_borrowed = self._is_napping = False
        self._borrowed_until = 0.0
        self._spins_to_skip = self._spin_backoff = 0

    def add(self, stream: FramedSocket) -> None:
        """Takes over the socket. If it cannot, it ends the stream."""
        with self._membership, contextlib.suppress(OSError, RuntimeError):  # Out of descriptors or threads.
            if not self._is_closed:
                if not self._watches:
                    self._start()
                descriptor = stream.socket.fileno()
                stream.wake = partial(self._wake, descriptor)
                self._streams[descriptor] = stream
                self._watch_for(descriptor, POLLIN)
                stream.wake()
                return
        stream.end()

    def wait(self, is_done: Callable[[], object], seconds: float) -> bool:
        """Does the I/O on this thread until `is_done()`, for about that long at most. Returns whether it is done.

        No signal handler may run meanwhile. If another thread makes the condition true, it must call `interrupt`.
        """
        if not self._streams or self._is_borrowed or not self._turn.acquire(timeout=self._nap_seconds):
            self.hand_back()
            return False
        own, standby = self._watches
        try:
            self._is_borrowed = True
            standby.bell.ring()
            end = time.monotonic() + seconds
            while self._streams:
                own.bell.is_armed = True
                if self._due:
                    self._write()
                if is_done():
                    self._borrowed_until = time.monotonic() + self._nap_seconds
                    return True
                if (left := end - time.monotonic()) < 0 or self._is_closed:
                    break
                events = own.sockets.poll(0) if self._due else self._spin(own) or own.sockets.poll(1000 * left)
                own.bell.is_armed = False
                self._read(events, own)
        finally:
            own.bell.is_armed = self._is_borrowed = False
            self._turn.release()
        self.hand_back()
        return False

    def interrupt(self) -> None:
        """Makes the thread in `wait` check its condition."""
        if self._is_borrowed:
            self._watches[0].bell.ring()

    def hand_back(self) -> None:
        """Ends the standby thread's nap, for a thread that depends on it."""
        self._borrowed_until = 0.0
        if self._is_napping:
            self._naps.put(None)

    def close(self) -> None:
        """Returns once every stream has ended. Not for the streams' own functions to call."""
        with self._membership:
            self._is_closed = True
        if self._watches:
            self.hand_back()
            self._ring()
            self._standby.join()

    def _start(self) -> None:
        with contextlib.ExitStack() as undo:
            watches = tuple(undo.enter_context(contextlib.closing(_Watch())) for _ in range(2))
            self._scratch = memoryview(bytearray(_READ_BYTES))
            self._standby = threading.Thread(target=self._stand_by, args=watches, name="teletensor-poller", daemon=True)
            self._standby.start()
            self._watches = watches
            undo.pop_all()

    def _wake(self, descriptor: int) -> None:
        self._due.add(descriptor)
        self._ring()

    def _ring(self) -> None:
        for watch in self._watches:
            if watch.bell.is_armed:
                watch.bell.ring()

    def _watch_for(self, descriptor: int, events: int) -> None:
        for watch in self._watches:
            watch.sockets.register(descriptor, events)

    def _spin(self, watch: _Watch) -> _Events:
        """A spin that finds nothing may have kept the other end from a core, so the next ones are skipped."""
        if self._spins_to_skip:
            self._spins_to_skip -= 1
            return []
        poll, end = watch.sockets.poll, time.perf_counter() + _SPIN_SECONDS  # On Windows, `monotonic` is too coarse.
        while time.perf_counter() < end:
            if events := poll(0):
                self._spin_backoff //= 2
                return events
        self._spins_to_skip = self._spin_backoff = min(2 * self._spin_backoff + 1, _MOST_SKIPPED_SPINS)
        return []

    def _read(self, events: _Events, watch: _Watch) -> None:
        for descriptor, event in events:
            if descriptor == watch.bell.fileno:
                watch.bell.silence()
            elif stream := self._streams.get(descriptor):
                if event & POLLOUT:
                    self._due.add(descriptor)
                try:
                    is_open = event == POLLOUT or stream.receive(self._scratch)
                except Exception as error:
                    self._end(descriptor, error)
                else:
                    if not is_open:
                        self._end(descriptor)

    def _write(self) -> None:
        for _ in range(len(self._due)):
            descriptor = self._due.pop()
            if stream := self._streams.get(descriptor):
                try:
                    self._write_to(descriptor, stream)
                except Exception as error:
                    self._end(descriptor, error)

    def _write_to(self, descriptor: int, stream: FramedSocket) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            if not stream.flush():
                self._blocked.add(descriptor)
                self._watch_for(descriptor, POLLIN | POLLOUT)
                return
            if descriptor in self._blocked:
                self._blocked.remove(descriptor)
                self._watch_for(descriptor, POLLIN)
            if (message := stream.source()) is None:
                return
            stream.send(message)
        self._due.add(descriptor)

    def _end(self, descriptor: int, error: Exception | None = None) -> None:
        stream = self._streams.pop(descriptor)
        self._blocked.discard(descriptor)
        for watch in self._watches:
            watch.sockets.unregister(descriptor)
        stream.end(error)

    def _check_for_silence(self) -> None:
        """Counts checks instead of seconds, so that a process which was itself stalled drops nothing on waking."""
        for descriptor, stream in self._streams.copy().items():
            stream.unanswered += 1
            if not stream.is_caller:
                if stream.unanswered == 1:  # Bytes are arriving, and the caller's ping may be far behind them.
                    stream.ping()
            elif stream.unanswered > SILENT_CHECKS:
                self._end(descriptor)
            elif stream.unanswered > 1:
                stream.ping()

    def _stand_by(self, other: _Watch, watch: _Watch) -> None:
        events: _Events = []
        check_at = time.monotonic() + CHECK_SECONDS
        while not self._is_closed:
            with self._turn:
                self._read(events, watch)
                if time.monotonic() >= check_at:
                    self._check_for_silence()
                    check_at = time.monotonic() + CHECK_SECONDS
                watch.bell.is_armed = True
                self._write()
            seconds = 0 if self._due or self._is_closed else max(check_at - time.monotonic(), 0)
            events = watch.sockets.poll(1000 * seconds)
            watch.bell.is_armed = False
            self._nap(until=check_at)
        with self._turn:
            for descriptor in list(self._streams):
                self._end(descriptor)
            other.close()
            watch.close()
            self._scratch = memoryview(b"")

    def _nap(self, until: float) -> None:
        self._is_napping = True
        while (now := time.monotonic()) < until and not self._is_closed:
            seconds = self._nap_seconds if self._is_borrowed else self._borrowed_until - now
            if seconds <= 0:
                break
            with contextlib.suppress(queue.Empty):
                get_within(self._naps, seconds)
        self._is_napping = False
