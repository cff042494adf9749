import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import OPS
from tests.support.ops.calls.random import DISTRIBUTIONS, INTEGER_OPS
from tests.support.ops.harness import evaluate


def sample(name, count, *bounds, seed=(1, 2), **attrs):
    if OPS[name].stateful:
        return evaluate(name, np.int32([count]), *bounds, seed=seed[0], seed2=seed[1], **attrs)[0]
    return evaluate(name, np.int32([count]), np.int64(seed), *bounds, **attrs)[0]


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_values_follow_their_distribution(name, dtype):
    values, (low, high) = sample(name, 20_000, dtype=dtype).astype(float), DISTRIBUTIONS[name].support()
    assert low <= values.min() < values.max() <= high
    assert stats.ks_1samp(values, DISTRIBUTIONS[name].cdf, method="asymp").statistic < 0.015


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
def test_narrow_uniform_values_stay_below_one(dtype):
    assert 0.99 < float(sample("RandomUniform", 100_000, dtype=dtype).max()) < 1


@pytest.mark.parametrize("name", INTEGER_OPS)
def test_integers_cover_a_half_open_range_evenly(name):
    values, counts = np.unique(sample(name, 20_000, np.int32(-2), np.int32(2)), return_counts=True)
    assert_array_equal(values, [-2, -1, 0, 1])
    assert_allclose(counts, 5000, rtol=0.05)
    widest = sample(name, 100, np.int64(-(2**63)), np.int64(2**63 - 1))
    assert widest.min() < -(2**62) < 2**62 < widest.max()


@pytest.mark.parametrize("name", INTEGER_OPS)
def test_an_empty_range_serves_only_an_empty_draw(name):
    assert sample(name, 0, np.int32(3), np.int32(3)).shape == (0,)
    with pytest.raises(InvalidArgumentError, match=r"\[3, 3\)"):
        sample(name, 1, np.int32(3), np.int32(3))


def test_stateless_values_depend_on_the_seed_alone():
    pairs = [(0, 0), (0, 1), (1, 0), (2**32, 0), (-1, 0), (0, -1)]
    first, again = ([sample("StatelessRandomNormal", 4, seed=pair).tobytes() for pair in pairs] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(pairs)


def test_seeded_draws_share_a_lane_and_unseeded_ones_have_none():
    names = [
        "RandomUniform",
        "RandomStandardNormal",
        "TruncatedNormal",
        "RandomUniformInt",
        "RandomShuffle",
        "Multinomial",
    ]
    assert all(OPS[name].strand({"seed": 0, "seed2": 0}) is None for name in names)
    strands = {OPS[name].strand({"seed": a, "seed2": b}) for name in names for a, b in [(0, 1), (1, 0), (1, 0)]}
    assert len(strands - {None}) == 2 * len(names)


def test_a_shuffle_moves_whole_rows():
    rows = np.arange(40).reshape(20, 2)
    [shuffled] = evaluate("RandomShuffle", rows, seed=1)
    assert shuffled.tolist() != rows.tolist()
    assert sorted(shuffled.tolist()) == rows.tolist()


@pytest.mark.parametrize("classes", [1, 2, 5, 8])
def test_classes_are_drawn_by_their_softmax(classes):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(classes), 3)
    [drawn] = evaluate("Multinomial", np.log(probabilities) + 1000, np.int32(20_000), seed=1)
    assert_allclose([np.bincount(row, minlength=classes) / 20_000 for row in drawn], probabilities, atol=0.015)


def test_classes_without_a_finite_logit_are_never_drawn():
    [drawn] = evaluate("Multinomial", np.float32([[inf, 0, 0], [nan, 0, -inf], [-inf] * 3]), np.int32(100), seed=1)
    assert [set(row) for row in drawn.tolist()] == [{1, 2}, {1}, {3}]
