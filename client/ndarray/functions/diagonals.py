"""Diagonals and triangles."""

from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, home_of, integer, placed
from teletensor.client.ndarray.functions.padding import pad
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.operand import Operand
from teletensor.common.errors import InvalidArgumentError, UnimplementedError


@implements(np.diag)
def diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return v.diagonal(k)
    if v.ndim != 1:
        raise InvalidArgumentError(f"diag takes a vector or a matrix, not shape {v.shape}.")
    k = integer(k, "k")
    with placed(home_of(v)):
        return xp.where(xp.eye(v.shape[0] + abs(k), k=k, dtype=bool), pad(v, (max(k, 0), max(-k, 0))), v.dtype.type(0))


@implements(np.fill_diagonal)
def fill_diagonal(a: Array, val: Any) -> None:
    if not isinstance(a, Operand) or a.ndim != 2 or np.shape(val) not in ((), (min(a.shape),)):
        raise UnimplementedError("A matrix's diagonal is filled with one value, or with one for each element.")
    positions = xp.arange(min(a.shape), device=home_of(a))
    a[positions, positions] = val  # type: ignore[index]
