"""A traced call gives what the plain one would give now, traces again, or says why it cannot."""

import collections
import copy
import datetime
import gc
import itertools
import pickle
import queue
import random
import time
import types
import warnings

import numpy as np
import pytest
import scipy.stats

import teletensor as tt
import teletensor.numpy
from tests.support.helpers import assert_same, tensor_counts

pytestmark = pytest.mark.one_worker


class Model:
    def __init__(self, weights):
        self.weights, self.training = weights, True
        self.step = tt.function(self.bump)

    def bump(self):
        self.weights += 1

    @tt.function
    def predict(self, x):
        return x * 2 if self.training else x


@tt.function
def doubled(x):
    return x * 2


def test_a_flag_that_goes_back_and_forth_is_traced_once_each_way(session, traces):
    model, x = Model(None), session.put(1)
    for model.training in [True, False] * 20:
        assert model.predict(x).item() == 1 + model.training
    assert len(traces) == 2


def test_a_trace_for_a_replaced_tensor_lets_go_of_it(session):
    state = types.SimpleNamespace()
    read = tt.function(lambda: state.weights + 0)
    gc.disable()
    try:
        for value in range(4):
            state.weights = session.put(value)
            assert read().item() == value
        assert sum(tensor_counts(session)) == 1
    finally:
        gc.enable()


def test_a_copy_of_a_model_has_a_step_of_its_own(session):
    model = Model(session.put([0]))
    model.step()
    twin = copy.deepcopy(model)
    twin.step()
    assert (model.weights.item(), twin.weights.item()) == (1, 2)
    assert copy.deepcopy(doubled) is doubled


def test_a_traced_function_can_be_pickled(session):
    model = Model(None)
    twin, function, method = pickle.loads(pickle.dumps((model, doubled, model.predict)))
    twin.weights, twin.training = session.put([0]), False
    twin.step()
    assert function is doubled
    assert (twin.weights.item(), method(twin.weights).item()) == (1, 1)


def assert_warns_once(match, call, times):
    """Returns the results of the calls."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [call(number) for number in range(times)]
    assert [(it.category, it.filename) for it in caught] == [(tt.TraceWarning, __file__)]
    assert match in str(caught[0].message)
    return results


def impure_functions():
    rng, legacy, own = np.random.default_rng(), np.random.RandomState(), random.Random()
    count, items, squares = itertools.count(), iter([1, 2, 3]), (number**2 for number in range(9))
    waiting, normal = queue.Queue(), np.random.normal
    list(map(waiting.put, range(3)))
    yield "draws from `rng`", lambda: rng.normal()
    yield "draws from `rng`", lambda: rng.spawn(1)[0].normal()
    yield "draws from `legacy`", lambda: legacy.rand()
    yield "draws from `own`", lambda: own.gauss()
    yield "draws from np.random", lambda: np.random.rand()
    yield "draws from np.random", lambda: normal()
    yield "draws from np.random", lambda: scipy.stats.norm.rvs()
    yield "draws from `random", lambda: random.random()
    yield "draws from `random", lambda: random.uniform(0, 1)
    yield "entropy", lambda: np.random.default_rng().normal()
    yield "entropy", lambda: random.Random().random()
    yield "calls perf_counter()", lambda: time.perf_counter()
    yield "calls datetime.now()", lambda: datetime.datetime.now().timestamp()
    yield "takes from `count`", lambda: next(count)
    yield "takes from `items`", lambda: next(items)
    yield "takes from `squares`", lambda: next(squares)
    yield "takes from `waiting`", lambda: waiting.get()


@pytest.mark.parametrize(("match", "read"), list(impure_functions()))
def test_what_differs_on_each_call_still_does_and_is_warned_of(session, match, read):
    f, x = tt.function(lambda x: x + read()), session.put(0.0)
    results = assert_warns_once(match, lambda _: f(x).item(), 1)
    assert len({*results, f(x).item(), f(x).item()}) == 3


def test_a_clock_that_the_garbage_collector_reads_is_not_the_functions(session, traces):
    class Timed:
        def __del__(self):
            time.time()

    def f(x):
        cycle = Timed()
        cycle.itself = cycle
        del cycle
        gc.collect(1)
        return x + (time.time() if x.ndim else 1)  # Only a function that names a clock is watched.

    gc.callbacks.append(callback := lambda *_: time.perf_counter())
    try:
        traced = tt.function(f)
        assert [traced(session.put(number)).item() for number in range(2)] == [1, 2]
    finally:
        gc.callbacks.remove(callback)
    assert len(traces) == 1


def test_a_draw_from_numpys_stream_on_a_worker_makes_a_plain_call(session):
    rng = teletensor.numpy.random.default_rng(0)
    f = tt.function(lambda: rng.normal(size=2))
    results = assert_warns_once("draws from NumPy's stream", lambda _: f().numpy(), 3)
    np.testing.assert_array_equal(results, np.random.default_rng(0).normal(size=(3, 2)))


def test_a_counter_that_the_function_reads_keeps_counting(session):
    state = types.SimpleNamespace(t=0)

    @tt.function
    def corrected(x):
        state.t += 1
        return x * state.t

    assert assert_warns_once("changes `state.t`", lambda _: corrected(session.put(1)).item(), 5) == [1, 2, 3, 4, 5]


def test_buffers_that_the_function_swaps_are_swapped_on_each_call(session):
    pair = [session.put([0]), session.put([0])]

    @tt.function
    def step():
        pair[1][...] = pair[0] + 1
        pair.reverse()

    assert_warns_once("changes `pair", lambda _: step(), 5)
    assert [tensor.item() for tensor in pair] == [5, 4]


def test_a_flag_that_the_function_sets_is_set_by_each_call(session):
    state = types.SimpleNamespace()

    @tt.function
    def f(x):
        state.is_dirty = True
        return x + 1

    for _ in range(3):
        state.is_dirty = False
        f(session.put(1))
        assert state.is_dirty


def test_a_count_of_traces_is_no_reason_to_trace_and_is_logged(session, caplog):
    calls, shapes, totals = 0, [], collections.Counter()

    @tt.function
    def f(x):
        nonlocal calls
        calls += 1
        totals["elements"] += len(x)
        shapes.append(x.shape)
        return x + 1

    assert [f(session.put([number])).item() for number in range(4)] == [1, 2, 3, 4]
    assert (calls, shapes, totals["elements"]) == (1, [(1,)], 1)
    assert caplog.text.count("only when it is traced") == 1


def test_what_a_function_does_only_at_first_is_not_warned_of(session, traces):
    state, rng = types.SimpleNamespace(table=None), np.random.default_rng()

    def lazy(x):
        if state.table is None:
            state.table = rng.normal(size=2)
        return x + state.table

    def seeded(x):
        np.random.seed(0)
        return x + np.random.rand(2)

    class Context:
        def __init__(self, x):
            self.saved, self.mask = x, np.ones(2)

    def scratch(x):
        state.context = Context(x * 2)
        return state.context.saved * state.context.mask

    x = session.put([1.0, 2.0])
    for f in lazy, seeded, scratch:
        traced = tt.function(f)
        for result in [traced(x) for _ in range(12)]:
            assert_same(result, f(x).numpy())
    assert len(traces) == 6


def test_a_function_that_keeps_being_traced_says_why(session):
    config, x = {"rate": 0}, session.put(1)
    by_state, by_float, by_integer, by_shape = map(tt.function, [lambda: x * config["rate"], *[lambda it: x * it] * 3])
    results = assert_warns_once("`config['rate']`", lambda n: config.update(rate=n) or by_state().item(), 15)
    assert results == list(range(15))
    assert_warns_once("np.float32", lambda n: by_float(n / 2), 15)
    assert_warns_once("np.int64", by_integer, 20)
    assert_warns_once("shapes", lambda n: by_shape(np.ones(n)), 70)


def test_a_schedule_that_changes_now_and_then_is_not_warned_of(session):
    config, x = types.SimpleNamespace(), session.put(1)
    f = tt.function(lambda: x * config.rate)
    for config.rate in range(15):
        assert [f() for _ in range(10)][-1].item() == config.rate


def test_what_cannot_be_guarded_is_warned_of(session):
    table, array, x = [0] * 60_000, np.zeros(5_000_000), session.put(1)
    blind = {"50,000": lambda: x + max(table), "`array`": lambda: x + array.max(), "eval": lambda: x + eval("1")}
    for match, f in blind.items():
        traced = tt.function(f)
        assert_warns_once(match, lambda _, traced=traced: traced(), 2)
    options, traced = types.SimpleNamespace(), tt.function(lambda: x + max(table) + options.k)
    assert assert_warns_once("50,000", lambda k: vars(options).update(k=k) or traced().item(), 2) == [1, 2]
    array.flags.writeable = False
    assert tt.function(lambda: x + table[0] + len(table) + array.max())().item() == 60_001


def test_a_plain_call_runs_the_function_once_from_then_on(session):
    state = types.SimpleNamespace(t=0)

    @tt.function
    def fill(array):
        state.t += 1
        array[0] = state.t

    assert_warns_once("runs twice in this call", lambda _: fill(np.zeros(1)), 4)
    assert state.t == 5


@pytest.mark.parametrize("read", [lambda path: np.loadtxt(path), lambda path: float(path.read_text())])
def test_a_file_that_a_library_reads_is_read_each_time(session, tmp_path, read):
    path = tmp_path / "scale.txt"
    scaled = tt.function(lambda x: x * read(path))
    path.write_text("1")
    with pytest.warns(tt.TraceWarning, match="opens a file"):
        assert scaled(session.put(3)).item() == 3
    path.write_text("2")
    assert scaled(session.put(3)).item() == 6
