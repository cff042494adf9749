"""Valid calls of the ops behind NumPy's reductions, sorting and sets."""

import numpy as np
from hypothesis import strategies as st

from teletensor.common import dtypes
from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import axes, tensor
from tests.support.ops.harness import Call, allowed, arrays, shapes


def some_axes(draw, rank):
    return np.array(draw(st.permutations(range(rank)))[: draw(st.integers(0, rank))], np.int64)


@calls_of("ArrayReduce")
def reduce(draw, op):
    function, x = draw(allowed(op, "function")), tensor(draw, op, draw(shapes(min_rank=1, min_size=1)))
    is_search = function.startswith("arg")
    chosen = np.array(draw(st.sampled_from([[-1], range(x.ndim)]))) if is_search else some_axes(draw, x.ndim)
    dtype = x.dtype if function in ("max", "min") else dtypes.INT64
    return Call([x, chosen], {"function": function, "keep_dims": draw(st.booleans()), "Tout": dtype})


@calls_of("ArrayVariance")
def variance(draw, op):
    x = tensor(draw, op, draw(shapes()))
    correction = np.array(draw(st.sampled_from([0.0, 0.5])))
    return Call([x, some_axes(draw, x.ndim), correction], {"keep_dims": draw(st.booleans()), "Tout": x.real.dtype})


@calls_of("ArraySort", "ArrayArgSort")
def sort(draw, op):
    x = tensor(draw, op, draw(shapes(min_rank=1)))
    return Call([x], {"axis": draw(axes(x.ndim)), "descending": draw(st.booleans()), "stable": draw(st.booleans())})


@calls_of("ArrayPartition", "ArrayArgPartition")
def partition(draw, op):
    x = tensor(draw, op, draw(shapes(min_rank=1, min_size=1)))
    axis = draw(axes(x.ndim))
    kth = draw(arrays("int64", draw(shapes(max_rank=1)), -x.shape[axis], x.shape[axis] - 1))
    return Call([x, np.asarray(kth)], {"axis": axis})


@calls_of("ArraySearchSorted")
def search_sorted(draw, op):
    ordered = np.sort(tensor(draw, op, draw(shapes(1, 1))))
    return Call([ordered, draw(arrays(ordered.dtype, draw(shapes())))], {"side": draw(allowed(op, "side"))})


@calls_of("ArrayIsIn")
def is_in(draw, op):
    return Call([tensor(draw, op, draw(shapes()), attr) for attr in ("Tx", "Ty")], {"invert": draw(st.booleans())})


@calls_of("ArrayUnique")
def unique(draw, op):
    return Call([tensor(draw, op, draw(shapes()))], {name: draw(st.booleans()) for name in op.attrs if name != "T"})


@calls_of("ArrayRepeat")
def repeat(draw, op):
    x = tensor(draw, op, draw(shapes(min_rank=1)))
    axis = draw(axes(x.ndim))
    repeats = np.asarray(draw(arrays("int64", draw(st.sampled_from([(), (1,), (x.shape[axis],)])), 0, 3)))
    return Call([x, repeats, np.asarray(repeats.sum())], {"axis": axis})
