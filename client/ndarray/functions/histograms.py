"""Sorting values into bins."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, flattened, home_of, integer, together
from teletensor.client.arrays.calls import call, holds_operands
from teletensor.client.arrays.checks import call_recent, required, settled
from teletensor.client.arrays.floating import floating
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.operand import Operand
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError

_TOTAL_DTYPES = {"b": dtypes.INT64, "i": dtypes.INT64, "u": dtypes.INT64, "c": dtypes.COMPLEX128}


@implements(np.digitize)
def digitize(x: Array, bins: Array, right: bool = False) -> Array:
    x, edges = together(x, bins)
    if "c" in (x.dtype.kind, edges.dtype.kind):
        raise InvalidTypeError("Complex numbers have no order to bin them by.")
    if edges.ndim != 1:
        raise InvalidArgumentError(f"`bins` must be a vector, but has shape {edges.shape}.")
    descends = (edges[:1] > edges[-1:]).any()
    ascending = xp.where(descends, edges[::-1], edges)
    ascending = required(ascending, ~(ascending[:-1] > ascending[1:]), "bins must increase or decrease monotonically")
    places = xp.searchsorted(ascending, x, side="left" if right else "right")
    return xp.where(descends, edges.size - places, places)


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Array, bins: Any = 10, range: Any = None, weights: Array = None) -> Array:
    return _edges(_samples(a, bins, weights)[0], bins, range, weights)


@implements(np.histogram)
def histogram(
    a: Array, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Array = None
) -> tuple[Array, Array]:
    x, weights = _samples(a, bins, weights)
    edges = _edges(x, bins, range, weights)
    totals = _totals(x, edges, weights)
    return totals / xp.diff(edges).astype(dtypes.FLOAT64) / totals.sum() if density else totals, edges


@implements(np.histogram2d)
def histogram2d(
    x: Array, y: Array, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Array = None
) -> tuple[Array, Array, Array]:
    is_shared = not _is_count(bins) and len(bins) not in (1, 2)
    totals, edges = histogramdd([x, y], [bins, bins] if is_shared else bins, range, density, weights)
    return totals, edges[0], edges[1]


@implements(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Array = None
) -> tuple[Array, list[Array]]:
    given, *_ = together(sample, *(it for it in (bins, weights) if isinstance(it, Operand)))
    is_table = isinstance(sample, Operand | np.ndarray) and given.ndim == 2  # Otherwise it lists the coordinates.
    coordinates = xp.unstack(given, axis=int(is_table)) if given.ndim == 2 else [given]
    bins = [bins] * len(coordinates) if _is_count(bins) else bins
    bounds = [None] * len(coordinates) if range is None else range
    if given.ndim > 2 or not len(coordinates) == len(bins) == len(bounds):
        raise InvalidArgumentError(f"`bins` and `range` need one item for each coordinate of shape {given.shape}.")
    edges, cells = [], 0
    for x, wanted, bound in zip(coordinates, bins, bounds, strict=True):
        # Unlike `histogram`, NumPy does not narrow the edges of a given range to the dtype of the sample.
        edges.append(_edges(_real(x) if bound is None else _real(x).astype(dtypes.FLOAT64), wanted, bound, None))
        cells = cells * (edges[-1].size + 1) + xp.searchsorted(edges[-1], x, side="right") - (x == edges[-1][-1])
    shape = [it.size + 1 for it in edges]  # With a bin for outliers at either end.
    terms = np.float64(1) if weights is None else array_like(weights).astype(dtypes.FLOAT64, copy=False)
    totals = call("ArrayBincount", cells, terms, np.int64(math.prod(shape))).reshape(shape)
    totals = totals[(slice(1, -1),) * len(shape)]
    if density:
        widths = [xp.diff(it)[(..., *[None] * (len(shape) - 1 - axis))] for axis, it in enumerate(edges)]
        return totals / math.prod(floating(it).astype(dtypes.FLOAT64) for it in widths) / totals.sum(), edges
    return totals, edges


def _is_count(bins: Any) -> bool:
    return not isinstance(bins, list | tuple | range) and not getattr(bins, "ndim", 0)


def _real(x: Array) -> Array:
    if x.dtype.kind == "c":
        raise UnimplementedError("Workers do not bin complex numbers.")
    return x.astype({"b": dtypes.UINT8, "V": dtypes.FLOAT32}.get(x.dtype.kind, x.dtype), copy=False)


def _samples(a: Array, bins: Any, weights: Array) -> tuple[Array, Array]:
    x, *_ = together(a, *(it for it in (bins, weights) if isinstance(it, Operand)))
    if weights is not None and (weights := together(x, weights)[1]).shape != x.shape:
        raise InvalidArgumentError(f"Weights of shape {weights.shape} do not fit values of shape {x.shape}.")
    return flattened(_real(x)), None if weights is None else flattened(weights)


def _totals(x: Array, edges: Array, weights: Array) -> Array:
    common = xp.result_type(x, edges)
    dtype = dtypes.INT64 if weights is None else _TOTAL_DTYPES.get(weights.dtype.kind, dtypes.FLOAT64)
    terms = [] if weights is None else [weights.astype(dtype, copy=False)]
    inputs = (it.astype(common, copy=False) for it in (x, edges))
    totals = settled(call_recent("ArrayHistogram", *inputs, terms, Tout=dtype)[0], ValueError)
    return totals if weights is None else totals.astype(weights.dtype, copy=False)


def _edges(x: Array, bins: Any, bounds: Any, weights: Array) -> Array:
    if isinstance(bins, str):
        if weights is not None:
            raise InvalidTypeError("The number of bins cannot be estimated for weighted values.")
        bins = _estimated_count(x, bins, bounds)
    if not _is_count(bins):
        if (edges := array_like(bins)).ndim != 1:
            raise InvalidArgumentError(f"`bins` must be a count or a vector, but has shape {edges.shape}.")
        return required(together(x, edges)[1], ~(edges[:-1] > edges[1:]), "bins must increase monotonically")
    if (count := integer(bins, "bins")) < 1:
        raise InvalidArgumentError(f"`bins` must be positive, but is {count}.")
    if bounds is not None and not (isinstance(bounds, Operand) or holds_operands(bounds)):
        return xp.asarray(np.histogram_bin_edges(np.empty(0, x.dtype), count, bounds), device=home_of(x))
    low, high = _span(x, bounds)
    edges = xp.linspace(low, high, count + 1, dtype=xp.result_type(low, high, x, 1.0))
    message = "the range of a histogram must be finite, ascending, and wide enough for its bins"
    return required(edges, edges[:-1] < edges[1:], message)


def _span(x: Array, bounds: Any) -> tuple[Array, Array]:
    """The first and last edge. They come from the values unless `bounds` gives them, and are never equal."""
    if bounds is None:
        x = floating(x)
        low, high = x.min(initial=math.inf), x.max(initial=-math.inf)
        low, high = xp.where(low > high, 0, low), xp.where(low > high, 1, high)  # There are no values.
    else:
        low, high = map(floating, together(x, *bounds)[1:])
    return xp.where(low == high, low - 0.5, low), xp.where(low == high, high + 0.5, high)


def _estimated_count(x: Array, rule: str, bounds: Any) -> int:
    """It decides the result's shape, so this waits for the worker."""
    if rule not in _WIDTHS:
        raise InvalidArgumentError(f"{rule!r:.80} is no estimator of `bins`. Use one of: {', '.join(_WIDTHS)}.")
    low, high = call("StopGradient", _edges(x, 1, bounds, None)).numpy()
    inside = call("StopGradient", floating(x if bounds is None else x[(x >= low) & (x <= high)]))
    if not (inside.size and (spread := float(inside.max() - inside.min()))):
        return 1
    width = _WIDTHS[rule](inside, spread, (low, high))
    return math.ceil((high - low) / (max(width, 1) if x.dtype.kind in "iu" else width)) if width else 1


def _sturges(x: Array, spread: float, bounds: Any) -> float:
    return spread / (math.log2(x.size) + 1)


def _square_root(x: Array, spread: float, bounds: Any) -> float:
    return spread / math.sqrt(x.size)


def _freedman_diaconis(x: Array, spread: float, bounds: Any) -> float:
    lower, upper = xp.quantile(x, [0.25, 0.75]).tolist()
    return float(2 * (upper - lower) * x.size ** (-1 / 3))


def _automatic(*arguments: Any) -> float:
    return min(max(_freedman_diaconis(*arguments), _square_root(*arguments) / 2), _sturges(*arguments))


def _doane(x: Array, spread: float, bounds: Any) -> float:
    if (n := x.size) <= 2:
        return 0
    skewness = float((((x - x.mean()) / x.std()) ** 3).mean())
    error = math.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))
    return spread / (1 + math.log2(n) + math.log2(1 + abs(skewness) / error))


def _stone(x: Array, spread: float, bounds: Any) -> float:
    """The width with the least cross-validated error."""
    counts = np.arange(1, max(100, math.isqrt(x.size)) + 1)
    shares = (histogram(x, count, bounds)[0] / x.size for count in counts)
    risks = (2 - (x.size + 1) * xp.stack([it @ it for it in shares])) / (spread / counts)
    return spread / (int(risks.argmin()) + 1)


_WIDTHS: dict[str, Callable[[Array, float, Any], float]] = {
    "auto": _automatic,
    "doane": _doane,
    "fd": _freedman_diaconis,
    "rice": lambda x, spread, bounds: spread / (2 * x.size ** (1 / 3)),
    "scott": lambda x, spread, bounds: (24 * math.sqrt(math.pi) / x.size) ** (1 / 3) * float(x.std()),
    "sqrt": _square_root,
    "stone": _stone,
    "sturges": _sturges,
}
