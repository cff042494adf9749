"""Valid calls of the ops that read and write views."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from teletensor.common.layout import Layout, indexed, row_major
from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes


@st.composite
def views(draw, min_size=0):
    """A base's shape, a layout of it, and the positions that NumPy's own view holds."""
    shape = draw(shapes(min_size=min_size))
    layout, positions = row_major(shape), np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for _ in range(draw(st.integers(0, 2))):
        index = np.index_exp[draw(basic_indices(layout.shape, allow_newaxis=True, max_dims=5))]
        positions = positions[index if ... in index else (*index, ...)]
        axes = draw(st.permutations(range(positions.ndim)))
        layout, positions = Layout(*indexed(*layout, index)).permuted(axes), positions.transpose(axes)
    return shape, layout, positions


def indices_for(draw, shape):
    axis = draw(st.integers(0, len(shape) - 1))
    sizes = shape[axis : draw(st.integers(axis + 1, len(shape)))]
    if 0 in sizes or draw(st.booleans()):
        return [draw(arrays(bool, sizes))], axis
    common = draw(shapes(max_rank=2))
    return [draw(arrays("int64", common[number:], -size, size - 1)) for number, size in enumerate(sizes)], axis


@calls_of("ArrayView")
def view_calls(draw, op):
    shape, layout, _ = draw(views())
    layout = layout.broadcast(draw(shapes(max_rank=1)) + layout.shape)
    attrs = {"shape": layout.shape, "strides": layout.strides, "copy": draw(st.booleans())}
    return Call([draw(arrays(draw(allowed(op)), shape)), np.int64(layout.offset)], attrs)


@calls_of("ArrayCopy")
def copy_calls(draw, op):
    return Call([draw(arrays(draw(allowed(op)), draw(shapes())))], {"may_share": draw(st.booleans())})


@calls_of("ArrayAssign")
def assign_calls(draw, op):
    dtype, shape = draw(allowed(op)), draw(shapes())
    return Call([draw(arrays(dtype, shape)), draw(arrays(dtype, shape[draw(st.integers(0, len(shape))) :]))])


@calls_of("ArrayGather")
def gather_calls(draw, op):
    x = draw(arrays(draw(allowed(op)), draw(shapes(min_rank=1))))
    indices, axis = indices_for(draw, x.shape)
    return Call([x, indices], {"axis": axis})


@calls_of("ArrayWrite", "ArrayCheckWrite")
def write_calls(draw, op):
    dtype, (shape, layout, positions) = draw(allowed(op)), draw(views())
    indices, axis = indices_for(draw, layout.shape) if layout.shape and draw(st.booleans()) else ([], 0)
    selected = positions[(*[slice(None)] * axis, *indices)].shape
    value = draw(arrays(dtype, selected[draw(st.integers(0, 1)) :]))
    if op.name == "ArrayCheckWrite":
        return Call([value, indices], {"shape": layout.shape, "axis": axis})
    attrs = {"shape": layout.shape, "strides": layout.strides, "axis": axis, "accumulate": draw(st.booleans())}
    return Call([draw(arrays(dtype, shape)), np.int64(layout.offset), value, indices], attrs)
