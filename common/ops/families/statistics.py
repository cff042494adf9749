"""NumPy's statistics that would be slow if composed from other ops."""

from collections.abc import Callable

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.ops import attrs, batches, rules
from teletensor.common.ops.gradients import Unknown
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("NumPy's statistics", origin=Origin.TELETENSOR)

# These pick an element, so they keep an integer dtype. The others interpolate.
PICKING_METHODS = ("inverted_cdf", "closest_observation", "lower", "higher", "nearest")
_METHODS = (
    *("linear", "midpoint", "averaged_inverted_cdf", "interpolated_inverted_cdf"),
    *("hazen", "weibull", "median_unbiased", "normal_unbiased", *PICKING_METHODS),
)
_ALONG_AXIS = {"axis": attrs.integer(-1), "skip_nan": attrs.flag(False)}


def _median_shape(x: Operand, *, axis: int) -> Shape:
    axis = rules.axis_index(axis, x.ndim)
    return x.shape[:axis] + x.shape[axis + 1 :]


def _shares(xp: Namespace, x: Array, axis: int, statistic: Callable[[Array], Array]) -> Array:
    """Each element's weight in an order statistic. The same statistic of the ranks shows which two elements count."""
    ranks = xp.astype(xp.argsort(xp.argsort(x, axis=axis), axis=axis), dtypes.FLOAT64)
    position = statistic(xp.where(xp.isnan(x), xp.nan, ranks))
    return xp.maximum(1 - xp.abs(ranks - xp.expand_dims(position, axis=axis % x.ndim - x.ndim)), 0)


def _median_gradient(xp: Namespace, g: Array, x: Array, axis: int, skip_nan: bool) -> Array:
    shares = _shares(xp, x, axis, lambda ranks: xp.op("ArrayMedian", ranks, axis=axis, skip_nan=skip_nan))
    return xp.expand_dims(g, axis=axis) * shares


@FAMILY.op(
    "ArrayMedian",
    "x: T -> median: T",
    attrs={**_ALONG_AXIS, "T": attrs.dtype(dtypes.FLOATS)},
    shape=_median_shape,
    batch_axes=batches.before_axis,
    grad={"x": _median_gradient},
    widen=True,
    is_lean=True,
)
def median(xp: Namespace, x: Array, *, axis: int, skip_nan: bool) -> Array:
    """The median along `axis`. It is NaN where there are no values, and where one is NaN unless `skip_nan`."""
    if not x.size:
        return xp.full(_median_shape(x, axis=axis), xp.nan, dtype=x.dtype)
    return xp.order_statistic("median", x, axis, skip_nan)


def _quantile_shape(x: Operand, q: HostArray, *, axis: int, method: str) -> Shape:
    shape = _median_shape(x, axis=axis)
    rules.require(((q >= 0) & (q <= 1)).all(), "quantiles must be from 0 to 1")
    rules.require(q.ndim <= 1, f"q must be a scalar or a vector, but has shape {q.shape}")
    if x.dtype not in dtypes.FLOATS:
        rules.require(method in PICKING_METHODS, f"method {method!r} interpolates, so it does not take {x.dtype}")
        rules.require(x.shape[axis], f"an empty axis has no quantile: {x.shape}")
    return (*q.shape, *shape)


def _quantile_gradient(
    xp: Namespace, g: Array, x: Array, q: HostArray, axis: int, skip_nan: bool, method: str
) -> Array:
    def of(ranks: Array) -> Array:
        return xp.op("ArrayQuantile", ranks, q, axis=axis, skip_nan=skip_nan, method=method)

    return xp.expand_dims(g, axis=axis % x.ndim - x.ndim) * _shares(xp, x, axis, of)


@FAMILY.op(
    "ArrayQuantile",
    "x: T, const q: float64 -> quantiles: T",
    attrs={**_ALONG_AXIS, "method": attrs.string("linear", _METHODS), "T": attrs.dtype(dtypes.REALS)},
    shape=_quantile_shape,
    grad={"x": _quantile_gradient, "q": Unknown("quantile has no gradient with respect to q")},
    widen=True,
)
def quantile(xp: Namespace, x: Array, q: HostArray, *, axis: int, skip_nan: bool, method: str) -> Array:
    """NumPy's quantiles along `axis`, with the axis of `q` first. NaN is treated as in `ArrayMedian`."""
    if not (x.size and q.size):
        shape = _quantile_shape(x, q, axis=axis, method=method)
        return xp.full(shape, xp.nan if x.dtype.kind == "f" else 0, dtype=x.dtype)
    return xp.order_statistic("quantile", x, axis, skip_nan, q=q, method=method)


def _bincount_shape(x: Operand, weights: Operand, length: HostArray) -> Shape:
    rules.require_rank("x", x, 1)
    rules.require(weights.shape in ((), x.shape), f"weights must have shape {x.shape}, but has {weights.shape}")
    rules.require(rules.int_scalar("length", length) >= 0, f"length must not be negative, but is {length}")
    return (int(length),)


@FAMILY.op(
    "ArrayBincount",
    "x: int64, weights: T, const length: int64 -> bins: T",
    attrs={"T": attrs.dtype((dtypes.INT64, dtypes.FLOAT64))},
    shape=_bincount_shape,
    grad={"weights": lambda xp, g, x: xp.take(g, x)},
)
def bincount(xp: Namespace, x: Array, weights: Array, length: HostArray) -> Array:
    """The sum of `weights`, a scalar or one per element, for each value in `[0, length)`. Other values are errors."""
    rules.require(xp.all_in_range(x, int(length)), f"a value to count is negative, or not below {length}")
    return xp.weighted_counts(x, weights, int(length))


def _kept(first: int, second: int, mode: str) -> slice:
    """The part of the full convolution that `mode` stands for."""
    short, long = sorted((first, second))
    start = {"full": 0, "same": (short - 1) // 2, "valid": short - 1}[mode]
    return slice(start, start + {"full": long + short - 1, "same": long, "valid": long - short + 1}[mode])


def _convolve_shape(x: Operand, y: Operand, *, mode: str) -> Shape:
    rules.require(
        x.ndim == y.ndim == 1 and x.size and y.size, f"shapes {x.shape} and {y.shape} must be (n,) with n > 0"
    )
    kept = _kept(x.size, y.size, mode)
    return (kept.stop - kept.start,)


def _convolve_gradient(xp: Namespace, g: Array, size: int, other: Array, mode: str) -> Array:
    """Padding `g` with zeros would be simpler, but would spread a NaN in `other` to elements that it never met."""
    start = _kept(size, other.size, mode).start
    if mode == "full":
        return xp.convolve(g, other[::-1], "valid")
    if size > other.size:
        return xp.convolve(g, other[::-1], "full")[other.size - 1 - start :][:size]
    padded, offset = xp.zeros(g.size + size - 1, dtype=g.dtype), g.size - other.size + start
    padded[offset : offset + other.size] = other[::-1]
    return xp.convolve(padded, g, "valid")


@FAMILY.op(
    "ArrayConvolve",
    "x: T, y: T -> output: T",
    attrs={"mode": attrs.string("full", ("full", "same", "valid")), "T": attrs.dtype()},
    shape=_convolve_shape,
    grad={
        "x": lambda xp, g, x_shape, y, mode: _convolve_gradient(xp, g, x_shape[0], y, mode),
        "y": lambda xp, g, x, y_shape, mode: _convolve_gradient(xp, g, y_shape[0], x, mode),
    },
    widen=True,
    is_lean=True,
)
def convolve(xp: Namespace, x: Array, y: Array, *, mode: str) -> Array:
    """NumPy's convolution of two vectors."""
    return xp.convolve(x, y, mode)
