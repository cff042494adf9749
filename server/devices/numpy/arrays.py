"""Replacements for NumPy functions whose Python wrappers cost microseconds, more than their work on a small array."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor.common.dtypes import DType, HostArray
from teletensor.common.specs import Shape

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


def _as_method(name: str) -> Callable[..., Any]:
    """Unlike `np.ndarray.reshape` and the like, this also takes a NumPy scalar."""
    return lambda x, *arguments, **options: getattr(x, name)(*arguments, **options)


argsort, permute_dims, reshape, searchsorted = map(_as_method, ("argsort", "transpose", "reshape", "searchsorted"))


def _scan(ufunc: np.ufunc, standard: Callable[..., HostArray]) -> Callable[..., HostArray]:
    def scan(x: HostArray, axis: int, dtype: DType, include_initial: bool = False) -> HostArray:
        if include_initial:
            return standard(x, axis=axis, dtype=dtype, include_initial=True)
        return ufunc.accumulate(x, axis, dtype)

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
