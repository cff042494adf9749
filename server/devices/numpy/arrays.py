"""Replacements for NumPy functions whose Python wrappers cost microseconds, more than their work on a small array."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor.common.dtypes import DType, HostArray
from teletensor.common.specs import Shape
from teletensor.server.devices.numpy.lapack import FEW_RESULTS

__all__ = [
    "argsort",
    "cumulative_prod",
    "cumulative_sum",
    "full",
    "permute_dims",
    "reshape",
    "searchsorted",
    "sort",
    "stack",
]

_LONG_SCAN = 1 << 22


def _as_method(name: str) -> Callable[..., Any]:
    """Unlike `np.ndarray.reshape` and the like, this also takes a NumPy scalar."""
    return lambda x, *arguments, **options: getattr(x, name)(*arguments, **options)


argsort, permute_dims, reshape, searchsorted = map(_as_method, ("argsort", "transpose", "reshape", "searchsorted"))


def accumulate(ufunc: np.ufunc, x: HostArray, axis: int, dtype: DType) -> HostArray:
    """NumPy holds the GIL over a few long lines, unless there is just one and it needs no cast."""
    if x.size < _LONG_SCAN or x.size > FEW_RESULTS * x.shape[axis]:
        return ufunc.accumulate(x, axis, dtype)
    result = np.empty_like(x, dtype)
    lines, totals = np.moveaxis(x, axis, -1), np.moveaxis(result, axis, -1)
    for index in np.ndindex(lines.shape[:-1]):
        ufunc.accumulate(lines[index].astype(dtype, copy=False), dtype=dtype, out=totals[index])
    return result


def _scan(ufunc: np.ufunc, standard: Callable[..., HostArray]) -> Callable[..., HostArray]:
    def scan(x: HostArray, axis: int, dtype: DType, include_initial: bool = False) -> HostArray:
        if include_initial and x.size >= _LONG_SCAN:
            initial = np.full(x.take([0], axis).shape, ufunc.identity, dtype)
            return np.concatenate([initial, accumulate(ufunc, x, axis, dtype)], axis)
        if include_initial:
            return standard(x, axis=axis, dtype=dtype, include_initial=True)
        return accumulate(ufunc, x, axis, dtype)

    return scan


cumulative_sum, cumulative_prod = _scan(np.add, np.cumulative_sum), _scan(np.multiply, np.cumulative_prod)


def full(shape: int | Shape, fill_value: Any, dtype: DType | None = None) -> HostArray:
    """Zeros come from the system as pages that cost nothing until they are written."""
    value = np.asarray(fill_value, dtype)
    if not any(value.tobytes()):
        return np.zeros(shape, value.dtype)
    result = np.empty(shape, value.dtype)
    result[...] = value
    return result


def sort(x: HostArray, axis: int = -1, stable: bool = False) -> HostArray:
    result = x.copy("K")
    result.sort(axis, stable=stable)
    return result


def stack(arrays: Sequence[HostArray], axis: int = 0) -> HostArray:
    """The arrays have one shape and one dtype."""
    return np.stack(arrays, axis) if axis else np.array(arrays)
