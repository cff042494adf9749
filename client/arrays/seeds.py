"""The seeds that a generator feeds to stateless ops, one per draw: two integers that count up together.

The count is kept on the client, where it costs no op and needs no session. But a traced function runs no Python, so the
first one to draw moves the count into a tensor, whose in-place steps it replays. That session then counts there.
"""

import threading
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from teletensor.client.arrays.arguments import Array
from teletensor.client.arrays.calls import call, operand
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.tensor.interpreter import TRACE, tracing
from teletensor.client.tensor.open_sessions import OPEN_SESSIONS, session_for
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError

Seed: TypeAlias = int | Sequence[int] | np.random.SeedSequence | None

_INT64 = np.iinfo(np.int64)


class SeedStream:
    _local: HostArray

    def __init__(self, seed: Seed) -> None:
        self._lock = threading.Lock()
        start = self._start(seed)
        # A stream that a traced function makes is one of its temporaries, and starts anew in each call.
        self._remote: Array = None if TRACE.get() is None else operand(start)

    def restart(self, seed: Seed) -> None:
        with self._lock:
            if TRACE.get() is not None:
                self._move_to(session_for(None))
            start = self._start(seed)
            if self._session in OPEN_SESSIONS:
                self._remote[...] = start
                self._part_ways()

    def next(self, device: DeviceLike | None) -> Array:
        session = session_for(device)
        with self._lock:
            if TRACE.get() is not None:
                self._move_to(session)
            if self._session is not session:
                self._local = self._local + 1
                return self._local
            self._remote += 1
            return call("Identity", self._remote, device=device)  # No placement policy refuses this op.

    @property
    def _session(self) -> object:
        return None if self._remote is None else self._remote.device.session

    def _start(self, seed: Seed) -> Array:
        try:
            self.origin = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        except (TypeError, ValueError) as error:
            kind = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
            raise kind(f"A seed is one or more integers of at least 0, or None, not {seed!r:.80}.") from None
        self._local = self.origin.generate_state(2, np.uint64).view(np.int64)
        if seed is None and TRACE.get() is not None:  # The client's entropy would become a constant of the graph.
            return call("RandomUniformInt", (2,), np.int64(_INT64.min), np.int64(_INT64.max))
        return self._local

    def _move_to(self, session: Array) -> None:
        if self._session is not session:
            with tracing(None):
                self._remote = session.put(self._local, session.devices[0])
            self._part_ways()

    def _part_ways(self) -> None:
        """Changes the difference of the two integers, so that no other session repeats the tensor's seeds."""
        self._local = self._local + np.array([1, 0])
