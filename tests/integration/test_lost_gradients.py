"""A value that leaves the tape keeps its gradient, warns at the user's line, or raises. Harmless reads are quiet."""

import copy
import logging
import math
import pickle
import statistics
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor import array_api as xp

pytestmark = pytest.mark.one_worker

POINT = np.array([3.0, 0.5])


def staged(x):
    area = tt.StagingArea([x.dtype])
    area.put(x)
    return area.get()[0]


def in_a_thread(function, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: function(x)).result()


def written(x, value):
    x[1] = value
    return x


WARNED = {
    "math": lambda x: x[0] * math.exp(x[1]),
    "float": lambda x: x[0] + float(x[1]),
    "complex": lambda x: x[0] * complex(x[1]).real,
    "item": lambda x: x[0] * x[1].item(),
    "tolist": lambda x: x[0] * x.tolist()[1],
    "numpy": lambda x: (x * x.numpy()).sum(),
    "bits": lambda x: x.view("int64").view("float64").sum(),
    "a library": lambda x: x[0] * statistics.fmean(x),
    "the whole result": lambda x: xp.asarray(float(x[0])),
    "a write": lambda x: written(x, float(x[0])).sum(),
    "an attr": lambda x: x.device.session.execute("LeakyRelu", -x, alpha=float(x[1]))[0].sum(),
    "a variable": lambda x: tt.Variable(0.0).assign(float(x[1])) * x[0],
    "a bound of arange": lambda x: xp.arange(x[1], 4.2).sum() * x[0],
    "an inner function": lambda x: tt.grad(lambda y: y * y * float(x[1]))(x[0]),
}


@pytest.mark.parametrize("f", WARNED.values(), ids=WARNED)
def test_a_value_that_comes_back_warns_at_its_line(session, f):
    with pytest.warns(tt.GradientWarning, match="stop_gradient") as caught:
        tt.grad(f)(POINT)
    assert [(it.filename, it.lineno) for it in caught] == [(__file__, f.__code__.co_firstlineno)]


@pytest.mark.parametrize("route", [staged, lambda x: in_a_thread(float, x)], ids=["staging", "thread"])
def test_so_does_one_that_goes_by_a_detour(session, route):
    with pytest.warns(tt.GradientWarning) as caught:
        tt.grad(lambda x: x[0] * route(x[1]))(POINT)
    assert [it.filename for it in caught] == [__file__]


def test_so_does_one_that_goes_through_a_file(tmp_path):
    def f(x):
        tt.save({"x": x}, "x.safetensors")
        return (x * tt.load("x.safetensors")["x"]).sum()

    with (
        tt.LocalCluster(workers=1, data_dir=tmp_path) as cluster,
        tt.EagerSession(cluster),
        pytest.warns(tt.GradientWarning, match="stores"),
    ):
        tt.grad(f)(POINT)


def test_a_training_loop_is_warned_once(session):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            tt.grad(WARNED["math"])(POINT)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "leave",
    [np.asarray, np.from_dlpack, pickle.dumps, lambda x: np.array([x[0], x[1]]), lambda x: np.ones(2).__iadd__(x)],
)
def test_implicit_downloads_raise(session, leave):
    with pytest.raises(TypeError, match=r"lose its gradient|pickled"):
        tt.grad(lambda x: (leave(x), x.sum())[1])(POINT)


QUIET = {
    "a comparison": lambda x: bool(x[0] > 1) and (x > 1).tolist(),
    "a truth value": lambda x: bool(x[0]),
    "integers": lambda x: (int(x[0]), round(x[0]), math.floor(x[0]), math.ceil(x[0]), x.argmax().item()),
    "a step": lambda x: float(xp.floor(x[0])),
    "text": lambda x: (str(x), repr(x), f"{x} {x[0]} {x[0]:.3f}", "%.3f %d" % (x[0], x[1])),  # noqa: UP031
    "a log record": lambda x: logging.makeLogRecord({"msg": "%.3f", "args": (x[0],)}).getMessage(),
    "a constant": lambda x: (
        tt.stop_gradient(x).numpy(),
        np.asarray(tt.stop_gradient(x)),
        float(tt.stop_gradient(x)[0]),
    ),
    "copies": lambda x: (copy.copy(x), copy.deepcopy(x)),
}


@pytest.mark.parametrize("read", QUIET.values(), ids=QUIET)
def test_reads_that_lose_nothing_are_quiet(session, read):
    assert tt.grad(lambda x: (read(x), 2 * x.sum())[1])(POINT).tolist() == [2, 2]


def test_a_number_that_cannot_have_come_back_is_quiet(session):
    def f(x):
        errors, penalty = (x - 1) ** 2, 0.5 * x[0]
        log.append(errors.tolist())
        loss = errors.mean() + penalty
        log.append(float(loss))
        return loss, math.sqrt(loss * 2)

    log = []
    gradient, root = tt.grad(f, has_aux=True)(POINT)
    assert (gradient.tolist(), log, root) == ([2.5, -0.5], [[4, 0.25], 3.625], math.sqrt(7.25))


@pytest.mark.parametrize("bins", [2, "sturges"])
def test_the_edges_of_a_histogram_follow_its_values(session, bins):
    assert tt.grad(lambda x: np.histogram(x, bins)[1][1])(POINT).tolist() == [0.5, 0.5]


def test_a_named_variable_counts_through_any_of_its_objects(session, container):
    first, second = (tt.Variable(3.0, container=container, shared_name="w") for _ in range(2))
    square = tt.function(lambda: second * second)
    assert square().item() == 9
    assert tt.grad(lambda w: w * second + square())(first).item() == 12
