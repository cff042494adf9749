"""Replacements for the float32 functions that NumPy vectorises only with AVX-512.

They work in float64, so they are as exact as the C library. Where NumPy has a vector loop, its ufunc is used.
"""

import functools
import math
import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.introspect import opt_func_info

from teletensor.common.dtypes import FLOAT32, FLOAT64, HostArray
from teletensor.server.devices.numpy.blocks import LARGE, by_blocks
from teletensor.server.devices.numpy.selection import where

__all__ = ["atan2", "log1p", "tan"]

_TINY = 2.0**-25  # Below it, log1p and expm1 round to their argument. Above it, float64 holds 1 + x exactly.
_MAX_ANGLE = 2.0**20
# Pi / 2 as a sum. The first part has 33 bits, so its product with a count of quarter turns is exact.
_QUARTER_TURN = 1.5707963267341256, 6.077100506506192e-11


def _log1p(out: HostArray, x: HostArray) -> None:
    wide = x.astype(FLOAT64)
    wide += 1
    out[...] = np.log(wide, out=wide)
    _keep_tiny(out, x)


def _expm1(out: HostArray, x: HostArray) -> None:
    wide = x.astype(FLOAT64)
    np.exp(wide, out=wide)
    wide -= 1
    out[...] = wide
    _keep_tiny(out, x)


def _keep_tiny(out: HostArray, x: HostArray) -> None:
    if (is_tiny := np.abs(x) < _TINY).any():
        out[...] = where(is_tiny, x, out)


def _tan(out: HostArray, x: HostArray) -> None:
    """Lambert's continued fraction, of what is left after the nearest count of quarter turns."""
    rest = x.astype(FLOAT64)
    turns = np.rint(rest * (2 / math.pi))
    turns += 0.0  # Turns -0 into 0. Subtracting -0 would lose the sign of an angle of -0.
    for part in _QUARTER_TURN:
        rest -= turns * part
    square = rest * rest
    rest *= _polynomial((21, -1260, 10395), square)
    rest /= _polynomial((-1, 210, -4725, 10395), square)
    is_odd = (turns.astype(np.int32) & 1).astype(bool)
    out[...] = where(is_odd, (-1 / rest).astype(FLOAT32), rest.astype(FLOAT32))
    if not (sizes := np.abs(x)).max() < _MAX_ANGLE:
        is_far = ~(sizes < _MAX_ANGLE)
        out[is_far] = np.tan(x[is_far].astype(FLOAT64))


def _atan2(out: HostArray, y: HostArray, x: HostArray) -> None:
    """Mirrored into the first quadrant, half the angle has a tangent of at most 1."""
    rise, run = np.abs(y).astype(FLOAT64), np.abs(x).astype(FLOAT64)
    square = rise * rise
    square += run * run
    run += np.sqrt(square, out=square)
    rise /= run
    rise *= _polynomial(_twice_atan(), np.multiply(rise, rise, out=square))
    rise -= np.multiply(np.signbit(x), math.pi, out=run)
    out[...] = rise
    np.copysign(out, y, out=out)
    if (is_special := np.isnan(out)).any():  # The origin, or a rise that is not finite.
        np.arctan2(y, x, out=out, where=is_special)


@functools.cache
def _twice_atan() -> list[float]:
    """`2 * atan(t) / t` as a polynomial in `t * t`, to nine digits."""
    fitted = np.polynomial.Chebyshev.interpolate(lambda s: 2 * np.arctan(s**0.5) / s**0.5, 9, domain=(0, 1))
    return list(map(float, fitted.convert(kind=np.polynomial.Polynomial).coef[::-1]))


def _polynomial(coefficients: Sequence[float], x: HostArray) -> HostArray:
    """Horner's rule in one array, from the highest power down."""
    highest, *middle, constant = coefficients
    total = x * highest
    for coefficient in middle:
        total += coefficient
        total *= x
    total += constant
    return total


def _unary(ufunc: np.ufunc, fill: Callable[..., None]) -> Callable[..., Any]:
    return lambda x: by_blocks(fill, FLOAT32, x) if x.size >= LARGE and x.dtype == FLOAT32 else ufunc(x)


def _angle(y: HostArray, x: HostArray) -> Any:
    is_large_single = y.size * x.size >= LARGE and y.dtype == x.dtype == FLOAT32 and np.broadcast(y, x).size >= LARGE
    return by_blocks(_atan2, FLOAT32, y, x) if is_large_single else np.arctan2(y, x)


STAND_INS: dict[np.ufunc, Callable[..., Any]] = {
    np.arctan2: _angle,
    np.expm1: _unary(np.expm1, _expm1),
    np.log1p: _unary(np.log1p, _log1p),
    np.tan: _unary(np.tan, _tan),
}


def _faster(ufunc: np.ufunc) -> Callable[..., Any]:
    """Picks the replacement only on x86, the one architecture on which it has been measured to be faster."""
    loops = opt_func_info(f"^{ufunc.__name__}$", "float32").get(ufunc.__name__, {})
    is_scalar = all(loop["current"].startswith("baseline") for loop in loops.values())
    return STAND_INS[ufunc] if is_scalar and platform.machine() == "x86_64" else ufunc


atan2, expm1, log1p, tan = map(_faster, (np.arctan2, np.expm1, np.log1p, np.tan))
