"""How `grad` behaves. test_gradients.py checks each op's formula."""

import concurrent.futures

import numpy as np
import pytest

import teletensor as tt
import teletensor.array_api as xp
from tests.support.helpers import assert_same, tensor_counts

VALUES = np.array([0.5, -1.0, 2.0, 3.0])


def numeric_gradient(f, x, step=1e-6):
    nudges = np.eye(x.size).reshape(-1, *x.shape) * step
    return np.reshape([(f(x + nudge) - f(x - nudge)) / (2 * step) for nudge in nudges], x.shape)


def test_the_gradient_has_the_arguments_structure_dtypes_and_devices(session):
    def loss(parameters, scale, *, offset):
        weights, (bias, _) = parameters.values()
        return (weights * bias + offset).sum() * scale

    weights = session.put(np.float32([[1, 2], [3, 4]]), session.devices[1])
    parameters = {"weights": weights, "rest": (np.array([10.0, 20.0]), session.put([7.0], session.devices[2]))}
    value, gradient = tt.value_and_grad(loss)(parameters, 2, offset=1)
    assert value.item() == 328
    assert_same(gradient["weights"], np.float32([[20, 40], [20, 40]]))
    assert_same(gradient["rest"][0], [8.0, 12.0])
    assert_same(gradient["rest"][1], [0.0])
    assert (gradient["weights"].device, gradient["rest"][1].device) == tuple(session.devices[1:])


def test_the_way_back_crosses_workers_without_waiting_or_breaking_the_policy(connect):
    session = connect(placement_policy=tt.DevicePlacementPolicy.EXPLICIT)
    first, second, _ = session.devices
    weights = session.put(np.ones((4, 100)), first), session.put(np.ones((100, 4)), second)
    x = session.put(VALUES, first)
    gradients = tt.grad(lambda w: ((x @ w[0]).to_device(second) @ w[1]).sum())(weights)
    stats = session.stats()
    assert (stats.round_trips, [worker.peer_bytes_sent for worker in stats.workers]) == (0, [800, 800, 0])
    assert_same(gradients[0], np.tile(4 * VALUES[:, None], 100))
    assert_same(gradients[1], np.full((100, 4), VALUES.sum()))


def test_control_flow_follows_the_values(session):
    def f(x):
        while x.sum() < 10:
            x = x * 2
        return x[0] if x[1] > 0 else (x**2).sum()

    assert_same(tt.grad(f)(session.put(VALUES)), 32 * VALUES)
    assert_same(tt.grad(f)(session.put(abs(VALUES))), [2.0, 0, 0, 0])


def overwritten(x):
    y = x * x
    y[1:3] *= x[:2]
    y.reshape(2, 2).T[0, 1] = x[3] * y[0]
    return (y * y).sum()


def scattered(x):
    y = x * 1
    y[[0, 2, 0]] = x[1:] ** 2
    y[y > 3.5] *= x[0]
    y[y < 0] = 0
    return (y * x[[3, 3, 0, -1]]).sum()


def recurrence(x):
    states = x.__array_namespace__().ones((5, 2))
    for step in range(4):
        states[step + 1] = states[step][::-1] * states[step] * x[step] + 1
    return states.sum()


def viewed(x):
    wide = x.__array_namespace__().broadcast_to(x[::-1], (3, 4))
    return (wide[1:, ::2] ** 3).sum() + (x.reshape(2, 2).T[::-1] * x[:2]).diagonal().sum() + x[x > 0][1:].sum()


@pytest.mark.parametrize("f", [overwritten, scattered, recurrence, viewed])
def test_indexing_and_writes_to_second_order(session, f):
    def gradient(x):
        return tt.grad(f)(x)

    assert_same(gradient(session.put(VALUES)), numeric_gradient(f, VALUES), rtol=1e-6, atol=1e-6)
    expected = numeric_gradient(lambda x: gradient(x).numpy() @ VALUES, VALUES)
    assert_same(tt.grad(lambda x: (gradient(x) * VALUES).sum())(VALUES), expected, rtol=1e-5, atol=1e-5)


def test_nested_gradients_keep_apart(session):
    assert tt.grad(tt.grad(tt.grad(lambda x: x**4)))(2.0).item() == 48
    assert tt.grad(lambda x: x * tt.grad(lambda y: x + y)(x))(3.0).item() == 1
    assert tt.grad(lambda x: x * tt.grad(lambda y: x * y)(2.0))(3.0).item() == 6


def test_other_references_to_the_argument_are_constants(session):
    x = session.put(3.0)
    assert tt.grad(lambda y: y * x)(x).item() == 3
    assert [g.item() for g in tt.grad(lambda pair: pair[0] * 2 + pair[1])([x, x])] == [2, 1]
    assert tt.grad(lambda y: y * tt.stop_gradient(y) + float(tt.stop_gradient(y)))(x).item() == 3


def test_a_later_write_does_not_reach_the_tape(session):
    factor, array = session.put([2.0]), np.array([5.0])

    def f(x):
        y = x * factor * array
        factor[0] = array[0] = 0
        return y.sum()

    assert_same(tt.grad(f)(session.put([1.0])), [10.0])


def test_variables(session):
    weights, scratch = tt.Variable(VALUES), tt.Variable(np.zeros(4), device=session.devices[1])

    def f(_):
        scratch.assign(weights * weights)
        scratch.assign_add(weights)
        return (scratch * 2).sum() + weights[0]

    (gradient,) = tt.grad(f)([weights])
    assert_same(gradient, 4 * VALUES + [3, 2, 2, 2])
    assert_same(tt.grad(lambda v: v.assign(np.ones(4)).sum())(weights), np.zeros(4))


def test_complex_gradients_point_uphill(session):
    assert_same(tt.grad(lambda z: (abs(z) ** 2).sum())(np.array([1 + 2j])), [2 + 4j], rtol=1e-12)


def test_a_training_step_can_be_traced(session):
    def step(weights, x):
        loss, gradient = tt.value_and_grad(lambda w: (xp.tanh(x @ w) ** 2).mean())(weights)
        weights -= 0.1 * gradient
        return loss

    x, losses = session.put(np.arange(8.0).reshape(2, 4) / 8), []
    for run in step, tt.function(step):
        for weights in session.put(VALUES), tt.Variable(VALUES, device=session.devices[1]):
            losses.append([run(weights, x).item() for _ in range(5)])
    assert losses == [losses[0]] * 4
    assert losses[0] == sorted(set(losses[0]), reverse=True)
    assert_same(tt.grad(tt.function(overwritten))(VALUES), tt.function(tt.grad(overwritten))(VALUES).numpy())


@pytest.mark.filterwarnings("ignore:.*depends on data:teletensor.TraceWarning")
def test_a_traced_gradient_may_pass_through_a_mask(session):
    traced = tt.function(tt.grad(lambda x: (x[x > 0] ** 2).mean()))
    for x in VALUES, -VALUES:
        assert_same(traced(session.put(x)), 2 * x * (x > 0) / (x > 0).sum(), rtol=1e-12)


def test_threads_differentiate_on_their_own_and_within_one_call(session):
    weights = tt.Variable(2.0)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        gradients = pool.map(lambda n: tt.grad(lambda w: sum(w * w for _ in range(n)))(weights).item(), range(1, 30))
        assert list(gradients) == [4 * n for n in range(1, 30)]
        assert tt.grad(lambda x: sum(pool.map(lambda n: x * n, range(5))))(1.0).item() == 10


def test_aux_is_passed_on_and_keeps_no_tape_alive(session):
    gradient, aux = tt.grad(lambda x: ((x * x * x).sum(), {"exp": xp.exp(x * x)}), has_aux=True)(VALUES)
    assert sum(tensor_counts(session)) == 2
    assert_same(gradient, 3 * VALUES**2)
    np.testing.assert_allclose(np.asarray(aux["exp"]), np.exp(VALUES**2))


def test_an_op_without_a_gradient_is_named(session):
    def f(x):
        variable.assign(x)
        session.execute("ResourceApplyAdam", *[variable] * 3, *[0.5] * 6, x)
        return variable.sum()

    variable = tt.Variable(VALUES)
    with pytest.raises(NotImplementedError, match=r"ResourceApplyAdam, issued at .*test_autodiff.py:\d+, has no grad"):
        tt.grad(f)(VALUES)


def test_what_would_lose_a_gradient_silently_raises(session):
    graph = tt.Graph()
    (fed,) = graph.execute("Placeholder", dtype="float64")
    for f, complaint in [
        (lambda x: session.put(np.asarray(x[1:])).sum(), "lose its gradient"),
        (lambda x: session.run(graph, fed.sum(), {fed: x})[0], "Graph has no gradient"),
        (lambda x: float(x.sum()), "returns a tensor"),
        (lambda x: (x.sum(), x), "has_aux"),
        (lambda x: x, "scalar"),
    ]:
        with pytest.raises(tt.errors.Error, match=complaint):
            tt.grad(f)(VALUES)
    with pytest.raises(TypeError, match="floats"):
        tt.grad(lambda x: x * 1.0)(1)
