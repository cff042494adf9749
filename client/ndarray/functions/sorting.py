"""Sorting, and sets."""

import itertools
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays import searching
from teletensor.client.arrays.arguments import Array
from teletensor.client.ndarray.methods import is_stable
from teletensor.client.ndarray.table import implements


@implements(np.sort)
def sort(a: Array, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
    return xp.sort(a.ravel() if axis is None else a, axis=0 if axis is None else axis, stable=is_stable(kind, stable))


@implements(np.unique)
def unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    values, *details = searching.unique(ar, return_index, return_inverse, return_counts, equal_nan)
    wanted = list(itertools.compress(details, (return_index, return_inverse, return_counts)))
    return (values, *wanted) if wanted else values
