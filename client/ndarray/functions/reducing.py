"""Reductions and statistics. Those that are methods too are in `standard.py`."""

from typing import Any

import numpy as np

from teletensor.client.arrays import folds, nans, statistics
from teletensor.client.arrays.arguments import Array, Axes
from teletensor.client.arrays.calls import operand
from teletensor.client.ndarray.table import FUNCTIONS, implements

_NAMESAKES = {
    nans: "nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmin nanprod nanstd nansum nanvar",
    statistics: "average bincount corrcoef cov median nanmedian nanpercentile nanquantile percentile quantile",
}
FUNCTIONS |= {getattr(np, name): getattr(ours, name) for ours, names in _NAMESAKES.items() for name in names.split()}


@implements(np.ptp)
def ptp(a: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    a = operand(a)
    return a.max(axis, None, keepdims) - a.min(axis, None, keepdims)


@implements(np.cumulative_sum)
def cumulative_sum(
    x: Array, /, *, axis: Any = None, dtype: Any = None, out: Array = None, include_initial: bool = False
) -> Array:
    return folds.accumulate(np.add, x, axis, dtype, out, include_initial=include_initial)


@implements(np.cumulative_prod)
def cumulative_prod(
    x: Array, /, *, axis: Any = None, dtype: Any = None, out: Array = None, include_initial: bool = False
) -> Array:
    return folds.accumulate(np.multiply, x, axis, dtype, out, include_initial=include_initial)
