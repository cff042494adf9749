"""Comparing with a tolerance, and replacing what is not finite."""

from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common.errors import UnimplementedError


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
    if not all(isinstance(x, Operand | np.ndarray) for x in (a1, a2)):
        raise UnimplementedError("NumPy compares tensors with what may not be an array at all.")
    a, b = array_like(a1), array_like(a2)
    return a.shape == b.shape and bool(((a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b).all())


@implements(np.nan_to_num)
def nan_to_num(x: Array, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Array:
    if not isinstance(x, Operand) or x.dtype.kind != "f":
        raise UnimplementedError("Only real floats have their infinities and NaN replaced on workers.")
    largest = xp.finfo(x).max
    replacements = [
        (xp.isnan(x), nan),
        (x == xp.inf, largest if posinf is None else posinf),
        (x == -xp.inf, -largest if neginf is None else neginf),
    ]
    for found, value in replacements:
        x = xp.where(found, array_like(value).astype(x.dtype), x)
    return x
