import numpy as np
import pytest
from scipy import stats

from tests.support.ops.calls.philox import DISTRIBUTIONS
from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.examples import i32, result

STREAM = np.uint64([1]), np.uint64([2, 3]), np.int32(1)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_the_bits_are_philox(word, expected):
    stream = np.uint64([word]), np.uint64([word, word]), np.int32(1)
    assert values_of("StatelessRandomUniformFullIntV2", i32(4), *stream, dtype="uint32") == [expected]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_values_follow_their_distribution_and_do_not_depend_on_the_shape(name, dtype):
    values = result(name, i32(50_001), *STREAM, dtype=dtype)
    assert stats.ks_1samp(values.astype(float), DISTRIBUTIONS[name].cdf, method="asymp").statistic < 0.01
    assert values_of(name, i32(7), *STREAM, dtype=dtype) == [values[:7].tolist()]


def test_bad_draws_are_refused():
    assert_refused("alg must be 1", "StatelessRandomUniformV2", i32(1), *STREAM[:2], np.int32(2))
    assert_refused("counter must have shape", "StatelessRandomUniformV2", i32(1), STREAM[0], STREAM[0], STREAM[2])
    assert_refused("[3, 3)", "StatelessRandomUniformIntV2", i32(1), *STREAM, np.int32(3), np.int32(3))
