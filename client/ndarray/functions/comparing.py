"""Comparing with a tolerance, and replacing what is not finite."""

from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like
from teletensor.client.arrays.calls import call, operand
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.arrays.outputs import written
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, UnimplementedError


@implements(np.isclose)
def isclose(a: Array, b: Array, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    a, b, rtol, atol = map(weak_or_array, (a, b, rtol, atol))
    b = b * 1.0 if type(b) in WEAK_TYPES else b.astype(xp.result_type(b, 1.0), copy=False)
    with np.errstate(invalid="ignore"):
        close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Array, b: Array, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


@implements(np.array_equal)
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> bool:
    a, b = _comparable(a1), _comparable(a2)
    return a.shape == b.shape and bool(((a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b).all())


@implements(np.array_equiv)
def array_equiv(a1: Array, a2: Array) -> bool:
    a, b = _comparable(a1), _comparable(a2)
    do_broadcast = all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))
    return do_broadcast and bool((a == b).all())


@implements(np.nan_to_num)
def nan_to_num(x: Array, copy: bool | None = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    if not (copy or isinstance(x, Operand)):
        raise UnimplementedError("NumPy writes to its own arrays.")
    x = operand(x)
    if x.dtype not in dtypes.INEXACT:
        return x.copy() if copy else x
    largest = xp.finfo(x).max
    posinf, neginf = largest if posinf is None else posinf, -largest if neginf is None else neginf

    def replaced(part: Array) -> Array:
        for found, value in ((xp.isnan(part), nan), (part == xp.inf, posinf), (part == -xp.inf, neginf)):
            part = xp.where(found, array_like(value).astype(part.dtype), part)
        return part

    is_complex = x.dtype.kind == "c"
    result = call("Complex", replaced(xp.real(x)), replaced(xp.imag(x)), Tout=x.dtype) if is_complex else replaced(x)
    return result if copy else written(x, result)


def _comparable(value: Any) -> Array:
    try:
        return array_like(value)
    except InvalidArgumentError:
        raise UnimplementedError("NumPy compares tensors with what is no array of numbers.") from None
