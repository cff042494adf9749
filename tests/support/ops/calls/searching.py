"""Valid calls of the ops that search and rank."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import ints, tensor
from tests.support.ops.harness import Call, allowed, arrays, shapes


@calls_of("Where")
def conditions(draw, op):
    return Call([tensor(draw, op, draw(shapes()))])


@calls_of("ListDiff", "Unique")
def vectors(draw, op):
    dtype = draw(allowed(op))
    inputs = [draw(arrays("int8", draw(shapes(1, 1, max_size=12)))).astype(dtype) for _ in op.inputs]
    return Call(inputs, {"out_idx": draw(allowed(op, "out_idx"))})


@calls_of("TopKV2")
def rankings(draw, op):
    x = tensor(draw, op, (*draw(shapes(max_rank=2)), draw(st.integers(0, 9))))
    k = ints(draw, op, "Tk", draw(st.integers(0, x.shape[-1])))
    return Call([x, k], {"sorted": draw(st.booleans()), "index_type": draw(allowed(op, "index_type"))})


@calls_of("InTopKV2")
def in_top_k(draw, op):
    (rows, classes), dtype = draw(shapes(2, 2)), draw(allowed(op))
    predictions = draw(arrays("int8", (rows, classes))).astype(np.float32)
    return Call([predictions, draw(arrays(dtype, (rows,), -1, classes)), draw(arrays(dtype, (), 0, 3))])
