"""Valid calls of the methods of ufuncs, and of NumPy's numerical functions."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import axes, tensor
from tests.support.ops.harness import Call, allowed, arrays, shapes


def terms(draw, op, shape):
    """A function, and values of a dtype that it maps to itself. They are not negative, which suits an exponent."""
    function = draw(allowed(op, "function"))
    closed = [it for it in op.attrs["T"].allowed if f"{it.char * 2}->{it.char}" in getattr(np, function).types]
    dtype = draw(st.sampled_from(closed or ["float64"]))
    return function, draw(arrays(dtype, shape, 1, 2))


@calls_of("ArrayUfuncReduce")
def reduce(draw, op):
    function, x = terms(draw, op, draw(shapes(1, 3, min_size=1)))
    initial = draw(st.sampled_from([[], [np.ones((), x.dtype)]]))
    where = draw(arrays(bool, x.shape[1:])) if initial else np.True_
    attrs = {"function": function, "keep_dims": draw(st.booleans())}
    return Call([x, np.array([draw(axes(x.ndim))]), where, initial], attrs)


@calls_of("ArrayUfuncAccumulate")
def accumulate(draw, op):
    function, x = terms(draw, op, draw(shapes(1, 3)))
    return Call([x], {"function": function, "axis": draw(axes(x.ndim))})


@calls_of("ArrayUfuncReduceAt")
def reduceat(draw, op):
    function, x = terms(draw, op, draw(shapes(1, 3, min_size=1)))
    axis = draw(axes(x.ndim))
    return Call(
        [x, draw(arrays("int64", draw(shapes(1, 1)), 0, x.shape[axis] - 1))], {"function": function, "axis": axis}
    )


@calls_of("ArrayUfuncAt")
def at(draw, op):
    function, x = terms(draw, op, draw(shapes(1, 1, min_size=1)))
    positions = draw(arrays("int64", draw(shapes(1, 1)), 0, x.size - 1))
    return Call([x, positions, draw(arrays(x.dtype, positions.shape, 1, 2))], {"function": function})


@calls_of("ArrayFrexp", "ArraySpacing", "ArrayBitCount")
def of_one(draw, op):
    return Call([tensor(draw, op, draw(shapes()))])


@calls_of("ArrayLdexp")
def ldexp(draw, op):
    shape = draw(shapes())
    return Call([tensor(draw, op, shape), draw(arrays("int64", shape[1:]))])


@calls_of("ArrayInterp")
def interp(draw, op):
    points = np.sort(draw(arrays("float64", draw(shapes(1, 1, min_size=1)), -3, 3)))
    return Call([draw(arrays("float64", draw(shapes(max_rank=2)))), points, tensor(draw, op, points.shape)])


@calls_of("ArrayHistogram")
def histogram(draw, op):
    x, dtype = tensor(draw, op, draw(shapes(1, 1, max_size=9))), draw(allowed(op, "Tout"))
    edges = np.sort(draw(arrays(x.dtype, draw(shapes(1, 1, min_size=1)))))
    weights = [] if dtype.kind == "i" and draw(st.booleans()) else [draw(arrays(dtype, x.shape))]
    return Call([x, edges, weights], {"Tout": dtype})
