"""NumPy's `linalg`, where TensorFlow's ops differ from it or are missing. Axes before the last two are batch axes."""

import math
from collections.abc import Callable
from typing import Any

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.ops import attrs, matrix_gradients, rules, scratch
from teletensor.common.ops.families.linalg import solution_shape
from teletensor.common.ops.registry import Array, Family, K, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("NumPy's linear algebra", origin=Origin.TELETENSOR, scratch=scratch.factorization(1))

_T = {"T": attrs.dtype((dtypes.FLOAT32, dtypes.FLOAT64, *dtypes.COMPLEX))}
_T_AND_OUT = {**_T, "Tout": attrs.dtype(dtypes.INEXACT)}


def _factorization(name: str, signature: str, **fields: Any) -> Callable[[K], K]:
    return FAMILY.op(name, signature, **{"attrs": _T_AND_OUT if "Tout" in signature else _T} | fields)


def _matrix(x: Operand) -> tuple[Shape, int, int]:
    rules.require_min_rank("the matrix", x, 2)
    return x.shape[:-2], x.shape[-2], x.shape[-1]


def _require_out(given: DType, wanted: DType) -> None:
    rules.require(given == wanted, f"Tout must be {wanted}, but is {given}")


@_factorization("ArrayCholesky", "x: T -> output: T", shape=rules.square, grad={"x": matrix_gradients.cholesky})
def cholesky(xp: Namespace, x: Array) -> Array:
    """`Cholesky`, except that a matrix which is not positive definite is an error."""
    return xp.factorize("cholesky", x) if x.size else x


@_factorization(
    "ArraySolve",
    "matrix: T, rhs: T -> output: T",
    shape=solution_shape,
    grad={"matrix": matrix_gradients.broadcast_solve_by_matrix, "rhs": matrix_gradients.broadcast_solve_by_rhs},
)
def solve(xp: Namespace, matrix: Array, rhs: Array) -> Array:
    """`MatrixSolve` with batch axes that broadcast."""
    return xp.solve(matrix, rhs) if rhs.size else xp.zeros(solution_shape(matrix, rhs), dtype=rhs.dtype)


def _slogdet_shapes(x: Operand, *, Tout: DType) -> list[Shape]:
    _require_out(Tout, dtypes.real_of(x.dtype))
    return [rules.square(x)[:-2]] * 2


@_factorization(
    "ArraySlogdet", "x: T -> sign: T, logabsdet: Tout", shape=_slogdet_shapes, grad={"x": matrix_gradients.slogdet}
)
def slogdet(xp: Namespace, x: Array) -> Any:
    """The sign of each determinant, and the logarithm of its magnitude. `Tout` is real."""
    return xp.linalg.slogdet(x)


def _pinv_shape(x: Operand, rtol: Operand) -> Shape:
    batch, rows, columns = _matrix(x)
    rules.require(rules.broadcast_shapes(batch, rtol.shape) == batch, f"rtol of shape {rtol.shape} exceeds {batch}")
    return (*batch, columns, rows)


@_factorization(
    "ArrayPinv",
    "x: T, rtol: float64 -> output: T",
    shape=_pinv_shape,
    grad={"x": matrix_gradients.pinv},
    scratch=scratch.factorization(4),
)
def pinv(xp: Namespace, x: Array, rtol: Array) -> Array:
    """The pseudo-inverse. Singular values of at most `rtol` times the largest count as zero."""
    return xp.factorize("pinv", x, rtol=rtol) if x.size else x.mT


def _qr_shapes(x: Operand, *, full_matrices: bool) -> list[Shape]:
    batch, rows, columns = _matrix(x)
    inner = rows if full_matrices else min(rows, columns)
    return [(*batch, rows, inner), (*batch, inner, columns)]


@_factorization(
    "ArrayQr",
    "x: T -> q: T, r: T",
    attrs={**_T, "full_matrices": attrs.flag(False)},
    shape=_qr_shapes,
    grad={"x": matrix_gradients.qr},
)
def qr(xp: Namespace, x: Array, *, full_matrices: bool) -> Any:
    """`x = q @ r`, with orthonormal columns in `q` and an upper triangular `r`. `full_matrices` makes `q` square."""
    if not x.size:
        return _identities(xp, _qr_shapes(x, full_matrices=full_matrices), x.dtype)
    return xp.factorize("qr", x, mode="complete" if full_matrices else "reduced")


Family("Linear algebra").add(
    "Qr",
    "input: T -> q: T, r: T",
    "`ArrayQr` under TensorFlow's name.",
    attrs={
        "full_matrices": attrs.flag(False),
        "T": attrs.dtype((dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64, *dtypes.COMPLEX)),
    },
    shape=_qr_shapes,
    kernel=qr,
    grad={"input": matrix_gradients.qr},
    widen=True,
    scratch=scratch.factorization(1),
)


def _svd_shapes(x: Operand, *, full_matrices: bool, Tout: DType) -> list[Shape]:
    _require_out(Tout, dtypes.real_of(x.dtype))
    batch, rows, columns = _matrix(x)
    rank = min(rows, columns)
    left, right = (rows, columns) if full_matrices else (rank, rank)
    return [(*batch, rows, left), (*batch, rank), (*batch, right, columns)]


@_factorization(
    "ArraySvd",
    "x: T -> u: T, s: Tout, vh: T",
    attrs={**_T_AND_OUT, "full_matrices": attrs.flag(False)},
    shape=_svd_shapes,
    grad={"x": matrix_gradients.svd},
    scratch=scratch.factorization(2),
)
def svd(xp: Namespace, x: Array, *, full_matrices: bool, Tout: DType) -> Any:
    """`x = u * s @ vh`, with the real `s` in descending order. `full_matrices` makes `u` and `vh` square."""
    if not x.size:
        u_shape, s_shape, vh_shape = _svd_shapes(x, full_matrices=full_matrices, Tout=Tout)
        u, vh = _identities(xp, [u_shape, vh_shape], x.dtype)
        return u, xp.zeros(s_shape, dtype=Tout), vh
    return xp.factorize("svd", x, full_matrices=full_matrices)


def _identities(xp: Namespace, shapes: list[Shape], dtype: DType) -> list[Array]:
    """The factors of empty matrices. NumPy would loop over the batch, which can be huge when it is empty."""
    return [
        xp.broadcast_to(xp.eye(*shape[-2:], dtype=dtype), shape) if math.prod(shape) else xp.zeros(shape, dtype=dtype)
        for shape in shapes
    ]


def _eigh_shapes(x: Operand, *, Tout: DType) -> list[Shape]:
    _require_out(Tout, dtypes.real_of(x.dtype))
    return [rules.square(x)[:-1], x.shape]


@_factorization(
    "ArrayEigh",
    "x: T -> values: Tout, vectors: T",
    shape=_eigh_shapes,
    grad={"x": matrix_gradients.eigh},
    scratch=scratch.factorization(2),
)
def eigh(xp: Namespace, x: Array, *, Tout: DType) -> Any:
    """A Hermitian matrix's real eigenvalues in ascending order, and its eigenvectors as columns. Only the lower
    triangle is read."""
    return xp.factorize("eigh", x) if x.size else (xp.zeros(x.shape[:-1], dtype=Tout), x)


def _eig_shapes(x: Operand, *, Tout: DType) -> list[Shape]:
    _require_out(Tout, dtypes.complex_of(x.dtype))
    return [rules.square(x)[:-1], x.shape]


@_factorization(
    "ArrayEig",
    "x: T -> values: Tout, vectors: Tout",
    shape=_eig_shapes,
    grad={"x": matrix_gradients.eig},
    scratch=scratch.factorization(2),
)
def eig(xp: Namespace, x: Array, *, Tout: DType) -> list[Array]:
    """A square matrix's eigenvalues, and its eigenvectors as columns. `Tout` is complex."""
    parts = xp.factorize("eig", x) if x.size else (xp.zeros(x.shape[:-1]), x)
    return [xp.astype(part, Tout, copy=False) for part in parts]


_SPECTRA = {
    "eigvals": matrix_gradients.eigvals,
    "eigvalsh": matrix_gradients.eigvalsh,
    "svdvals": matrix_gradients.svdvals,
}


def _spectrum_shape(x: Operand, *, function: str, Tout: DType) -> Shape:
    _require_out(Tout, (dtypes.complex_of if function == "eigvals" else dtypes.real_of)(x.dtype))
    batch, rows, columns = _matrix(x)
    return (*batch, min(rows, columns)) if function == "svdvals" else rules.square(x)[:-1]


@_factorization(
    "ArraySpectrum",
    "x: T -> values: Tout",
    attrs={"function": attrs.string(allowed=tuple(_SPECTRA)), **_T_AND_OUT},
    shape=_spectrum_shape,
    grad=lambda bound: {"x": _SPECTRA[bound["function"]]},
)
def spectrum(xp: Namespace, x: Array, *, function: str, Tout: DType) -> Array:
    """The values of `ArrayEig`, `ArrayEigh` or `ArraySvd`, without the cost of the vectors."""
    if not x.size:
        return xp.zeros(_spectrum_shape(x, function=function, Tout=Tout), dtype=Tout)
    return xp.astype(xp.factorize(function, x), Tout, copy=False)
