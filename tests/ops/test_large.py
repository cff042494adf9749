"""Large inputs take other routes through the back end than small ones, and must come to the same results."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from teletensor.common import dtypes
from teletensor.server.devices.numpy.blocks import BLOCK
from teletensor.server.devices.numpy.unvectorized import STAND_INS
from tests.support.ops.harness import evaluate

COUNT = BLOCK + 12_345
CORNERS = [0.0, -0.0, inf, -inf, nan, 1, -1, 1e-45, -1e-45, 3e38, -3e38]


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def floats_of_every_size(dtype="float32"):
    sizes = np.arange(0, 0x7F800000, 0x7F800000 // COUNT, dtype=np.uint32).view("float32")
    return np.concatenate([np.float32(CORNERS), sizes, -sizes, 2 * normal(COUNT)]).astype(dtype)


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def assert_within(last_bits, found, expected):
    is_number = ~np.isnan(expected)
    assert_array_equal(np.isnan(found), ~is_number)
    found, expected = found[is_number], expected[is_number]
    assert_array_equal(np.signbit(found), np.signbit(expected))
    bits = f"i{found.itemsize}"
    assert np.abs(found.view(bits) - expected.view(bits)).max() <= last_bits


REDUCED = [
    ((20_001, 7), [1]),
    ((4000, 64), [-1]),
    ((3000, 45), [1]),
    ((2, 700, 128), [2]),
    ((1100, 1024), [1]),
    ((600, 301), [1]),
    ((3, 50_257), [1]),
    ((1031, 1033), [0, 1]),
    ((100_003, 10), [0]),
    ((70_001, 33), [0]),
    ((300, 700), [0]),
    ((20, 31, 29, 64), [2, 1]),
    ((20, 31, 29), [0, 2]),
    ((5000, 1), [1]),
    ((5000, 2), []),
]


@pytest.mark.parametrize(("shape", "axes"), REDUCED)
@pytest.mark.parametrize("keep_dims", [False, True])
def test_reductions_over_any_axes(shape, axes, keep_dims):
    def check(name, ufunc, x, **tolerances):
        [found] = evaluate(name, x, np.int32(axes), keep_dims=keep_dims)
        assert_allclose(found, ufunc.reduce(x, tuple(axes), keepdims=keep_dims), strict=True, **tolerances)

    x = normal(shape, "float64")
    rare = x > special.ndtri(1 - 0.5 / np.prod(np.take(shape, axes) if axes else 1))
    check("Sum", np.add, np.round(8 * x).astype("float32"), rtol=0)
    check("Prod", np.multiply, 1 + x / 1024, rtol=1e-9)
    check("Max", np.maximum, np.where(rare, nan, x).astype("float32"), rtol=0)
    check("Min", np.minimum, (x * 1e6).astype("int32"), rtol=0)
    check("Any", np.logical_or, rare)
    check("All", np.logical_and, ~rare)


@pytest.mark.parametrize("shape", [(1, 3_000_001), (20, 50_257), (1024, 1024)])
def test_long_sums_stay_exact(shape):
    x = np.full(shape, 0.1, "float32")
    assert_allclose(evaluate("Sum", x, np.int32(1))[0], x.sum(1, dtype=float), rtol=3e-7)


@pytest.mark.parametrize("factor", [2.0**100, 2.0**-35 * 1.1])
@pytest.mark.parametrize(("shape", "axis"), [((4096, 64), 1), ((2**17, 1), 0)])
@pytest.mark.usefixtures("numpy_only")
def test_factors_that_offset_each_other_stay_in_range(factor, shape, axis):
    x = np.resize(np.float32([factor, 1 / factor]), shape)
    assert_array_equal(evaluate("Prod", x, np.int32(axis))[0], x.prod(axis))


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_a_choice_keeps_every_bit(dtype):
    bits = np.random.default_rng(0).integers(2 if dtype == dtypes.BOOL else 256, size=(2, 400, 401 * dtype.itemsize))
    (x, y), mask = bits.astype("uint8").view(dtype), normal((400, 401)) > 0
    for operands in (mask, x, y), (mask, x, y[0, 0]), (mask.T, x[:, 0], y.T), (mask[::-1], x[:, :1], y[:, ::-1]):
        assert_same_bits(evaluate("SelectV2", *operands)[0], np.where(*operands))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_choice_beside_zero_keeps_its_sign(dtype, zero):
    x, mask, zero = (
        np.resize(np.array([0.0, -0.0, inf, nan, -1], dtype), COUNT),
        normal(COUNT) > 0,
        np.array(zero, dtype),
    )
    for operands in (mask, x, zero), (mask, zero, x):
        assert_same_bits(evaluate("SelectV2", *operands)[0], np.where(*operands))


GUARDED = {
    "DivNoNan": lambda x, y: np.where(y == 0, 0, x / y),
    "MulNoNan": lambda x, y: np.where(y == 0, 0, x * y),
    "Xdivy": lambda x, y: np.where(x == 0, 0, x / y),
    "Xlogy": lambda x, y: np.where(x == 0, 0, x * np.log(y)),
    "ReciprocalGrad": lambda y, dy: np.where(dy == 0, 0, -dy * y * y),
    "SqrtGrad": lambda y, dy: np.where(dy == 0, 0, 0.5 * dy / y),
    "RsqrtGrad": lambda y, dy: np.where(dy == 0, 0, -0.5 * dy * y * y * y),
}


@pytest.mark.parametrize("name", GUARDED)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.usefixtures("numpy_only")
def test_a_zero_clears_what_is_not_finite(name, dtype):
    corners = np.tile(np.array(CORNERS, dtype), 30)
    pairs = [np.broadcast_arrays(corners[:, None], corners), (normal(COUNT, dtype), normal(COUNT, dtype, seed=1))]
    for operands in pairs if name.endswith("Grad") else [*pairs, (corners[:, None], corners)]:
        with np.errstate(all="ignore"):
            assert_within(0, evaluate(name, *operands)[0], GUARDED[name](*operands))


def test_a_large_operand_broadcasts_with_an_empty_one():
    large, empty = normal(COUNT), normal((0, 1))
    assert evaluate("SelectV2", large > 0, empty, large)[0].shape == (0, COUNT)
    assert STAND_INS[np.arctan2](large, empty).shape == (0, COUNT)


@pytest.mark.usefixtures("numpy_only")
def test_every_half_widens_exactly():
    halves = np.arange(2**16, dtype="uint16").view("float16").reshape(256, 256).T
    assert_same_bits(evaluate("Cast", halves, DstT="float32")[0], halves.astype("float32"))


@pytest.mark.parametrize("extra", [0, 65519.996, 65520, -inf, nan])
def test_halves_round_to_the_nearest_and_ties_to_even(extra):
    halves = np.arange(0x7C00, dtype="uint16").view("float16").astype("float32")
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, inf), np.float32([1e-45, extra])])
    x = np.stack([x, -x])
    with np.errstate(over="ignore"):
        assert_same_bits(evaluate("Cast", x, DstT="float16")[0], x.astype("float16"))


def test_erf_is_within_a_last_bit():
    x = floats_of_every_size()
    assert_within(1, evaluate("Erf", x)[0], special.erf(x))


@pytest.mark.parametrize("exponent", [3, 4, -2, -3, 2.5, 2**30, inf, nan])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_of_negative_numbers(exponent, dtype):
    x = floats_of_every_size(dtype)[::7].copy()
    x[: len(CORNERS)] = CORNERS
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(np.longdouble), exponent).astype(dtype)
    assert_within(1, evaluate("Pow", x, np.array(exponent, dtype))[0], expected)


@pytest.mark.parametrize("exponent", [2, 0.5, -1])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.usefixtures("numpy_only")
def test_common_exponents_give_the_results_of_numpys_operator(exponent, dtype):
    x = floats_of_every_size(dtype)[::7]
    with np.errstate(all="ignore"):
        assert_within(0, evaluate("Pow", x, np.array(exponent, dtype))[0], x**exponent)


def test_the_squares_of_many_integers_wrap():
    x = np.arange(-5000, 5000, dtype=np.int16)
    np.testing.assert_array_equal(evaluate("Pow", x, np.int16(2))[0], x * x, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.usefixtures("numpy_only")
def test_reciprocals_of_roots_and_exponentials(dtype):
    x = floats_of_every_size(dtype)
    with np.errstate(all="ignore"):
        assert_within(0, evaluate("Rsqrt", x)[0], np.reciprocal(np.sqrt(x)))
        assert_within(0, evaluate("Sigmoid", x)[0], np.reciprocal(1 + np.exp(-x)))


def assert_stands_in(ufunc, *operands):
    with np.errstate(all="ignore"):
        expected = ufunc(*(x.astype("float64") for x in operands)).astype("float32")
        assert_within(1, STAND_INS[ufunc](*operands), expected)


@pytest.mark.parametrize("ufunc", [np.expm1, np.log1p, np.tan])
def test_stand_ins_are_within_a_last_bit_on_any_processor(ufunc):
    x = floats_of_every_size()
    quarter_turns = np.float32(np.arange(600_000) * np.pi / 2)
    for operand in x, x[np.abs(x) < 1e6], quarter_turns:
        assert_stands_in(ufunc, operand)


def test_the_stand_in_for_atan2_covers_the_plane():
    x = floats_of_every_size()
    assert_stands_in(np.arctan2, x, np.random.default_rng(0).permutation(x))
    assert_stands_in(np.arctan2, normal(COUNT), normal(COUNT, seed=1))
    assert_stands_in(np.arctan2, x[:20_000], np.float32(CORNERS)[:, None])
    assert_stands_in(np.arctan2, np.float32(CORNERS)[:, None], x[:20_000])


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_cholesky_reads_the_lower_triangle_of_each_matrix(dtype):
    roots = normal((2, 130, 130), dtype) + (1j * normal((2, 130, 130), seed=1) if dtype == "complex64" else 0)
    matrices = roots @ roots.conj().mT + 130 * np.eye(130, dtype=dtype)
    expected = np.linalg.cholesky(matrices)
    matrices[1, -1, -1], expected[1][np.tril_indices(130)] = -1, nan
    [factors] = evaluate("Cholesky", np.tril(matrices) + np.triu(np.full_like(matrices, nan), 1))
    assert_allclose(factors, expected, atol=64 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.usefixtures("numpy_only")
def test_scalar_bounds_treat_zeros_and_nan_as_numpy_does(dtype):
    x = np.tile(floats_of_every_size(dtype), 2).reshape(2, -1)
    assert_same_bits(evaluate("Relu", x)[0], np.maximum(x, 0))
    for low, high in np.array([(-0.0, 1), (2, -2), (nan, 0)], dtype):
        assert_same_bits(evaluate("ClipByValue", x, low, high)[0], np.maximum(np.minimum(x, high), low))


@pytest.mark.parametrize("images_per_window", [1, 2])
def test_a_large_batch_pools_as_its_channels_do_alone(images_per_window):
    attrs = {"ksize": [images_per_window, 3, 3, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}

    def pooled(x, dy):
        calls = {"AvgPool": [x], "MaxPool": [x], "AvgPoolGrad": [np.int32(x.shape), dy], "MaxPoolGrad": [x, dy, dy]}
        return [evaluate(name, *inputs, **attrs)[0] for name, inputs in calls.items()]

    x, dy = np.round(4 * normal((7, 40, 40, 24))), normal((7, 20, 40, 24), seed=1)
    by_channel = [pooled(x[..., [channel]], dy[..., [channel]]) for channel in range(24)]
    for found, *expected in zip(pooled(x, dy), *by_channel, strict=True):
        assert_array_equal(found, np.concatenate(expected, axis=3), strict=True)


@pytest.mark.parametrize(("lower", "upper"), [(-1, 0), (0, -1), (3, 5), (0, 0)])
def test_a_band_clears_what_is_not_finite_outside_it(lower, upper):
    x = np.resize(np.float32(CORNERS), (2, 150, 170))
    expected = np.tril(np.triu(x, -lower if lower >= 0 else -150), upper if upper >= 0 else 170)
    assert_same_bits(evaluate("MatrixBandPart", x, np.int64(lower), np.int64(upper))[0], expected)
