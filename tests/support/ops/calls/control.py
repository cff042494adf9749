"""Valid calls of constants, identities and control ops."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes


def any_array(draw, op, attr="T"):
    return draw(arrays(draw(allowed(op, attr)), draw(shapes())))


@calls_of("Identity", "StopGradient")
def one_input(draw, op):
    return Call([any_array(draw, op)])


@calls_of("IdentityN")
def several_inputs(draw, op):
    return Call([[any_array(draw, op) for _ in range(draw(st.integers(1, 3)))]])


@calls_of("Const")
def const(draw, op):
    value = any_array(draw, op, "dtype")
    return Call([], {"value": value, "dtype": value.dtype})


@calls_of("PlaceholderWithDefault")
def with_default(draw, op):
    value = any_array(draw, op, "dtype")
    return Call([value], {"shape": draw(st.sampled_from([None, value.shape, [None] * value.ndim]))})


@calls_of("NoOp")
def no_op(draw, op):
    return draw(st.just(Call([])))


@calls_of("Assert")
def true_assertion(draw, op):
    return Call([np.array(True), [any_array(draw, op)]], {"summarize": draw(st.integers(-1, 5))})
