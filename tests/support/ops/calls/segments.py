"""Valid calls of segment ops."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import ints, tensor
from tests.support.ops.harness import Call, allowed, arrays, shapes


@calls_of("SegmentSum")
def sorted_segments(draw, op):
    data = tensor(draw, op, draw(shapes(min_rank=1)))
    return Call([data, np.sort(draw(arrays(draw(allowed(op, "Tindices")), data.shape[:1], 0, 4)))])


@calls_of("UnsortedSegmentSum", "UnsortedSegmentMax")
def unsorted_segments(draw, op):
    data, count = tensor(draw, op, draw(shapes())), draw(st.integers(0, 4))
    ids = draw(arrays(draw(allowed(op, "Tindices")), data.shape[: draw(st.integers(0, data.ndim))], -1, count - 1))
    return Call([data, ids, ints(draw, op, "Tnumsegments", count)])


@calls_of("DynamicStitch")
def stitches(draw, op):
    dtype, row = draw(allowed(op)), draw(shapes(max_rank=2))
    indices = [draw(arrays("int32", shape, 0, 5)) for shape in draw(st.lists(shapes(0, 2), min_size=1, max_size=3))]
    return Call([indices, [draw(arrays(dtype, ids.shape + row)) for ids in indices]])
