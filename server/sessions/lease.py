"""How long a session outlives its connection."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator

_TICK_SECONDS = 0.1


class Lease:
    """Held by the newest of a session's streams. It expires if that stream ends and no other follows in time."""

    def __init__(
        self,
        seconds: float,
        on_change: Callable[[bool], None],
        expire: Callable[[], None],
        wait: Callable[[threading.Event, float], bool] = threading.Event.wait,
    ) -> None:
        """`on_change` is called with whether the lease is held. All time passes in `wait`."""
        self._wait = wait
        self._seconds = seconds
        self._on_change = on_change
        self._expire = expire
        self._lock = threading.RLock()
        self._superseded = threading.Event()
        self._pauses: list[None] = []
        self._is_stopped = False

    def take(self) -> Callable[[], None]:
        """Returns the function to call when the stream has ended."""
        with self._lock:
            self._superseded.set()
            superseded = self._superseded = threading.Event()
            self._on_change(True)

        def let_go() -> None:
            with self._lock:
                if superseded.is_set() or self._is_stopped:
                    return
                self._on_change(False)
            timer = threading.Thread(target=self._count_down, args=(superseded,), name="teletensor-lease", daemon=True)
            try:
                timer.start()
            except RuntimeError:  # Out of threads. Without its timer, the session would hold its memory for ever.
                self._expire()

        return let_go

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Meanwhile no time counts, since the client is connected in another way."""
        self._pauses.append(None)
        try:
            yield
        finally:
            self._pauses.pop()

    def stop(self) -> None:
        """For good: a stream that found its session just before the end may still take the lease."""
        self._is_stopped = True
        self._superseded.set()

    def _count_down(self, superseded: threading.Event) -> None:
        # Counts ticks instead of reading the clock, so that a worker which was suspended expires no lease on waking.
        ticks = math.ceil(self._seconds / _TICK_SECONDS)
        while ticks > 0:
            if self._wait(superseded, _TICK_SECONDS):
                return
            ticks -= not self._pauses
        self._expire()
