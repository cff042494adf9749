"""NumPy's numerical functions that other ops would compute far more slowly, or not at all."""

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.derivatives import nonzero
from teletensor.common.ops.gradients import ZERO
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("NumPy's numerical functions", origin=Origin.TELETENSOR, is_lean=True)

_BINARY_FLOATS = {"T": attrs.dtype((dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64))}


FAMILY.add(
    "ArrayLdexp",
    "x: T, exponent: int64 -> y: T",
    "`x * 2 ** exponent`, without an overflow on the way.",
    attrs=_BINARY_FLOATS,
    shape=rules.broadcast,
    kernel="ldexp",
    grad={"x": lambda xp, g, exponent: xp.op("ArrayLdexp", g, exponent)},
    is_elementwise=True,
)
FAMILY.add(
    "ArrayFrexp",
    "x: T -> mantissa: T, exponent: int32",
    "The inverse of `ArrayLdexp`, with the mantissa's magnitude in `[0.5, 1)`.",
    attrs=_BINARY_FLOATS,
    shape=lambda x: [x.shape, x.shape],
    kernel="frexp",
    grad={"x": lambda xp, g, exponent: xp.op("ArrayLdexp", g[0], -exponent.astype(dtypes.INT64))},
    is_lean=False,
)
FAMILY.add(
    "ArraySpacing",
    "x: T -> y: T",
    "The distance from each element to the next float.",
    attrs=_BINARY_FLOATS,
    shape=rules.unchanged,
    kernel="spacing",
    grad=ZERO,
    is_elementwise=True,
)
FAMILY.add(
    "ArrayBitCount",
    "x: T -> y: uint8",
    "The number of ones in each element's magnitude.",
    attrs={"T": attrs.dtype(dtypes.INTEGERS)},
    shape=rules.unchanged,
    kernel="bitwise_count",
    is_elementwise=True,
)


def _interp_shape(x: Operand, points: Operand, values: Operand) -> Shape:
    rules.require_rank("points", points, 1)
    rules.require(rules.same(points, values) != (0,), "there must be at least one sample point")
    return x.shape


def _segments(xp: Namespace, x: Array, points: Array) -> tuple[Array, Array, Array, Array]:
    """The samples on either side of each `x`, their distance, and how far along `x` is. Beyond an end, both are it."""
    after, last = xp.searchsorted(points, x, side="right"), points.shape[0] - 1
    left, right = xp.maximum(after - 1, 0), xp.minimum(after, last)
    start = xp.take(points, left)
    width = nonzero(xp.take(points, right) - start)
    return left, right, width, xp.where(left == right, 0, (x - start) / width)


def _shared_out(xp: Namespace, g: Array, x: Array, points: Array) -> Array:
    left, right, _, fraction = _segments(xp, x, points)
    parts = (g * (1 - fraction), left), (g * fraction, right)
    first, second = (xp.op("UnsortedSegmentSum", part, side, points.shape[0]) for part, side in parts)
    return first + second


def _interp_by_x(xp: Namespace, g: Array, x: Array, points: Array, values: Array) -> Array:
    left, right, width, _ = _segments(xp, x, points)
    return g * (xp.take(values, right) - xp.take(values, left)) / width


@FAMILY.op(
    "ArrayInterp",
    "x: float64, points: float64, values: T -> y: T",
    attrs={"T": attrs.dtype((dtypes.FLOAT64, dtypes.COMPLEX128))},
    shape=_interp_shape,
    grad={
        "x": _interp_by_x,
        "points": lambda xp, g, x, points, values: -_shared_out(xp, _interp_by_x(xp, g, x, points, values), x, points),
        "values": lambda xp, g, x, points: _shared_out(xp, g, x, points),
    },
)
def interp(xp: Namespace, x: Array, points: Array, values: Array, *, T: DType) -> Array:
    """The straight lines through `values` at the ascending `points`, at each `x`. They are level beyond the ends."""
    return xp.asarray(xp.interp(x, points, values), dtype=T)


def _histogram_shape(x: Operand, edges: Operand, weights: list[Operand]) -> Shape:
    rules.require_rank("x", x, 1)
    rules.require(edges.ndim == 1 and edges.size, f"edges must be a vector with elements, not of shape {edges.shape}")
    rules.require([it.shape for it in weights] in ([], [x.shape]), f"weights must have shape {x.shape}")
    return (edges.size - 1,)


def _histogram_by_weights(xp: Namespace, g: Array, x: Array, edges: Array) -> list[Array]:
    places = xp.searchsorted(edges, x, side="right") - (x == edges[-1])
    return [xp.take(xp.concat([xp.zeros(1, dtype=g.dtype), g, xp.zeros(1, dtype=g.dtype)]), places)]


@FAMILY.op(
    "ArrayHistogram",
    "x: T, edges: T, weights: N * Tout -> bins: Tout",
    attrs={
        "T": attrs.dtype(it for it in dtypes.REALS if it != dtypes.BFLOAT16),
        "Tout": attrs.dtype((dtypes.INT64, dtypes.FLOAT64, dtypes.COMPLEX128), dtypes.INT64),
        "N": attrs.integer(minimum=0),
    },
    shape=_histogram_shape,
    grad={"weights": lambda xp, g, x, edges, N: _histogram_by_weights(xp, g, x, edges)[:N]},
    is_lean=False,
)
def histogram(xp: Namespace, x: Array, edges: Array, weights: list[Array], *, Tout: DType) -> Array:
    """The count of the elements from each edge to the next, or the sum of their weights. The last edge counts too."""
    rules.require(not xp.any(edges[:-1] > edges[1:]), "bins must increase monotonically")
    return xp.astype(xp.binned_totals(x, edges, *weights), Tout, copy=False)
