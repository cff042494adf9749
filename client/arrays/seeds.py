"""The seeds that a generator feeds to stateless ops, one per draw: two integers that count up together.

The count is kept on the client, where it costs no op and needs no session. But a traced function runs no Python, so the
first one to draw moves the count into a tensor, and replays its increments. That session then keeps counting there.
"""

import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from teletensor.client.arrays.arguments import Array
from teletensor.client.arrays.calls import call, operand
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.tensor.eager import Eager
from teletensor.client.tensor.interpreter import is_tracing, with_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError

Seed: TypeAlias = int | Sequence[int] | np.random.SeedSequence | None

_INT64 = np.iinfo(np.int64)


class SeedStream:
    _local: HostArray

    def __init__(self, seed: Seed) -> None:
        self._lock = threading.RLock()
        start = self._start(seed)
        # A stream that a traced function makes is one of its temporaries, and starts anew in each call.
        self._remote: Array = operand(start) if is_tracing() else None

    def restart(self, seed: Seed) -> None:
        with self._lock:
            if is_tracing():
                self._move_to(evaluator_for(None))
            start = self._start(seed)
            if self._evaluator and not self._evaluator.dispatcher.connection.ended:
                self._remote[...] = start
                self._diverge()

    def next(self, device: DeviceLike | None) -> Array:
        evaluator = evaluator_for(device)
        with self._lock:
            if is_tracing():
                self._move_to(evaluator)
            if self._evaluator is not evaluator:
                self._local = seeds = self._local + 1
                return seeds
            self._remote += 1
            return call("Identity", self._remote, device=device)  # No placement policy refuses this op.

    @property
    def _evaluator(self) -> Eager[Any] | None:
        return None if self._remote is None else self._remote.evaluator

    def _start(self, seed: Seed) -> Array:
        try:
            self.origin = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        except (TypeError, ValueError) as error:
            kind = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
            raise kind(f"A seed is one or more integers of at least 0, or None, not {seed!r:.80}.") from None
        self._local = self.origin.generate_state(2, np.uint64).view(np.int64)
        if seed is None and is_tracing():  # The client's entropy would become a constant of the graph.
            return call("RandomUniformInt", (2,), np.int64(_INT64.min), np.int64(_INT64.max))
        return self._local

    def _move_to(self, evaluator: Eager[Any]) -> None:
        if self._evaluator is not evaluator:
            self._remote = with_trace(None, lambda: evaluator.put(self._local, evaluator.placer.first))
            self._diverge()

    def _diverge(self) -> None:
        """Changes the difference of the two integers, so that no other session repeats the tensor's seeds."""
        self._local = self._local + np.array([1, 0])
