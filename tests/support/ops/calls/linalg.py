"""Valid calls of linear algebra ops."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes
from tests.support.ops.operands import broadcastable_shapes

SIZES = st.integers(0, 4)


def flags(draw, op):
    return {name: draw(st.booleans()) for name, attr in op.attrs.items() if attr.kind == "bool"}


def adjoint_of(x):
    return x.conj().mT


def positive_definite(draw, dtype, batch, size):
    root = draw(arrays(complex if dtype.kind == "c" else float, (*batch, size, size), -1, 1))
    return (root @ adjoint_of(root) + 2 * np.eye(size)).astype(dtype)


@calls_of("MatMul", "BatchMatMulV2")
def products(draw, op):
    dtype, attrs = draw(allowed(op)), flags(draw, op)
    batches = draw(broadcastable_shapes(2, max_rank=0 if op.name == "MatMul" else 2))
    rows, inner, columns = draw(shapes(3, 3))
    x, y = draw(arrays(dtype, (*batches[0], rows, inner))), draw(arrays(dtype, (*batches[1], inner, columns)))
    transpose_x, transpose_y, *_ = attrs.values()
    return Call([x.mT if transpose_x else x, y.mT if transpose_y else y], attrs)


@calls_of("MatrixBandPart")
def bands(draw, op):
    x, index_dtype = draw(arrays(draw(allowed(op)), draw(shapes(min_rank=2)))), draw(allowed(op, "Tindex"))
    return Call([x, *(np.array(draw(st.integers(-2, size)), index_dtype) for size in x.shape[-2:])])


@calls_of("Cholesky", "MatrixDeterminant", "MatrixInverse")
def factorisations(draw, op):
    return Call([positive_definite(draw, draw(allowed(op)), draw(shapes(max_rank=2)), draw(SIZES))], flags(draw, op))


@calls_of("MatrixSolve", "MatrixTriangularSolve")
def systems(draw, op):
    dtype, size = draw(allowed(op)), draw(SIZES)
    batch, rhs_batch = draw(broadcastable_shapes(2, max_rank=2))
    rhs = draw(arrays(dtype, (*(batch if op.name == "MatrixSolve" else rhs_batch), size, draw(SIZES))))
    return Call([positive_definite(draw, dtype, batch, size), rhs], flags(draw, op))
