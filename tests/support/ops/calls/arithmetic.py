"""Valid calls of arithmetic ops."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes
from tests.support.ops.operands import elementwise_call

DIVISIONS = ("Div", "RealDiv", "FloorDiv", "FloorMod", "Mod")

calls_of("Abs", "Neg", "Sign", "Square", "Ceil", "Floor", "Round", "Rint")(elementwise_call)
calls_of("Add", "AddV2", "Sub", "Mul", "Maximum", "Minimum", "SquaredDifference")(elementwise_call)
calls_of("DivNoNan", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py")(elementwise_call)


@calls_of(*DIVISIONS, "Reciprocal")
def divisions(draw, op):
    call = elementwise_call(draw, op)
    divisor = call.inputs[-1]
    divisor[divisor == 0] = 3
    return call


@calls_of("Pow")
def powers(draw, op):
    x, y = elementwise_call(draw, op).inputs
    return Call([x, np.asarray(abs(y)) if y.dtype.kind == "i" else y])


@calls_of("AddN")
def sums(draw, op):
    return Call([draw(st.lists(arrays(draw(allowed(op)), draw(shapes())), min_size=1, max_size=4))])


@calls_of("ClipByValue")
def clips(draw, op):
    dtype, shape = draw(allowed(op)), draw(shapes())
    bound = arrays(dtype, ()) | arrays(dtype, shape)
    return Call([draw(arrays(dtype, shape)), draw(bound), draw(bound)])
