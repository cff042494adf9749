"""The gradients of solvers and factorisations, in the notation of `gradients.py`.

The literature states these formulas for `conj(g)`. In our convention, conjugating the forward values gives the same
result, so each formula does that first. Eigenvectors and singular vectors are determined only up to a phase, or up to a
rotation where values repeat. Their gradients are valid for a loss that does not depend on that choice.
"""

from teletensor.common.ops.derivatives import conj
from teletensor.common.ops.registry import Array, Namespace
from teletensor.common.specs import Shape


def _adjoint(x: Array) -> Array:
    return conj(x).mT


def _eye(xp: Namespace, x: Array) -> Array:
    return xp.eye(x.shape[-1], dtype=x.dtype)


def _lower_half(xp: Namespace, x: Array) -> Array:
    """The lower triangle, with half of the diagonal."""
    return xp.tril(x) - x * _eye(xp, x) / 2


def _onto_lower_triangle(xp: Namespace, g: Array) -> Array:
    """Converts the gradient of a Hermitian matrix to that of the lower triangle from which the matrix was read."""
    return _lower_half(xp, g + _adjoint(g))


def _divide_or_zero(xp: Namespace, x: Array, y: Array) -> Array:
    return x * (y != 0) / xp.where(y == 0, 1, y)


def _gaps(values: Array) -> Array:
    return values[..., None, :] - values[..., :, None]


def _solve_right(xp: Namespace, x: Array, triangle: Array, *, lower: bool) -> Array:
    """`x @ inv(triangle)`."""
    return xp.op("MatrixTriangularSolve", triangle.mT, x.mT, lower=not lower).mT


def _reduced(xp: Namespace, g: Array, basis: Array, rank: int) -> tuple[Array, Array]:
    """Drops the columns of a full basis past `rank`. They change only to stay orthogonal to the first `rank`."""
    if basis.shape[-1] == rank:
        return g, basis
    kept, rest = basis[..., :rank], basis[..., rank:]
    return g[..., :rank] - rest @ (_adjoint(g[..., rank:]) @ kept), kept


def _adjoint_if(x: Array, adjoint: bool) -> Array:
    return _adjoint(x) if adjoint else x


def solve_by_rhs(xp: Namespace, g: Array, matrix: Array, adjoint: bool) -> Array:
    return xp.op("MatrixSolve", matrix.mT, g, adjoint=adjoint)


def solve_by_matrix(xp: Namespace, g: Array, matrix: Array, output: Array, adjoint: bool) -> Array:
    return _adjoint_if(-solve_by_rhs(xp, g, matrix, adjoint) @ output.mT, adjoint)


def triangular_solve_by_rhs(xp: Namespace, g: Array, matrix: Array, lower: bool, adjoint: bool) -> Array:
    return xp.op("MatrixTriangularSolve", matrix.mT, g, lower=not lower, adjoint=adjoint)


def triangular_solve_by_matrix(
    xp: Namespace, g: Array, matrix: Array, output: Array, lower: bool, adjoint: bool
) -> Array:
    full = _adjoint_if(-triangular_solve_by_rhs(xp, g, matrix, lower, adjoint) @ output.mT, adjoint)
    return xp.tril(full) if lower else xp.triu(full)


def inverse(xp: Namespace, g: Array, output: Array, adjoint: bool) -> Array:
    return _adjoint_if(-output.mT @ g @ output.mT, adjoint)


def determinant(xp: Namespace, g: Array, input: Array, output: Array) -> Array:
    """Uses the inverse, so it fails for a singular matrix."""
    return (g * output)[..., None, None] * xp.linalg.inv(input).mT


def broadcast_solve_by_rhs(xp: Namespace, g: Array, matrix: Array) -> Array:
    return xp.op("ArraySolve", matrix.mT, g)


def broadcast_solve_by_matrix(xp: Namespace, g: Array, matrix: Array, output: Array) -> Array:
    return -broadcast_solve_by_rhs(xp, g, matrix) @ output.mT


def slogdet(xp: Namespace, g: list[Array], x: Array, sign: Array) -> Array:
    scale = g[1] + 1j * xp.imag(g[0] * sign) if x.dtype.kind == "c" else g[1]
    return scale[..., None, None] * xp.linalg.inv(x).mT


def pinv(xp: Namespace, g: Array, x: Array, output: Array) -> Array:
    a, p = conj(x), conj(output)
    p_h, g_h = _adjoint(p), _adjoint(g)
    left, right = g_h @ (p @ p_h), p_h @ (p @ g_h)
    return left - a @ (p @ left) + right - (right @ p) @ a - p_h @ g @ p_h


def cholesky(xp: Namespace, g: Array, output: Array) -> Array:
    factor = conj(output)
    inner = _solve_right(xp, _lower_half(xp, _adjoint(factor) @ g), factor, lower=True)
    return _onto_lower_triangle(xp, xp.op("MatrixTriangularSolve", factor, inner, adjoint=True))


def qr(xp: Namespace, g: list[Array], q: Array, r: Array) -> Array:
    rank = min(q.shape[-2], r.shape[-1])
    g_q, q = _reduced(xp, g[0], conj(q), rank)
    g_r, r = g[1][..., :rank, :], conj(r)[..., :rank, :]
    # The columns of a wide matrix past its leading square do not affect q. They are only expressed in its basis.
    square, g_square, rest, g_rest = r[..., :rank], g_r[..., :rank], r[..., rank:], g_r[..., rank:]
    g_q = g_q + q @ (rest @ _adjoint(g_rest))
    half = _lower_half(xp, square @ _adjoint(g_square) - _adjoint(g_q) @ q)
    leading = _solve_right(xp, g_q + q @ (half + _adjoint(half)), _adjoint(square), lower=True)
    return xp.concat([leading, q @ g_rest], axis=-1)


def eigh(xp: Namespace, g: list[Array], values: Array, vectors: Array) -> Array:
    v = conj(vectors)
    inner = g[0][..., None, :] * _eye(xp, v) + _divide_or_zero(xp, _adjoint(v) @ g[1], _gaps(values))
    return _onto_lower_triangle(xp, v @ inner @ _adjoint(v))


def eigvalsh(xp: Namespace, g: Array, x: Array) -> Array:
    v = conj(xp.linalg.eigh(x).eigenvectors)
    return _onto_lower_triangle(xp, v * g[..., None, :] @ _adjoint(v))


def eig(xp: Namespace, g: list[Array], values: Array, vectors: Array) -> Array:
    v, v_h = xp.conj(vectors), vectors.mT
    turn = v_h @ g[1]
    turn = turn - v_h @ v * xp.real(xp.linalg.diagonal(turn))[..., None, :]  # The vectors keep unit length.
    inner = g[0][..., None, :] * _eye(xp, v) + _divide_or_zero(xp, turn, _gaps(values))
    return xp.linalg.solve(v_h, inner @ v_h)


def eigvals(xp: Namespace, g: Array, x: Array) -> Array:
    v_h = xp.linalg.eig(x).eigenvectors.mT
    return xp.linalg.solve(v_h, g[..., :, None] * v_h)


def svd(xp: Namespace, g: list[Array], x_shape: Shape, u: Array, s: Array, vh: Array) -> Array:
    rank = min(x_shape[-2:])
    g_u, u = _reduced(xp, g[0], conj(u), rank)
    g_v, v = _reduced(xp, _adjoint(g[2]), vh.mT, rank)
    turn_u, turn_v = _adjoint(u) @ g_u, _adjoint(v) @ g_v
    skew_u, skew_v = turn_u - _adjoint(turn_u), turn_v - _adjoint(turn_v)
    by_column, by_row = s[..., None, :], s[..., :, None]
    diagonal = g[1][..., None, :] + _divide_or_zero(xp, skew_u, 2 * by_column)
    inner = diagonal * _eye(xp, u) + _divide_or_zero(xp, skew_u * by_column + by_row * skew_v, _gaps(s * s))
    result = (u @ inner + _divide_or_zero(xp, g_u - u @ turn_u, by_column)) @ _adjoint(v)
    return result + u @ _adjoint(_divide_or_zero(xp, g_v - v @ turn_v, by_column))


def svdvals(xp: Namespace, g: Array, x: Array) -> Array:
    u, _, vh = xp.linalg.svd(x, full_matrices=False)
    return conj(u * g[..., None, :] @ vh)
