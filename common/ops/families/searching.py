"""Ops that find elements by value and return their positions."""

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops import attrs, index_gradients, rules
from teletensor.common.ops.gradients import AddInto
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Searching and sets")

_SET_ATTRS = {"T": attrs.dtype(), "out_idx": attrs.index_dtype()}


def _require_indexable(size: int, dtype: DType) -> None:
    rules.require(size - 1 <= dtypes.HIGHEST[dtype], f"{dtype} cannot index {size} elements: ask for int64 indices")


@FAMILY.op(
    "Where", "input: T -> index: int64", attrs={"T": attrs.dtype(default=dtypes.BOOL)}, shape=rules.data_dependent
)
def _where(xp: Namespace, x: Array) -> Array:
    """Gives a row of coordinates for each element that is not zero, in row-major order."""
    (positions,) = xp.nonzero(xp.reshape(xp.astype(x, xp.bool, copy=False), (-1,)))
    # Searching the flat tensor and dividing is several times faster than NumPy's search in more dimensions.
    index = xp.empty((positions.shape[0], x.ndim), dtype=xp.int64)
    for axis in reversed(range(1, x.ndim)):
        outer = positions // x.shape[axis]
        index[:, axis] = positions - outer * x.shape[axis]
        positions = outer
    index[:, :1] = positions[:, None]
    return index


def _list_diff_shapes(x: Operand, y: Operand, *, out_idx: DType) -> list[None]:
    rules.require_rank("x", x, 1)
    rules.require_rank("y", y, 1)
    _require_indexable(x.size, out_idx)
    return [None, None]


@FAMILY.op(
    "ListDiff",
    "x: T, y: T -> out: T, idx: out_idx",
    attrs=_SET_ATTRS,
    shape=_list_diff_shapes,
    widen=True,
    grad={"x": lambda xp, g, x_shape, idx: index_gradients.gather(xp, g[0], x_shape, idx, 0)},
)
def _list_diff(xp: Namespace, x: Array, y: Array, *, out_idx: DType) -> list[Array]:
    """Gives the elements of the vector `x` that are not in `y`, in order and with repeats, and their positions."""
    (positions,) = xp.nonzero(xp.isin(x, y, invert=True))
    return [xp.take(x, positions), xp.astype(positions, out_idx, copy=False)]


def _unique_shapes(x: Operand, *, out_idx: DType) -> list[Shape | None]:
    rules.require_rank("x", x, 1)
    _require_indexable(x.size, out_idx)
    return [None, x.shape]


def _labels(xp: Namespace, x: Array) -> tuple[Array, int]:
    """Returns integer labels that are equal where the elements are, and a bound on the labels of about their count."""
    (size,) = x.shape
    if size and x.dtype in dtypes.INTEGERS:
        low = xp.min(x)
        span = int(xp.max(x)) - int(low) + 1
        if span <= 2 * size:  # Dense ids, the usual input, label themselves and need no sorting.
            return xp.astype(x, xp.int64, copy=False) - xp.astype(low, xp.int64), span
    values, labels = xp.unique_inverse(x)
    return labels, values.shape[0]


def _unique_gradient(xp: Namespace, g: list[Array], idx: Array) -> Array:
    """Equal elements share the gradient evenly."""
    return (g[0] / xp.op("UnsortedSegmentSum", xp.ones_like(idx), idx, g[0].size))[idx]


@FAMILY.op(
    "Unique",
    "x: T -> y: T, idx: out_idx",
    attrs=_SET_ATTRS,
    shape=_unique_shapes,
    widen=True,
    grad={"x": _unique_gradient},
)
def _unique(xp: Namespace, x: Array, *, out_idx: DType) -> list[Array]:
    """Gives a vector's distinct values in the order that they first appear, and each element's position among them.
    Every NaN is distinct."""
    (size,) = x.shape
    labels, bound = _labels(xp, x)
    first_seen = xp.full(bound, size, dtype=xp.int64)
    xp.scatter_into(first_seen, (labels,), xp.arange(size, dtype=xp.int64), "minimum")
    firsts = xp.sort(first_seen[first_seen < size], stable=False)
    ranks = xp.empty(bound, dtype=out_idx)
    ranks[xp.take(labels, firsts)] = xp.arange(firsts.shape[0], dtype=out_idx)
    return [xp.take(x, firsts), xp.take(ranks, labels)]


def _top_k_shapes(x: Operand, k: HostArray, *, index_type: DType) -> list[Shape]:
    rules.require_min_rank("input", x, 1)
    count, size = rules.int_scalar("k", k), x.shape[-1]
    rules.require(0 <= count <= size, f"k = {count} is not in [0, {size}]")
    _require_indexable(size, index_type)
    return [(*x.shape[:-1], count)] * 2


_TOP_K_INDEX = attrs.dtype((dtypes.INT16, *dtypes.INDICES), dtypes.INT32)


def _top_k_gradient(xp: Namespace, g: list[Array], input_shape: Shape, indices: Array) -> AddInto:
    return index_gradients.gather(xp, g[0], input_shape, indices, axis=-1, batch_dims=indices.ndim - 1)


@FAMILY.op(
    "TopKV2",
    "input: T, const k: Tk -> values: T, indices: index_type",
    attrs={"sorted": attrs.flag(True), "T": attrs.dtype(dtypes.REALS), "Tk": _TOP_K_INDEX, "index_type": _TOP_K_INDEX},
    shape=_top_k_shapes,
    widen=True,
    grad={"input": _top_k_gradient},
)
def _top_k(xp: Namespace, x: Array, k: HostArray, *, index_type: DType) -> list[Array]:
    """Gives the `k` largest values along the last axis and their indices, largest first whatever `sorted` says. Ties
    go to the lower index, and NaN is larger than any number."""
    shape = (*x.shape[:-1], k.item())
    if 0 in shape:
        return [xp.empty(shape, dtype=x.dtype), xp.empty(shape, dtype=index_type)]
    indices = xp.reshape(xp.top_k_indices(xp.reshape(x, (-1, x.shape[-1])), k.item()), shape)
    return [xp.take_along_axis(x, indices, axis=-1), xp.astype(indices, index_type, copy=False)]


def _in_top_k_shape(predictions: Operand, targets: Operand, k: Operand) -> Shape:
    rules.require_rank("predictions", predictions, 2)
    rules.require_rank("k", k, 0)
    rules.require(targets.shape == predictions.shape[:1], f"targets must have one class a row, not {targets.shape}")
    return targets.shape


@FAMILY.op(
    "InTopKV2",
    "predictions: float32, targets: T, k: T -> precision: bool",
    attrs={"T": attrs.index_dtype()},
    shape=_in_top_k_shape,
)
def _in_top_k(xp: Namespace, predictions: Array, targets: Array, k: Array) -> Array:
    """For each row, whether fewer than `k` classes beat its target. It is false for a target that is out of range,
    and for a row that is not all finite."""
    is_class = (targets >= 0) & (targets < predictions.shape[1])
    if not predictions.shape[1]:
        return is_class
    own = xp.take_along_axis(predictions, xp.where(is_class, targets, 0)[:, None], axis=1)
    return is_class & xp.all(xp.isfinite(predictions), axis=1) & (xp.count_nonzero(predictions > own, axis=1) < k)
