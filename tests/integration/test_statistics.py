import itertools
import warnings

import numpy as np
import pytest

import teletensor.array_api as xp
from tests.support.helpers import assert_same

pytestmark = pytest.mark.one_worker

RANDOM = np.random.default_rng(0)
CLEAN = RANDOM.normal(size=(3, 4, 5)) * 10
GAPPY = np.where(RANDOM.random(CLEAN.shape) < 0.2, np.nan, CLEAN)
GAPPY[1, :, 2] = np.nan


def check(session, name, *arguments, **options):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        expected = getattr(np, name)(*arguments, **options)
    remote = [session.put(x) if isinstance(x, np.ndarray) else x for x in arguments]
    assert_same(getattr(xp, name)(*remote, **options), expected, rtol=1e-5, err_msg=f"{name} {options}")


@pytest.mark.parametrize("x", [GAPPY, GAPPY.astype("float32"), CLEAN.astype("int16")], ids=lambda x: x.dtype.name)
def test_reductions_are_numpys(session, x):
    for axis, keepdims in [(None, False), (None, True), (1, False), (-1, True), ((2, 0), True)]:
        for name in ("median", "nanmedian", "nanmin", "nanmax", "nansum", "nanmean", "nanvar", "average"):
            check(session, name, x, axis=axis, keepdims=keepdims)
        check(session, "nanstd", x, axis=axis, keepdims=keepdims, ddof=3)
        check(session, "quantile", x, 0.3, axis=axis, keepdims=keepdims)
        check(session, "nanpercentile", x.astype("float64"), [0, 45, 100], axis=axis, keepdims=keepdims)


def test_bfloat16_stays_bfloat16(session):
    x = session.put(np.array([1, np.nan, 3], "bfloat16"))
    for name, value in {"nanmin": 1, "nanmax": 3, "nansum": 4, "nanmean": 2, "nanmedian": 2, "nanstd": 1}.items():
        assert_same(getattr(xp, name)(x), np.array(value, "bfloat16"))


def test_quantile_methods_are_numpys(session):
    for x, method in itertools.product([CLEAN, CLEAN.astype("int8")], ["nearest", "inverted_cdf", "hazen", "midpoint"]):
        check(session, "quantile", x, np.array([0.1, 0.5]), axis=0, method=method)
    check(session, "percentile", CLEAN.astype("float32"), [20.0])
    check(session, "median", np.array([1, np.inf, np.inf]))
    check(session, "median", np.ones((2, 0)), axis=1)


def test_weighted_and_joint_statistics_are_numpys(session):
    check(session, "average", CLEAN, 1, np.arange(4))
    check(session, "average", CLEAN, (2, 0), np.arange(15).reshape(5, 3))
    check(session, "average", CLEAN.astype("int32"), None, abs(CLEAN).astype("int32"))
    for name in ("cov", "corrcoef"):
        check(session, name, CLEAN[0, 0].astype("float32"))
        check(session, name, CLEAN[0] + 1j * CLEAN[1])
        check(session, name, CLEAN[0], CLEAN[1, :, 0], rowvar=False)
    check(session, "cov", CLEAN[0], bias=True)
    for mode, size in itertools.product(["full", "same", "valid"], [1, 4, 7]):
        check(session, "convolve", CLEAN[0, 0], np.arange(size), mode=mode)


def test_bincount_is_numpys(session):
    labels = np.array([3, 0, 3, 1], "uint8")
    check(session, "bincount", labels)
    check(session, "bincount", labels > 0, minlength=5)
    check(session, "bincount", labels, CLEAN[0, :, 0].astype("float32"), minlength=2)
    check(session, "bincount", labels[:0])
    with pytest.raises(ValueError, match="negative"):
        xp.bincount(session.put([1, -1])).numpy()
    with pytest.raises(MemoryError, match=r"needs 8\.0 PiB"):
        xp.bincount(session.put([2**50])).numpy()


def test_wrong_arguments_raise_at_the_call(session):
    x = session.put(CLEAN)
    with pytest.raises(ValueError, match="from 0 to 1"):
        xp.quantile(x, 1.5)
    with pytest.raises(ValueError, match="do not fit axis 0"):
        xp.average(x, 0, np.ones(4))
    with pytest.raises(TypeError, match="counts integers"):
        xp.bincount(x[0, 0])
