"""Valid calls of the ops that report or change shapes."""

import math

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import axes, either_sign, ints, tensor
from tests.support.ops.harness import Call, allowed, arrays, shapes


@calls_of("Shape", "Size", "Rank")
def measurements(draw, op):
    attrs = {"out_type": draw(allowed(op, "out_type"))} if "out_type" in op.attrs else {}
    return Call([tensor(draw, op, draw(shapes()))], attrs)


@calls_of("ShapeN")
def shape_lists(draw, op):
    dtype = draw(allowed(op))
    values = [draw(arrays(dtype, shape)) for shape in draw(st.lists(shapes(), min_size=1, max_size=3))]
    return Call([values], {"out_type": draw(allowed(op, "out_type"))})


@calls_of("Reshape")
def reshapes(draw, op):
    shape = draw(shapes())
    sizes, merged = draw(st.permutations(shape)), draw(st.integers(0, len(shape)))
    target = [draw(st.sampled_from([-1, math.prod(sizes[:merged])])), *sizes[merged:]]
    return Call([tensor(draw, op, shape), ints(draw, op, "Tshape", target)])


@calls_of("ExpandDims")
def expansions(draw, op):
    shape = draw(shapes())
    return Call([tensor(draw, op, shape), ints(draw, op, "Tdim", draw(axes(len(shape) + 1)))])


@calls_of("Squeeze")
def squeezes(draw, op):
    shape = draw(shapes(max_size=2))
    chosen = [axis for axis, size in enumerate(shape) if size == 1 and draw(st.booleans())]
    return Call([tensor(draw, op, shape)], {"squeeze_dims": either_sign(draw, chosen, len(shape))})


@calls_of("Transpose")
def transposes(draw, op):
    shape = draw(shapes())
    perm = either_sign(draw, draw(st.permutations(range(len(shape)))), len(shape))
    return Call([tensor(draw, op, shape), ints(draw, op, "Tperm", perm)])


def stretchable_to(draw, shape):
    return tuple(draw(st.sampled_from([size, 1])) for size in shape[draw(st.integers(0, len(shape))) :])


@calls_of("BroadcastTo")
def broadcasts(draw, op):
    shape = draw(shapes())
    return Call([tensor(draw, op, stretchable_to(draw, shape)), ints(draw, op, "Tidx", shape)])


@calls_of("BroadcastArgs", "BroadcastGradientArgs")
def shape_pairs(draw, op):
    shape, dtype = draw(shapes()), draw(allowed(op))
    return Call([np.array(stretchable_to(draw, shape), dtype) for _ in range(2)])


@calls_of("EnsureShape")
def ensuring(draw, op):
    x = tensor(draw, op, draw(shapes()))
    return Call([x], {"shape": [draw(st.sampled_from([size, None])) for size in x.shape]})
