"""Ops that report a tensor's shape, or view its elements in another shape."""

import math
from collections.abc import Sequence

import numpy as np

from teletensor.common.dtypes import HIGHEST, DType, HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import MAX_RANK, PartialShape, Shape, fits

FAMILY = Family("Shapes")
VIEWS = FAMILY.having(is_view=True, is_lean=True)

_MEASURE_ATTRS = {"T": attrs.dtype(), "out_type": attrs.index_dtype()}
_RESHAPED = {"input": lambda xp, g, input_shape: g.reshape(input_shape)}


def _require_countable(count: int, out_type: DType) -> None:
    rules.require(count <= HIGHEST[out_type], f"size {count} does not fit in {out_type}: set out_type to int64")


def _shape_shape(x: Operand, *, out_type: DType) -> Shape:
    _require_countable(max(x.shape, default=0), out_type)
    return (x.ndim,)


@FAMILY.op("Shape", "input: T -> output: out_type", attrs=_MEASURE_ATTRS, shape=_shape_shape)
def _shape(xp: Namespace, x: Array, *, out_type: DType) -> Array:
    """Gives the size of each axis, as a vector."""
    return xp.asarray(x.shape, dtype=out_type)


@FAMILY.op(
    "ShapeN",
    "input: N * T -> output: N * out_type",
    attrs={"N": attrs.integer(minimum=1), **_MEASURE_ATTRS},
    shape=lambda xs, *, out_type: [_shape_shape(x, out_type=out_type) for x in xs],
)
def _shape_n(xp: Namespace, xs: list[Array], *, out_type: DType) -> list[Array]:
    """Gives the shape of each input."""
    return [xp.asarray(x.shape, dtype=out_type) for x in xs]


def _size_shape(x: Operand, *, out_type: DType) -> Shape:
    _require_countable(x.size, out_type)
    return ()


@FAMILY.op("Size", "input: T -> output: out_type", attrs=_MEASURE_ATTRS, shape=_size_shape)
def _size(xp: Namespace, x: Array, *, out_type: DType) -> Array:
    """Gives the number of elements."""
    return xp.asarray(math.prod(x.shape), dtype=out_type)


@FAMILY.op("Rank", "input: T -> output: int32", attrs={"T": attrs.dtype()}, shape=rules.scalar)
def _rank(xp: Namespace, x: Array) -> Array:
    """Gives the number of axes."""
    return xp.asarray(x.ndim, dtype=xp.int32)


def _reshape_shape(x: Operand, shape: HostArray) -> Shape:
    if shape.size > MAX_RANK:
        raise InvalidArgumentError(f"a tensor has at most {MAX_RANK} dimensions, but shape has {shape.size}")
    result = sizes = rules.int_vector("shape", shape if shape.ndim else shape[None])
    if sizes and min(sizes) < 0:
        if min(sizes) < -1:
            raise InvalidArgumentError(f"shape {sizes} has a negative size other than -1")
        if sizes.count(-1) > 1:
            raise InvalidArgumentError(f"shape {sizes} has more than one size of -1")
        result = _with_inferred_size(x.shape, sizes)
    if math.prod(result) != x.size:
        raise InvalidArgumentError(f"the {x.size} elements of shape {x.shape} do not fit shape {sizes}")
    return result


def _with_inferred_size(old: Shape, new: Sequence[int]) -> Shape:
    if -1 not in new:
        return tuple(new)
    # Zeros on both sides cancel, so that an empty batch is flattened like any other: (0, 2, 3) to [0, -1] is (0, 6).
    total = math.prod(filter(None, old) if 0 in new else old)
    missing = total // -math.prod(filter(None, new))
    return tuple(missing if size == -1 else size for size in new)


@VIEWS.op(
    "Reshape",
    "tensor: T, const shape: Tshape -> output: T",
    attrs={"T": attrs.dtype(), "Tshape": attrs.index_dtype()},
    shape=_reshape_shape,
    grad={"tensor": lambda xp, g, tensor_shape: g.reshape(tensor_shape)},
)
def _reshape(xp: Namespace, x: Array, shape: HostArray) -> Array:
    """Lays the elements out, in row-major order, in another shape. One size may be -1, for whatever is left."""
    sizes = shape.tolist() if shape.ndim else [shape.item()]
    return xp.reshape(x, _with_inferred_size(x.shape, sizes) if 0 in sizes else tuple(sizes))


def _expand_dims_shape(x: Operand, dim: HostArray) -> Shape:
    if dim.size != 1:
        raise InvalidArgumentError(f"dim must hold one value, but has shape {dim.shape}")
    axis = rules.axis_index(dim.item(), x.ndim + 1)
    return (*x.shape[:axis], 1, *x.shape[axis:])


@VIEWS.op(
    "ExpandDims",
    "input: T, const dim: Tdim -> output: T",
    attrs={"T": attrs.dtype(), "Tdim": attrs.index_dtype()},
    shape=_expand_dims_shape,
    grad=_RESHAPED,
)
def _expand_dims(xp: Namespace, x: Array, dim: HostArray) -> Array:
    """Inserts an axis of size 1, which is axis `dim` of the output."""
    return xp.expand_dims(x, axis=dim.item())


def _squeezed(shape: Shape, axes: tuple[int, ...]) -> Shape:
    if not axes:
        return tuple(size for size in shape if size != 1)
    return tuple(size for axis, size in enumerate(shape) if axis not in axes and axis - len(shape) not in axes)


def _squeeze_shape(x: Operand, *, squeeze_dims: tuple[int, ...]) -> Shape:
    for axis in squeeze_dims:
        if x.shape[rules.axis_index(axis, x.ndim)] != 1:
            raise InvalidArgumentError(f"axis {axis} of shape {x.shape} is not of size 1")
    return _squeezed(x.shape, squeeze_dims)


@VIEWS.op(
    "Squeeze",
    "input: T -> output: T",
    attrs={"T": attrs.dtype(), "squeeze_dims": attrs.integers((), minimum=0)},
    shape=_squeeze_shape,
    grad=_RESHAPED,
)
def _squeeze(xp: Namespace, x: Array, *, squeeze_dims: tuple[int, ...]) -> Array:
    """Removes the axes in `squeeze_dims`, which must be of size 1. If it is empty, removes every axis of size 1."""
    return xp.reshape(x, _squeezed(x.shape, squeeze_dims))


def _transpose_shape(x: Operand, perm: HostArray) -> Shape:
    shape, given = x.shape, rules.int_vector("perm", perm)
    axes = [rules.axis_index(axis, len(shape)) for axis in given]
    if not len(set(axes)) == len(axes) == len(shape):
        raise InvalidArgumentError(f"perm {given} must name each axis of shape {shape} once")
    return tuple([shape[axis] for axis in axes])


@VIEWS.op(
    "Transpose",
    "x: T, const perm: Tperm -> y: T",
    attrs={"T": attrs.dtype(), "Tperm": attrs.index_dtype()},
    shape=_transpose_shape,
    grad={"x": lambda xp, g, perm: g.transpose(np.argsort(perm % max(perm.size, 1)).tolist())},
)
def _transpose(xp: Namespace, x: Array, perm: HostArray) -> Array:
    """Reorders the axes: axis `i` of the output is axis `perm[i]` of the input."""
    return xp.permute_dims(x, tuple(perm.tolist()))


def _broadcast_to_shape(x: Operand, shape: HostArray) -> Shape:
    target = rules.shape_vector("shape", shape)
    if rules.broadcast_shapes(x.shape, target) != target:
        raise InvalidArgumentError(f"shape {x.shape} does not broadcast to {target}")
    return target


@VIEWS.op(
    "BroadcastTo",
    "input: T, const shape: Tidx -> output: T",
    attrs={"T": attrs.dtype(), "Tidx": attrs.index_dtype()},
    shape=_broadcast_to_shape,
    grad={"input": lambda xp, g: g},
)
def _broadcast_to(xp: Namespace, x: Array, shape: HostArray) -> Array:
    """Repeats the input along new leading axes and along its axes of size 1."""
    return xp.broadcast_to(x, tuple(shape.tolist()))


def _broadcast_axes(s0: HostArray, s1: HostArray) -> list[list[int]]:
    shapes = rules.shape_vector("s0", s0), rules.shape_vector("s1", s1)
    if shapes[0] == shapes[1]:
        return [[], []]
    rank = len(rules.broadcast_shapes(*shapes))
    aligned = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return [[axis for axis, size in enumerate(shape) if size == 1] for shape in aligned]


@FAMILY.op(
    "BroadcastGradientArgs",
    "const s0: T, const s1: T -> r0: T, r1: T",
    attrs={"T": attrs.index_dtype()},
    shape=lambda s0, s1: [(len(axes),) for axes in _broadcast_axes(s0, s1)],
)
def _broadcast_gradient_args(xp: Namespace, s0: HostArray, s1: HostArray) -> list[Array]:
    """For each of two shapes that broadcast together, gives the axes over which its gradient is summed: those where
    it is missing or of size 1. Equal shapes give no axes."""
    return [xp.asarray(axes, dtype=s0.dtype) for axes in _broadcast_axes(s0, s1)]


def _broadcast_args(s0: HostArray, s1: HostArray) -> Shape:
    return rules.broadcast_shapes(rules.shape_vector("s0", s0), rules.shape_vector("s1", s1))


@FAMILY.op(
    "BroadcastArgs",
    "const s0: T, const s1: T -> r0: T",
    attrs={"T": attrs.index_dtype()},
    shape=lambda s0, s1: (len(_broadcast_args(s0, s1)),),
)
def _broadcast_shape(xp: Namespace, s0: HostArray, s1: HostArray) -> Array:
    """Gives the shape that two shapes broadcast to."""
    return xp.asarray(_broadcast_args(s0, s1), dtype=s0.dtype)


def _ensured_shape(x: Operand, *, shape: PartialShape) -> Shape:
    if not fits(x.shape, shape):
        raise InvalidArgumentError(f"shape {x.shape} does not fit {shape}")
    return x.shape


@VIEWS.op(
    "EnsureShape",
    "input: T -> output: T",
    attrs={"shape": attrs.Attr("shape"), "T": attrs.dtype()},
    shape=_ensured_shape,
    grad={"input": lambda xp, g: g},
)
def _ensure_shape(xp: Namespace, x: Array) -> Array:
    """The input, which must fit `shape`. Sizes that are None or -1 match any."""
    return x
