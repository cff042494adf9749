"""NumPy's views, indexing and assignment. TensorFlow's tensors have no strides, so a view is a copy."""

import math
from collections.abc import Sequence

import numpy as np

from teletensor.client.tensorflow.items import TRUE, Remote, constant
from teletensor.client.tensorflow.requests import Request
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, OutOfRangeError
from teletensor.common.layout import Layout, row_major
from teletensor.common.ops import rules
from teletensor.common.specs import Shape

_MAX_BROADCAST_RANK = 5


def view(tf: Request, x: Remote, offset: Remote, *, shape: Shape, strides: Shape) -> Remote:
    return _strided(tf, x, _layout(tf, x, offset, shape, strides))


def gather(tf: Request, x: Remote, indices: list[Remote], *, axis: int) -> Remote:
    positions, end = _flat_positions(tf, x.shape, indices, axis)
    outer, inner = x.shape[:axis], x.shape[end:]
    shape = outer + positions.shape + inner
    if 0 in shape:
        return _empty(x, shape)
    rows = tf.reshape(x, (math.prod(outer), math.prod(x.shape[axis:end]), math.prod(inner)))
    return tf.reshape(tf("GatherV2", rows, tf.reshape(positions, (positions.size,)), np.int64(1)), shape)


def write(
    tf: Request,
    x: Remote,
    offset: Remote,
    value: Remote,
    indices: list[Remote],
    *,
    shape: Shape,
    strides: Shape,
    axis: int,
    accumulate: bool,
) -> Remote:
    layout = _layout(tf, x, offset, shape, strides)
    flat, value = tf.reshape(x, (x.size,)), convert(tf, value, x.dtype)
    if not (indices or accumulate) and layout.size and _is_row_major(layout):
        end = layout.offset + layout.size
        middle = tf.reshape(_fitted(tf, value, shape), (layout.size,))
        parts = [_span(tf, flat, 0, layout.offset), middle, _span(tf, flat, end, x.size - end)]
        return tf.reshape(tf("ConcatV2", *parts, np.int32(0)), x.shape)
    targets = _positions(tf, layout)
    targets = gather(tf, targets, indices, axis=axis) if indices else targets
    updates = tf.reshape(_fitted(tf, value, targets.shape), (targets.size,))
    if not targets.size:
        return x
    op_type = "TensorScatterAdd" if accumulate else "TensorScatterUpdate"
    return tf.reshape(tf(op_type, flat, tf.reshape(targets, (targets.size, 1)), updates), x.shape)


def check_write(tf: Request, value: Remote, indices: list[Remote], *, shape: Shape, axis: int) -> Remote:
    if indices:
        positions, end = _flat_positions(tf, shape, indices, axis)
        shape = shape[:axis] + positions.shape + shape[end:]
    _require_fit(value, shape)
    return TRUE


def broadcast(tf: Request, x: Remote, shape: Shape) -> Remote:
    return _strided(tf, x, row_major(x.shape).broadcast(shape))


def move_axes(tf: Request, x: Remote, order: Sequence[int]) -> Remote:
    return x if list(order) == sorted(order) else tf("Transpose", x, tuple(order))


def convert(tf: Request, x: Remote, dtype: dtypes.DType) -> Remote:
    """`Cast` looks only at the real part of a complex number."""
    return tf("NotEqual", x, 0) if dtype == dtypes.BOOL and x.dtype.kind == "c" else tf.cast(x, dtype)


def _layout(tf: Request, x: Remote, offset: Remote, shape: Shape, strides: Shape) -> Layout:
    layout = Layout(shape, strides, int(tf.value_of(offset)))
    if layout.size and not (layout.bounds[0] >= 0 and layout.bounds[1] < x.size):
        raise OutOfRangeError(f"offset {layout.offset} takes the view outside of x, of shape {x.shape}")
    return layout


def _is_row_major(layout: Layout) -> bool:
    steps = zip(layout.shape, layout.strides, row_major(layout.shape).strides, strict=True)
    return all(size == 1 or stride == usual for size, stride, usual in steps)


def _strided(tf: Request, x: Remote, layout: Layout) -> Remote:
    """Elements that lie together are cut out, transposed and broadcast. Others are gathered one by one."""
    shape, strides, offset = layout
    if not layout.size:
        return _empty(x, shape)
    if _is_row_major(layout):
        return tf.reshape(x if layout.size == x.size else _span(tf, x, offset, layout.size), shape)
    if layout.repeated_axes and len(shape) <= _MAX_BROADCAST_RANK:
        once = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
        return tf("BroadcastTo", _strided(tf, x, Layout(once, strides, offset)), shape)
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    if _is_row_major(stored := layout.permuted(order)):
        return move_axes(tf, _strided(tf, x, stored), np.argsort(order).tolist())
    return tf("GatherV2", tf.reshape(x, (x.size,)), _positions(tf, layout), np.int64(0))


def _span(tf: Request, x: Remote, start: int, size: int) -> Remote:
    return tf("Slice", tf.reshape(x, (x.size,)), (start,), (size,))


def _empty(like: Remote, shape: Shape) -> Remote:
    return constant(np.empty(shape, like.dtype))


def _positions(tf: Request, layout: Layout) -> Remote:
    """Where each element of a view lies in its base."""
    positions = constant(layout.offset, dtypes.INT64)
    if not layout.size:
        return _empty(positions, layout.shape)
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        if size > 1:
            steps = tf("Mul", tf("Range", 0, size, 1), stride)
            positions = tf("AddV2", tf.reshape(positions, (positions.size, 1)), steps)
    return tf.reshape(positions, layout.shape)


def _flat_positions(tf: Request, shape: Shape, indices: list[Remote], axis: int) -> tuple[Remote, int]:
    """The positions that the indices pick if their axes are flattened into one, and the first axis after those."""
    picks: list[tuple[Remote, int]] = []
    for index in indices:
        if index.dtype == dtypes.BOOL:
            found = tf("Where", tf.reshape(index, (index.size,)))
            picks.append((tf.reshape(found, found.shape[:1]), math.prod(shape[axis : axis + len(index.shape)])))
            axis += len(index.shape)
        else:
            picks.append((_in_range(tf, index, shape[axis]), shape[axis]))
            axis += 1
    try:
        common = rules.broadcast_shapes(*(pick.shape for pick, _ in picks))
    except InvalidArgumentError as error:
        raise OutOfRangeError(f"as indices, {error}") from None
    (positions, _), *others = [(broadcast(tf, pick, common), size) for pick, size in picks]
    for pick, size in others:
        positions = tf("AddV2", tf("Mul", positions, size), pick)
    return positions, axis


def _in_range(tf: Request, index: Remote, size: int) -> Remote:
    at = tf.cast(index, dtypes.INT64)
    lowest = 0 if index.dtype.kind == "u" else -size  # The cast has made the largest unsigned indices negative.
    is_inside = tf("LogicalAnd", tf("GreaterEqual", at, lowest), tf("Less", at, size))
    tf.require(is_inside, OutOfRangeError(f"an index is out of bounds for an axis of size {size}"))
    return tf("FloorMod", at, max(size, 1))


def _require_fit(value: Remote, selected: Shape) -> None:
    padded = (1,) * (len(value.shape) - len(selected)) + selected
    fits = all(size in (1, wanted) for size, wanted in zip(reversed(value.shape), reversed(padded), strict=False))
    rules.require(fits, f"a value of shape {value.shape} does not broadcast to the selected shape, {selected}")


def _fitted(tf: Request, value: Remote, selected: Shape) -> Remote:
    _require_fit(value, selected)
    return broadcast(tf, tf.reshape(value, value.shape[max(len(value.shape) - len(selected), 0) :]), selected)
