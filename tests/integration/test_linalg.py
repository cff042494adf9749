import numpy as np
import pytest

import teletensor as tt
import teletensor.array_api as xp
from tests.support.helpers import assert_same
from tests.support.ops.harness import is_numpy

pytestmark = pytest.mark.one_worker

RANDOM = np.random.default_rng(0)
TALL = RANDOM.normal(size=(2, 5, 3))
SQUARE = RANDOM.normal(size=(2, 3, 3)) + 3 * np.eye(3)
LOW_RANK = TALL[0, :, :2] @ TALL[1, :2]

CASES = [
    *((name, [SQUARE], {}) for name in ("det", "inv", "slogdet", "eigh", "eigvalsh", "cholesky")),
    *((name, [x], {}) for name in ("qr", "svd", "svdvals", "pinv", "matrix_norm", "norm") for x in (TALL, TALL.mT)),
    ("cholesky", [np.triu(SQUARE)], {"upper": True}),
    ("qr", [TALL], {"mode": "complete"}),
    ("qr", [TALL], {"mode": "r"}),
    ("qr", [np.ones((3, 0))], {"mode": "complete"}),
    ("svd", [TALL], {"full_matrices": False}),
    ("svd", [np.ones((0, 3))], {}),
    ("solve", [SQUARE, TALL[0, 0]], {}),
    ("solve", [SQUARE[0], TALL.mT], {}),
    ("pinv", [TALL], {"rtol": np.array([0.0, 0.7])}),
    ("matrix_rank", [TALL], {"rtol": 0.7}),
    ("matrix_rank", [TALL[0, 0]], {}),
    ("lstsq", [TALL[0], TALL[1]], {}),
    ("lstsq", [TALL[0].T, TALL[1, 0]], {}),
    ("lstsq", [TALL[0], TALL[1, :, 0]], {"rcond": 0.7}),
    *(("matrix_power", [SQUARE, n], {}) for n in (-2, 0, 1, 6)),
    ("diagonal", [TALL], {"offset": -1}),
    ("trace", [TALL], {"offset": 1}),
    ("outer", [TALL[0, 0], TALL[0, :, 0]], {}),
    ("cross", [TALL, TALL[0, 0]], {}),
    ("cross", [SQUARE, SQUARE[::-1]], {"axis": -2}),
    *(("vector_norm", [TALL], {"ord": order, "axis": (0, 2)}) for order in (0, 1, 2, -1.5, np.inf, -np.inf)),
    *(("matrix_norm", [TALL], {"ord": order, "keepdims": True}) for order in ("nuc", 1, -1, 2, -2, np.inf, -np.inf)),
    ("norm", [TALL], {"ord": 1, "axis": (2, 0), "keepdims": True}),
    ("norm", [TALL], {"ord": np.inf, "axis": 1}),
]


def invariants(name, factors):
    """What does not depend on a library's choice of signs, or of a basis for the null space."""
    match name, *factors:
        case "eigh", values, vectors:
            return values, vectors * values[..., None, :] @ vectors.conj().mT
        case "svd", u, s, vh:
            return s, u[..., : s.shape[-1]] * s[..., None, :] @ vh[..., : s.shape[-1], :], u.conj().mT @ u
        case "qr", q, r:
            return abs(r), q @ r, q.conj().mT @ q
        case "qr", r:
            return [abs(r)]
    return factors


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_results_are_numpys(session, dtype):
    def typed(x):
        return (x * (1 + 0.1j) if dtype == "complex128" else x).astype(dtype) if isinstance(x, np.ndarray) else x

    atol = 1e-5 if dtype == "float32" and not is_numpy() else 1e-7  # NumPy factorises float32 in float64.
    for name, arguments, options in CASES:
        arguments = list(map(typed, arguments))
        expected = getattr(np.linalg, name)(*arguments, **options)
        remote = [session.put(x) if isinstance(x, np.ndarray) else x for x in arguments]
        actual = getattr(xp.linalg, name)(*remote, **options)
        if not isinstance(expected, tuple):
            actual, expected = [actual], [expected]
        if not is_numpy():
            actual, expected = invariants(name, actual), invariants(name, expected)
        for tensor, array in zip(actual, map(np.asarray, expected), strict=True):
            wanted = array.astype("int64") if array.dtype.kind == "i" else array
            assert_same(tensor, wanted, rtol=1e-4 if dtype == "float32" else 1e-10, atol=atol, err_msg=name)


def test_eigenvalues_are_always_complex(session):
    values, vectors = xp.linalg.eig(session.put(np.diag([1, 2])))
    assert_same(values, np.array([1, 2], complex))
    assert_same(vectors, np.eye(2, dtype=complex))
    assert_same(xp.linalg.eigvals(session.put(SQUARE)), np.linalg.eigvals(SQUARE).astype(complex))


def test_the_largest_of_no_magnitudes_is_zero(session):
    x = session.put(TALL)
    assert_same(xp.linalg.vector_norm(x[x > 100], ord=np.inf), 0.0)
    assert_same(xp.linalg.matrix_rank(x[:, :0]), [0, 0])


def test_the_default_cutoff_finds_a_deficient_rank(session):
    x = session.put(LOW_RANK)
    assert int(xp.linalg.matrix_rank(x)) == 2
    assert_same(xp.linalg.pinv(x), np.linalg.pinv(LOW_RANK, rtol=None), rtol=1e-10)


@pytest.mark.parametrize(
    "failing",
    [
        lambda x: xp.linalg.cholesky(-x),
        xp.linalg.inv,
        lambda x: xp.linalg.solve(x, x[0]),
        lambda x: xp.linalg.svd(x / 0).S,
        lambda x: xp.linalg.eigvals(x / 0),
    ],
)
def test_a_failed_factorization_is_numpys_error_where_it_is_read(session, failing):
    result = failing(session.put(np.ones((2, 2)))) + 1
    with pytest.raises(np.linalg.LinAlgError, match=r"test_linalg\.py") as caught:
        result.numpy()
    assert isinstance(caught.value, tt.errors.InvalidArgumentError)


def test_wrong_arguments_raise_at_the_call(session):
    tall = session.put(TALL)
    for name in ("cholesky", "det", "eig", "eigh", "eigvals", "inv", "slogdet"):
        with pytest.raises(ValueError, match="square"):
            getattr(xp.linalg, name)(tall)
    with pytest.raises(ValueError, match="3 rows"):
        xp.linalg.solve(SQUARE, tall)
    with pytest.raises(TypeError, match="float16"):
        xp.linalg.svd(tall.astype("float16"))
    with pytest.raises(ValueError, match="ord"):
        xp.linalg.vector_norm(tall, ord="fro")
