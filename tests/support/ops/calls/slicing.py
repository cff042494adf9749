"""Valid calls of slicing ops."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import either_sign, ints, tensor
from tests.support.ops.harness import Call, allowed, shapes


def encode(subscript, dtype="int32"):
    """Converts a Python index to StridedSlice's begin, end, strides and masks."""
    masks = dict.fromkeys(["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"], 0)
    entries = []
    for position, item in enumerate(subscript if isinstance(subscript, tuple) else (subscript,)):
        if isinstance(item, slice):
            entries.append((item.start or 0, item.stop or 0, item.step or 1))
            masks["begin_mask"] |= (item.start is None) << position
            masks["end_mask"] |= (item.stop is None) << position
        else:
            entries.append((item if isinstance(item, int) else 0, 0, 1))
            masks[{...: "ellipsis_mask", None: "new_axis_mask"}.get(item, "shrink_axis_mask")] |= 1 << position
    return list(np.array(entries, dtype).reshape(-1, 3).T), masks


@calls_of("Slice")
def slices(draw, op):
    shape, dtype = draw(shapes()), draw(allowed(op, "Index"))
    begin = [draw(st.integers(0, size)) for size in shape]
    sizes = [draw(st.integers(-1, size - start)) for size, start in zip(shape, begin, strict=True)]
    return Call([tensor(draw, op, shape), np.array(begin, dtype), np.array(sizes, dtype)])


@calls_of("StridedSlice", "StridedSliceGrad")
def strided_slices(draw, op):
    shape, dtype = draw(shapes()), draw(allowed(op, "Index"))
    x, subscript = tensor(draw, op, shape), draw(basic_indices(shape, allow_newaxis=True))
    bounds, masks = encode(subscript, dtype)
    if op.name == "StridedSlice":
        return Call([x, *bounds], masks)
    return Call([np.array(shape, dtype), *bounds, np.asarray(x[subscript])], masks)


@calls_of("ReverseV2")
def reversals(draw, op):
    shape = draw(shapes())
    chosen = [axis for axis in range(len(shape)) if draw(st.booleans())]
    return Call([tensor(draw, op, shape), ints(draw, op, "Tidx", either_sign(draw, chosen, len(shape)))])
