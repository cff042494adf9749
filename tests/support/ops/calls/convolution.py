"""Valid calls of convolutions."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays
from tests.support.ops.windows import draw_axis, draw_layout


def draw_convolution(draw, op, dtype, is_plain=False, is_channelwise=False):
    """Returns input, filter and output gradient in NHWC; how to transpose them; attrs; and each axis' geometry."""
    padding, layout, order = draw_layout(draw, op)
    taps, strides, dilations = ([draw(st.integers(1, most)) for _ in "HW"] for most in (4, 3, 2))
    if is_plain:  # TensorFlow's CPU kernels mostly need equal strides and no dilation.
        strides[1], dilations = strides[0], [1, 1]
    spans = [(count - 1) * dilation + 1 for count, dilation in zip(taps, dilations, strict=True)]
    sizes, pads, windows = zip(*(draw_axis(draw, padding, spans[i], strides[i], 4) for i in (0, 1)), strict=True)
    batch = draw(st.sampled_from([2, 3, 1, 0]))
    groups, depth, filters = (draw(st.integers(1, 3)) for _ in range(3))
    groups = 1 if is_plain else groups
    if is_channelwise:
        groups, depth, filters = groups + 1, 1, 1
    shapes = (batch, *sizes, groups * depth), (*taps, depth, groups * filters), (batch, *windows, groups * filters)
    attrs = {
        "strides": np.take([1, *strides, 1], order).tolist(),
        "dilations": np.take([1, *dilations, 1], order).tolist(),
        "padding": padding,
        "data_format": layout,
    }
    if padding == "EXPLICIT":
        attrs["explicit_paddings"] = np.array([(0, 0), *pads, (0, 0)])[order].ravel().tolist()
    axes = list(zip(sizes, taps, strides, pads, dilations, strict=True))
    return [draw(arrays(dtype, shape)) for shape in shapes], order, attrs, axes


def inputs_of(x, weights, dy):
    return {
        "Conv2D": [x, weights],
        "Conv2DBackpropInput": [np.int32(x.shape), weights, dy],
        "Conv2DBackpropFilter": [x, np.int32(weights.shape), dy],
    }


@calls_of("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter")
def convolutions(draw, op):
    (x, weights, dy), order, attrs, _ = draw_convolution(draw, op, draw(allowed(op)), is_plain=draw(st.booleans()))
    return Call(inputs_of(x.transpose(order), weights, dy.transpose(order))[op.name], attrs)


VALID = {"strides": [1, 1, 1, 1], "padding": "VALID"}
