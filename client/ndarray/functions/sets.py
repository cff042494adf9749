"""Arrays as sets."""

import itertools
import math
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays import searching
from teletensor.client.arrays.arguments import Array, along, flattened, home_of, one_axis, placed, together
from teletensor.client.arrays.calls import operand
from teletensor.client.arrays.elementwise import promoted
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.scalars import scalar_if
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError


@implements(np.unique)
def unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = operand(ar)
    if axis is None or (one_axis(axis, x.ndim) == 0 and x.ndim == 1):
        values, *details = searching.unique(x, return_index, return_inverse, return_counts, equal_nan)
    else:
        _, *details = searching.unique(_ranks_of_slices(x, axis), True, return_inverse, return_counts)
        values = along(x, axis, details[0])
    wanted = [scalar_if(False, it) for it in itertools.compress(details, (return_index, return_inverse, return_counts))]
    return (values, *wanted) if wanted else values


@implements(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: str | None = None
) -> Array:
    if kind not in (None, "sort", "table"):
        raise InvalidArgumentError(f"`kind` is None, 'sort' or 'table', not {kind!r:.80}.")
    return scalar_if(False, xp.isin(element, test_elements, invert=invert))


@implements(np.union1d)
def union1d(ar1: Array, ar2: Array) -> Array:
    return unique(xp.concat(together(ar1, ar2), axis=None))


@implements(np.intersect1d)
def intersect1d(ar1: Array, ar2: Array, assume_unique: bool = False, return_indices: bool = False) -> Any:
    first, second = (searching.unique(x, return_indices) for x in promoted("ArrayIsIn", together(ar1, ar2)))
    is_shared = xp.isin(first.values, second.values)
    if not return_indices:
        return first.values[is_shared]
    return first.values[is_shared], first.indices[is_shared], second.indices[xp.isin(second.values, first.values)]


@implements(np.setdiff1d)
def setdiff1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    first, second = together(ar1, ar2)
    values = flattened(first) if assume_unique else unique(first)
    return values[xp.isin(values, second, invert=True)]


@implements(np.setxor1d)
def setxor1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    first, second = together(ar1, ar2)
    return xp.sort(xp.concat([setdiff1d(first, second, assume_unique), setdiff1d(second, first, assume_unique)]))


def _ranks_of_slices(x: Array, axis: int) -> Array:
    """For each slice along the axis, an integer that compares with the others as the slices do, element by element."""
    slices = xp.moveaxis(x, axis, 0)
    count, width = slices.shape[0], math.prod(slices.shape[1:])
    rows = slices.reshape(count, width)
    with placed(home_of(x)):
        if not width:
            return xp.zeros(count, dtype=dtypes.INT64)
        ranks = searching.unique(rows, inverse=True, equal_nan=True).inverse_indices
        if x.dtype in dtypes.INEXACT:  # A slice with NaN in it equals no other.
            ranks = xp.concat([ranks, (xp.isnan(rows).any(axis=1) * xp.arange(1, count + 1))[:, None]], axis=1)
        # Ranking pairs of columns halves their number, so wide slices take few ops.
        base = count * width + 1
        while (columns := ranks.shape[1]) > 1:
            if columns % 2:
                ranks = xp.concat([ranks, ranks[:, -1:]], axis=1)
            ranks = searching.unique(ranks[:, ::2] * base + ranks[:, 1::2], inverse=True).inverse_indices
    return ranks[:, 0]
