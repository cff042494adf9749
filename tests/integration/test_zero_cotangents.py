"""An element that the result does not use gets a gradient of zero from every elementwise op, whatever its value."""

import itertools

import numpy as np
import pytest
from numpy import inf, nan

import teletensor as tt
from teletensor import array_api as xp
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, UnimplementedError
from teletensor.common.ops import OPS
from teletensor.common.ops.gradients import Unknown
from tests.support.helpers import assert_same
from tests.support.sweeps import slow_except

pytestmark = pytest.mark.one_worker

REAL_POINTS = [nan, inf, -inf, 0, 1, -1, -2, 0.5, 1e300, 1e-300]
POINTS = {
    dtypes.FLOAT64: REAL_POINTS,
    dtypes.COMPLEX128: [*REAL_POINTS, 1j, -1j, complex(0, inf), complex(1, nan)],
}
SWEPT = sorted(op.name for op in OPS.values() if op.is_elementwise and op.maps_inexact and op.grad)
QUICK = {"Mul", "Pow", "Tanh", "MulNoNan"}


def calls_of(op):
    """The attrs and input dtype of each double-precision form of the op that has a gradient."""
    input_type = next(op.attrs[arg.type_attr] for arg in op.inputs if arg.type_attr)
    functions = op.attrs["function"].allowed if "function" in op.attrs else [None]
    for function, dtype in itertools.product(functions, set(POINTS) & set(input_type.allowed)):
        attrs = {"function": function} if function else {}
        attrs |= {name: dtype for name in ("Tout", "DstT") if name in op.attrs}
        if "Tout" in attrs and dtype not in op.attrs["Tout"].allowed:
            (attrs["Tout"],) = set(POINTS) - {dtype}
        if op.partials(attrs | {"T": dtype}):
            yield attrs, dtype


def assert_zeros_stay(session, op, attrs, dtype):
    """Every combination of the points is masked. Returns False if the function has no gradient for the dtype."""
    partials = op.partials(attrs | {"T": dtype})
    # SciPy's series for hyp1f1 does not end on huge arguments.
    points = [it for it in POINTS[dtype] if attrs.get("function") != "hyp1f1" or not abs(it) > 2]
    grid = np.array(list(itertools.product(points, repeat=len(op.inputs))), dtype).T
    values = {
        arg.name: row if arg.dtype is None else ((row != 0) * 5000).astype(arg.dtype)  # A condition or an exponent.
        for arg, row in zip(op.inputs, grid, strict=True)
    }
    varying = {name: values[name] for name in partials if not isinstance(partials[name], Unknown)}
    unused = np.zeros(grid.shape[1], bool)

    def run(given):
        inputs = [[given[arg.name]] * 2 if arg.is_list else given[arg.name] for arg in op.inputs]
        return session.execute(op.name, *inputs, **attrs)[0]

    def masked(given):
        return (xp.sin(xp.where(unused, run(values | given), 0))).real.sum()

    def inner(given):  # The op's own result is used, so its first derivatives are NaN at many points.
        return xp.sin(run(values | given)).real.sum()

    if not varying:
        return False
    try:
        run(values).numpy()
    except (TypeError, InvalidArgumentError):
        return False
    orders = {
        "first": masked,
        "second": lambda given: sum(xp.sin(g).real.sum() for g in tt.grad(masked)(given).values()),
        "masked second": lambda given: sum(xp.where(unused, g, 0).real.sum() for g in tt.grad(inner)(given).values()),
    }
    for order, f in orders.items():
        try:
            gradients = tt.grad(f)(varying)
        except UnimplementedError:  # Such as the derivative of a complex psi, which raises for any cotangent.
            assert op.name.startswith("ArraySpecial")
            continue
        for name, gradient in gradients.items():
            wrong = grid.T[gradient.numpy() != 0]
            assert not wrong.size, f"{op.name} {attrs}: the {order} derivative by {name} is not 0 at {wrong[:5]}"
    return True


@pytest.mark.parametrize("name", slow_except(SWEPT, QUICK))
def test_every_elementwise_op_keeps_zeros(session, name):
    checked = [assert_zeros_stay(session, OPS[name], attrs, dtype) for attrs, dtype in calls_of(OPS[name])]
    assert any(checked)


@pytest.mark.parametrize("dtype", dtypes.INEXACT)
@pytest.mark.parametrize("count", [1, 1000])
def test_missing_data_is_masked_eagerly_and_in_a_trace(session, dtype, count):
    def loss(w, y):
        return np.where(np.isnan(y), 0, (w - y) ** 2).sum().real

    w, y = (session.put(np.array(values * count, dtype)) for values in ([1, 1, 1], [nan, 1, 2]))
    for gradient in tt.grad(loss), tt.function(tt.grad(loss)):
        assert_same(gradient(w, y), np.array([0, 0, -2] * count, dtype))


@pytest.mark.parametrize("factor", [nan, inf, np.float32(inf), np.array(nan)])
def test_a_scalar_from_the_host_is_masked_too(session, factor):
    assert tt.grad(lambda x: xp.where(x > 0, x, x * factor + x / factor + factor**x))(2.0).item() == 1


@pytest.mark.parametrize("reduce", [xp.var, xp.std, xp.prod, xp.max, xp.linalg.vector_norm, xp.special.logsumexp])
def test_an_unused_column_of_a_reduction_gets_zeros(session, reduce):
    gradient = tt.grad(lambda x: reduce(x, axis=0)[0])(np.array([[1, nan, inf], [2, 1, 1]])).numpy()
    assert np.isfinite(gradient).all()
    assert not gradient[:, 1:].any()


def test_so_does_a_vector_whose_norm_is_unused(session):
    assert tt.grad(lambda x: xp.where(x[0] > 0, x[0], np.linalg.norm(x)))(np.array([1, nan])).tolist() == [1, 0]


def test_a_cotangent_of_zero_still_has_a_derivative(session):
    """At a minimum every residual is zero, and the curvature comes from how those zeros change."""
    assert tt.grad(tt.grad(lambda w: (xp.exp(3 * w) * xp.cos(w) - 1) ** 2))(0.0).item() == 18


def test_a_nan_that_is_used_is_not_hidden(session):
    assert np.isnan(tt.grad(lambda w: ((w - np.array([nan, 1])) ** 2).sum())(1.0).item())


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(("size", "other_size"), [(2, 5), (3, 4), (4, 4), (5, 2), (6, 3)])
def test_a_nan_reaches_only_the_elements_that_a_convolution_multiplies_it_by(session, mode, size, other_size):
    g = np.arange(1.0, len(np.convolve(np.ones(size), np.ones(other_size), mode)) + 1)
    for position in 0, -1:
        other, marks = np.arange(2.0, other_size + 2), np.eye(other_size)[position]
        expected = [
            nan if np.convolve(unit, marks, mode).any() else np.convolve(unit, other, mode) @ g for unit in np.eye(size)
        ]
        other[position] = nan
        gradient = tt.grad(lambda x, other: np.convolve(x, other, mode) @ g)(np.ones(size), other)
        assert_same(gradient, expected)
