import itertools

import numpy as np
import pytest
from scipy import special

import teletensor.array_api as xp
from teletensor.common.ops.families.special import FUNCTIONS, TAKE_COMPLEX
from tests.support.helpers import assert_same

UNIT = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3))


def test_every_function_of_the_table_is_scipys(session):
    for count, names in FUNCTIONS.items():
        for name in names:
            arguments = [np.int64(2), np.int64(5)][: count - 1]
            x = UNIT + 1 if name == "zeta" else UNIT
            for given in (x, x + 0.5j) if name in TAKE_COMPLEX else (x,):
                actual = getattr(xp.special, name)(*arguments, session.put(given))
                assert_same(actual, getattr(special, name)(*arguments, given), rtol=1e-12, err_msg=name)


def test_all_that_scipy_looks_for_is_there():
    from scipy.special._support_alternative_backends import __all__ as wanted

    assert set(wanted) <= set(xp.special.__all__)


def test_dtypes_promote_as_in_numpy(session):
    single = UNIT.astype("float32")
    assert_same(xp.special.xlogy(2, session.put(single)), special.xlogy(np.float32(2), single))
    assert_same(xp.special.gammaln(session.put([1, 5])), special.gammaln([1, 5]))
    assert_same(xp.special.expit(session.put(np.float16(0))), np.float16(0.5))
    assert_same(xp.special.multigammaln(session.put(UNIT + 1), 3), special.multigammaln(UNIT + 1, 3), rtol=1e-12)
    with pytest.raises(TypeError, match="real numbers"):
        xp.special.expit(session.put(1j))
    with pytest.raises(TypeError, match="takes 2 arguments"):
        xp.special.xlogy(UNIT)


def test_the_softmax_family_neither_overflows_nor_loses_small_terms(session):
    x = np.array([[1000, 1001, -np.inf], [0, -40, -50], [-2, -2, 5]])
    for name, axis in itertools.product(["softmax", "log_softmax", "logsumexp"], [None, 0, -1]):
        assert_same(getattr(xp.special, name)(session.put(x), axis), getattr(special, name)(x, axis), rtol=1e-12)
    for edge in ([-np.inf, -np.inf], [np.inf, 1], [np.nan, 1], [], [1j, 2]):
        assert_same(xp.special.logsumexp(session.put(edge)), special.logsumexp(edge), rtol=1e-12)
    assert_same(xp.special.logsumexp(session.put(x)[session.put(x) > 2000]), -np.inf)
    options = {"axis": 1, "b": np.array([1, -2, 0]), "keepdims": True, "return_sign": True}
    results = zip(xp.special.logsumexp(session.put(x), **options), special.logsumexp(x, **options), strict=True)
    for actual, expected in results:
        assert_same(actual, expected, rtol=1e-12, atol=1e-15)
