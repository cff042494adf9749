"""Large random draws on several threads, with exactly the values and the final state that one thread would get.

PCG64 can jump ahead by any number of words, but rejection sampling takes an unknown number of them for each value. So
each part starts a little before the earliest word at which the part before it can end. Nearly every value takes one
word, so the two fall into step at once, and from then on the later part repeats the earlier one's values. It is joined
on where those end.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import PCG64, Generator

from teletensor.common.dtypes import HostArray
from teletensor.server.devices.numpy.blocks import BLOCK
from teletensor.server.devices.numpy.threads import POOL

__all__ = ["draw", "in_parallel"]

_ONE_WORD_METHODS = frozenset({"random", "uniform", "standard_normal", "normal", "standard_exponential", "exponential"})
_PART = BLOCK
_PARTS_PER_THREAD = 4
_MIN_PARTS = 4
_OVERLAP = 64
_MATCHED = 8
_SEARCHED = _PART // 8  # Rejections take about 4% more words than there are values.

in_parallel = POOL.run


def draw(generator: Any, method: str, count: int, *parameters: Any, **options: Any) -> HostArray:
    """`getattr(generator, method)(*parameters, size=count, **options)`, for a `Generator` or a `RandomState`."""

    def sample(source: Any, size: int) -> HostArray:
        values: HostArray = getattr(source, method)(*parameters, size=size, **options)
        return values

    can_jump = isinstance(generator, Generator) and isinstance(generator.bit_generator, PCG64)
    is_plain = method in _ONE_WORD_METHODS and not any(map(np.ndim, parameters))
    if POOL.size == 1 or count < _MIN_PARTS * _PART or not (can_jump and is_plain):
        return sample(generator, count)
    out = rest = np.empty(count, sample(generator, 0).dtype)
    is_in_step = True
    while is_in_step and len(rest) >= 2 * _PART:
        filled, is_in_step = _fill_some(generator, sample, rest)
        rest = rest[filled:]
    for start in range(0, len(rest), _PART):
        rest[start : start + _PART] = sample(generator, min(_PART, len(rest) - start))
    return out


def _fill_some(generator: Generator, sample: Callable[[Generator, int], HostArray], out: HostArray) -> tuple[int, bool]:
    """Returns how many values it has written, and whether every part could be joined to the one before it."""
    state: Any = generator.bit_generator.state
    count = min(len(out) // _PART, _PARTS_PER_THREAD * POOL.size)
    sources = [PCG64(0) for _ in range(count)]
    parts = [out] * count

    def draw_part(number: int) -> None:
        sources[number].state = state
        if number:
            sources[number].advance(number * (_PART - _OVERLAP) * out.itemsize // 8)
        parts[number] = sample(Generator(sources[number]), _PART)

    POOL.run(draw_part, count)
    joined = parts[:1]
    while len(joined) < count and (start := _end_of(joined[-1][-_MATCHED:], parts[len(joined)])):
        joined.append(parts[len(joined)][start:])
    ends = np.cumsum([len(part) for part in joined]).tolist()
    POOL.run(lambda at: np.copyto(out[ends[at] - len(joined[at]) : ends[at]], joined[at]), len(joined))
    last: Any = sources[len(joined) - 1].state
    # The generator may hold half a word, which 64-bit draws leave for later and a jump forgets.
    generator.bit_generator.state = last if out.itemsize < 8 else state | {"state": last["state"]}
    return ends[-1], len(joined) == count


def _end_of(tail: HostArray, part: HostArray) -> int:
    """Where the run of values `tail` ends in `part`. 0 if that is in any doubt, as it is for a scale of zero."""
    starts = np.flatnonzero(part[:_SEARCHED] == tail[0])
    if len(starts) > _MATCHED or len(set(tail.tolist())) < _MATCHED:
        return 0
    ends = [start + _MATCHED for start in starts.tolist() if np.array_equal(part[start : start + _MATCHED], tail)]
    return ends[0] if len(ends) == 1 else 0
