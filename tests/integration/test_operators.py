"""Operators and methods give what NumPy gives."""

import itertools
import operator
from fractions import Fraction

import numpy as np
import pytest
from scipy import sparse

import teletensor as tt
from teletensor.client.tensor.ufuncs import FUNCTIONS
from teletensor.common import dtypes
from tests.support.comparing import promoted_as_float16
from tests.support.helpers import assert_same
from tests.support.sweeps import slow_except

pytestmark = pytest.mark.one_worker

BINARY = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne".split()  # noqa: SIM905
QUICK = ("add", "truediv", "pow", "and_", "lt")
MIXED = [np.dtype(name) for name in ("bool", "uint8", "int32", "int64", "uint64", "bfloat16", "float32", "complex64")]


def values(dtype, row):
    return np.array([[0, 1, 7, -3, 100], [2, 0, 3, 5, 1]][row]).astype(dtype)


def is_bfloat16(x):
    return getattr(x, "dtype", None) is dtypes.BFLOAT16


def agree(function, remote, local):
    """Both give the same value, or both refuse. Twice, since a repeat takes another path."""
    for _ in range(2):
        try:
            with np.errstate(all="ignore"):
                expected = function(*local)
                if any(map(is_bfloat16, local)):
                    halves = (x.astype(np.float16) if is_bfloat16(x) else x for x in local)
                    expected = promoted_as_float16(expected, function(*halves))
        except (TypeError, ValueError, OverflowError):
            with pytest.raises(tt.errors.InvalidArgumentError):
                function(*remote).numpy()
        else:
            tolerances = {"rtol": 1e-2 if expected.dtype in dtypes.HALVES else 1e-6}
            assert_same(function(*remote), expected, **tolerances if expected.dtype in dtypes.INEXACT else {})


@pytest.mark.parametrize("name", slow_except(BINARY, QUICK))
def test_two_tensors(session, name):
    for first, second in [*zip(dtypes.ALL, dtypes.ALL, strict=True), *itertools.combinations(MIXED, 2)]:
        local = values(first, 0), values(second, 1)
        agree(getattr(operator, name), list(map(session.put, local)), local)


@pytest.mark.parametrize("name", slow_except(BINARY, QUICK))
def test_python_numbers_are_weak(session, name):
    for dtype in MIXED:
        local = values(dtype, 1)
        tensor = session.put(local)
        for number in (True, 2, -1, 300, 0.5, 1j, np.float64(2)):
            # For `**2`, NumPy's operator takes a shortcut through np.square that gives booleans another dtype.
            if (name, dtype, number) != ("pow", bool, 2):
                agree(getattr(operator, name), (tensor, number), (local, number))
            agree(getattr(operator, name), (number, tensor), (number, local))


@pytest.mark.parametrize("name", ["neg", "pos", "abs", "invert"])
def test_unary_operators(session, name):
    for dtype in dtypes.ALL:
        agree(getattr(operator, name), [session.put(values(dtype, 0))], [values(dtype, 0)])


def test_ufuncs_stay_remote(session):
    for ufunc, dtype in itertools.product(FUNCTIONS, ["int16", "bfloat16", "float32"]):
        local = [values(dtype, row) for row in range(ufunc.nin)]
        agree(ufunc, [*local[:-1], session.put(local[-1])], local)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "bfloat16", "float32", "complex128"])
def test_matmul_of_every_rank(session, dtype):
    for left, right in itertools.product([(), (3,), (2, 3), (4, 2, 3), (2, 2)], [(3,), (3, 5), (1, 3, 2)]):
        local = [np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype) for shape in (left, right)]
        agree(operator.matmul, list(map(session.put, local)), local)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float32"])
def test_reductions(session, name, dtype):
    local = (np.arange(24) * 10).reshape(2, 3, 4).astype(dtype)
    tensor = session.put(local)
    for axis, keepdims in itertools.product([None, 0, -1, (0, 2), (), 3], [False, True]):
        agree(lambda x: getattr(np, name)(x, axis=axis, keepdims=keepdims), [tensor], [local])  # noqa: B023


def test_an_empty_axis_has_no_maximum(session):
    with pytest.raises(ValueError, match="no maximum"):
        session.put(np.ones((0, 2))).max(axis=0)
    assert_same(session.put(np.ones((0, 2))).max(axis=1), np.ones(0))
    with pytest.raises(ValueError, match="no maximum"):
        session.execute("Where", session.put([False]))[0].max().numpy()


def test_a_complex_number_is_true_if_either_part_is(session):
    assert_same(session.put([2j, 0, 1]).astype(bool), [True, False, True])


def test_reshape_transpose_and_astype(session):
    local = np.arange(24).reshape(2, 3, 4)
    tensor = session.put(local)
    for function in (lambda x: x.T, lambda x: x.reshape(4, -1), lambda x: x.reshape([24]), lambda x: x.astype("f2")):
        agree(function, [tensor], [local])
    assert_same(tensor[0, 0, :1].reshape(()), local[0, 0, 0])


def test_in_place_operators_keep_identity_dtype_and_device(connect, cluster):
    session = connect(cluster)
    tensor = alias = session.put(np.float32([1, 2]))
    earlier = tensor + 0
    with session.device(session.devices[1]):
        tensor += session.put(np.float64([10, 20]))
    assert tensor is alias
    assert tensor.device is session.devices[0]
    assert_same(alias, np.float32([11, 22]))
    assert_same(earlier, np.float32([1, 2]))


def test_a_refused_in_place_operator_changes_nothing(session):
    tensor = session.put([1, 2])
    with pytest.raises(TypeError, match="float64 result"):
        tensor += 0.5
    with pytest.raises(ValueError, match="shape"):
        tensor += np.ones((2, 2), int)
    assert_same(tensor, [1, 2])


def test_unrelated_types_are_left_to_python(session):
    tensor = session.put([1])
    assert (tensor == None) is False  # noqa: E711
    with pytest.raises(TypeError):
        tensor + "text"


def test_a_complex_operand_is_true_if_either_part_is(session):
    assert_same(np.logical_and(session.put([1j, 0j]), session.put([1.0, 1.0])), [True, False])


@pytest.mark.parametrize("operation", [operator.mul, operator.iadd])
def test_an_integer_too_large_for_bfloat16_is_a_typed_error(session, operation):
    x = session.put(np.ones(2)).astype("bfloat16")
    for _ in range(2):
        with pytest.raises(tt.errors.InvalidArgumentError, match="does not fit bfloat16"):
            operation(x, 2**70)
        assert (x * 2).tolist() == [2, 2]


def outcome(statement, x, other):
    """The type and the text of what a statement leaves in `y`, and of `x`, or else the kind of its error."""
    names = {"x": x, "y": x, "other": other}
    try:
        exec(statement, names)
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)
    y = names["y"].numpy() if isinstance(names["y"], tt.Tensor) else names["y"]
    return names["y"] is x, type(y), repr(y), x.tolist()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning", "ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize(
    "other",
    [
        np.ma.masked_equal([[2, 3], [1, 3]], 3),
        np.array([2, 3], object),
        np.array([2, 3], np.longdouble),
        np.array(["a", "b"]),
        Fraction(2),
        range(1, 3),
        sparse.csr_matrix([[1, 2], [3, 4]]),
    ],
    ids=lambda other: type(other).__name__,
)
def test_an_operand_that_is_more_than_numbers_gives_numpys_result(session, other):
    statements = [f"y = x {it} other" for it in ("+", "-", "*", "//", "%", "**", "@", "&", "<<", "==", "!=", "<")]
    statements += ["y = other - x", "y = other == x", "y += other", "y *= other", "y **= other"]
    for statement in statements:
        array = np.array([[1, 2], [4, 3]])
        assert outcome(statement, session.put(array), other) == outcome(statement, array, other), statement


def test_no_element_equals_a_string(connect):
    x = connect(implicit_downloads="error").put([[1.0, 2.0]])
    assert_same(x[x != ""], [1.0, 2.0])
    assert_same(x == b"?", [[False, False]])
    assert_same(x[x > 1] != "", [True])
    assert_same(tt.function(lambda x: x == "?")(x), [[False, False]])
    assert_same(tt.Variable(x) != "", [[True, True]])
    assert (x.sum() == "auto") is np.False_


def test_objects_and_strings_are_converted_when_they_are_stored(session):
    for other in "1.5", None, np.array([2, 3.5], object), np.array(["1", "2"]), np.longdouble(3), "text", {}:
        for statement in "x[...] = other", "x[[1, 0]] = other":
            expected = outcome(statement, np.ones(2), other)
            assert repr(outcome(statement, session.put(np.ones(2)), other)) == repr(expected)
    with pytest.raises(TypeError, match="lose its mask"):
        session.put(np.ones(2))[...] = np.ma.masked_all(2)
