"""NumPy's and SciPy's factorisations, statistics and special functions, with typed errors and without warnings."""

from typing import Any

import numpy as np
from numpy import fft  # NumPy loads `fft` on first use, so it is not among its variables.

from teletensor.common.dtypes import HostArray
from teletensor.common.errors import LinAlgError

__all__ = ["factorize", "fft", "order_statistic", "special_function", "weighted_counts"]

# How many leading arguments are counts. SciPy would truncate them itself, but with a warning.
_LEADING_COUNTS = {"expn": 1, "pdtri": 1, "yn": 1, "nbdtr": 2, "nbdtrc": 2, "nbdtri": 2}


def factorize(function: str, matrices: HostArray, **options: Any) -> Any:
    """Calls a function of `linalg`, with a typed error. The array API standard does not say how these fail."""
    if function in ("svd", "svdvals", "pinv") and not np.isfinite(matrices).all():
        raise LinAlgError("SVD did not converge: the matrix holds an infinity or NaN")  # LAPACK may never return.
    try:
        return getattr(np.linalg, function)(matrices, **options)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(str(error)) from None


def order_statistic(function: str, x: HostArray, axis: int, skip_nan: bool, **options: Any) -> HostArray:
    """`median` or `quantile` of an array that is not empty."""
    if skip_nan and (is_nan := np.isnan(x)).any():
        is_void = is_nan.all(axis, keepdims=True)  # NumPy would warn of each such slice.
        result = getattr(np, "nan" + function)(np.where(is_void, 0, x), axis=axis, **options)
        return np.where(np.squeeze(is_void, axis), np.nan, result).astype(x.dtype, copy=False)
    return np.asarray(getattr(np, function)(x, axis=axis, **options), x.dtype)


def weighted_counts(x: HostArray, weights: HostArray, length: int) -> HostArray:
    """`bincount` in the dtype of `weights`, which may be a scalar. All of `x` is in `[0, length)`."""
    if not weights.ndim:
        counts: HostArray = np.bincount(x, minlength=length) * weights
        return counts
    bins = np.zeros(length, weights.dtype)
    np.add.at(bins, x, weights)
    return bins


def special_function(function: str, *inputs: HostArray) -> HostArray:
    """A function of `scipy.special`, in the dtype that the inputs share."""
    from scipy import special

    counts = _LEADING_COUNTS.get(function, 0)
    arguments = [*map(np.trunc, inputs[:counts]), *inputs[counts:]]
    if function.startswith("bdtr"):  # SciPy deprecates a float as the number of trials.
        arguments[1] = arguments[1].astype(np.int64)
    return np.asarray(getattr(special, function)(*arguments), inputs[0].dtype)
