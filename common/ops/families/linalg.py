"""Matrix products, factorisations and solvers. Except in MatMul, axes before the last two are batch axes."""

import math

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, matrix_gradients, rules, scratch
from teletensor.common.ops.derivatives import conj
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Linear algebra")
SOLVERS = FAMILY.having(widen=True, scratch=scratch.factorization(1))

_MIN_BLAS_SIZE = 32  # Smaller integer matrices are not worth the range check and the casts.
_MULTIPLIABLE = dtypes.INEXACT + dtypes.UNSIGNED + dtypes.INDICES
_FACTORABLE = attrs.dtype((dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64, *dtypes.COMPLEX))


def _adjoint(xp: Namespace, x: Array) -> Array:
    return xp.conj(x).mT if x.dtype.kind == "c" else x.mT


def _multiply(xp: Namespace, x: Array, y: Array) -> Array:
    if x.dtype in dtypes.HALVES:
        return xp.half_matmul(x, y)
    if x.dtype.kind in "iu" and _pays_in_float64(xp, x, y):
        product = xp.matmul(xp.astype(x, dtypes.FLOAT64), xp.astype(y, dtypes.FLOAT64))
        return xp.astype(xp.astype(product, dtypes.INT64), x.dtype, copy=False)  # Only a cast between integers wraps.
    return xp.matmul(x, y)


def _pays_in_float64(xp: Namespace, x: Array, y: Array) -> bool:
    """BLAS has no integers, but is many times faster, and float64 is exact while no partial sum passes 2 ** 53."""
    if min(*x.shape[-2:], y.shape[-1]) < _MIN_BLAS_SIZE:
        return False
    x_bound, y_bound = (max(int(xp.max(operand)), -int(xp.min(operand))) for operand in (x, y))
    inner: int = x.shape[-1]
    return x_bound * y_bound * inner <= 2**53


def _product_shape(x: Operand, y: Operand, transpose_x: bool, transpose_y: bool) -> Shape:
    left, right = x.shape, y.shape
    rows, x_inner = (left[-1], left[-2]) if transpose_x else left[-2:]
    y_inner, columns = (right[-1], right[-2]) if transpose_y else right[-2:]
    if x_inner != y_inner:
        raise InvalidArgumentError(
            f"shapes {left} and {right} do not multiply: inner sizes are {x_inner} and {y_inner}"
        )
    return (*rules.broadcast_shapes(left[:-2], right[:-2]), rows, columns)


def _matmul_shape(a: Operand, b: Operand, *, transpose_a: bool, transpose_b: bool) -> Shape:
    left, right = a.shape, b.shape
    if len(left) == 2 == len(right) and left[not transpose_a] == right[transpose_b]:
        return left[transpose_a], right[not transpose_b]
    rules.require_rank("a", a, 2)
    rules.require_rank("b", b, 2)
    return _product_shape(a, b, transpose_a, transpose_b)


def _matmul_by_a(xp: Namespace, g: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Array:
    if transpose_a:
        return xp.op("MatMul", b, g, transpose_a=transpose_b, transpose_b=True)
    return xp.op("MatMul", g, b, transpose_b=not transpose_b)


def _matmul_by_b(xp: Namespace, g: Array, a: Array, transpose_a: bool, transpose_b: bool) -> Array:
    if transpose_b:
        return xp.op("MatMul", g, a, transpose_a=True, transpose_b=transpose_a)
    return xp.op("MatMul", a, g, transpose_a=not transpose_a)


@FAMILY.op(
    "MatMul",
    "a: T, b: T -> product: T",
    attrs={
        "transpose_a": attrs.flag(False),
        "transpose_b": attrs.flag(False),
        "T": attrs.dtype(_MULTIPLIABLE),
        "grad_a": attrs.flag(False),
        "grad_b": attrs.flag(False),
    },
    shape=_matmul_shape,
    grad={"a": _matmul_by_a, "b": _matmul_by_b},
    scratch=scratch.product,
    is_lean=True,
)
def matmul(xp: Namespace, a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    """The product of two matrices, either of which may be transposed first. `grad_a` and `grad_b` have no effect."""
    return _multiply(xp, a.mT if transpose_a else a, b.mT if transpose_b else b)


def _batch_matmul_shape(x: Operand, y: Operand, *, adj_x: bool, adj_y: bool) -> Shape:
    rules.require_min_rank("x", x, 2)
    rules.require_min_rank("y", y, 2)
    return _product_shape(x, y, adj_x, adj_y)


def _batch_matmul_by_x(xp: Namespace, g: Array, y: Array, adj_x: bool, adj_y: bool) -> Array:
    if adj_x:
        return xp.op("BatchMatMulV2", conj(y), g, adj_x=adj_y, adj_y=True)
    return xp.op("BatchMatMulV2", g, conj(y), adj_y=not adj_y)


def _batch_matmul_by_y(xp: Namespace, g: Array, x: Array, y_shape: Shape, adj_x: bool, adj_y: bool) -> Array:
    if len(y_shape) == 2 and not adj_x:  # One product over all rows, rather than one per batch and their sum.
        x, g = (each.reshape(math.prod(each.shape[:-1]), each.shape[-1]) for each in (x, g))
    if adj_y:
        return xp.op("BatchMatMulV2", g, conj(x), adj_x=True, adj_y=adj_x)
    return xp.op("BatchMatMulV2", conj(x), g, adj_x=not adj_x)


@FAMILY.op(
    "BatchMatMulV2",
    "x: T, y: T -> output: T",
    attrs={
        "T": attrs.dtype((*_MULTIPLIABLE, dtypes.INT16)),
        "adj_x": attrs.flag(False),
        "adj_y": attrs.flag(False),
        "grad_x": attrs.flag(False),
        "grad_y": attrs.flag(False),
    },
    shape=_batch_matmul_shape,
    grad={"x": _batch_matmul_by_x, "y": _batch_matmul_by_y},
    scratch=scratch.product,
    is_lean=True,
)
def batch_matmul(xp: Namespace, x: Array, y: Array, *, adj_x: bool, adj_y: bool) -> Array:
    """Matrix products over batch axes that broadcast.

    `adj_x` and `adj_y` take the conjugate transpose first; `grad_x` and `grad_y` have no effect.
    """
    if 0 in x.shape or 0 in y.shape:  # NumPy would loop over the batch, which can be huge when it is empty.
        return xp.zeros(_product_shape(x, y, adj_x, adj_y), dtype=x.dtype)
    return _multiply(xp, _adjoint(xp, x) if adj_x else x, _adjoint(xp, y) if adj_y else y)


def _band_shape(x: Operand, num_lower: HostArray, num_upper: HostArray) -> Shape:
    rules.require_min_rank("input", x, 2)
    for name, value, limit in ("num_lower", num_lower, x.shape[-2]), ("num_upper", num_upper, x.shape[-1]):
        count = rules.int_scalar(name, value)
        rules.require(count <= limit, f"{name} is {count}, but can be at most {limit} for shape {x.shape}")
    return x.shape


@FAMILY.op(
    "MatrixBandPart",
    "input: T, const num_lower: Tindex, const num_upper: Tindex -> band: T",
    attrs={"T": attrs.dtype(), "Tindex": attrs.index_dtype(dtypes.INT64)},
    shape=_band_shape,
    grad={"input": lambda xp, g, num_lower, num_upper: xp.op("MatrixBandPart", g, num_lower, num_upper)},
)
def band_part(xp: Namespace, x: Array, num_lower: HostArray, num_upper: HostArray) -> Array:
    """Keeps the diagonal and that many diagonals below and above it, or all for a negative count. The rest is zero."""
    below, above, (rows, columns) = int(num_lower), int(num_upper), x.shape[-2:]
    if 0 in x.shape or (below < 0 and above < 0):
        return x
    band = xp.tri(rows, columns, above if above >= 0 else columns, dtype=bool)
    if below >= 0:
        band ^= xp.tri(rows, columns, -below - 1, dtype=bool)
    return xp.where(band, x, xp.zeros((), dtype=x.dtype))


SOLVERS.add(
    "Cholesky",
    "input: T -> output: T",
    "The lower triangular `L` whose product with its adjoint is the input, of which only the lower triangle is read. "
    "A matrix that is not positive definite gives NaN.",
    attrs={"T": _FACTORABLE},
    shape=rules.square,
    kernel="cholesky_or_nan",
    grad={"input": matrix_gradients.cholesky},
)


@SOLVERS.op(
    "MatrixDeterminant",
    "input: T -> output: T",
    attrs={"T": _FACTORABLE},
    shape=lambda x: rules.square(x)[:-2],
    grad={"input": matrix_gradients.determinant},
)
def determinant(xp: Namespace, x: Array) -> Array:
    """The determinant of each square matrix."""
    return xp.linalg.det(x)


_INVERSION_ATTRS = {"adjoint": attrs.flag(False), "T": _FACTORABLE}


@SOLVERS.op(
    "MatrixInverse",
    "input: T -> output: T",
    attrs=_INVERSION_ATTRS,
    shape=rules.square,
    grad={"input": matrix_gradients.inverse},
)
def inverse(xp: Namespace, x: Array, *, adjoint: bool) -> Array:
    """The inverse of each matrix, or of its conjugate transpose if `adjoint`. A singular matrix is an error."""
    return xp.inverse(_adjoint(xp, x) if adjoint else x)


def solution_shape(matrix: Operand, rhs: Operand) -> Shape:
    size = rules.square(matrix)[-1]
    rules.require_min_rank("rhs", rhs, 2)
    rules.require(rhs.shape[-2] == size, f"rhs must have {size} rows, as matrix does, but has shape {rhs.shape}")
    return rules.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2]) + rhs.shape[-2:]


def _unbroadcast_solution_shape(matrix: Operand, rhs: Operand) -> Shape:
    rules.require(matrix.shape[:-2] == rhs.shape[:-2], f"shapes {matrix.shape} and {rhs.shape} differ in batch axes")
    return solution_shape(matrix, rhs)


_SYSTEM = "matrix: T, rhs: T -> output: T"


@SOLVERS.op(
    "MatrixSolve",
    _SYSTEM,
    attrs=_INVERSION_ATTRS,
    shape=_unbroadcast_solution_shape,
    grad={"matrix": matrix_gradients.solve_by_matrix, "rhs": matrix_gradients.solve_by_rhs},
)
def solve(xp: Namespace, matrix: Array, rhs: Array, *, adjoint: bool) -> Array:
    """Solves `matrix @ output = rhs`, with the conjugate transpose of `matrix` if `adjoint`.

    Batch axes do not broadcast, and a singular matrix is an error.
    """
    if 0 in rhs.shape:
        return rhs
    return xp.solve(_adjoint(xp, matrix) if adjoint else matrix, rhs)


@SOLVERS.op(
    "MatrixTriangularSolve",
    _SYSTEM,
    attrs={"lower": attrs.flag(True), "adjoint": attrs.flag(False), "T": attrs.dtype(dtypes.INEXACT)},
    shape=solution_shape,
    grad={"matrix": matrix_gradients.triangular_solve_by_matrix, "rhs": matrix_gradients.triangular_solve_by_rhs},
)
def triangular_solve(xp: Namespace, matrix: Array, rhs: Array, *, lower: bool, adjoint: bool) -> Array:
    """MatrixSolve that reads only the `lower` (or else upper) triangle, and whose batch axes broadcast.

    A zero on the diagonal gives infinities or NaN.
    """
    return xp.solve_triangular(_adjoint(xp, matrix) if adjoint else matrix, rhs, lower=lower != adjoint)
