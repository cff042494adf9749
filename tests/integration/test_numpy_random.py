"""`teletensor.numpy.random` gives NumPy's own values, wherever they are drawn."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import teletensor as tt
import teletensor.numpy as tnp
from teletensor.common.ops.families.numpy_random import METHODS, pack_state
from tests.support.comparing import assert_alike, lines

pytestmark = pytest.mark.one_worker

SHARED = lines("""
    r.random(n) ; r.random() ; r.standard_normal((n, 1)) ; r.normal(1, 2, 3) ; r.normal() ; r.normal(v, 2, (n, 3))
    r.standard_cauchy(n) ; r.standard_exponential(n) ; r.gumbel(size=n) ; r.laplace(scale=v) ; r.logistic(1, size=n)
    r.chisquare(3, n) ; r.standard_t(v) ; r.exponential(size=n) ; r.rayleigh(v[0], n) ; r.pareto(2, n) ; r.power(2, n)
    r.weibull(2, n) ; r.beta(v, 2) ; r.binomial(9, v) ; r.gamma(2, size=n) ; r.lognormal(size=n) ; r.poisson(v * 40)
    r.standard_gamma(0.5, n) ; r.triangular(0, 1, 3, n) ; r.uniform(-1, high=[1, 2], size=(n, 2)) ; r.zipf(2, 5)
    r.permutation(n) ; r.permutation(4) ; r.permutation(m) ; r.permutation([5, 6, 7]) ; (r.shuffle(m), m)
    r.choice(n, n, False) ; r.choice(3, 5, p=v) ; r.choice(v) ; r.choice(v, (2, n), p=[0.5, 0.5, 0]) ; r.choice(3, p=v)
    r.multivariate_normal([0, 1], [[2, 1], [1, 2]], 4) ; r.dirichlet([1, 2], 3)
""")
OF_GENERATORS = lines("""
    r.integers(7, size=n) ; r.integers(2, 9, n, "uint8") ; r.integers(2**64, size=n, dtype="uint64") ; r.integers(5)
    r.random(n, "float32") ; r.random(n + 1, dtype="float32") ; r.integers(1, 3, n, endpoint=True) ; r.random(out=m)
    r.choice(m, 5, axis=1) ; (r.shuffle(m, axis=1), m) ; r.permuted(m, axis=1) ; r.spawn(2)[1].random(n)
""")
OF_STATES = lines("r.rand(n, 2) ; r.randn(n + 1) ; r.randn() ; r.rand(2) ; r.randint(9, size=n) ; r.random_sample(n)")


def seeded_module(module):
    module.random.seed(3)
    return module.random


@pytest.mark.parametrize(
    ("make", "expressions"),
    [
        (lambda module: module.random.default_rng(3), SHARED + OF_GENERATORS),
        (lambda module: module.random.RandomState(3), SHARED + OF_STATES),
        (seeded_module, SHARED + OF_STATES),
        (lambda module: module.random.Generator(np.random.SFC64(3)), SHARED[:6]),
    ],
    ids=["default_rng", "RandomState", "module", "SFC64"],
)
def test_a_seeded_program_gets_numpys_values(session, make, expressions):
    def run(module):
        names = {"r": make(module), "n": 10_000, "v": module.array([0.2, 0.3, 0.5]), "m": module.eye(4, 3)}
        return [eval(expression, names) for expression in expressions]

    for expression, expected, actual in zip(expressions, run(np), run(tnp), strict=True):
        try:
            assert_alike(actual, expected, np.ndim(expected[-1] if type(expected) is tuple else expected) > 0, 0)
        except AssertionError as error:
            raise AssertionError(expression) from error


def test_every_method_of_the_op_is_compared():
    assert all(f"r.{name}(" in " ".join(SHARED + OF_GENERATORS + OF_STATES) for name in METHODS)


@pytest.mark.current_workers
def test_a_large_draw_is_made_on_the_worker_and_a_single_number_here(session):
    generator = tnp.random.default_rng(0)
    assert type(generator.random()) is float
    assert generator.normal(size=(1000, 1000)).shape == (1000, 1000)
    stats = session.stats()
    assert (stats.ops, stats.round_trips) == (1, 1)
    assert stats.bytes_sent < 100


def test_a_bad_parameter_raises_at_the_call_and_the_stream_goes_on(session):
    generator = tnp.random.default_rng(0)
    with pytest.raises(ValueError, match="scale < 0"):
        generator.normal(0, tnp.array([1.0, -1.0]))
    assert generator.random() == np.random.default_rng(0).random()


def test_libraries_share_the_stream(session):
    def run(module):
        generator = module.random.default_rng(0)
        return generator.random(10_000), stats.norm.rvs(size=3, random_state=generator), generator.random(2)

    assert_alike(run(tnp), run(np), False, 0)


@pytest.mark.current_workers
def test_a_worker_refuses_a_state_that_would_never_give_a_value(session):
    for generator in np.random.default_rng(0), np.random.RandomState(0):
        state = np.zeros_like(pack_state(generator))
        values, _ = session.execute("ArrayNumpyRandom", [1], state, [], method="standard_normal", dtype="float64")
        with pytest.raises(tt.errors.InvalidArgumentError, match="no state of"):
            values.numpy()


@pytest.mark.parametrize("kind", ["default_rng", "RandomState"])
@pytest.mark.parametrize("twin_of", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_pickled_or_copied_generator_goes_on_as_numpys_does(session, kind, twin_of):
    def draws(module):
        rng = getattr(module.random, kind)(3)
        rng.standard_normal(9001)  # An odd count leaves a RandomState with a spare value.
        twin = twin_of(rng)
        assert type(twin) is type(rng)
        return [it.standard_normal(size) for it in (twin, rng) for size in (3, 9000)]

    for ours, numpys in zip(draws(tnp), draws(np), strict=True):
        np.testing.assert_array_equal(ours.numpy(), numpys)


def test_a_draw_that_waits_holds_up_only_the_generators_with_its_state(session):
    slow, other, numpys = tnp.random.default_rng(0), tnp.random.default_rng(1), np.random.default_rng(0)
    area, has_begun = tt.StagingArea(["float64"]), threading.Event()

    class Size:
        def __index__(self):  # A draw reads its size under its lock.
            has_begun.set()
            area.peek()
            return 9000

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(lambda: slow.random((Size(),)))
        has_begun.wait()
        second = pool.submit(lambda: tnp.random.Generator(slow.bit_generator).random(9000))
        np.testing.assert_array_equal(other.random(9000).numpy(), np.random.default_rng(1).random(9000))
        area.put([0.0])
    for draw in first, second:
        np.testing.assert_array_equal(draw.result().numpy(), numpys.random(9000))


def test_a_seed_may_be_a_tensor(session):
    for expression in lines("""
        r.default_rng(s[0]) ; r.default_rng(s) ; r.default_rng([s[1], 7]) ; r.Generator(r.PCG64(s[0]))
        r.Generator(r.Philox(key=s[1])) ; r.RandomState(r.MT19937(seed=s)) ; r.RandomState(s[0]) ; r.RandomState(s)
        r.default_rng(r.SeedSequence(s[0], spawn_key=(s[1],)).spawn(1)[0])
    """):
        ours, theirs = (eval(expression, {"r": it.random, "s": it.array([3, 5])}) for it in (tnp, np))
        assert ours.random(2).tolist() == theirs.random(2).tolist(), expression

    class Subclass(tnp.random.PCG64):
        pass

    bits = tnp.random.PCG64(1)
    assert (type(bits), type(Subclass(1))) == (np.random.PCG64, Subclass)
    assert [isinstance(bits, it) for it in (tnp.random.PCG64, tnp.random.SFC64, Subclass)] == [True, False, False]
    assert pickle.loads(pickle.dumps(tnp.random.PCG64)) is tnp.random.PCG64
