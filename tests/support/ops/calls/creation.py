"""Valid calls of the ops that create tensors."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import ints, tensor
from tests.support.ops.harness import Call, allowed, arrays, shapes


@calls_of("ZerosLike", "OnesLike")
def likenesses(draw, op):
    return Call([tensor(draw, op, draw(shapes()))])


@calls_of("Fill")
def fills(draw, op):
    return Call([ints(draw, op, "index_type", draw(shapes())), tensor(draw, op, ())])


@calls_of("Range")
def ranges(draw, op):
    dtype = draw(allowed(op, "Tidx"))
    low, high = sorted(draw(arrays(dtype, (2,), -20, 20)))
    step = draw(arrays(dtype, (), 1, 3))
    downwards = dtype.kind != "u" and draw(st.booleans())
    return Call([np.asarray(value, dtype) for value in ((high, low, -step) if downwards else (low, high, step))])


@calls_of("OneHot")
def one_hots(draw, op):
    indices = tensor(draw, op, draw(shapes(max_rank=3)), "TI")
    on, off = tensor(draw, op, (2,))
    return Call([indices, np.int32(draw(st.integers(0, 5))), on, off], {"axis": draw(st.integers(-1, indices.ndim))})
