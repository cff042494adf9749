"""NumPy's sorting, searching, sets and `repeat`, which TensorFlow lacks."""

from teletensor.common.dtypes import HostArray
from teletensor.common.ops import attrs, batches, rules
from teletensor.common.ops.gradients import ZERO
from teletensor.common.ops.registry import Array, Family, Kernel, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("NumPy's semantics", origin=Origin.TELETENSOR)

_SHORT_SORT = 128  # Up to here, a stable sort is faster than finding out whether it is needed.
_SORT_ATTRS = {
    "axis": attrs.integer(-1),
    "descending": attrs.flag(False),
    "stable": attrs.flag(True),
    "T": attrs.dtype(),
}


def _sorted_shape(x: Operand, *, axis: int) -> Shape:
    rules.axis_index(axis, x.ndim)
    return x.shape


SORTS = FAMILY.having(attrs=_SORT_ATTRS, shape=_sorted_shape, widen=True, is_lean=True, batch_axes=batches.beside_axis)


def in_order(xp: Namespace, ascending: Kernel, x: Array, axis: int, descending: bool, stable: bool) -> Array:
    if not descending:
        return ascending(x, axis=axis, stable=stable)
    # Flipping before and after the sort keeps equal elements in their original order.
    return xp.flip(ascending(xp.flip(x, axis=axis), axis=axis, stable=stable), axis=axis)


def _sort_gradient(xp: Namespace, g: Array, x: Array, axis: int, descending: bool) -> Array:
    ranks = xp.argsort(xp.argsort(x, axis=axis, descending=descending), axis=axis, stable=False)
    return xp.take_along_axis(g, ranks, axis=axis)


@SORTS.op("ArraySort", "x: T -> y: T", grad={"x": _sort_gradient})
def array_sort(xp: Namespace, x: Array, *, axis: int, descending: bool, stable: bool) -> Array:
    """Sorts along an axis. NaN is larger than any number, and complex numbers are ordered by their real parts first."""
    # A long stable sort is many times slower. Among real numbers, only 0.0 and -0.0 are equal and yet distinguishable.
    if stable and x.size > _SHORT_SORT and x.dtype.kind != "c":
        stable = x.dtype.kind == "f" and bool(xp.any(xp.signbit(x[x == 0])))
    return in_order(xp, xp.sort, x, axis, descending, stable)


@SORTS.op("ArrayArgSort", "x: T -> indices: int64", grad=ZERO)
def array_arg_sort(xp: Namespace, x: Array, *, axis: int, descending: bool, stable: bool) -> Array:
    """The indices that put an axis in ArraySort's order. If `stable`, equal elements keep their order."""
    indices = in_order(xp, xp.argsort, x, axis, descending, stable)
    return x.shape[axis] - 1 - indices if descending else indices


def check_ranks(kth: HostArray, shape: Shape, axis: int) -> None:
    """As in NumPy, any rank will do for an empty array."""
    for extreme in (int(kth.min()), int(kth.max())) if kth.size and 0 not in shape else ():
        rules.require(-shape[axis] <= extreme < shape[axis], f"kth {extreme} is out of bounds for size {shape[axis]}")


def _partition_shape(x: Operand, kth: Operand, *, axis: int) -> Shape:
    rules.require(kth.ndim < 2, f"kth must be a number or a vector, not of shape {kth.shape}")
    return _sorted_shape(x, axis=axis)


PARTITIONS = FAMILY.having(attrs={"axis": attrs.integer(-1), "T": attrs.dtype()}, shape=_partition_shape, widen=True)


def _partition_gradient(xp: Namespace, g: Array, x: Array, y: Array, axis: int) -> Array:
    """Sorting both `x` and `y` shows which element went where."""
    return _sort_gradient(xp, xp.take_along_axis(g, xp.argsort(y, axis=axis), axis=axis), x, axis, False)


@PARTITIONS.op("ArrayPartition", "x: T, kth: int64 -> y: T", grad={"x": _partition_gradient})
def array_partition(xp: Namespace, x: Array, kth: Array, *, axis: int) -> Array:
    """Puts each `kth` smallest element where ArraySort would, with none larger before it and none smaller after."""
    check_ranks(xp.to_host(kth), x.shape, axis)
    return xp.partition(x, kth, axis)


@PARTITIONS.op("ArrayArgPartition", "x: T, kth: int64 -> indices: int64", grad=ZERO)
def array_arg_partition(xp: Namespace, x: Array, kth: Array, *, axis: int) -> Array:
    """Indices that partition an axis, in the sense of ArrayPartition."""
    check_ranks(xp.to_host(kth), x.shape, axis)
    return xp.argpartition(x, kth, axis)


def _search_shape(ordered: Operand, values: Operand) -> Shape:
    rules.require_rank("sorted", ordered, 1)
    return values.shape


@FAMILY.op(
    "ArraySearchSorted",
    "sorted: T, values: T -> indices: int64",
    attrs={"side": attrs.string("left", ("left", "right")), "T": attrs.dtype()},
    shape=_search_shape,
    grad=ZERO,
    widen=True,
    is_lean=True,
)
def array_search_sorted(xp: Namespace, ordered: Array, values: Array, *, side: str) -> Array:
    """Where each value belongs in an ascending vector: before or after equal elements, as `side` says."""
    return xp.searchsorted(ordered, values, side=side)


@FAMILY.op(
    "ArrayIsIn",
    "x: Tx, members: Ty -> found: bool",
    attrs={"invert": attrs.flag(False), "Tx": attrs.dtype(), "Ty": attrs.dtype()},
    shape=rules.unchanged,
    grad=ZERO,
    widen=True,
)
def array_is_in(xp: Namespace, x: Array, members: Array, *, invert: bool) -> Array:
    """Whether each element of `x` equals one of `members`, or with `invert`, none of them."""
    return xp.isin(x, members, invert=invert)


def _unique_shapes(x: Operand, *, return_index: bool, return_inverse: bool, return_counts: bool) -> list[Shape | None]:
    return [None, None if return_index else (0,), x.shape if return_inverse else (0,), None if return_counts else (0,)]


def _unique_gradient(xp: Namespace, g: list[Array], x: Array, equal_nan: bool) -> Array:
    """Equal elements share the gradient evenly."""
    _, _, inverse, counts = xp.op_all("ArrayUnique", x, return_inverse=True, return_counts=True, equal_nan=equal_nan)
    return (g[0] / counts)[inverse]


@FAMILY.op(
    "ArrayUnique",
    "x: T -> values: T, indices: int64, inverse: int64, counts: int64",
    attrs={
        **dict.fromkeys(("return_index", "return_inverse", "return_counts", "equal_nan"), attrs.flag(False)),
        "T": attrs.dtype(),
    },
    shape=_unique_shapes,
    widen=True,
    grad={"x": _unique_gradient},
)
def array_unique(
    xp: Namespace, x: Array, *, return_index: bool, return_inverse: bool, return_counts: bool, equal_nan: bool
) -> list[Array]:
    """The distinct values in ascending order, the flat index at which each first appears, each element's position
    among them, and how often each appears. An output that is not asked for is empty."""
    wanted = (return_index, return_inverse, return_counts)
    found = xp.unique(x, *wanted, equal_nan=equal_nan)
    values, *details = found if any(wanted) else [found]
    return [values, *(details.pop(0) if is_wanted else xp.empty(0, dtype=xp.int64) for is_wanted in wanted)]


def _repeat_shape(x: Operand, repeats: Operand, total: HostArray, *, axis: int) -> Shape:
    axis, size = rules.axis_index(axis, x.ndim), rules.int_scalar("total", total)
    fits = repeats.shape in ((), (1,), x.shape[axis : axis + 1])
    rules.require(fits, f"repeats of shape {repeats.shape} do not fit axis {axis} of shape {x.shape}")
    rules.require(size >= 0, "repeats must not be negative")
    return rules.resized(x.shape, axis, size * x.shape[axis] if repeats.size == 1 else size)


def _repeat_gradient(xp: Namespace, g: Array, x_shape: Shape, repeats: Array, total: HostArray, axis: int) -> Array:
    sources = xp.op("ArrayRepeat", xp.arange(x_shape[axis]), repeats, total)
    return xp.moveaxis(xp.op("UnsortedSegmentSum", xp.moveaxis(g, axis, 0), sources, x_shape[axis]), 0, axis)


@FAMILY.op(
    "ArrayRepeat",
    "x: T, repeats: int64, const total: int64 -> y: T",
    attrs={"axis": attrs.integer(0), "T": attrs.dtype()},
    shape=_repeat_shape,
    grad={"x": _repeat_gradient},
)
def array_repeat(xp: Namespace, x: Array, repeats: Array, total: HostArray, *, axis: int) -> Array:
    """Repeats each slice along an axis, by a single count or by one count per slice. `total` is the sum of `repeats`,
    which makes the output's shape known in advance."""
    rules.require(not xp.any(repeats < 0), "repeats must not be negative")
    # In floats, because a sum of integers could wrap round to `total`.
    rules.require(xp.sum(repeats, dtype=xp.float64) == total.item(), f"repeats do not add up to {total.item()}")
    return xp.repeat(x, repeats, axis=axis)
