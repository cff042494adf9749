"""What a row of the report is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.contenders import OURS


@dataclass(frozen=True)
class Entry:
    """One turn in each round. `options` go to the contender's method, and `variant` says what they mean."""

    contender: str
    size: int
    variant: str = ""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self):
        return f"{self.contender}, {self.variant}" if self.variant else self.contender


@dataclass(frozen=True)
class Ratio:
    """`compute` takes each label's seconds per unit of size, as an array over the rounds."""

    title: str
    compute: Callable[[dict[str, np.ndarray]], np.ndarray]
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    unit: str
    expected: Callable[..., Any]  # Of an entry's size and options.
    entries: list[Entry]
    ratios: list[Ratio]
    tolerance: float = 0
    is_long: bool = False  # It then has no warm-up, and three rounds at most.
    spare_floats: int = 0  # See `Clock`.

    def figure(self, seconds_each):
        if self.unit == "GB/s":
            return 4 / seconds_each / 1e9
        return seconds_each * {"us": 1e6, "ms": 1e3, "s": 1, "%": 100}[self.unit]


def entries(sizes):
    return [Entry(contender, size) for contender, size in sizes.items()]


def speed(baseline, at_least=None, of=OURS):
    title = f"Speed against {baseline}" if of == OURS else f"Speed of {of} against {baseline}"
    return Ratio(title, lambda times: times[baseline] / times[of], at_least)


def cost(floor, at_most=None):
    return Ratio(f"Time against {floor}", lambda times: times[OURS] / times[floor], at_most=at_most)


def against(entry, floor, title, at_most):
    return Ratio(title, lambda times: times[entry.label] / times[floor.label], at_most=at_most)
