"""Ops that move elements: rolling an axis, space to batch and back, and to or from a diagonal."""

import math

import numpy as np

from teletensor.common.dtypes import HostArray
from teletensor.common.errors import UnimplementedError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Rearranging")

_DIAGONAL = {
    "T": attrs.dtype(),
    "align": attrs.string("RIGHT_LEFT", ("LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT")),
}


def _shifts(shape: Shape, shift: HostArray, axis: HostArray) -> dict[int, int]:
    rules.require(shift.ndim <= 1, f"shift must be a scalar or a vector, but has shape {shift.shape}")
    rules.require(shift.shape == axis.shape, f"shift and axis have shapes {shift.shape} and {axis.shape}")
    totals = dict.fromkeys(range(len(shape)), 0)
    for distance, along in zip(shift.ravel().tolist(), axis.ravel().tolist(), strict=True):
        totals[rules.axis_index(along, len(shape))] += distance
    return {along: total % shape[along] for along, total in totals.items() if shape[along] and total % shape[along]}


def _roll_shape(x: Operand, shift: HostArray, axis: HostArray) -> Shape:
    rules.require_min_rank("input", x, 1)
    _shifts(x.shape, shift, axis)
    return x.shape


@FAMILY.op(
    "Roll",
    "input: T, const shift: Tshift, const axis: Taxis -> output: T",
    attrs={"T": attrs.dtype(), "Tshift": attrs.index_dtype(attrs.REQUIRED), "Taxis": attrs.index_dtype(attrs.REQUIRED)},
    shape=_roll_shape,
    grad={"input": lambda xp, g, shift, axis: xp.op("Roll", g, -shift, axis)},
)
def roll(xp: Namespace, x: Array, shift: HostArray, axis: HostArray) -> Array:
    """Moves the elements along each `axis` by its `shift`. Those that pass the end come in at the start."""
    for along, distance in _shifts(x.shape, shift, axis).items():  # In one call, NumPy would copy 2 ** axes pieces.
        x = xp.roll(x, distance, axis=along)
    return x


def _blocks(x: Operand, block_shape: HostArray, margins: HostArray) -> list[tuple[int, int, int]]:
    """For each spatial axis: its size, the block's size, and the sum of its two margins."""
    blocks = rules.int_vector("block_shape", block_shape)
    rules.require(min(blocks, default=1) > 0, f"block_shape {blocks} must be positive")
    rules.require_min_rank("input", x, 1 + len(blocks))
    rules.require(margins.shape == (len(blocks), 2), f"margins need shape {len(blocks), 2}, but have {margins.shape}")
    rules.require((margins >= 0).all(), "margins must not be negative")
    return list(zip(x.shape[1:], blocks, map(sum, margins.tolist()), strict=False))


def _to_batch_shape(x: Operand, block_shape: HostArray, paddings: HostArray) -> Shape:
    axes = _blocks(x, block_shape, paddings)
    for size, block, margin in axes:
        rules.require((size + margin) % block == 0, f"padded size {size + margin} is no multiple of block {block}")
    space = ((size + margin) // block for size, block, margin in axes)
    return x.shape[0] * math.prod(block_shape.tolist()), *space, *x.shape[1 + len(axes) :]


def _to_space_shape(x: Operand, block_shape: HostArray, crops: HostArray) -> Shape:
    axes, count = _blocks(x, block_shape, crops), math.prod(block_shape.tolist())
    rules.require(x.shape[0] % count == 0, f"a batch of {x.shape[0]} is no multiple of a block's {count} elements")
    space = [size * block - margin for size, block, margin in axes]
    rules.require(min(space, default=0) >= 0, f"crops {crops.tolist()} are more than there is")
    return x.shape[0] // count, *space, *x.shape[1 + len(axes) :]


def _block_first(count: int) -> list[int]:
    """Reorders [batch, rows, a block's rows, columns, a block's columns, ..., the rest] to begin with the block."""
    return [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), 2 * count + 1]


def _inside(shape: Shape, margins: HostArray) -> tuple[slice, ...]:
    spans = (slice(before, size - after) for size, (before, after) in zip(shape[1:], margins.tolist(), strict=False))
    return slice(None), *spans


@FAMILY.op(
    "SpaceToBatchND",
    "input: T, const block_shape: Tblock_shape, const paddings: Tpaddings -> output: T",
    attrs={"T": attrs.dtype(), "Tblock_shape": attrs.index_dtype(), "Tpaddings": attrs.index_dtype()},
    shape=_to_batch_shape,
    grad={"input": lambda xp, g, block_shape, paddings: xp.op("BatchToSpaceND", g, block_shape, paddings)},
)
def space_to_batch(xp: Namespace, x: Array, block_shape: HostArray, paddings: HostArray) -> Array:
    """Pads the axes after the first with zeros, cuts them into blocks, and moves each position within a block to the
    batch axis. TensorFlow dilates convolutions this way."""
    shape, blocks = _to_batch_shape(x, block_shape, paddings), block_shape.tolist()
    if 0 in shape:
        return xp.zeros(shape, dtype=x.dtype)
    pairs = list(zip(shape[1:], blocks, strict=False))
    padded = xp.zeros((x.shape[0], *map(math.prod, pairs), *shape[1 + len(blocks) :]), dtype=x.dtype)
    padded[_inside(padded.shape, paddings)] = x
    split = xp.reshape(padded, (x.shape[0], *(size for pair in pairs for size in pair), -1))
    return xp.reshape(xp.permute_dims(split, _block_first(len(blocks))), shape)


@FAMILY.op(
    "BatchToSpaceND",
    "input: T, const block_shape: Tblock_shape, const crops: Tcrops -> output: T",
    attrs={"T": attrs.dtype(), "Tblock_shape": attrs.index_dtype(), "Tcrops": attrs.index_dtype()},
    shape=_to_space_shape,
    grad={"input": lambda xp, g, block_shape, crops: xp.op("SpaceToBatchND", g, block_shape, crops)},
)
def batch_to_space(xp: Namespace, x: Array, block_shape: HostArray, crops: HostArray) -> Array:
    """Undoes `SpaceToBatchND`, with `crops` for its `paddings`."""
    shape, blocks = _to_space_shape(x, block_shape, crops), block_shape.tolist()
    if 0 in shape:
        return xp.zeros(shape, dtype=x.dtype)
    space, rest = x.shape[1 : 1 + len(blocks)], x.shape[1 + len(blocks) :]
    split = xp.permute_dims(xp.reshape(x, (*blocks, shape[0], *space, -1)), np.argsort(_block_first(len(blocks))))
    whole = xp.reshape(split, (shape[0], *(size * block for size, block in zip(space, blocks, strict=True)), *rest))
    return whole[_inside(whole.shape, crops)]


def _offset(k: HostArray) -> int:
    rules.require(k.ndim <= 1 and k.size in (1, 2), f"k must hold one or two integers, but has shape {k.shape}")
    if k.flat[0] != k.flat[-1]:
        raise UnimplementedError(f"it takes one diagonal at a time, not the band {k.tolist()}")
    return int(k.flat[0])


def _diagonal_shape(x: Operand, k: HostArray, padding: Operand | None = None) -> Shape:
    rules.require_min_rank("input", x, 2)
    rules.require(padding is None or not padding.ndim, "padding_value must be a scalar")
    (*batch, rows, columns), offset = x.shape, _offset(k)
    rules.require(not offset or -rows < offset < columns, f"matrices of shape {rows, columns} lack diagonal {offset}")
    return *batch, min(rows + min(offset, 0), columns - max(offset, 0))


def _with_diagonal(xp: Namespace, matrices: Array, diagonal: Array, k: HostArray) -> Array:
    if 0 not in diagonal.shape:
        steps, offset = xp.arange(diagonal.shape[-1]), _offset(k)
        matrices[..., steps - min(offset, 0), steps + max(offset, 0)] = diagonal
    return matrices


def _part_of(xp: Namespace, g: Array, k: HostArray) -> Array:
    return xp.op("MatrixDiagPartV3", g, k, np.zeros((), g.dtype))


def _without(xp: Namespace, g: Array, k: HostArray, diagonal_shape: Shape) -> Array:
    return xp.op("MatrixSetDiagV3", g, np.zeros(diagonal_shape, g.dtype), k)


def _spread(xp: Namespace, g: Array, k: HostArray, input_shape: Shape) -> Array:
    return xp.op("MatrixDiagV3", g, k, *map(np.int32, input_shape[-2:]), np.zeros((), g.dtype))


@FAMILY.op(
    "MatrixDiagPartV3",
    "input: T, const k: int32, padding_value: T -> diagonal: T",
    attrs=_DIAGONAL,
    shape=_diagonal_shape,
    grad={"input": _spread},
    is_view=True,
)
def diagonal_of(xp: Namespace, x: Array, k: HostArray, padding: Array) -> Array:
    """Each matrix's diagonal `k`, which counts up from the main one. A band of several is refused."""
    return xp.linalg.diagonal(x, offset=_offset(k))


def _set_diagonal_shape(x: Operand, diagonal: Operand, k: HostArray) -> Shape:
    wanted = _diagonal_shape(x, k)
    rules.require(diagonal.shape == wanted, f"diagonal must have shape {wanted}, but has {diagonal.shape}")
    return x.shape


@FAMILY.op(
    "MatrixSetDiagV3",
    "input: T, diagonal: T, const k: int32 -> output: T",
    attrs=_DIAGONAL,
    shape=_set_diagonal_shape,
    grad={"input": _without, "diagonal": _part_of},
)
def set_diagonal(xp: Namespace, x: Array, diagonal: Array, k: HostArray) -> Array:
    """The matrices, with diagonal `k` replaced. A band of several is refused."""
    return _with_diagonal(xp, xp.asarray(x, copy=True), diagonal, k)


def _matrices_shape(diagonal: Operand, k: HostArray, num_rows: HostArray, num_cols: HostArray, fill: Operand) -> Shape:
    rules.require_min_rank("diagonal", diagonal, 1)
    rules.require_rank("padding_value", fill, 0)
    (*batch, length), offset = diagonal.shape, _offset(k)
    least = length - min(offset, 0), length + max(offset, 0)
    given = rules.int_scalar("num_rows", num_rows), rules.int_scalar("num_cols", num_cols)
    if given == (-1, -1):
        return *batch, max(least), max(least)
    rows, columns = (bound if size == -1 else size for size, bound in zip(given, least, strict=True))
    rules.require(
        min(rows - least[0], columns - least[1]) == 0,
        f"diagonal {offset} of a matrix of shape {rows, columns} does not have {length} elements",
    )
    return *batch, rows, columns


@FAMILY.op(
    "MatrixDiagV3",
    "diagonal: T, const k: int32, const num_rows: int32, const num_cols: int32, padding_value: T -> output: T",
    attrs=_DIAGONAL,
    shape=_matrices_shape,
    grad={"diagonal": _part_of, "padding_value": _without},
)
def from_diagonal(
    xp: Namespace, diagonal: Array, k: HostArray, num_rows: HostArray, num_cols: HostArray, fill: Array
) -> Array:
    """Matrices of `padding_value` with this diagonal `k`. A size of -1 is the smallest that fits; if both are -1, the
    matrices are square. A band of several diagonals is refused."""
    shape = _matrices_shape(diagonal, k, num_rows, num_cols, fill)
    return _with_diagonal(xp, xp.full(shape, fill, dtype=diagonal.dtype), diagonal, k)
