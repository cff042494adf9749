"""`tt.recover`: a failed write loses nothing, and a traced step changes all of a worker's tensors or none."""

import copy

import numpy as np
import pytest

import teletensor as tt
import teletensor.numpy as tnp
from teletensor import array_api as xp
from teletensor import errors
from tests.support.helpers import tensor_counts

SMALL, LARGE = 4, 768  # The larger square is written to in chains, and journaled when traced.


def square(size, dtype="float64"):
    return np.arange(size * size, dtype=dtype).reshape(size, size)


def failed_like(x, device=None):
    """A tensor that fails only on the worker."""
    session = x.device.session
    index = session.put(np.array([9]), device or x.device).copy()
    return session.put(np.ones(2, x.dtype), device or x.device)[index].sum() * np.ones(x.shape[-1], x.dtype)


def assert_spoilt(*tensors, error=errors.OutOfRangeError):
    for tensor in tensors:
        with pytest.raises(error, match=r"tt\.recover"):
            tensor.numpy()


def ids(tensors):
    return list(map(id, tensors))


def run(statement, **names):
    exec(statement, {"np": np, **names})


WRITES = [
    "p -= g",
    "p *= 2; p -= g; p += 1; p[0] = 5; p /= 3",
    "p[1:, ::2] += g[::2]",
    "p[0] = g",
    "p[...] = g",
    "row = p.T[1]; row *= g",
    "p[[0, 2]] = g",
    "p[p > 3] = g[0]",
    "np.add(p, g, out=p)",
    "np.add.at(p, [0, 0], g)",
    "np.copyto(p, g)",
    "p.fill(g[0])",
    "p -= g.astype(np.float32)",
    "p @= np.outer(g, g)",
    "p += 1; p -= p * g",
    "p[1:] -= 0.5 * p[:-1] * g + 1",
]


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("statement", WRITES)
def test_a_failed_write_loses_nothing(session, statement, size):
    expected, p = square(size), session.put(square(size))
    run("".join(step for step in statement.split("; ")[:1] if step in ("p *= 2", "p += 1")), p=expected)
    run(statement, p=p, g=failed_like(p, session.devices[size == SMALL]))
    view = p[1]
    assert_spoilt(p, view, p.sum())
    assert ids(tt.recover({"nested": [p, (view, 3)], "again": p})) == ids([p, view])
    p += 1
    np.testing.assert_array_equal(p.numpy(), expected + 1)
    np.testing.assert_array_equal(view.numpy(), expected[1] + 1)
    assert tt.recover(p) == []


def test_writes_that_take_two_ops_can_be_recovered(either_session):
    narrow, counts = either_session.put(np.float32([1, 2])), either_session.put(np.array([2, 3]))
    selected = narrow[narrow > 1]
    narrow += failed_like(either_session.put(np.zeros(2)))
    selected *= failed_like(narrow)[0]
    counts **= either_session.put(np.array([2, -1])).copy()
    assert_spoilt(narrow, selected)
    assert_spoilt(counts, error=errors.InvalidArgumentError)
    assert len(tt.recover(iter([narrow, selected, counts]))) == 3
    assert [it.tolist() for it in (narrow, selected, counts)] == [[1, 2], [2], [2, 3]]


def test_recover_leaves_all_else_alone(session):
    well, variable = session.put(np.ones(2)), tt.Variable(np.ones(2))
    never = failed_like(well)
    never += 1
    variable -= never
    assert tt.recover([well, never, variable, np.ones(2), None, "text", tt.StagingArea([np.int64])]) == []
    with pytest.raises(errors.OutOfRangeError) as raised:
        never.numpy()
    assert "tt.recover" not in str(raised.value)
    assert variable.numpy().tolist() == [1, 1]
    with pytest.raises(TypeError, match="not int"):
        tt.recover(3)


RESULTS = {
    "gradient of a slice": lambda x, bad: tt.grad(lambda w: (w[1:] * bad[1:]).sum())(x),
    "partial gradient": lambda x, bad: tt.grad(lambda w: w[0] * bad[0] + w[1])(x),
    "gradient in a dict": lambda x, bad: tt.grad(lambda p: p["w"][0][0] * bad[0] + p["w"][0][1])({"w": [x]})["w"][0],
    "apply_along_axis": lambda x, bad: np.apply_along_axis(lambda line: line * bad, 0, x),
    "piecewise": lambda x, bad: tnp.piecewise(x, [x > 1], funclist=[bad[0]]),
    "polydiv": lambda x, bad: np.polydiv(x, bad[:2])[0],
    "normal": lambda x, bad: xp.random.default_rng(0).normal(bad),
    "copy": lambda x, bad: bad.copy(),
    "deepcopy": lambda x, bad: copy.deepcopy(bad),
    "astype": lambda x, bad: bad.astype(bad.dtype),
    "asarray": lambda x, bad: xp.asarray(bad, copy=True),
}


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_that_never_had_a_value_stays_failed(session, name, is_traced):
    compute = tt.function(RESULTS[name]) if is_traced else RESULTS[name]
    x, bad = session.put(np.arange(1.0, 4)), session.put(np.ones(3))
    bad += failed_like(bad)
    never = compute(x, bad)
    assert tt.recover(never) == []
    never += 1
    assert tt.recover(never) == []
    with pytest.raises(errors.OutOfRangeError):
        never.numpy()
    assert ids(tt.recover([never, bad])) == ids([bad])
    result = compute(x, bad)
    expected = result.tolist()
    result[0] = failed_like(x)[0]
    assert_spoilt(result)
    assert [it.tolist() for it in tt.recover(result)] == [expected]


def test_a_function_that_returns_its_argument_leaves_it_recoverable(session):
    p = session.put(np.ones(2))
    p += failed_like(p)
    same = [np.atleast_1d(p), np.split(p, 2)[0], np.clip(p, 0, 1, out=p), np.flip(m=p), tt.function(lambda x: x)(p)]
    assert_spoilt(*same)
    assert len(tt.recover(same[1:2])) == 1
    assert [it.tolist() for it in same] == [[1, 1], [1], [1, 1], [1, 1], [1, 1]]


def test_recover_is_refused_under_grad(session):
    def loss(w):
        y = w * 2
        y += failed_like(w)
        assert_spoilt(y > 0)
        tt.recover(y)

    with pytest.raises(errors.FailedPreconditionError, match="once grad has returned"):
        tt.grad(loss)(session.put(np.ones(2)))


def test_a_last_good_value_counts_as_memory_and_goes_with_its_tensor(session):
    p = session.put(np.ones(1000))
    p -= failed_like(p)
    dependent = p + 1
    assert_spoilt(p)
    assert session.stats().workers[0].bytes == 8000
    del p
    assert not any(tensor_counts(session))
    assert tt.recover(dependent) == []


STEPS = [
    "m *= 0.5; m += 1; p -= m * g",
    "m[0] = 7; m[:2, 1] += 1; p[1] = g",
    "m[i] = 7; m[m > 9] = 0; p[i] = m[0] * g",
    "m[0] = 7; m *= 2; p[0] = 1; p[1] = g",
    "m[...] = p; p[0] = 3; p[1] = g; p[2] = 4",
    "m[0] = g; p[0] = 1",
    "m[0] = g",
    "m[0] = 1; m[1] = g",
]


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("statement", STEPS)
def test_a_traced_step_changes_all_of_a_workers_tensors_or_none(session, statement, size):
    code = compile(statement, "step", "exec")

    def step(m, p, g, i):
        exec(code, {"m": m, "p": p, "g": g * 2, "i": i})

    expected, index = [square(size), -square(size)], np.array([1, 3])
    m, p = map(session.put, expected)
    written, traced = [m, p] if "p" in statement else [m], tt.function(step)
    good = session.put(np.ones(size), session.devices[1])
    for g in (good, failed_like(p, good.device), good, good):
        traced(m, p, g, index)
    assert_spoilt(*written)
    assert ids(tt.recover([m, p])) == ids(written)
    traced(m, p, good, index)
    for _ in range(2):
        step(*expected, np.ones(size), index)
    np.testing.assert_array_equal([m.numpy(), p.numpy()], expected)


def test_undoing_a_step_spares_what_it_returned_and_resets_its_scalars(session):
    class Model:
        def __init__(self):
            self.cache, self.weights = session.put(square(LARGE)), session.put(np.ones(2))
            self.steps = self.weights.sum()

        @tt.function
        def step(self, g):
            self.steps += 1
            self.cache[0] = 7
            self.weights -= g
            return self.cache.copy()

    model = Model()
    model.step(session.put(np.ones(2)))
    model.cache[0] = 1
    returned = model.step(failed_like(model.weights))
    assert_spoilt(model.cache, model.weights, model.steps)
    assert len(tt.recover(vars(model))) == 3
    assert [float(it) for it in (model.steps, model.weights[0], model.cache[0, 0], returned[0, 0])] == [3, 0, 1, 7]


@pytest.mark.parametrize("home", [0, 1])
@pytest.mark.parametrize("is_fed", [True, False])
def test_a_lost_gradient_stops_all_of_a_steps_variables(session, home, is_fed):
    first, second, count = tt.Variable(np.zeros(2)), tt.Variable(np.zeros(2)), session.put(np.zeros(2))

    @tt.function
    def step(g):
        gradient = g if is_fed else g * 1
        count[...] += 1
        first.assign_add(np.ones(2))
        second.assign_sub(gradient * 2)

    good = session.put(np.ones(2), session.devices[home])
    for g in (good, failed_like(good), good):
        step(g)
    assert_spoilt(count)
    assert ids(tt.recover([first, second, count])) == ids([count])
    step(good)
    assert [it.numpy().tolist() for it in (first, second, count)] == [[2, 2], [-4, -4], [2, 2]]
