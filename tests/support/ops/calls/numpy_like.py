"""Valid calls of the ops that follow NumPy's rules."""

import numpy as np
from hypothesis import strategies as st

from teletensor.common.dtypes import FLOAT32, HALVES
from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes


@calls_of("ArrayUnary", "ArrayBinary")
def elementwise(draw, op):
    function, shape = draw(allowed(op, "function")), draw(shapes())
    inputs = [
        draw(arrays(draw(st.sampled_from(["uint8", "int32"])), shape[cut:], low=0)) for cut in range(len(op.inputs))
    ]
    return Call(inputs, {"function": function, "Tout": draw(allowed(op, "Tout"))})


@calls_of("ArrayMatMul", "ArrayMixedMatMul")
def matmul(draw, op):
    first, second = (
        [draw(allowed(op))] * 2 if "T" in op.attrs else draw(st.permutations([FLOAT32, draw(st.sampled_from(HALVES))]))
    )
    inner, batch = draw(st.integers(0, 3)), draw(shapes(max_rank=2))
    left, right = draw(st.sampled_from([(inner,), (*batch, 2, inner)])), draw(st.sampled_from([(inner,), (inner, 4)]))
    return Call([draw(arrays(first, left)), draw(arrays(second, right))])


@calls_of("RequireNonEmpty")
def non_empty(draw, op):
    x = draw(arrays(draw(allowed(op)), draw(shapes(min_size=1))))
    return Call([x, np.arange(draw(st.integers(0, x.ndim)))])


@calls_of("ArrayRequire")
def require(draw, op):
    x = draw(arrays(draw(allowed(op)), draw(shapes())))
    return Call([x, np.ones(draw(shapes()), bool)], {"message": "unmet"})
