"""`unique` and `isin` of large arrays, by sorting. From NumPy 2.3 they fill a hash table, with the GIL held."""

from typing import Any

import numpy as np

from teletensor.common.dtypes import HostArray

__all__ = ["isin", "unique", "unique_inverse"]

_LARGE = 1 << 15
_TABLE_SLOTS = 6  # NumPy looks integers up in a table if that needs at most this many slots for each of them.


def unique(
    x: HostArray, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False, **options: bool
) -> Any:
    if x.size < _LARGE:
        return np.unique(x, return_index, return_inverse, return_counts, **options)  # type: ignore[call-overload]
    flat = x.ravel()
    if return_index or return_inverse:
        order = flat.argsort(stable=return_index)
        ordered = flat[order]
    else:
        ordered = np.sort(flat)
    is_first = np.ones(x.size, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    if options.get("equal_nan", True) and x.dtype.kind in "fc" and np.isnan(ordered[-1]):
        is_first[np.isnan(ordered).argmax() + 1 :] = False
    results = [ordered[is_first]]
    if return_index:
        results.append(order[is_first])
    if return_inverse:
        inverse = np.empty(x.size, np.intp)
        inverse[order] = is_first.astype(np.intp).cumsum() - 1  # A sum that casts as it goes holds the GIL.
        results.append(inverse.reshape(x.shape))
    if return_counts:
        results.append(np.diff(is_first.nonzero()[0], append=x.size))
    return results if len(results) > 1 else results[0]


def unique_inverse(x: HostArray) -> Any:
    return unique(x, return_inverse=True, equal_nan=False)


def isin(x: HostArray, members: HostArray, invert: bool = False) -> Any:
    if x.size + members.size < _LARGE or members.size < 10 * x.size**0.145 or not x.size or _suits_table(x, members):
        return np.isin(x, members, invert=invert)  # It compares with each of a few members in turn.
    dtype = np.result_type(x, members)
    pool = np.sort(members[members == members].astype(dtype, copy=False))
    values, inverse = unique_inverse(x.astype(dtype, copy=False))  # A search for sorted values stays in the cache.
    found = pool.take(pool.searchsorted(values), mode="clip") == values if pool.size else np.zeros(values.size, bool)
    return (found != invert)[inverse]


def _suits_table(x: HostArray, members: HostArray) -> bool:
    if x.dtype.kind not in "biu" or members.dtype.kind not in "biu":
        return False
    return int(members.max()) - int(members.min()) <= _TABLE_SLOTS * (x.size + members.size)
