"""Sliding windows by their definition, to check convolution and pooling against."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.harness import allowed


def draw_axis(draw, padding, span, stride, most_padding):
    """Gives a size that the window fits, the padding before and after it, and the number of windows."""
    if padding == "SAME":
        size = draw(st.integers(0, 7))
        windows = -(-size // stride)
        total = max((windows - 1) * stride + span - size, 0)
        return size, (total // 2, total - total // 2), windows
    pads = st.integers(0, most_padding if padding == "EXPLICIT" else 0)
    pad = draw(pads), draw(pads)
    size = max(span - sum(pad), 1) + draw(st.integers(0, 5))
    return size, pad, (size + sum(pad) - span) // stride + 1


def draw_layout(draw, op):
    """Gives the padding, the data format, and the order in which that format takes the axes of NHWC."""
    layout = draw(st.sampled_from(["NHWC", "NHWC", "NCHW"]))
    return draw(allowed(op, "padding")), layout, ["NHWC".index(letter) for letter in layout]


def reads(window, size, taps, stride, pad, dilation=1):
    """The taps of one window that lie on the input, and the elements that they read."""
    positions = window * stride - pad[0] + np.arange(taps) * dilation
    inside = (positions >= 0) & (positions < size)
    return np.flatnonzero(inside), positions[inside]
