"""Elementwise functions for which NumPy or SciPy has only a slow loop on large arrays."""

import functools
from typing import Any

import numpy as np

from teletensor.common.dtypes import FLOAT32, FLOAT64, HostArray
from teletensor.server.devices.numpy.blocks import LARGE, by_blocks

__all__ = ["erf", "one_over", "pow"]

_ERF_IS_ONE = 4  # In float32.
_ERF_STEPS = 1 << 12  # Per unit. A chord is then within a third of a last bit of the curve.
_ERF_LAST_STEP = _ERF_IS_ONE * _ERF_STEPS


def erf(x: HostArray) -> HostArray:
    from scipy import special

    result: HostArray = (
        by_blocks(_erf_by_chords, FLOAT32, x) if x.size >= LARGE and x.dtype == FLOAT32 else special.erf(x)
    )
    return result


@functools.cache
def _erf_chords() -> HostArray:
    """In the halves of one word, the value at the end of each step that is nearer 0, and the step's rise."""
    from scipy import special

    steps = np.arange(-_ERF_LAST_STEP, _ERF_LAST_STEP + 1)
    outward = np.where(steps < 0, -1, 1)
    near, far = special.erf(steps / _ERF_STEPS), special.erf((steps + outward) / _ERF_STEPS)
    near[_ERF_LAST_STEP] = -0.0  # Adding it keeps the sign of either zero.
    low, high = np.array([near, (far - near) * outward], FLOAT32).view(np.uint32).astype(np.uint64)
    chords: HostArray = high << 32 | low
    return chords


def _erf_by_chords(out: HostArray, x: HostArray) -> None:
    """At most one last bit from the correctly rounded result."""
    x.clip(-_ERF_IS_ONE, _ERF_IS_ONE, out=out)
    out *= _ERF_STEPS
    steps = out.astype(np.int32)
    out -= steps.astype(FLOAT32)
    steps += _ERF_LAST_STEP
    chords = _erf_chords().take(steps, mode="clip")  # A NaN may take any.
    near = chords.astype(np.uint32).view(FLOAT32)
    chords >>= 32
    out *= chords.astype(np.uint32).view(FLOAT32)
    out += near


def one_over(temporary: HostArray) -> Any:
    """May write over its argument. NumPy's `divide` has a faster loop than its `reciprocal`."""
    if temporary.size >= LARGE and temporary.dtype.kind == "f":
        return np.divide(1, temporary, out=temporary)
    return np.reciprocal(temporary)


def pow(x: HostArray, y: HostArray) -> Any:
    """NumPy's vector loop hands each negative base to a slow routine, so a whole power is taken of the magnitude."""
    if x.size >= LARGE and x.dtype == y.dtype and x.dtype in (FLOAT32, FLOAT64) and not y.ndim:
        exponent = float(y)
        if exponent.is_integer() and not -1 <= exponent <= 2:
            return by_blocks(functools.partial(_whole_power, exponent), x.dtype, x)
    return np.power(x, y)


def _whole_power(exponent: float, out: HostArray, x: HostArray) -> None:
    is_signed = not x.min() >= 0
    np.power(np.abs(x, out=out) if is_signed else x, exponent, out=out)
    if is_signed and exponent % 2:
        np.copysign(out, x, out=out)
