"""Valid calls of pooling ops."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays
from tests.support.ops.windows import draw_axis, draw_layout


def draw_pooling(draw, op, dtype):
    """Gives an input, an output gradient, attrs, and each axis' geometry."""
    padding, layout, _ = draw_layout(draw, op)
    axes, pooled = [], []
    for letter in layout:
        is_spatial = letter in "HW"
        if is_spatial:
            taps, stride = draw(st.integers(1, 4)), draw(st.integers(1, 3))
        else:
            taps = stride = draw(st.sampled_from([1, 1, 1, 1, 2]))
        size, pad, windows = draw_axis(draw, padding, taps, stride, taps - 1 if is_spatial else 0)
        axes.append((size, taps, stride, pad))
        pooled.append(windows)
    shape, ksize, strides, pads = zip(*axes, strict=True)
    attrs = {"ksize": ksize, "strides": strides, "padding": padding, "data_format": layout}
    if padding == "EXPLICIT":
        attrs["explicit_paddings"] = sum(pads, ())
    return draw(arrays(dtype, shape)), draw(arrays(dtype, pooled)), attrs, axes


@calls_of("AvgPool", "AvgPoolGrad", "MaxPool", "MaxPoolGrad")
def poolings(draw, op):
    x, grad, attrs, _ = draw_pooling(draw, op, draw(allowed(op)))
    return Call({"AvgPoolGrad": [np.int32(x.shape), grad], "MaxPoolGrad": [x, grad, grad]}.get(op.name, [x]), attrs)
