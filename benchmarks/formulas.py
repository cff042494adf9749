"""Formulas of three arrays that are far larger than any cache, and numexpr as a contender for them."""

import functools

import numpy as np

from teletensor.common.sizes import usable_cores

ELEMENTS = 16 << 20  # 128 MiB of float64
_PERIOD = 1 << 10
TEXTS = {
    "polynomial": "2.5 * a * a + 1.5 * a * b - b * c + 0.5 * c",
    "transcendental": "sin(a) * exp(-b) + sqrt(c) * log(1 + a)",
}


@functools.cache
def inputs(size):
    """They repeat, so that the expected values take no time."""
    return [np.tile(period, size // _PERIOD) for period in np.random.default_rng(0).random((3, _PERIOD))]


def evaluate(formula, a, b, c):
    """The text is run as it stands, so that NumPy, numexpr and tensors all get the same one."""
    return eval(TEXTS[formula], vars(np) | {"a": a, "b": b, "c": c})


def expected(formula):
    return evaluate(formula, *inputs(_PERIOD))[-1]


class Numexpr:
    def __init__(self, cleanup):
        import numexpr

        numexpr.set_num_threads(min(usable_cores(), numexpr.MAX_THREADS))
        self._evaluate = numexpr.evaluate

    def formula(self, clock, _, formula):
        arrays = dict(zip("abc", inputs(ELEMENTS), strict=True))
        with clock:
            result = self._evaluate(TEXTS[formula], arrays)
        return result[-1]
