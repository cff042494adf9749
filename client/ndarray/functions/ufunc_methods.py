"""The methods of ufuncs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like
from teletensor.client.ndarray.table import FUNCTIONS
from teletensor.client.tensor.ufuncs import FUNCTIONS as UFUNCS


def ufunc_outer(ufunc: np.ufunc, a: Array, b: Array, /) -> Array:
    a, b = array_like(a), array_like(b)
    return ufunc(a[(..., *[None] * b.ndim)], b)


_REDUCTIONS: dict[np.ufunc, str] = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_and: "all",
    np.logical_or: "any",
}


def _along_first_axis(reduction: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(reduction)
    def function(x: Any, /, *, axis: Any = 0, **options: Any) -> Any:
        return reduction(x, axis=axis, **options)

    return function


FUNCTIONS |= {
    **{ufunc.reduce: _along_first_axis(getattr(xp, name)) for ufunc, name in _REDUCTIONS.items()},
    **{it.outer: functools.partial(ufunc_outer, it) for it in UFUNCS if it.nin == 2 and not it.signature},
    np.add.accumulate: _along_first_axis(xp.cumulative_sum),
    np.multiply.accumulate: _along_first_axis(xp.cumulative_prod),
}
