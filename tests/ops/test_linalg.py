import numpy as np
import pytest
from numpy import inf, nan

from teletensor.common.errors import InvalidArgumentError
from tests.support.ops.calls.linalg import adjoint_of
from tests.support.ops.examples import assert_values, result


def random_complex(*shape):
    return np.random.default_rng(shape).normal(size=(*shape, 2)) @ [1, 1j]


def test_matmul_transposes_where_the_batched_product_also_conjugates():
    column = [[1j], [2]]
    assert_values(result("MatMul", column, column, transpose_a=True), [[3]])
    assert_values(result("MatMul", column, column, transpose_b=True), [[-1, 2j], [2j, 4]])
    assert_values(result("BatchMatMulV2", column, [column], adj_x=True), [[[5]]])
    assert_values(result("BatchMatMulV2", column, column, adj_y=True), [[1, 2j], [-2j, 4]])


def test_products_are_exact_where_the_dtype_allows():
    assert_values(result("MatMul", [[2**60, 1]], [[1], [1]]), [[2**60 + 1]])
    assert_values(result("MatMul", np.ones((1, 1024), "bfloat16"), np.ones((1024, 1), "bfloat16")), [[1024]])
    assert_values(result("MatMul", np.ones((2, 0)), np.ones((0, 1))), [[0], [0]])


@pytest.mark.parametrize(("dtype", "limit"), [("uint8", 255), ("int32", 2**20), ("int64", 2**24), ("int64", 2**28)])
def test_large_integer_products_are_exact_and_wrap(dtype, limit):
    x, y = np.random.default_rng(0).integers(-limit, limit, (2, 32, 32)).astype(dtype)
    assert_values(result("MatMul", x, y), x @ y)


@pytest.mark.parametrize(
    ("below", "above", "expected"),
    [
        (0, 0, [[nan, 0, 0], [0, 5, 0]]),
        (-1, 0, [[nan, 0, 0], [4, 5, 0]]),
        (0, 1, [[nan, 2, 0], [0, 5, 6]]),
        (2, -1, [[nan, 2, inf], [4, 5, 6]]),
    ],
)
def test_band_part(below, above, expected):
    assert_values(result("MatrixBandPart", [[nan, 2, inf], [4, 5, 6]], below, above), expected)


def test_cholesky_reads_the_lower_triangle_and_fails_matrix_by_matrix():
    factors = result("Cholesky", [[[1.0, 2], [2, 1]], [[4, 99], [2, 10]]])
    assert_values(factors, [[[nan, 0], [nan, nan]], [[2, 0], [1, 3]]])


@pytest.mark.parametrize(("name", "arity"), [("BatchMatMulV2", 2), ("Cholesky", 1), ("MatrixInverse", 1)])
def test_a_vast_batch_of_empty_matrices_costs_nothing(name, arity):
    batch = np.zeros((2**40, 0, 0))
    assert result(name, *[batch] * arity).shape == batch.shape


def test_determinants():
    assert_values(result("MatrixDeterminant", [[[1.0, 2], [3, 4]], [[1, 2], [2, 4]]]), [-2, 0], rtol=1e-14)
    assert_values(result("MatrixDeterminant", np.ones((0, 0))), 1)


@pytest.mark.parametrize("adjoint", [False, True])
def test_inverse_and_solve_undo_a_product(adjoint):
    matrix, x = random_complex(2, 3, 3), random_complex(2, 3, 4)
    rhs = (adjoint_of(matrix) if adjoint else matrix) @ x
    assert_values(result("MatrixInverse", matrix, adjoint=adjoint) @ rhs, x, rtol=1e-10)
    assert_values(result("MatrixSolve", matrix, rhs, adjoint=adjoint), x, rtol=1e-10)


@pytest.mark.parametrize("systems", [2, 9], ids=["few", "many"])
@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("lower", [False, True])
def test_triangular_solve_reads_one_triangle(lower, adjoint, systems):
    matrix, x = random_complex(3, 3), random_complex(systems, 3, 2)
    triangle = np.tril(matrix) if lower else np.triu(matrix)
    rhs = (adjoint_of(triangle) if adjoint else triangle) @ x
    assert_values(result("MatrixTriangularSolve", matrix, rhs, lower=lower, adjoint=adjoint), x, rtol=1e-10)


@pytest.mark.parametrize("systems", [1, 9], ids=["few", "many"])
def test_a_singular_triangle_gives_infinities(systems):
    solution = result("MatrixTriangularSolve", [[1.0, 0], [1, 0]], [[[1.0], [2]]] * systems)
    assert_values(solution, [[[1], [inf]]] * systems)


@pytest.mark.parametrize(
    ("name", "input_shapes", "complaint"),
    [
        ("MatMul", [(2, 3), (2, 3)], "inner sizes are 3 and 2"),
        ("MatMul", [(1, 2, 2), (2, 2)], "a must be a matrix"),
        ("BatchMatMulV2", [(2, 1, 1), (3, 1, 1)], "do not broadcast"),
        ("Cholesky", [(2, 3)], "square"),
        ("MatrixInverse", [(2, 2)], "not invertible"),
        ("MatrixSolve", [(2, 2), (2, 1)], "not invertible"),
        ("MatrixSolve", [(1, 2, 2), (3, 2, 1)], "batch axes"),
        ("MatrixTriangularSolve", [(2, 2), (3, 1)], "2 rows"),
    ],
)
def test_refusals(name, input_shapes, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        result(name, *map(np.ones, input_shapes))


def test_a_band_is_no_wider_than_its_matrix():
    with pytest.raises(InvalidArgumentError, match="num_upper is 4, but can be at most 3"):
        result("MatrixBandPart", np.ones((2, 3)), 0, 4)
