"""A traced function gives what the plain one gives."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import gc
import types

import numpy as np
import pytest

import teletensor as tt
import teletensor.array_api as xp
from tests.support.helpers import assert_same, failing, tensor_counts
from tests.support.programs import NumpyProgram
from tests.support.sweeps import sweep


def counted(f):
    """`f`, traced, with the number of times that its code has run in `.runs`."""

    def body(*args, **kwargs):
        traced.runs += 1
        return f(*args, **kwargs)

    traced = tt.function(body)
    traced.runs = 0
    return traced


def test_it_traces_once_per_signature(session):
    scale = counted(lambda x, by=2: x * by)
    for value in [1.0, 2.0], [3.0, 4.0]:
        assert_same(scale(session.put(value)), np.multiply(value, 2))
    data = session.put(np.arange(10.0))
    for start in range(8):
        assert_same(scale(data[start : start + 2]), [2.0 * start, 2.0 * start + 2])
    assert scale.runs == 1
    others = [(session.put([1]),), (session.put([1.0]),), (data[:2].to_device(session.devices[1]),)]
    others += [(data, by) for by in (1, 1.0, True, 0.0, -0.0, float("nan"))]
    for arguments in others * 2:
        assert_same(scale(*arguments), arguments[0].numpy() * (*arguments, 2)[1])
    assert scale.runs == 1 + len(others)


def test_numpy_arguments_are_fed_and_follow_the_tensors(session):
    weights = session.put(np.ones((100, 2), "float32"), session.devices[1])
    apply = counted(lambda batch, rate: batch @ weights * rate)
    for step in range(3):
        result = apply(np.full(100, step, "float32"), np.float32(step))
        assert_same(result, np.full(2, 100 * step**2, "float32"))
    assert (apply.runs, result.device) == (1, session.devices[1])
    assert not any(worker.peer_bytes_sent for worker in session.stats().workers)


def test_nests_go_in_and_come_out(session):
    pair = collections.namedtuple("pair", "left right")
    f = tt.function(lambda nest, *, name: {name: pair(nest["a"][0] + 1, [None, nest["b"].right * 2])})
    result = f({"a": [session.put(1)], "b": pair("text", session.put(2))}, name="sum")["sum"]
    assert (result.left.item(), result.right[0], result.right[1].item()) == (2, None, 4)
    with pytest.raises(TypeError, match="recognize"):
        f({1, 2}, name="")


def test_a_call_never_waits_and_spans_workers(connect):
    session = connect(placement_policy=tt.DevicePlacementPolicy.EXPLICIT)
    first, second, _ = session.devices

    @tt.function
    def relay(x):
        with session.device(second):
            y = x.to_device(second) + xp.ones(2)
        return (y * 2).to_device(first)

    x = session.put(np.zeros(2))
    for _ in range(3):
        x = relay(x)
    assert session.stats().round_trips == 0
    assert x.device is first
    assert_same(x, [14.0, 14.0])


def test_the_callers_scope_counts(session):
    double, x = tt.function(lambda x: x * 2), session.put(1)
    for device in session.devices:
        with session.device(device):
            assert double(x).device is device


def test_captured_tensors_are_read_anew_and_written_to(session):
    weights, log = session.put(np.ones(4)), session.put(np.zeros(2))
    tail = weights[2:]

    def step(x):
        log[0] += tail.sum()
        return x + weights.sum()

    traced = counted(step)
    assert traced(session.put(0.0)).item() == 4
    weights[3] = 10
    assert traced(session.put(0.0)).item() == 13
    assert_same(log, [13.0, 0.0])
    assert traced.runs == 1


def test_a_name_that_is_bound_to_another_tensor_is_noticed(session):
    weights = session.put(1)
    read = tt.function(lambda: weights + 0)
    assert read().item() == 1
    weights = weights + 1
    assert read().item() == 2


def test_writes_to_arguments_reach_the_caller(session):
    def update(whole, part, index):
        whole += 1
        part[index] = -whole[:2].T
        return whole, part[::-1]

    traced, base = counted(update), np.zeros((3, 4))
    for row in range(3):
        expected = [np.arange(3.0), base.copy()]
        actual = list(map(session.put, expected))
        returned = traced(actual[0], actual[1][row, ::-1], session.put([0, 2]))
        update(expected[0], expected[1][row, ::-1], [0, 2])[1][1] = returned[1][1] = 9
        assert returned[0] is actual[0]
        for tensor, array in zip(actual, expected, strict=True):
            assert_same(tensor, array)
    assert traced.runs == 1


def test_arguments_that_overlap_see_each_others_writes(session):
    @tt.function
    def shift(target, source):
        target[0] = 5
        return source.sum()

    x, array = session.put([1, 1]), np.ones(2, int)
    assert shift(x, session.put([1, 1])).item() == 2
    with pytest.warns(tt.TraceWarning, match="called as it is.*shares its base"):
        assert shift(x[::-1], x).item() == 10
    assert shift(array, x).item() == 10
    assert list(array) == [5, 1]


def test_a_bad_index_raises_at_the_call_and_the_argument_keeps_its_value(session):
    x = session.put([1, 2])
    write = tt.function(lambda x, index: x.__setitem__(index, 0))
    with pytest.raises(IndexError, match="index 2"):
        write(x, session.put(2))
    write(x, session.put(1))
    assert_same(x, [1, 0])


@pytest.mark.parametrize(
    ("position", "round_trips"), [(np.int64, 0), (lambda at: np.array([at]), 0), (lambda at: xp.asarray(at), 1)]
)
@pytest.mark.parametrize("length", [4, 2000])
def test_many_writes_by_an_index_take_at_most_one_round_trip(session, position, round_trips, length):
    caches = [xp.zeros((3, length), device=device) for device in session.devices[:2] * 3]

    @tt.function
    def store(at, value):
        for cache in caches:
            cache[:, at] = value

    for at in range(3):
        before = session.stats().round_trips
        store(position(at), np.float64(at + 1))
        assert session.stats().round_trips - before == round_trips
    for at in length, -length - 1:
        with pytest.raises(IndexError, match=f"index {at} is out of bounds"):
            store(position(at), np.float64(9))
    for cache in caches:
        assert_same(cache[:, :4], np.tile([1.0, 2, 3, 0], (3, 1)))
    session.sync()


def test_a_value_from_before_a_write_is_still_there(session):
    @tt.function
    def swap(x):
        before, elsewhere = x.copy(), x.to_device(session.devices[1])
        x[0] += 1
        return before, elsewhere

    x = session.put(np.zeros(100))
    for step in range(3):
        assert [tensor[0].item() for tensor in (*swap(x), x)] == [step, step, step + 1]


def test_constants_start_afresh_on_each_call(session):
    @tt.function
    def count(x):
        totals = xp.asarray(np.zeros(1000)), xp.zeros(3)
        for total in totals:
            total[0] += x
        return totals

    for _ in range(3):
        assert [total[0].item() for total in count(session.put(1.0))] == [1, 1]


def test_shapes_may_depend_on_data(session):
    @tt.function
    def positives(x, total):
        total += x[x > 0][::2].sum()
        x[x < 0] *= -10
        return x[x > 1]

    x, total = session.put([1, -2, 3, 4]), session.put(0)
    assert_same(positives(x, total), [20, 3, 4])
    assert total.item() == 5


def test_variables_update_in_order(session):
    counter, history = tt.Variable(0), tt.Variable([0, 0], device=session.devices[1])

    def tick(log):
        before = counter.read_value()
        counter.assign_add(1)
        log.assign(xp.stack([before, counter]))

    traced = counted(tick)
    for _ in range(5):
        traced(history)
    assert (counter.item(), list(history.numpy()), traced.runs) == (5, [4, 5], 1)


def test_random_values_differ_from_call_to_call(cluster):
    with tt.EagerSession(cluster):  # The default generator keeps its count there until the session ends.
        generator = xp.random.default_rng(0)
        draw = tt.function(lambda: (generator.normal(size=3), xp.random.rand(3)))
        values = np.array([[tensor.numpy() for tensor in draw()] for _ in range(3)])
        assert len(np.unique(values)) == values.size
        eager = xp.random.default_rng(0)
        np.testing.assert_array_equal(values[:, 0], [eager.normal(size=3).numpy() for _ in range(3)])


@pytest.mark.parametrize(
    "read",
    [float, bool, np.asarray, lambda x: x.numpy(), lambda x: x.item(), lambda x: range(x), lambda x: len(x[x > 0])],
)
def test_reading_a_value_raises(session, read):
    captured = session.put(1)
    for f in read, lambda _: read(captured):
        with pytest.raises(tt.errors.FailedPreconditionError, match=r"tt\.function"):
            tt.function(f)(session.put(1))
    assert captured.item() == 1


def test_what_cannot_be_traced_says_so(session):
    area, escaped = tt.StagingArea(["int64"]), []
    files = lambda x: tt.save({"x": x}, "x"), lambda _: tt.load("x")
    for f in tt.Variable, area.put, lambda _: area.get(), lambda _: session.run(tt.Graph(), []), *files:
        with pytest.raises(tt.errors.FailedPreconditionError, match="only once"):
            tt.function(f)(session.put(1))
    tt.function(escaped.append)(session.put(1))
    for use in lambda: escaped[0] + 1, escaped[0].numpy, tt.function(lambda: escaped[0] + 1):
        with pytest.raises(tt.errors.FailedPreconditionError, match="comes from tracing"):
            use()


def test_a_trace_that_raises_changes_nothing(session):
    x = session.put([1])

    @tt.function
    def broken():
        x[0] = 2
        raise KeyError

    with pytest.raises(KeyError):
        broken()
    assert_same(x + 1, [2])


def test_a_failure_names_the_line_inside_the_function(connect):
    def divide(x):
        return x.device.session.execute("FloorDiv", x, x)[0]

    line = f"test_function.py:{divide.__code__.co_firstlineno + 1}"
    with pytest.raises(ValueError, match=line):
        tt.function(divide)(connect().put(0)).numpy()
    with pytest.raises(ValueError, match=line):
        tt.function(divide)(connect(asynchronous=False).put(0))
    with pytest.raises(ValueError, match="division by zero"):
        tt.function(abs)(failing(connect())).numpy()


def test_functions_nest_and_serve_as_methods(session):
    @dataclasses.dataclass
    class Layer:
        weights: tt.Tensor

        @tt.function
        def __call__(self, x):
            return x * self.weights

    layers = Layer(session.put(2)), Layer(session.put(3))
    assert [layer(session.put(1)).item() for layer in layers] == [2, 3]
    assert tt.function(lambda x, inner: inner[0](inner[1](x)))(session.put(1), layers).item() == 6
    del layers
    gc.collect()
    assert not any(tensor_counts(session))


def test_one_function_serves_several_sessions(connect):
    ones = tt.function(lambda: xp.ones(2))
    for _ in range(2):
        session = connect()
        assert ones().device.session is session


@pytest.mark.parametrize("seed", sweep(range(40), quick=range(3)))
def test_random_programs(session, seed):
    program = NumpyProgram(seed, session.devices, traceable=True)
    local, remote = [array.copy() for array in program.local], [tensor.copy() for tensor in program.remote]
    for _ in range(40):
        program.advance()

    def run(live):
        live = list(live)
        for step in program.steps:
            step(live)
        return live

    traced = counted(run)
    for _ in range(2):
        expected, actual = run(local), traced(remote)
        for live in expected, actual:
            live[-1][...] += 1  # Reaches whatever the result is a view of.
        for tensor, array in zip(actual, expected, strict=True):
            assert_same(tensor, array)
    assert traced.runs == 1


def test_an_attribute_or_item_that_is_bound_anew_is_noticed(session):
    @dataclasses.dataclass(slots=True)
    class Layer:
        weights: object

        def apply(self, x):
            return x * self.weights

    model = types.SimpleNamespace(layers=[{"first": Layer(session.put(1))}], unused=session.put(0))
    predict = counted(lambda x: model.layers[0]["first"].apply(x))
    for weights in (
        session.put(2),
        tt.Variable(3),
        tt.Variable(4),
        np.array(5),
        np.array(6),
        session.put([1, 7])[1, ...],
    ):
        model.layers[0]["first"].weights = weights
        assert predict(session.put(1)).item() == weights.item()
    model.layers = [{"first": Layer(session.put(8))}]
    for _ in range(2):
        model.unused = model.unused + 1
        assert predict(session.put(1)).item() == 8
    assert predict.runs == 7


def test_a_captured_numpy_array_that_changes_is_noticed(session):
    data = np.zeros((3, 2), "int8")
    add = counted(lambda x, row: x + data[0] + row)
    for step in range(4):
        data[0], data[1] = step // 2, step
        assert_same(add(session.put(0.0), data[1]), [step // 2 + step + 0.0] * 2)
    assert add.runs == 2


def test_state_must_be_updated_in_place(session):
    state, g = types.SimpleNamespace(m=session.put([0.0]), lazy=None), session.put(1.0)

    def rebinding(g):
        state.m = 0.9 * state.m + g

    @tt.function
    def lazy(g):
        state.lazy = xp.zeros_like(g) if state.lazy is None else state.lazy
        state.lazy += g

    @tt.function
    def scratch(g):
        state.activation = g * 2
        return state.activation + 1

    with pytest.raises(tt.errors.FailedPreconditionError, match="in place"):
        tt.function(rebinding)(g)
    lazy(g)
    with pytest.raises(tt.errors.FailedPreconditionError, match="in place"):
        lazy(g)
    assert [scratch(g + step).item() for step in range(3)] == [3, 5, 7]
    assert state.activation.item() == 6


def test_changes_to_lists_and_dicts_among_the_arguments_reach_the_caller(session):
    def step(state, log):
        state["w"] = state["w"] * 2
        state["pair"].reverse()
        log[:] = [state["w"][0]]
        return state

    pair, log = [session.put(0), session.put(1)], [session.put([0])[0]]
    state, traced = {"w": session.put([1]), "pair": pair}, counted(step)
    for _ in range(3):
        assert traced(state, log) is state
    assert state["pair"] is pair
    assert [tensor.item() for tensor in (state["w"], *pair, *log)] == [8, 1, 0, 8]
    assert traced.runs == 1


def test_kinds_of_dict_keep_their_ways(session):
    f = tt.function(lambda default, counter: default["missing"] + counter["a"])
    assert f(collections.defaultdict(int), collections.Counter(a=session.put(2))).item() == 2


@pytest.mark.parametrize("inside", [lambda x: x, lambda x: x.T])
@pytest.mark.parametrize("outside", [lambda x: x, lambda x: x.T, lambda x: x[1:], lambda x: x[:, :2]])
@pytest.mark.filterwarnings("ignore:.*not row-major:teletensor.TraceWarning")
def test_a_reshape_of_an_argument_is_a_view_when_it_is_in_numpy(session, outside, inside):
    def write(x):
        inside(x).reshape(-1)[1] = -1

    expected = np.arange(9).reshape(3, 3)
    actual = session.put(expected)
    write(outside(expected))
    tt.function(write)(outside(actual))
    assert_same(actual, expected)


def test_operators_work_in_place_on_shapes_that_depend_on_data(session):
    @tt.function
    def scale(x, by):
        x[x > 0] *= by[by > 0]

    x = session.put([1, -1, 2])
    scale(x, session.put([0, 3, 4]))
    assert_same(x, [3, -1, 8])
    x = session.put([1, -1, -1])
    with pytest.raises(tt.errors.InvalidArgumentError):
        scale(x, session.put([0, 3, 4]))
    assert_same(x, [1, -1, -1])


def test_calls_in_several_threads_lose_no_write(session):
    x = session.put(np.zeros(4, int))
    count = tt.function(lambda at: x[at : at + 1].__iadd__(1))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda at: [count(at) for _ in range(100)], range(4)))
    assert_same(x, [100] * 4)


def test_a_large_tensor_survives_a_bad_index(session):
    cache = xp.zeros((100, 1000))

    @tt.function
    def store(position, row):
        cache[position + 1] = cache[position] + row

    for position in range(3):
        store(np.int64(position), np.ones(1000))
    with pytest.raises(IndexError, match="index 100"):
        store(np.int64(99), np.ones(1000))
    assert_same(cache[:5, 0], [0.0, 1.0, 2.0, 3.0, 0.0])


def test_a_selection_and_its_view_still_alias_when_they_are_returned(session):
    f = tt.function(lambda x: ((kept := x[x > 1]), kept[1:]))
    for expectation in pytest.warns(tt.TraceWarning, match="called as it is"), contextlib.nullcontext():
        with expectation:
            kept, tail = f(session.put(np.arange(5)))
        tail += 10
        assert kept.tolist() == [2, 13, 14]
