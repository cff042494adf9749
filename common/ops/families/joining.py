"""Ops that build a tensor from pieces, or cut one into pieces. Cutting returns views."""

import itertools
import operator
from collections.abc import Sequence

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Joining and splitting")


def _single_axis(name: str, value: HostArray, rank: int) -> int:
    if value.shape not in ((), (1,)):
        raise InvalidArgumentError(f"{name} must hold one value, but has shape {value.shape}")
    return rules.axis_index(value.item(), rank)


def _cut(x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    before = (slice(None),) * (axis % x.ndim)
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[*before, start:stop, ...] for start, stop in spans]


def _concatenated(shapes: Sequence[Shape], axis: int) -> Shape:
    first, total = shapes[0], 0
    before, after = first[:axis], first[axis + 1 :]
    for shape in shapes:
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise InvalidArgumentError(f"shapes {first} and {shape} may differ only along axis {axis}")
        total += shape[axis]
    return (*before, total, *after)


def _concat_shape(values: list[Operand], axis: HostArray) -> Shape:
    shapes = [value.shape for value in values]
    rules.require(shapes[0], "scalars have no axis to be joined along: use Pack")
    return _concatenated(shapes, _single_axis("axis", axis, len(shapes[0])))


def _concat_gradient(xp: Namespace, g: Array, values_shape: list[Shape], axis: HostArray) -> list[Array]:
    return _cut(g, axis.item(), [shape[axis.item()] for shape in values_shape])


@FAMILY.op(
    "ConcatV2",
    "values: N * T, const axis: Tidx -> output: T",
    attrs={"N": attrs.integer(minimum=2), "T": attrs.dtype(), "Tidx": attrs.index_dtype()},
    shape=_concat_shape,
    grad={"values": _concat_gradient},
    is_lean=True,
)
def _concat(xp: Namespace, values: list[Array], axis: HostArray) -> Array:
    """Joins tensors along an axis that they have. Their other sizes must be equal."""
    return xp.concat(values, axis=axis.item())


def _concat_offset_shapes(concat_dim: HostArray, vectors: list[HostArray]) -> list[Shape]:
    shapes = [rules.shape_vector("shape", vector) for vector in vectors]
    axis = rules.axis_index(rules.int_scalar("concat_dim", concat_dim), len(shapes[0]))
    last, dtype = _concatenated(shapes, axis)[axis] - shapes[-1][axis], vectors[0].dtype
    rules.require(last <= dtypes.HIGHEST[dtype], f"offset {last} does not fit in {dtype}")
    return [vector.shape for vector in vectors]


@FAMILY.op(
    "ConcatOffset",
    "const concat_dim: int32, const shape: N * shape_type -> offset: N * shape_type",
    attrs={"N": attrs.integer(minimum=2), "shape_type": attrs.index_dtype()},
    shape=_concat_offset_shapes,
)
def _concat_offset(xp: Namespace, concat_dim: HostArray, shapes: list[HostArray]) -> list[Array]:
    """Given the shapes of ConcatV2's inputs, gives the position in its output at which each of them begins."""
    origin = (0,) * shapes[0].size
    axis = concat_dim.item() % len(origin)
    starts = itertools.accumulate((shape.item(axis) for shape in shapes[:-1]), initial=0)
    return [xp.asarray(rules.resized(origin, axis, start), dtype=shapes[0].dtype) for start in starts]


def _pack_shape(values: list[Operand], *, axis: int) -> Shape:
    shape = rules.same(*values)
    axis = rules.axis_index(axis, len(shape) + 1)
    return (*shape[:axis], len(values), *shape[axis:])


@FAMILY.op(
    "Pack",
    "values: N * T -> output: T",
    attrs={"N": attrs.integer(minimum=1), "T": attrs.dtype(), "axis": attrs.integer(0)},
    shape=_pack_shape,
    grad={"values": lambda xp, g, axis: xp.unstack(g, axis=axis)},
    is_lean=True,
)
def _pack(xp: Namespace, values: list[Array], *, axis: int) -> Array:
    """Stacks tensors of one shape along a new axis, which is axis `axis` of the output."""
    return xp.stack(values, axis=axis)


def _unpack_shapes(x: Operand, *, num: int, axis: int) -> list[Shape]:
    axis = rules.axis_index(axis, x.ndim)
    rules.require(x.shape[axis] == num, f"num is {num}, but axis {axis} of shape {x.shape} has size {x.shape[axis]}")
    return [x.shape[:axis] + x.shape[axis + 1 :]] * num


@FAMILY.op(
    "Unpack",
    "value: T -> output: num * T",
    attrs={"num": attrs.integer(minimum=0), "T": attrs.dtype(), "axis": attrs.integer(0)},
    shape=_unpack_shapes,
    grad={"value": lambda xp, g, axis: xp.stack(g, axis=axis)},
    is_view=True,
)
def _unpack(xp: Namespace, x: Array, *, axis: int) -> Sequence[Array]:
    """Gives each of the `num` slices along `axis`, without that axis."""
    slices: Sequence[Array] = xp.unstack(x, axis=axis)
    return slices


_REJOINED = {"value": lambda xp, g, split_dim: xp.concat(g, axis=split_dim.item())}


def _split_shapes(split_dim: HostArray, x: Operand, *, num_split: int) -> list[Shape]:
    axis = rules.axis_index(rules.int_scalar("split_dim", split_dim), x.ndim)
    size, left_over = divmod(x.shape[axis], num_split)
    rules.require(not left_over, f"axis {axis} of shape {x.shape} does not divide into {num_split} equal parts")
    return [rules.resized(x.shape, axis, size)] * num_split


@FAMILY.op(
    "Split",
    "const split_dim: int32, value: T -> output: num_split * T",
    attrs={"num_split": attrs.integer(minimum=1), "T": attrs.dtype()},
    shape=_split_shapes,
    grad=_REJOINED,
    is_view=True,
)
def _split(xp: Namespace, split_dim: HostArray, x: Array, *, num_split: int) -> list[Array]:
    """Cuts a tensor into `num_split` equal parts along axis `split_dim`."""
    axis = split_dim.item()
    return _cut(x, axis, [x.shape[axis] // num_split] * num_split)


def _with_remainder(sizes: Sequence[int], total: int) -> list[int]:
    remainder = total - sum(size for size in sizes if size != -1)
    return [remainder if size == -1 else size for size in sizes]


def _split_v_shapes(x: Operand, size_splits: HostArray, split_dim: HostArray, *, num_split: int) -> list[Shape]:
    axis = _single_axis("split_dim", split_dim, x.ndim)
    given, total = rules.int_vector("size_splits", size_splits), x.shape[axis]
    rules.require(len(given) == num_split, f"num_split is {num_split}, but size_splits has {len(given)} sizes")
    rules.require(given.count(-1) <= 1, f"size_splits {given} has more than one size of -1")
    sizes = _with_remainder(given, total)
    rules.require(min(sizes) >= 0 and sum(sizes) == total, f"size_splits {given} does not cut an axis of size {total}")
    return [rules.resized(x.shape, axis, size) for size in sizes]


@FAMILY.op(
    "SplitV",
    "value: T, const size_splits: Tlen, const split_dim: int32 -> output: num_split * T",
    attrs={
        "num_split": attrs.integer(minimum=1),
        "T": attrs.dtype(),
        "Tlen": attrs.dtype((dtypes.INT8, *dtypes.INDICES), dtypes.INT64),
    },
    shape=_split_v_shapes,
    grad=_REJOINED,
    is_view=True,
)
def _split_v(xp: Namespace, x: Array, size_splits: HostArray, split_dim: HostArray) -> list[Array]:
    """Cuts a tensor into parts of the given sizes along axis `split_dim`. One size may be -1, for whatever is left."""
    axis = split_dim.item()
    return _cut(x, axis, _with_remainder(size_splits.tolist(), x.shape[axis]))


def _tile_shape(x: Operand, multiples: HostArray) -> Shape:
    counts = rules.shape_vector("multiples", multiples)
    if len(counts) != x.ndim:
        raise InvalidArgumentError(f"multiples {counts} must have a value per axis of shape {x.shape}")
    return tuple(map(operator.mul, x.shape, counts))


def _tile_gradient(xp: Namespace, g: Array, input_shape: Shape, multiples: HostArray) -> Array:
    for axis, count in enumerate(multiples.tolist()):
        if count != 1:
            g = xp.sum(g.reshape(*g.shape[:axis], count, input_shape[axis], *g.shape[axis + 1 :]), axis=axis)
    return g


@FAMILY.op(
    "Tile",
    "input: T, const multiples: Tmultiples -> output: T",
    attrs={"T": attrs.dtype(), "Tmultiples": attrs.index_dtype()},
    shape=_tile_shape,
    grad={"input": _tile_gradient},
    is_lean=True,
)
def _tile(xp: Namespace, x: Array, multiples: HostArray) -> Array:
    """Repeats the whole tensor `multiples[i]` times along each axis."""
    counts = tuple(multiples.tolist())
    if 0 in counts:  # Tiling goes axis by axis, and could run out of memory before it reached the zero.
        return xp.empty(_tile_shape(x, multiples), dtype=x.dtype)
    return xp.tile(x, counts)


def _padded_shape(shape: Shape, paddings: HostArray) -> Shape:
    return tuple(before + size + after for size, (before, after) in zip(shape, paddings.tolist(), strict=True))


def _pad_shape(x: Operand, paddings: HostArray) -> Shape:
    rules.require(paddings.shape == (x.ndim, 2), f"paddings must have shape {(x.ndim, 2)}, not {paddings.shape}")
    rules.require((paddings >= 0).all(), f"paddings {paddings.tolist()} must not be negative")
    return _padded_shape(x.shape, paddings)


def _pad_v2_shape(x: Operand, paddings: HostArray, constant_values: Operand) -> Shape:
    rules.require_rank("constant_values", constant_values, 0)
    return _pad_shape(x, paddings)


def _interior(shape: Shape, paddings: HostArray) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(paddings[:, 0].tolist(), shape, strict=True))


def _inset(background: Array, x: Array, paddings: HostArray) -> Array:
    background[_interior(x.shape, paddings)] = x
    return background


def _pad_by_input(xp: Namespace, g: Array, input_shape: Shape, paddings: HostArray) -> Array:
    return g[_interior(input_shape, paddings)]


def _pad_by_constant(xp: Namespace, g: Array, input_shape: Shape, paddings: HostArray) -> Array:
    return _inset(g.copy(), xp.zeros(input_shape, dtype=g.dtype), paddings)


_PAD_ATTRS = {"T": attrs.dtype(), "Tpaddings": attrs.index_dtype()}


@FAMILY.op(
    "Pad",
    "input: T, const paddings: Tpaddings -> output: T",
    attrs=_PAD_ATTRS,
    shape=_pad_shape,
    grad={"input": _pad_by_input},
)
def _pad(xp: Namespace, x: Array, paddings: HostArray) -> Array:
    """Adds `paddings[i, 0]` zeros before, and `paddings[i, 1]` after, the elements along each axis."""
    return _inset(xp.zeros(_padded_shape(x.shape, paddings), dtype=x.dtype), x, paddings)


@FAMILY.op(
    "PadV2",
    "input: T, const paddings: Tpaddings, constant_values: T -> output: T",
    attrs=_PAD_ATTRS,
    shape=_pad_v2_shape,
    grad={"input": _pad_by_input, "constant_values": _pad_by_constant},
)
def _pad_v2(xp: Namespace, x: Array, paddings: HostArray, constant_values: Array) -> Array:
    """Pads as Pad does, with the scalar `constant_values` in place of zero."""
    return _inset(xp.full(_padded_shape(x.shape, paddings), constant_values, dtype=x.dtype), x, paddings)
