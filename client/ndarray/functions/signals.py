"""Convolutions, windows and frequencies."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, together
from teletensor.client.ndarray.table import implements
from teletensor.common.errors import InvalidArgumentError

_MODES: dict[Any, str] = dict(enumerate(["valid", "same", "full"]))


@implements(np.convolve)
def convolve(a: Array, v: Array, mode: Any = "full") -> Array:
    return xp.convolve(a, v, _MODES.get(mode, mode))


@implements(np.correlate)
def correlate(a: Array, v: Array, mode: Any = "valid") -> Array:
    a, v = together(a, v)
    if a.ndim != 1 or v.ndim != 1:
        raise InvalidArgumentError(f"correlate takes two vectors, not shapes {a.shape} and {v.shape}.")
    if a.size < v.size:  # NumPy then centres the mode "same" from the other end.
        return convolve(a[::-1], v.conj(), mode)[::-1].copy()
    return convolve(a, v.conj()[::-1], mode)


def _window(shape: Callable[[Array], Array], M: Any) -> Array:
    """`shape` maps positions from -1 to 1 to the window's heights."""
    if (count := float(M)) <= 1:
        return xp.ones(int(count == 1))
    return shape(xp.arange(1 - count, count, 2) / (count - 1))


@implements(np.bartlett, creates=True)
def bartlett(M: int) -> Array:
    return _window(lambda x: 1 - abs(x), M)


@implements(np.blackman, creates=True)
def blackman(M: int) -> Array:
    return _window(lambda x: 0.42 + 0.5 * xp.cos(math.pi * x) + 0.08 * xp.cos(2 * math.pi * x), M)


@implements(np.hamming, creates=True)
def hamming(M: int) -> Array:
    return _window(lambda x: 0.54 + 0.46 * xp.cos(math.pi * x), M)


@implements(np.hanning, creates=True)
def hanning(M: int) -> Array:
    return _window(lambda x: 0.5 + 0.5 * xp.cos(math.pi * x), M)


@implements(np.kaiser, creates=True)
def kaiser(M: int, beta: Any) -> Array:
    return _window(lambda x: xp.special.i0(beta * xp.sqrt(1 - x * x)) / np.i0(beta * np.float64(1)), M)


@implements(np.fft.fftfreq, creates=True)
def fftfreq(n: int, d: Any = 1.0, device: Any = None) -> Array:
    return xp.fft.fftfreq(n, d, device=None if device == "cpu" else device)


@implements(np.fft.rfftfreq, creates=True)
def rfftfreq(n: int, d: Any = 1.0, device: Any = None) -> Array:
    return xp.fft.rfftfreq(n, d, device=None if device == "cpu" else device)
