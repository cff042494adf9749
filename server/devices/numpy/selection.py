"""Index checks, gathers and selections that the array API standard lacks, or that NumPy computes slowly."""

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.server.devices.numpy.arrays import accumulate
from teletensor.server.devices.numpy.blocks import LARGE, by_blocks
from teletensor.server.devices.numpy.threads import POOL

__all__ = [
    "all_in_range",
    "argmax",
    "argmin",
    "cleared_at_zeros",
    "extremes",
    "multiply_keeping_zeros",
    "take_slices",
    "top_k_indices",
    "where",
]

_UNSIGNED = dict(zip(dtypes.SIGNED, dtypes.UNSIGNED, strict=True))
_BITS = {dtype: np.dtype(f"u{dtype.itemsize}") for dtype in dtypes.FLOATS}
_BLAS_DTYPES = frozenset({dtypes.FLOAT32, dtypes.FLOAT64, *dtypes.COMPLEX})
_SEARCHED_BYTES = 4 << 20  # By one thread at a time.
_MIN_MASKED = 1024  # Below this, the checks cost more than they save.


def all_in_range(indices: HostArray, size: int) -> bool:
    """Whether every index is in `[0, size)`."""
    if indices.size == 0:
        return True
    if indices.dtype in _UNSIGNED:
        # Read as unsigned, the negative numbers lie above all the others, so one pass checks both ends.
        size = min(size, 1 << (8 * indices.itemsize - 1))
        indices = indices.view(_UNSIGNED[indices.dtype])
    return int(np.maximum.reduce(indices, axis=None)) < size


def extremes(indices: HostArray) -> tuple[int, int]:
    """The lowest and the highest of one or more integers."""
    return int(np.minimum.reduce(indices, axis=None)), int(np.maximum.reduce(indices, axis=None))


def _search(name: str) -> Callable[..., Any]:
    def search(x: HostArray, axis: int | None = None, keepdims: bool = False) -> Any:
        """A search of a whole large array picks among the winners of its parts."""
        parts = x.nbytes // _SEARCHED_BYTES
        if parts < 2 or POOL.size == 1 or not (x.flags.c_contiguous and (axis is None or x.ndim == 1)):
            return getattr(x, name)(axis, keepdims=keepdims)
        flat, winners = x.reshape(-1), np.arange(parts) * x.size // parts
        ends = [*winners[1:].tolist(), x.size]

        def search_part(number: int) -> None:
            winners[number] += getattr(flat[winners[number] : ends[number]], name)()

        POOL.run(search_part, parts)
        return winners[getattr(flat[winners], name)()].reshape((1,) * x.ndim * keepdims)

    return search


argmax, argmin = map(_search, ("argmax", "argmin"))


def take_slices(x: HostArray, indices: HostArray, axis: int) -> HostArray:
    """`take` for indices of any rank. `axis` is not negative."""
    if x.flags.c_contiguous:
        return x.take(indices, axis)
    return x[(slice(None),) * axis + (indices,)]  # `take` would begin by copying the whole of a view.


def top_k_indices(rows: HostArray, k: int) -> HostArray:
    """The columns of each row's `k` largest values, largest first. NaN is above all; ties go to the lower column."""
    if k == 1:
        return np.asarray(rows.argmax(axis=1, keepdims=True))
    # A stable sort is ascending, so it is given the columns from last to first, and its result is read backwards.
    columns = (np.flatnonzero(_top_k_mask(rows, k)) % rows.shape[1]).reshape(-1, k)[:, ::-1]
    order = np.argsort(np.take_along_axis(rows, columns, axis=1), axis=1, kind="stable")
    return np.take_along_axis(columns, order[:, ::-1], axis=1)


def _top_k_mask(rows: HostArray, k: int) -> HostArray:
    least = np.partition(rows, -k, axis=1)[:, -k, None]
    chosen: HostArray = ~(rows < least)
    if np.count_nonzero(chosen) > len(rows) * k:
        crowded = np.count_nonzero(chosen, axis=1) > k
        chosen[crowded] = _break_ties(rows[crowded], least[crowded], k)
    return chosen


def _break_ties(rows: HostArray, least: HostArray, k: int) -> HostArray:
    """Chooses all that are above the least value to be kept, and the first few that equal it."""
    is_nan, least_is_nan = np.isnan(rows), np.isnan(least)
    above = (rows > least) | (is_nan & ~least_is_nan)
    tied = (rows == least) | (is_nan & least_is_nan)
    vacancies = k - np.count_nonzero(above, axis=1, keepdims=True)
    places = accumulate(np.add, tied, 1, np.min_scalar_type(rows.shape[1]))
    chosen: HostArray = above | (tied & (places <= vacancies))
    return chosen


def where(condition: Any, x: Any, y: Any) -> Any:
    """On large inputs, selects with bit arithmetic: `y ^ ((x ^ y) * condition)`, which is simpler if `y` is zero.

    This has no branch to mispredict, so it is several times faster on an irregular mask. Unlike a product of floats, it
    also clears an infinity or NaN.
    """
    if getattr(condition, "size", 0) >= _MIN_MASKED and condition.dtype == dtypes.BOOL:
        if _is_zero_like(y, x):
            return np.multiply(x.view(_BITS[x.dtype]), condition).view(x.dtype)
        if _is_zero_like(x, y):
            return where(~condition, y, x)
        if condition.size >= LARGE and _fit_one_integer_dtype(x, y):
            return by_blocks(_blend, x.dtype, condition, x, y)
    return np.where(condition, x, y)


def cleared_at_zeros(temporary: HostArray, x: HostArray) -> HostArray:
    """`where(x == 0, 0, temporary)`, in place: a second large array would have to fault its pages in."""
    if temporary.size < _MIN_MASKED or temporary.dtype not in _BITS:
        return np.where(x == 0, temporary.dtype.type(0), temporary)
    if not (is_kept := x != 0).all():
        bits = temporary.view(_BITS[temporary.dtype])
        bits *= is_kept
    return temporary


def multiply_keeping_zeros(x: HostArray, y: HostArray) -> HostArray:
    """`x * y`, but zero wherever `y` is. Every backward pass is full of these, and they rarely have a NaN to clear."""
    product: HostArray = np.multiply(x, y)
    if product.dtype in _BLAS_DTYPES:
        flat = product.ravel("K")
        if (squares := flat.dot(flat)) == squares:  # The fastest way to see that no element is NaN.
            return product
    return cleared_at_zeros(product, y)


def _fit_one_integer_dtype(x: Any, y: Any) -> bool:
    """Whether both have the same dtype, and an integer dtype of that width exists."""
    return hasattr(x, "dtype") and hasattr(y, "dtype") and x.dtype == y.dtype and x.itemsize <= 8


def _blend(out: HostArray, condition: HostArray, x: HostArray, y: HostArray) -> None:
    bits, x, y = (each.view(f"u{out.itemsize}") for each in (out, x, y))
    np.bitwise_xor(x, y, out=bits)
    bits *= condition.astype(bits.dtype)
    bits ^= y


def _is_zero_like(value: Any, floats: Any) -> bool:
    if getattr(floats, "dtype", None) not in _BITS:
        return False
    if type(value) is int:
        return not value
    return np.shape(value) == () and getattr(value, "dtype", bool) == floats.dtype and not any(value.tobytes())
