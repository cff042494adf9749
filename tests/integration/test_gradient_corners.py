"""Gradients where finite differences cannot judge: ties, zeros, poles, empty axes and narrow dtypes."""

import numpy as np
import pytest
from numpy import inf, nan

import teletensor as tt
from teletensor import array_api as xp
from teletensor.common import dtypes
from teletensor.errors import UnimplementedError
from teletensor.server.devices.numpy import NUMPY

pytestmark = pytest.mark.one_worker


def op(name, *inputs, **attrs):
    return inputs[0].device.session.execute(name, *inputs, **attrs)[0]


def gradient_of_sum(f):
    return tt.grad(lambda x: f(x).sum())


FIRST = {
    "abs is flat at zero": (abs, [-2.0, 0, 3], [-1, 0, 1]),
    "so is a complex abs": (abs, [0, 3 + 4j], [0, 0.6 + 0.8j]),
    "so is hypot": (lambda x: xp.hypot(x, 0.0), [0.0, -2], [0, -1]),
    "so is the 2-norm": (np.linalg.norm, [0.0, 0], [0, 0]),
    "and a complex one": (lambda x: np.linalg.norm(x, axis=1), [[0, 0], [3, 4j]], [[0, 0], [0.6, 0.8j]]),
    "and Frobenius's": (xp.linalg.matrix_norm, np.zeros((2, 2)), np.zeros((2, 2))),
    **{
        f"and the {p}-norm": (lambda x, p=p: np.linalg.norm(x, p, axis=1), [[0.0, 0], [0, -2]], [[0, 0], [0, -(p > 0)]])
        for p in (0.5, 1, 1.5, 3, inf, -1, -inf)
    },
    **{
        f"equal values do not move {name}": (
            lambda x, std=std: std(x, axis=1),
            [[0.0] * 3, [0.1] * 3],
            np.zeros((2, 3)),
        )
        for name, std in {"np.std": np.std, "xp.std": xp.std}.items()
    },
    "nor nanstd": (np.nanstd, [2.0, nan, 2], [0, 0, 0]),
    "a zeroth power is flat": (lambda x: x**0, [0.0, 2], [0, 0]),
    "powers of zero": (lambda x: x ** np.array([0.0, 1, 2, 0.5]), [0.0] * 4, [0, 1, 0, inf]),
    "zero to a power is flat": (lambda y: 0.0**y, [0.0, 2], [0, 0]),
    "a negative base with a whole exponent": (lambda x: x**3, [-2.0], [12]),
    "maximum gives a tie to its second argument": (lambda x: xp.maximum(x, 0), [-1.0, 0, 1], [0, 0, 1]),
    "and so does minimum": (lambda x: xp.minimum(0, x), [-1.0, 0, 1], [1, 1, 0]),
    "a tie with itself counts once": (lambda x: xp.maximum(x, x), [1.0], [1]),
    "fmax skips NaN": (lambda x: np.fmax(x, np.array([nan, 1])), [0.0, nan], [1, 0]),
    "max shares ties": (lambda x: x.max(axis=1), [[1.0, 3, 3], [2, 0, 1]], [[0, 0.5, 0.5], [1, 0, 0]]),
    "min shares ties": (xp.min, [1.0, 1, 1, 1, 2], [0.25] * 4 + [0]),
    "unique shares ties": (xp.unique_values, [2.0, 1, 2], [0.5, 1, 0.5]),
    "segments share ties": (lambda x: op("UnsortedSegmentMax", x, [0, 0, -1], 1), [0.0, 0, 0], [0.5, 0.5, 0]),
    "prod with zeros": (lambda x: x.prod(axis=1), [[2.0, 0, 3], [0, 5, 0]], [[0, 6, 0], [0, 0, 0]]),
    "cumprod with zeros": (xp.cumulative_prod, [2.0, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
    "the mean of nothing": (lambda x: x.mean(axis=1), np.ones((2, 0)), np.ones((2, 0))),
    "the product of nothing": (lambda x: x.prod(axis=1), np.ones((2, 0)), np.ones((2, 0))),
    "a product over no inner axis": (lambda x: x @ np.ones((3, 0)), np.ones((2, 3)), np.zeros((2, 3))),
    "steps are flat": (lambda x: xp.floor(x) + xp.sign(x) + x // 2 + xp.round(x), [0.0, 1.5], [0, 0]),
    "a root not taken": (lambda x: xp.where(x > 0, xp.sqrt(x), 0), [-1.0, 0, 4], [0, 0, 0.25]),
    "a logarithm of zero not taken": (lambda x: xp.where(x > 0, xp.log(x), 0), [-1.0, 0, 4], [0, 0, 0.25]),
    "a quotient not taken": (lambda x: xp.where(x != 0, 1 / x, 0), [0.0, 2], [0, -0.25]),
    "a power not taken": (lambda x: xp.where(x > 0, x**0.5, 0), [-1.0, 0, 4], [0, 0, 0.25]),
    "a pole behind a maximum": (lambda x: xp.sqrt(xp.maximum(x, 0)), [-1.0, 0, 4] * 400, [0, 0, 0.25] * 400),
    "a pole that is taken": (xp.sqrt, [0.0], [inf]),
}
SECOND = {
    "powers of zero": (lambda x: x ** np.array([0.0, 1, 2, 3]), [0.0] * 4, [0, 0, 2, 0]),
    "prod with zeros": (xp.prod, [0.0, 0, 3], [3, 3, 0]),
    "cumprod with zeros": (xp.cumulative_prod, [0.0, 0, 3], [4, 4, 0]),
    "a root not taken": (lambda x: xp.where(x > 0, xp.sqrt(xp.maximum(x, 0)), 0), [-1.0, 1], [0, -0.25]),
    "pooling picks the first maximum": (
        lambda x: op("MaxPool", x.reshape(1, 1, 3, 1), ksize=[1, 1, 2, 1], strides=[1] * 4, padding="VALID") ** 2,
        [1.0, 1, 1],
        [2, 2, 0],
    ),
}


@pytest.mark.parametrize(("f", "x", "expected"), FIRST.values(), ids=FIRST)
def test_first_derivatives(session, f, x, expected):
    np.testing.assert_allclose(gradient_of_sum(f)(session.put(np.array(x))).numpy(), expected)


@pytest.mark.parametrize(("f", "x", "expected"), SECOND.values(), ids=SECOND)
def test_second_derivatives(session, f, x, expected):
    np.testing.assert_allclose(gradient_of_sum(gradient_of_sum(f))(session.put(np.array(x))).numpy(), expected)


@pytest.mark.parametrize("dtype", [dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32])
def test_narrow_floats_keep_their_dtype(session, dtype):
    def f(x):
        return xp.tanh(x).max() + xp.sqrt(x).prod() + xp.log(xp.maximum(x, 0.75) ** 3 / 2).mean() + x @ x

    x = np.array([0.5, 1, 2])
    narrow, wide = (tt.grad(f)(session.put(x.astype(each))) for each in (dtype, float))
    assert narrow.dtype == dtype
    np.testing.assert_allclose(narrow.numpy().astype(float), wide.numpy(), rtol=0.02)


@pytest.mark.parametrize("reduce", [xp.mean, xp.max])
def test_float16_shares_among_more_elements_than_it_can_count(session, reduce):
    assert (tt.grad(reduce)(session.put(np.ones(2**16, np.float16))).numpy() == 2.0**-16).all()


def test_a_norm_is_flat_at_zero_in_a_trace_too(session):
    traced = tt.function(tt.grad(lambda x: np.linalg.norm(x) + x.std()))
    assert traced(session.put(np.zeros(2))).tolist() == [0, 0]
    np.testing.assert_allclose(traced(session.put([3.0, 4])).numpy(), [0.1, 1.3])


def test_an_update_without_a_gradient_blocks_each_of_its_variables(session):
    weights, velocity = tt.Variable(1.0), tt.Variable(0.0)

    def f(x):
        session.execute("ResourceApplyMomentum", weights, velocity, 0.1, x, 0.9)
        return velocity

    with pytest.raises(UnimplementedError, match="ResourceApplyMomentum"):
        tt.grad(f)(velocity.read_value())


def test_the_gradient_of_repeat_waits_for_no_count(session):
    traced = tt.function(gradient_of_sum(lambda x: xp.repeat(x, np.array([2, 0, 1]))))
    assert traced(session.put(np.ones(3))).tolist() == [2, 0, 1]


def test_an_input_without_a_gradient_raises(session):
    x = session.put(np.arange(3.0))
    with pytest.raises(UnimplementedError, match="no gradient with respect to q"):
        tt.grad(lambda q: op("ArrayQuantile", x, q, axis=0))(session.put(np.float64(0.3)))


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_masking_by_bits_gives_what_where_does(dtype):
    values = np.tile(np.array([nan, -inf, -0.0, -1.5, 2], dtype), (300, 1)).T
    mask = np.random.default_rng(0).random(values.shape) < 0.5
    for zero in 0, dtype.type(0), np.array(-0.0, dtype), np.float64(0):
        for choices in (values, zero), (zero, values), (values[0, 0], zero), (zero, values[:, :1]):
            found, expected = NUMPY.where(mask, *choices), np.where(mask, *choices)
            assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())
