"""Valid calls of the ops that join, split, tile and pad."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import axes, ints, tensor
from tests.support.ops.harness import Call, allowed, arrays, shapes


def resized(shape, axis, size):
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def shape_and_axis(draw):
    shape = draw(shapes(min_rank=1))
    return shape, draw(axes(len(shape)))


@calls_of("ConcatV2", "ConcatOffset")
def concatenations(draw, op):
    shape, axis = shape_and_axis(draw)
    parts = [resized(shape, axis, size) for size in draw(shapes(min_rank=2))]
    if op.name == "ConcatOffset":
        return Call([np.int32(axis), list(ints(draw, op, "shape_type", parts))])
    dtype = draw(allowed(op))
    return Call([[draw(arrays(dtype, part)) for part in parts], ints(draw, op, "Tidx", axis)])


@calls_of("Pack")
def stacks(draw, op):
    shape = draw(shapes())
    values = draw(st.lists(arrays(draw(allowed(op)), shape), min_size=1, max_size=3))
    return Call([values], {"axis": draw(axes(len(shape) + 1))})


@calls_of("Unpack")
def unstackings(draw, op):
    shape, axis = shape_and_axis(draw)
    return Call([tensor(draw, op, shape)], {"num": shape[axis], "axis": axis})


@calls_of("Split")
def even_splits(draw, op):
    (shape, axis), count = shape_and_axis(draw), draw(st.integers(1, 3))
    return Call([np.int32(axis), tensor(draw, op, resized(shape, axis, shape[axis] * count))], {"num_split": count})


@calls_of("SplitV")
def uneven_splits(draw, op):
    (shape, axis), sizes = shape_and_axis(draw), draw(shapes(min_rank=1))
    x = tensor(draw, op, resized(shape, axis, sum(sizes)))
    if draw(st.booleans()):
        sizes = resized(sizes, draw(axes(len(sizes))), -1)
    return Call([x, ints(draw, op, "Tlen", sizes), np.int32(axis)], {"num_split": len(sizes)})


@calls_of("Tile")
def tilings(draw, op):
    shape = draw(shapes())
    return Call([tensor(draw, op, shape), draw(arrays(draw(allowed(op, "Tmultiples")), (len(shape),), 0, 3))])


@calls_of("Pad", "PadV2")
def paddings(draw, op):
    x = tensor(draw, op, draw(shapes()))
    widths = draw(arrays(draw(allowed(op, "Tpaddings")), (x.ndim, 2), 0, 2))
    return Call([x, widths, draw(arrays(x.dtype, ()))] if op.name == "PadV2" else [x, widths])
