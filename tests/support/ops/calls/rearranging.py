"""Valid calls of the ops that rearrange elements."""

import math

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import axes, ints, tensor
from tests.support.ops.harness import Call, arrays, shapes


@calls_of("Roll")
def rolls(draw, op):
    x = tensor(draw, op, draw(shapes(min_rank=1)))
    chosen = draw(st.lists(axes(x.ndim), max_size=3))
    shifts = [draw(st.integers(-9, 9)) for _ in chosen]
    return Call([x, ints(draw, op, "Tshift", shifts), ints(draw, op, "Taxis", chosen)])


@calls_of("SpaceToBatchND", "BatchToSpaceND")
def blockings(draw, op):
    blocks, batch, rest = draw(shapes(1, 2, 1, 3)), draw(st.sampled_from([1, 2, 0])), draw(shapes(0, 1, 1, 2))
    counts = [draw(st.integers(1, 3)) for _ in blocks]
    margins = [(draw(st.integers(0, block - 1)), draw(st.integers(0, 1))) for block in blocks]
    if op.name == "SpaceToBatchND":
        shape = batch, *(np.multiply(counts, blocks) - np.sum(margins, axis=1)), *rest
    else:
        shape = batch * math.prod(blocks), *counts, *rest
    given = ints(draw, op, "Tblock_shape", blocks), ints(draw, op, op.inputs[2].type_attr, margins)
    return Call([tensor(draw, op, shape), *given])


@calls_of("MatrixDiagV3", "MatrixDiagPartV3", "MatrixSetDiagV3")
def diagonals(draw, op):
    x = tensor(draw, op, draw(shapes(0, 2)) + draw(shapes(2, 2, 1)))
    offset = draw(st.integers(1 - x.shape[-2], x.shape[-1] - 1))
    k = np.full(draw(st.sampled_from([(), (1,), (2,)])), offset, np.int32)
    diagonal, padding = (draw(arrays(x.dtype, shape)) for shape in (np.diagonal(x, offset, -2, -1).shape, ()))
    if op.name == "MatrixDiagV3":
        return Call([diagonal, k, *(np.int32(draw(st.sampled_from([size, -1]))) for size in x.shape[-2:]), padding])
    return Call([x, k, padding] if op.name == "MatrixDiagPartV3" else [x, diagonal, k])
