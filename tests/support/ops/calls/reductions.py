"""Valid calls of reductions and scans."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes


@calls_of("Sum", "Prod", "Mean", "Max", "Min", "All", "Any")
def reductions(draw, op):
    x = draw(arrays(draw(allowed(op)) if "T" in op.attrs else bool, draw(shapes())))
    order = draw(st.permutations(range(x.ndim)))[draw(st.integers(0, x.ndim)) :]
    axes = np.array([axis - draw(st.sampled_from([0, x.ndim])) for axis in order], draw(allowed(op, "Tidx")))
    if axes.size == 1 and draw(st.booleans()):
        axes = axes.reshape(())
    return Call([x, axes], {"keep_dims": draw(st.booleans())})


def along_an_axis(draw, op, min_size):
    shape = list(draw(shapes(min_rank=1)))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] = max(shape[axis], min_size)
    return [draw(arrays(draw(allowed(op)), tuple(shape))), np.array(axis, draw(allowed(op, "Tidx")))]


@calls_of("ArgMax", "ArgMin")
def searches(draw, op):
    return Call(along_an_axis(draw, op, 1), {"output_type": draw(allowed(op, "output_type"))})


@calls_of("Cumsum", "Cumprod")
def scans(draw, op):
    return Call(along_an_axis(draw, op, 0), {"exclusive": draw(st.booleans()), "reverse": draw(st.booleans())})
