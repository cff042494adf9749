"""Elementwise functions for which NumPy or SciPy is slow on large arrays, or wrong in a corner case."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.common.dtypes import FLOAT32, FLOAT64, HostArray
from teletensor.server.devices.numpy import unvectorized
from teletensor.server.devices.numpy.blocks import LARGE, by_blocks

__all__ = ["at_least", "at_most", "erf", "expm1", "maximum_into", "one_over", "pow"]

_ROW = 1 << 13
_MIN_BOUNDED = 4 * _ROW
_MIN_POWERS = 2048  # With fewer elements, looking at the exponent costs more than a shortcut saves.
_ERF_IS_ONE = 4  # In float32.
_ERF_STEPS = 1 << 12  # Per unit of x. Linear interpolation is then within a third of an ulp.
_ERF_LAST_STEP = _ERF_IS_ONE * _ERF_STEPS


def erf(x: HostArray) -> HostArray:
    from scipy import special

    result: HostArray = (
        by_blocks(_erf_by_chords, FLOAT32, x) if x.size >= LARGE and x.dtype == FLOAT32 else special.erf(x)
    )
    return result


@functools.cache
def _erf_chords() -> HostArray:
    """For each step, one 64-bit word with two floats: erf at the step's end nearer to 0, and its rise over the step."""
    from scipy import special

    steps = np.arange(-_ERF_LAST_STEP, _ERF_LAST_STEP + 1)
    outward = np.where(steps < 0, -1, 1)
    near, far = special.erf(steps / _ERF_STEPS), special.erf((steps + outward) / _ERF_STEPS)
    near[_ERF_LAST_STEP] = -0.0  # Adding it keeps the sign of either zero.
    low, high = np.array([near, (far - near) * outward], FLOAT32).view(np.uint32).astype(np.uint64)
    chords: HostArray = high << 32 | low
    return chords


def _erf_by_chords(out: HostArray, x: HostArray) -> None:
    """Interpolates in a table. The result is within one ulp of the correctly rounded one."""
    x.clip(-_ERF_IS_ONE, _ERF_IS_ONE, out=out)
    out *= _ERF_STEPS
    steps = out.astype(np.int32)
    out -= steps.astype(FLOAT32)
    steps += _ERF_LAST_STEP
    chords = _erf_chords().take(steps, mode="clip")  # Any entry will do for a NaN.
    near = chords.astype(np.uint32).view(FLOAT32)
    chords >>= 32
    out *= chords.astype(np.uint32).view(FLOAT32)
    out += near


def expm1(x: HostArray) -> HostArray:
    """For a complex number whose real part is not finite, NumPy's formula gives NaN although the limit exists."""
    result: HostArray = unvectorized.expm1(x)
    if x.dtype.kind == "c" and not (is_finite := np.isfinite(x.real)).all():
        return np.where(is_finite, result, np.exp(x) - 1)
    return result


def one_over(temporary: HostArray) -> Any:
    """May overwrite its argument. NumPy's `divide` has a faster loop than its `reciprocal`."""
    if temporary.size >= LARGE and temporary.dtype.kind == "f":
        return np.divide(1, temporary, out=temporary)
    return np.reciprocal(temporary)


def pow(x: HostArray, y: HostArray) -> Any:
    """Has the shortcuts of NumPy's `**` for common scalar exponents, which `np.power` lacks or takes more slowly."""
    if x.size < _MIN_POWERS or y.ndim or x.dtype != y.dtype:
        return np.power(x, y)
    if x.dtype.kind in "iuf" and y == 2:
        return np.square(x)
    if x.dtype in (FLOAT32, FLOAT64):
        exponent = float(y)
        if exponent == 0.5:
            return np.sqrt(x)
        if exponent == -1:
            return np.divide(1, x)
        if x.size >= LARGE and exponent.is_integer() and exponent not in (0, 1):
            return by_blocks(functools.partial(_whole_power, exponent), x.dtype, x)
    return np.power(x, y)


def _whole_power(exponent: float, out: HostArray, x: HostArray) -> None:
    """NumPy's vector loop hands each negative base to a slow routine, so this takes the power of the magnitude."""
    is_signed = not x.min() >= 0
    np.power(np.abs(x, out=out) if is_signed else x, exponent, out=out)
    if is_signed and exponent % 2:
        np.copysign(out, x, out=out)


def maximum_into(target: HostArray, x: HostArray) -> None:
    """`target = maximum(target, x)` in place. `target` may be a view."""
    np.maximum(target, x, out=target)


def _bounding(ufunc: np.ufunc) -> Callable[[HostArray, Any], Any]:
    def bounded(x: HostArray, bound: Any) -> Any:
        """NumPy vectorises only for two arrays, so this repeats a scalar bound over a row. It must fit the dtype."""
        if x.size < _MIN_BOUNDED or np.ndim(bound) or not x.flags.c_contiguous:
            return ufunc(x, bound)
        result = np.empty(x.shape, x.dtype)
        flat, out, rest = x.reshape(-1), result.reshape(-1), x.size % _ROW
        ufunc(flat[:rest], bound, out=out[:rest])
        ufunc(flat[rest:].reshape(-1, _ROW), np.full(_ROW, bound, x.dtype), out=out[rest:].reshape(-1, _ROW))
        return result

    return bounded


at_least, at_most = _bounding(np.maximum), _bounding(np.minimum)
