"""Valid calls of depthwise convolutions."""

from hypothesis import strategies as st

from tests.support.ops.calls.convolution import draw_convolution, inputs_of
from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays

NAME = "DepthwiseConv2dNative"


@calls_of(NAME, f"{NAME}BackpropInput", f"{NAME}BackpropFilter")
def convolutions(draw, op):
    (x, weights, dy), order, attrs, _ = draw_convolution(draw, op, draw(allowed(op)), is_plain=draw(st.booleans()))
    channels, multiplier = x.shape[-1], weights.shape[2]
    weights = draw(arrays(x.dtype, (*weights.shape[:2], channels, multiplier)))
    dy = draw(arrays(x.dtype, (*dy.shape[:3], channels * multiplier)))
    return Call(inputs_of(x.transpose(order), weights, dy.transpose(order))[op.name.replace(NAME, "Conv2D")], attrs)
