"""NumPy's and SciPy's factorisations, statistics and special functions, with typed errors and without warnings."""

from typing import Any

import numpy as np
from numpy import fft  # NumPy loads `fft` on first use, so it is not among its variables.

from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, LinAlgError
from teletensor.server.devices.numpy.arrays import accumulate
from teletensor.server.devices.numpy.blocks import BLOCK
from teletensor.server.devices.numpy.lapack import linalg
from teletensor.server.devices.numpy.scatter import apply_at

__all__ = [
    "binned_totals",
    "factorize",
    "fft",
    "order_statistic",
    "special_function",
    "ufunc_method",
    "weighted_counts",
]

# How many leading arguments are counts. SciPy would truncate them itself, but with a warning.
_LEADING_COUNTS = {"expn": 1, "pdtri": 1, "yn": 1, "nbdtr": 2, "nbdtrc": 2, "nbdtri": 2}
# SciPy takes a step for each unit of some arguments, and a kernel cannot be interrupted. This many take about a second.
MAX_STEPS = 10**8


def factorize(function: str, matrices: HostArray, **options: Any) -> Any:
    """Calls a function of `linalg`, with a typed error. The array API standard does not say how these fail."""
    if function in ("svd", "svdvals", "pinv") and not np.isfinite(matrices).all():
        raise LinAlgError("SVD did not converge: the matrix holds an infinity or NaN")  # LAPACK may never return.
    try:
        return getattr(linalg, function)(matrices, **options)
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
    apply_at(np.add, bins, (x,), weights)
    return bins


def binned_totals(x: HostArray, edges: HostArray, weights: HostArray | None = None) -> HostArray:
    """`histogram` of a vector. NumPy's takes differences of running sums, in which one large weight hides the rest."""
    count = len(edges) - 1
    if weights is None or not count:
        return np.histogram(x, edges)[0]
    totals = np.zeros(count + 2, weights.dtype)
    for start in range(0, len(x), BLOCK):
        np.add.at(totals, _bin_numbers(x[start : start + BLOCK], edges), weights[start : start + BLOCK])
    return totals[1:-1]


def _bin_numbers(x: HostArray, edges: HostArray) -> HostArray:
    """Counts from 1, with 0 before the first edge. Searches only where a guess that assumes equal widths is wrong."""
    count, first, last = len(edges) - 1, float(edges[0]), float(edges[-1])
    guesses = ((x - first) * np.divide(count, last - first)).astype(np.intp).clip(0, count - 1)
    (missed,) = np.nonzero(~((edges.take(guesses) <= x) & (x < edges[1:].take(guesses))))
    numbers: HostArray = guesses + 1
    numbers[missed] = edges.searchsorted(x[missed], "right") - (x[missed] == edges[-1])
    return numbers


def ufunc_method(function: str, method: str, x: HostArray, *inputs: HostArray, **options: Any) -> HostArray:
    """A method of a binary ufunc, in the dtype of `x`. `at` works on a copy, and returns it."""
    ufunc = getattr(np, function)
    try:
        if method == "accumulate":
            return accumulate(ufunc, x, dtype=x.dtype, **options)
        if method != "at":
            return np.asarray(getattr(ufunc, method)(x, *inputs, dtype=x.dtype, **options))
        apply_at(ufunc, result := x.copy(), inputs[:1], inputs[1])
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None
    return result


def special_function(function: str, *inputs: HostArray) -> HostArray:
    """A function of `scipy.special`, in the dtype that the inputs share."""
    from scipy import special

    _refuse_endless(function, inputs)
    counts = _LEADING_COUNTS.get(function, 0)
    arguments = [*map(np.trunc, inputs[:counts]), *inputs[counts:]]
    if function.startswith("bdtr"):  # SciPy deprecates a float as the number of trials.
        arguments[1] = arguments[1].astype(np.int64)
    return np.asarray(getattr(special, function)(*arguments), inputs[0].dtype)


def _refuse_endless(function: str, inputs: tuple[HostArray, ...]) -> None:
    match function, inputs:
        case "hyp1f1", (a, b, x):
            # Where the function grows or decays as a power of x, and not exponentially, SciPy has a short formula.
            is_power = np.where(x > 0, _is_pole(a), ~_is_pole(b - a)) & (np.maximum(abs(a), abs(b)) <= 1000)
            sizes = {"a": abs(a), "b": abs(b), "x": np.where(is_power, 0, abs(x))}
        case "lpmv", (order, degree, _):
            sizes = {"order": abs(order), "degree": abs(degree)}
        case "yn", (order, _):
            sizes = {"order": abs(order)}
        case "zeta" | "polygamma", (_, x):
            sizes = {"a negative second argument": np.where(_is_pole(x), 0, -x)}
        case _:
            return
    for name, size in sizes.items():
        if (size > MAX_STEPS).any():
            raise InvalidArgumentError(
                f"{function} could run for hours on so large a value of {name}: the limit is {MAX_STEPS:.0e} in "
                "magnitude. Clip the argument, or use an asymptotic form"
            )


def _is_pole(x: HostArray) -> HostArray:
    """Whether the gamma function has a pole there."""
    is_pole: HostArray = (x <= 0) & (x == np.floor(x))
    return is_pole
