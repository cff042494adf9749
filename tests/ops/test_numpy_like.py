import numpy as np
import pytest
from hypothesis import strategies as st

from teletensor.errors import InvalidArgumentError
from tests.support.ops.harness import Call, allowed, arrays, calls_of, evaluate, shapes


@calls_of("ArrayUnary", "ArrayBinary")
def elementwise(draw, op):
    function, shape = draw(allowed(op, "function")), draw(shapes())
    inputs = [
        draw(arrays(draw(st.sampled_from(["uint8", "int32"])), shape[cut:], low=0)) for cut in range(len(op.inputs))
    ]
    return Call(inputs, {"function": function, "Tout": draw(allowed(op, "Tout"))})


@calls_of("ArrayMatMul")
def matmul(draw, op):
    dtype, inner, batch = draw(allowed(op)), draw(st.integers(0, 3)), draw(shapes(max_rank=2))
    left, right = draw(st.sampled_from([(inner,), (*batch, 2, inner)])), draw(st.sampled_from([(inner,), (inner, 4)]))
    return Call([draw(arrays(dtype, left)), draw(arrays(dtype, right))])


@calls_of("RequireNonEmpty")
def non_empty(draw, op):
    x = draw(arrays(draw(allowed(op)), draw(shapes(min_size=1))))
    return Call([x, np.arange(draw(st.integers(0, x.ndim)))])


def test_an_integer_zero_divisor_gives_zero_as_in_numpy():
    assert evaluate("ArrayBinary", [7, -7, 7], [2, 2, 0], function="floor_divide", Tout="int64")[0].tolist() == [
        3,
        -4,
        0,
    ]


def test_only_the_listed_functions_can_be_named():
    with pytest.raises(InvalidArgumentError, match="cannot be 'load'"):
        evaluate("ArrayUnary", np.ones(1), function="load", Tout="float64")
