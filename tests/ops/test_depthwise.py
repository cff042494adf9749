import numpy as np
from hypothesis import strategies as st

from tests.ops.test_convolution import VALID, draw_convolution, inputs_of
from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.examples import f32
from tests.support.ops.harness import Call, allowed, arrays, calls_of

NAME = "DepthwiseConv2dNative"


@calls_of(NAME, f"{NAME}BackpropInput", f"{NAME}BackpropFilter")
def convolutions(draw, op):
    (x, weights, dy), order, attrs, _ = draw_convolution(draw, op, draw(allowed(op)), is_plain=draw(st.booleans()))
    channels, multiplier = x.shape[-1], weights.shape[2]
    weights = draw(arrays(x.dtype, (*weights.shape[:2], channels, multiplier)))
    dy = draw(arrays(x.dtype, (*dy.shape[:3], channels * multiplier)))
    return Call(inputs_of(x.transpose(order), weights, dy.transpose(order))[op.name.replace(NAME, "Conv2D")], attrs)


def test_each_channel_has_filters_of_its_own():
    pixel, weights = f32([[[1, 10]]]), f32([[[1, 2], [3, 4]]])
    assert values_of(NAME, pixel, weights, **VALID) == [[[[[1, 2, 30, 40]]]]]
    assert_refused("has 4 channels, but the filter 2", NAME, np.tile(pixel, 2), weights, **VALID)
