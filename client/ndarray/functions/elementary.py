"""Elementwise functions that are not ufuncs, among them `np.emath`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, together
from teletensor.client.arrays.calls import operand
from teletensor.client.arrays.floating import floating
from teletensor.client.ndarray.table import FUNCTIONS, implements
from teletensor.client.ndarray.ufunc_options import call_with_options
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError

_ABSENT: Any = object()


@implements(np.clip)
def clip(
    a: Array,
    a_min: Any = _ABSENT,
    a_max: Any = _ABSENT,
    out: Array = None,
    *,
    min: Any = _ABSENT,
    max: Any = _ABSENT,
    where: Array = True,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Array:
    if (a_min is _ABSENT) != (a_max is _ABSENT):
        raise InvalidTypeError("clip takes both `a_min` and `a_max`, or neither.")
    if a_min is not _ABSENT and not (min is max is _ABSENT):
        raise InvalidArgumentError("Give the bounds as `a_min` and `a_max`, or as `min` and `max`.")
    low, high = (None if it is _ABSENT else it for it in ((min, max) if a_min is _ABSENT else (a_min, a_max)))
    if where is True and dtype is None and casting == "same_kind":
        return operand(a).clip(low, high, out)
    if low is None and high is None:
        raise UnimplementedError("There is nothing to clip.")
    x = operand(a) if low is None or high is None else np.maximum(operand(a), low, dtype=dtype, casting=casting)
    last, bound = (np.maximum, low) if high is None else (np.minimum, high)
    return call_with_options(last, last, [x, bound], out=[out], where=where, dtype=dtype, casting=casting)


@implements(np.angle)
def angle(z: Array, deg: bool = False) -> Array:
    z = operand(z)
    radians = xp.atan2(xp.imag(z) if z.dtype.kind == "c" else 0, xp.real(z))
    return radians * (180 / math.pi) if deg else radians


@implements(np.real_if_close)
def real_if_close(a: Array, tol: float = 100) -> Array:
    """The dtype depends on the values, so for complex numbers it waits."""
    if (a := operand(a)).dtype.kind != "c":
        return a
    return a.real if (abs(a.imag) < (tol * xp.finfo(a).eps if tol > 1 else tol)).all() else a


def _is_infinity(sign: int) -> Callable[[Array], Array]:
    def function(x: Array) -> Array:
        if (x := operand(x)).dtype.kind == "c":
            raise InvalidTypeError("A complex infinity has no sign.")
        return x == sign * math.inf

    return function


def _extended(ufunc: np.ufunc, is_outside: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: ufunc(_complex_if(operand(x), is_outside))


def _complex_if(x: Array, is_outside: Callable[[Array], Array]) -> Array:
    """`np.emath` turns to complex numbers if any value is outside the real domain. So the dtype takes a wait."""
    if x.dtype.kind == "c" or not is_outside(x).any():
        return x
    is_narrow = x.dtype == dtypes.FLOAT32 or (x.dtype.kind in "iu" and x.dtype.itemsize <= 2)
    return x.astype(dtypes.COMPLEX64 if is_narrow else dtypes.COMPLEX128)


def _is_negative(x: Array) -> Array:
    return x < 0


@implements(np.emath.logn)
def logn(n: Array, x: Array) -> Array:
    base, x = (_complex_if(it, _is_negative) for it in together(n, x))
    return xp.log(x) / xp.log(base)


@implements(np.emath.power)
def power(x: Array, p: Array) -> Array:
    x, p = operand(x), array_like(p)
    return _complex_if(x, _is_negative) ** (p * 1.0 if p.dtype.kind == "i" and (p < 0).any() else p)


FUNCTIONS |= {
    **{getattr(np.emath, it): _extended(getattr(np, it), _is_negative) for it in ("sqrt", "log", "log2", "log10")},
    **{
        getattr(np.emath, it): _extended(getattr(np, it), lambda x: abs(x) > 1)
        for it in ("arccos", "arcsin", "arctanh")
    },
    np.fix: lambda x: xp.trunc(operand(x)),
    np.i0: lambda x: xp.special.i0(floating(x)),
    np.iscomplex: lambda x: xp.imag(x) != 0,
    np.isneginf: _is_infinity(-1),
    np.isposinf: _is_infinity(1),
    np.isreal: lambda x: xp.imag(x) == 0,
    np.sinc: lambda x: xp.special.sinc(floating(x)),
}
