"""The seeds that a generator feeds to stateless ops, one per draw: two integers that count up together.

The count is kept on the client, where it costs no op and belongs to no session or worker. A traced function runs no
Python, so its trace notes how many seeds it takes. Each call then takes that many, and feeds the count to the graph.
"""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from teletensor.client.arrays.arguments import Array
from teletensor.client.arrays.calls import call
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.tensor.interpreter import TRACE, Tracer, Untraceable, is_tracing
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.storage import Storage
from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError

Seed: TypeAlias = int | Sequence[int] | np.random.SeedSequence | None

_KIND = "teletensor"  # In a state, where NumPy has the name of its bit generator.


class SeedStream:
    """What a `BitGenerator` is to NumPy's `Generator`."""

    def __init__(self, seed: Seed) -> None:
        self._lock = threading.RLock()
        self._start_from(_origin_of(seed))
        if is_tracing():  # A stream that a traced function makes starts anew in each call.
            self.restart(None if seed is None else self._origin)

    @property
    def state(self) -> dict[str, Any]:
        """Plain values, which JSON can hold. Assigning them makes the stream go on from there."""
        _leave_trace("reads")
        return {"bit_generator": _KIND, "state": self._count.tolist()}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        _leave_trace("sets")
        match state:
            case {"bit_generator": kind, "state": [int(a), int(b)]} if kind == _KIND and _fit_int64(a, b):
                with self._lock:
                    self._count = np.array([a, b], np.int64)
            case _:
                raise InvalidArgumentError(
                    f"{state!r:.80} is not the state of a teletensor.array_api.random generator."
                )

    def restart(self, seed: Seed) -> None:
        origin = _origin_of(seed)
        if trace := TRACE.get():
            trace.supplies.append(_Draws(self, restarts=True, origin=None if seed is None else origin))
        else:
            self._start_from(origin)

    def next(self, device: DeviceLike | None) -> Array:
        if (trace := TRACE.get()) is None:
            return self.take(1) + 1
        if (draws := self._latest_in(trace)) is None:
            trace.supplies.append(draws := _Draws(self))
        evaluator = evaluator_for(device)
        draws.placeholder = draws.placeholder or trace.placeholder(dtypes.INT64, (2,), evaluator.placer.first, False)
        draws.count += 1
        return call("AddV2", evaluator.tensor(draws.placeholder), np.int64(draws.count), device=device)

    def take(self, draws: int) -> HostArray:
        """Moves past the seeds of that many draws, and returns the count before them."""
        with self._lock:
            count, self._count = self._count, self._count + draws
        return count

    def spawn(self, n_children: int) -> list[np.random.SeedSequence]:
        if trace := TRACE.get():
            draws = self._latest_in(trace)
            if draws is None or draws.origin is None:
                raise Untraceable("it spawns generators, which are different ones each time. Spawn them outside")
            return draws.origin.spawn(n_children)
        with self._lock:
            return self._origin.spawn(n_children)

    def __reduce__(self) -> tuple[type[Self], tuple[Seed], dict[str, Any]]:
        return type(self), (self._origin,), self.state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.state = state

    def _start_from(self, origin: np.random.SeedSequence) -> None:
        count: HostArray = origin.generate_state(2, np.uint64).view(np.int64)
        with self._lock:
            self._origin, self._count = origin, count

    def _latest_in(self, trace: Tracer) -> "_Draws | None":
        return next((it for it in reversed(trace.supplies) if isinstance(it, _Draws) and it.stream is self), None)


@dataclass(slots=True)
class _Draws:
    """What a trace takes from a stream until it next restarts it.

    Attributes:
        origin: If it restarts the stream, from where. None means new entropy in each call.
    """

    stream: SeedStream
    restarts: bool = False
    origin: np.random.SeedSequence | None = None
    count: int = 0
    placeholder: Storage | None = None

    def supply(self) -> HostArray:
        if self.restarts:
            self.stream.restart(self.origin)
        return self.stream.take(self.count)


def _origin_of(seed: Seed) -> np.random.SeedSequence:
    try:
        return seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    except (TypeError, ValueError) as error:
        kind = InvalidTypeError if isinstance(error, TypeError) else InvalidArgumentError
        raise kind(f"A seed is one or more integers of at least 0, or None, not {seed!r:.80}.") from None


def _fit_int64(*numbers: int) -> bool:
    return all(-(2**63) <= number < 2**63 for number in numbers)


def _leave_trace(verb: str) -> None:
    if is_tracing():
        raise Untraceable(f"it {verb} the state of a generator. Do that outside")
