import copy
import json
import pickle

import numpy as np
import pytest

import teletensor as tt
import teletensor.array_api as xp
from tests.support.helpers import assert_same

DRAWS = {
    "random": (),
    "standard_normal": (),
    "uniform": (-1, 3),
    "normal": (5, 2),
    "lognormal": (0.5, 0.3),
    "laplace": (1, 2),
    "gumbel": (1, 2),
    "exponential": (3,),
    "gamma": (2, 3),
    "chisquare": (4,),
    "beta": (2, 5),
    "standard_t": (5,),
    "binomial": (10, 0.3),
    "geometric": (0.2,),
    "poisson": (4,),
    "integers": (-3, 4),
    "choice": (5,),
}


def test_draws_have_numpys_distributions_and_are_made_on_the_worker(session):
    size, ours, numpys = 20_000, xp.random.default_rng(0), np.random.default_rng(0)
    for name, parameters in DRAWS.items():
        actual, expected = (getattr(rng, name)(*parameters, size=size) for rng in (ours, numpys))
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        marks = np.quantile(expected, np.linspace(0, 1, 21))[:, None]
        assert_same(xp.mean(actual <= marks, axis=1), np.mean(expected <= marks, axis=1), atol=0.02, err_msg=name)
    assert session.stats().bytes_sent < size


def test_equal_seeds_give_equal_sequences_on_any_device(session):
    def sequence(rng, device=None):
        return np.array([rng.normal(size=4, device=device).numpy() for _ in range(3)])

    first = sequence(xp.random.default_rng(7))
    assert np.array_equal(first, sequence(xp.random.default_rng(7), session.devices[2]))
    others = [xp.random.default_rng(8), xp.random.default_rng(), *xp.random.default_rng(7).spawn(2)]
    assert len(np.unique([first, *map(sequence, others)])) == 5 * first.size


def test_the_default_generator_outlives_its_sessions(cluster):
    def draw():
        with tt.EagerSession(cluster):
            return xp.random.randn(2, 3).numpy()

    xp.random.seed(1)
    first, second = draw(), draw()
    xp.random.seed(1)
    assert np.array_equal(draw(), first)
    assert not np.isin(first, second).any()


def test_a_traced_function_continues_the_eager_sequence(connect):
    session = connect(placement_policy=tt.DevicePlacementPolicy.EXPLICIT)
    x = session.put(np.zeros(3), session.devices[1])

    def sequence(wrap):
        rng = xp.random.default_rng(0)
        noisy = wrap(lambda x: (rng.normal(x), rng.integers(1000, size=3)))
        first = [rng.random(3), *noisy(x), *noisy(x)]
        return np.array([*first, rng.random(3, device=x.device), *noisy(x)])

    eager = sequence(lambda f: f)
    assert len(np.unique(eager, axis=0)) == len(eager)
    assert np.array_equal(sequence(tt.function), eager)


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])
def test_a_generator_can_be_pickled_copied_and_restored(session, wrap):
    draw, rng = wrap(lambda rng: rng.random(3) + rng.normal(size=3)), xp.random.default_rng()
    first = draw(rng).numpy()
    rng.spawn(1)
    state = json.dumps(rng.bit_generator.state)
    twins = pickle.loads(pickle.dumps(rng)), copy.copy(rng), copy.deepcopy(rng)
    assert session.stats().round_trips == 1
    second, of_child = draw(rng).numpy(), rng.spawn(1)[0].random(3).numpy()
    assert not np.isin(first, second).any()
    for twin in twins:
        assert_same(draw(twin), second)
        assert_same(twin.spawn(1)[0].random(3), of_child)
    rng.bit_generator.state = json.loads(state)
    assert_same(draw(rng), second)

    draw, state = wrap(lambda: xp.random.rand(3)), xp.random.get_state()
    first = draw().numpy()
    xp.random.set_state(state)
    assert_same(draw(), first)
    for wrong in None, np.random.default_rng().bit_generator.state, state | {"state": [2**63, 0]}:
        with pytest.raises(ValueError, match="is not the state"):
            xp.random.set_state(wrong)


def test_a_generator_has_one_sequence_across_traces_and_sessions(connect):
    rng, eager = xp.random.default_rng(3), xp.random.default_rng(3)
    draw = tt.function(lambda x: rng.normal(x))
    for x in [connect().put(np.zeros(2)) for _ in range(2)] * 2:
        assert_same(draw(x), eager.normal(x).numpy())


@pytest.mark.parametrize("derive", [lambda rng: rng.spawn(1)[0], copy.deepcopy], ids=["spawn", "copy"])
def test_a_traced_function_that_derives_a_generator_is_called_as_it_is(session, derive):
    def sequence(wrap):
        rng = xp.random.default_rng(0)
        draw = wrap(lambda: rng.random(2) + derive(rng).random(2))
        return [draw().tolist() for _ in range(3)]

    with pytest.warns(tt.TraceWarning, match="outside"):
        assert sequence(tt.function) == sequence(lambda f: f)


def test_each_call_of_a_traced_function_returns_a_generator_of_its_own(session):
    def make():
        rng = xp.random.default_rng(1)
        return rng.random(), rng.random

    def sequence(make):
        calls = [make() for _ in range(3)]
        return [(float(first), float(draw())) for first, draw in calls * 2]

    with pytest.warns(tt.TraceWarning, match="outlives the call"):
        assert sequence(tt.function(make)) == sequence(make)


def test_a_generator_made_in_a_traced_function_starts_anew(session):
    draw = tt.function(lambda seed: xp.random.default_rng(seed).random(3))
    for _ in range(2):
        assert_same(draw(5), xp.random.default_rng(5).random(3).numpy())
    assert not np.isin(draw(None).numpy(), draw(None).numpy()).any()


def test_the_default_generator_works_in_traced_functions_of_one_session_after_another(cluster):
    draw, seeded = tt.function(lambda: xp.random.rand(2)), tt.function(lambda: (xp.random.seed(1), xp.random.rand(2)))
    xp.random.seed(1)
    with tt.EagerSession(cluster):
        first, second = draw().numpy(), draw().numpy()
        assert_same(seeded()[1], first)
        assert_same(seeded()[1], first)
        assert_same(xp.random.rand(2), second)
        xp.random.seed(1)
        assert_same(draw(), first)
    with tt.EagerSession(cluster):
        assert_same(draw(), second)
        assert len(np.unique([first, second, draw().numpy(), draw().numpy(), xp.random.rand(2).numpy()])) == 10


def test_dtype_device_and_shape_follow_the_arguments(connect):
    session = connect(placement_policy=tt.DevicePlacementPolicy.EXPLICIT)
    rng, (_, second, third) = xp.random.default_rng(0), session.devices
    loc = session.put([[0.0], [100.0]], second)
    noise = rng.normal(loc, [1, 2, 3], dtype="float32")
    assert (noise.shape, noise.dtype, noise.device) == ((2, 3), "float32", second)
    assert_same(noise > 50, np.repeat([[False], [True]], 3, axis=1))
    assert rng.uniform(0, np.ones(4), device=third).device is third
    with session.device(third):
        assert rng.permutation(4).device is third
    assert (rng.random().shape, xp.random.rand(2, dtype="bfloat16").dtype) == ((), "bfloat16")
    assert_same(xp.unique_values(rng.integers(254, 256, 99, "uint8")), np.uint8([254, 255]))
    assert_same(rng.integers(2**64 - 1, 2**64, dtype="uint64"), np.uint64(2**64 - 1))
    assert_same(rng.integers(session.put([3, 8]), [4, 9]), [3, 8])


def test_permutations_and_choices(session):
    rng, rows = xp.random.default_rng(0), np.arange(60).reshape(20, 3)
    x = session.put(rows)
    shuffled = x.copy()
    rng.shuffle(shuffled)
    for mixed in shuffled, rng.permutation(x), rng.choice(x, 20, replace=False):
        assert not np.array_equal(mixed.numpy(), rows)
        assert_same(xp.take(mixed, xp.argsort(mixed[:, 0]), axis=0), rows)
    assert_same(rng.choice(x, (2, 4), p=[0, 0, 1], axis=1), rows[:, np.full((2, 4), 2)])
    assert_same(rng.choice([4, 9], p=session.put(np.float32([0, 1]))), 9)


def test_a_multivariate_normal_has_its_mean_and_covariance(session):
    mean, cov = [1.0, -2.0], [[2.0, -1.0], [-1.0, 3.0]]
    points = xp.random.default_rng(0).multivariate_normal(mean, cov, 50_000)
    assert_same(xp.mean(points, axis=0), mean, atol=0.05)
    assert_same(xp.cov(points, rowvar=False), cov, atol=0.1)


def test_a_bad_draw_fails_alone(session):
    rng = xp.random.default_rng(0)
    for complaint, draw in {
        "must not be negative": lambda: rng.normal(0, -1),
        "no integer": lambda: rng.integers(3, 3),
        "4 cannot be drawn out of 3": lambda: rng.choice(3, 4, replace=False),
        "do not fit size": lambda: rng.uniform(np.zeros((2, 3)), size=3),
        "A seed is": lambda: xp.random.default_rng(-1),
        "do not sum to 1": lambda: rng.choice(2, p=[0.1, 0.2]).numpy(),
        "lam < 0": lambda: rng.poisson(-1).numpy(),
    }.items():
        with pytest.raises(ValueError, match=complaint):
            draw()
    assert 0 <= float(rng.random()) < 1
