"""Threads that share tensors lose no writes, and their ops under `grad` or `function` are right or refused."""

import contextvars
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import FailedPreconditionError
from tests.support.helpers import assert_same, tensor_counts


@pytest.fixture(params=[0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def chance(request):
    """A seeded generator, which also picks how often threads switch."""
    generator, interval = random.Random(request.param), sys.getswitchinterval()
    sys.setswitchinterval(10 ** generator.uniform(-6, -4.5))
    yield generator
    sys.setswitchinterval(interval)


def in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


def test_threads_assign_to_their_own_slices_of_a_selection(session, chance):
    x = session.put(np.zeros(1600))
    y = x[x == 0]
    parts = list(enumerate(y[start : start + 4] for start in range(0, 1600, 4)))
    chance.shuffle(parts)

    def filling(share):
        return lambda: [part.__setitem__(..., number) for number, part in share]

    in_threads(*(filling(parts[first::4]) for first in range(4)))
    assert_same(y, np.arange(400.0).repeat(4))


def test_updates_of_every_kind_are_atomic(session, chance):
    x, wider = session.put(np.zeros(4, "float32")), session.put(np.ones(4))
    traced = tt.function(lambda x: x.__iadd__(1))
    updates = [lambda: x.__iadd__(1), lambda: x[::-1].__iadd__(1), lambda: x.__iadd__(wider), lambda: traced(x)]

    def repeating(order):
        return lambda: [update() for update in order] and None

    def read():
        return all(len(set((x[:] * 1).tolist())) == 1 for _ in range(30))

    *_, is_whole = in_threads(*(repeating(chance.choices(updates, k=150)) for _ in range(3)), read)
    assert is_whole
    assert_same(x, np.full(4, 450, "float32"))


def test_a_gradient_follows_a_tensor_into_other_threads(session, chance):
    def f(x):
        return sum(in_threads(*[lambda part=part: (part * part).sum() for part in x]))

    values = np.arange(8.0).reshape(4, 2)
    assert_same(tt.grad(f)(values), 2 * values)


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function])
def test_a_gradient_by_a_variable_that_another_thread_reads_is_refused(session, wrap):
    v = tt.Variable([1.0, 2.0])
    square = wrap(lambda: (v * v).sum())
    square()
    with pytest.raises(FailedPreconditionError, match="another thread has read"):
        tt.grad(lambda v: in_threads(square)[0] + v.sum())(v)
    assert_same(tt.grad(lambda v: tt.stop_gradient(in_threads(square)[0]) + v.sum())(v), [1.0, 1.0])
    assert_same(tt.grad(lambda v: in_threads(partial(contextvars.copy_context().run, square))[0])(v), [2.0, 4.0])
    with pytest.warns(tt.DownloadWarning, match="Another thread"):
        tt.grad(lambda v: v.sum() * float(in_threads(lambda: np.asarray(v * 2))[0][0]))(v)


def test_threads_differentiate_by_one_variable_independently(session, chance):
    v = tt.Variable([1.0, 2.0])

    def by(scale):
        return lambda: [tt.grad(lambda v: (scale * v * v).sum())(v).tolist() for _ in range(20)]

    assert in_threads(by(1), by(2), by(3)) == [[[2.0 * scale, 4.0 * scale]] * 20 for scale in (1, 2, 3)]


@pytest.mark.parametrize(
    "work", [lambda c: c * 2, lambda c: c.copy() * 2, lambda c: 2 * float(c), lambda c: c[...] + c[...]]
)
@pytest.mark.parametrize("make", [lambda session: session.put(1.0), lambda _: tt.Variable(1.0)])
def test_a_traced_function_gets_fresh_results_from_other_threads(session, make, work):
    captured = make(session)
    f = tt.function(lambda x: x + in_threads(lambda: work(captured))[0])
    for value in range(1, 4):
        assert f(session.put(0.5)).item() == 0.5 + 2 * value
        captured += 1.0


def test_a_traced_function_repeats_the_writes_of_other_threads(session):
    count = session.put(0)
    f = tt.function(lambda x: in_threads(lambda: count.__iadd__(1)) and x + 1)
    for _ in range(3):
        f(session.put(0))
    assert count.item() == 3


def test_a_traced_function_that_needs_an_order_between_threads_is_refused(session):
    count = session.put(0)

    def writes_first():
        count[...] += 1
        return in_threads(lambda: count * 2)[0]

    with pytest.raises(FailedPreconditionError, match="traces only the thread that calls it"):
        tt.function(writes_first)()
    with pytest.raises(FailedPreconditionError, match="comes from tracing"):
        tt.function(lambda x: in_threads(lambda: x * 2)[0])(count)
    assert count.item() == 0


def test_unrelated_threads_leave_a_trace_alone(session):
    other, runs, started, finished = session.put(0), [], threading.Event(), threading.Event()

    def unrelated():
        started.wait()
        other[...] += 1
        finished.set()

    @tt.function
    def f(x):
        runs.append(started.set())
        finished.wait()
        return x + 1

    assert in_threads(lambda: [f(session.put(n)).item() for n in range(3)], unrelated)[0] == [1, 2, 3]
    assert len(runs) == 1


def test_a_chain_of_views_of_a_selection_keeps_few_tensors(session):
    x = session.put(np.arange(3000))
    y = x[x >= 0]
    for _ in range(2990):
        y = y[1:]
    assert sum(tensor_counts(session)) == 2
    assert (session.stats().round_trips, session.stats().ops) == (1, 18)
    assert_same(y, np.arange(2990, 3000))


def test_a_scope_that_is_left_on_another_thread_does_no_harm_there(session):
    def scoped():
        with session.device(session.devices[-1]):
            yield

    generator = scoped()
    in_threads(lambda: next(generator))
    generator.close()
    assert (session.put(1) + 1).device is session.devices[0]


def test_a_function_that_keeps_being_traced_for_other_threads_says_so_once(session, caplog):
    captured = session.put(1.0)
    f = tt.function(lambda x: x + in_threads(lambda: float(captured * 2))[0])
    assert [f(captured).item() for _ in range(8)] == [3] * 8
    assert caplog.text.count("is traced anew on each call") == 1
