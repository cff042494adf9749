"""Wherever a signal finds a program, its handler may raise or use the session, and every tensor stays whole.

Each step keeps a list of counters equal, so a step that is torn, lost or repeated shows as a difference between them.
"""

import contextlib
import gc
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
import teletensor.array_api as xp
from teletensor.client.tensor.interpreter import RECORDERS
from tests.support.helpers import tensor_counts
from tests.support.signal_points import Interrupt, alarm_after, at_every_point, interrupt, without_collections
from tests.support.sweeps import slow_except

pytestmark = [
    pytest.mark.timeout(240, method="thread"),
    pytest.mark.filterwarnings("ignore:.*keeps being traced:teletensor.TraceWarning"),  # As `retraced_step` is.
]

CLIENT = ("teletensor/client/", "teletensor/common/", "contextlib.py", "weakref.py")


class Steps:
    """Each public method adds 1 to every counter, and `counters` reads them."""

    def __init__(self, session):
        self.session, self.devices = session, session.devices
        self.x = session.put(np.zeros(6))
        self.tail = self.x[2:]
        self.others = []

    def counters(self):
        values = [self.x.numpy(), self.tail.numpy(), self.tail.to_device(self.devices[1]).numpy()]
        return set(np.concatenate([*values, *(other().numpy().ravel() for other in self.others)]).tolist())

    def update(self):
        self.x += 1

    def update_of_a_view(self):
        self.x[::-1] += 1

    def update_with_a_cast(self):
        self.x += self.x[:1].astype("float32") * 0 + 1

    def assignment_from_another_worker(self):
        with self.session.device(self.devices[1]):
            self.x[...] = self.x[0] + 1

    def assignment_by_index(self):
        self.x[xp.arange(6)] = self.x[0] + 1

    def update_of_a_selection(self):
        selection = self.x[self.x >= 0]
        reverse = selection[::-1]
        selection += 1
        self.x[:] = reverse

    def gradient_step(self):
        self.x -= tt.grad(lambda x: -x[:3].sum() - x[3:].sum())(self.x)

    def traced_step(self):
        self._traced()(self._state)

    def traced_step_with_a_checked_write(self):
        self._traced()(self._state, self._index)

    def retraced_step(self):
        self._traced()(self._state, None, next(self._signatures))

    def _traced(self):
        if not self.others:
            start = self.x.numpy()
            variable, far = tt.Variable(start), self.session.put(start, self.devices[1])
            grid = self.session.put(np.tile(start, (2, 1)))
            self._state = {"bound anew": self.session.put(start), "left": grid[:, :3], "right": far}
            self._index, self._signatures = xp.arange(6), itertools.count()
            self.others = [lambda: variable, lambda: far, lambda: grid[:, :3], lambda: self._state["bound anew"]]

            @tt.function
            def step(state, index=None, _=None):
                variable.assign_add(np.ones(6))
                self.x[... if index is None else index] = self.x + 1
                state["left"] += 1
                state["right"] += 1
                state["bound anew"] = state["bound anew"] + 1

            self._step = step
        return self._step


STEPS = [name for name in vars(Steps) if not name.startswith("_") and name != "counters"]


def warmed_up(session, name):
    steps = Steps(session)
    for _ in range(2):
        getattr(steps, name)()
    return steps, getattr(steps, name)


def assert_nothing_lingers(session, step, counts):
    assert not RECORDERS
    assert xp.zeros(1).device is session.devices[0], "a scope has stayed"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step).result(timeout=30)  # It would wait for a lock that was left held.
    gc.collect()
    assert tensor_counts(session) == counts


def settled_counts(steps, step):
    steps.counters()
    step()
    return tensor_counts(steps.session)


def sampled(name):
    """Every point of the short steps, and a seeded sample of the thousands that the others have."""
    if name in ("update", "update_of_a_view"):
        return itertools.count()
    gap, gaps = {"retraced_step": 300, "gradient_step": 30}.get(name, 8), random.Random(0)
    return itertools.accumulate(iter(lambda: gaps.randint(1, gap), None))


SEEDS = slow_except(range(4), [0])
SAMPLED_STEPS = slow_except(STEPS, ["update", "update_of_a_view"])


@pytest.mark.parametrize("name", SAMPLED_STEPS)
def test_a_step_that_is_interrupted_at_any_point_applies_whole_or_not_at_all(session, name):
    steps, step = warmed_up(session, name)
    counts = settled_counts(steps, step)
    (count,) = steps.counters()
    for where, has_raised in at_every_point(step, interrupt, CLIENT, sampled(name)):
        assert has_raised, f"the interrupt was swallowed at {where}"
        assert steps.counters() in ({count}, {count + 1}), where
        (count,) = steps.counters()
    assert_nothing_lingers(session, step, counts)


@pytest.mark.parametrize("name", SAMPLED_STEPS)
def test_a_handler_at_any_point_sees_whole_values_and_keeps_its_copies(session, name):
    steps, step = warmed_up(session, name)
    seen = []
    for where, _ in at_every_point(step, lambda: seen.append((steps.x.copy(), steps.tail * 1)), CLIENT, sampled(name)):
        (count,) = steps.counters()
        values = np.concatenate([tensor.numpy() for tensor in seen.pop()])
        assert set(values.tolist()) in ({count - 1}, {count}), where


@pytest.mark.parametrize("name", slow_except(["update", "update_of_a_view", "traced_step"], ["update"]))
def test_a_handler_at_any_point_may_write_to_the_same_tensors(session, name):
    steps, step = warmed_up(session, name)
    del steps.others[3:]  # Python itself reads a dict's item and stores it again in two steps.
    (count,) = steps.counters()
    for where, _ in at_every_point(step, step, CLIENT, sampled(name)):
        count += 2
        assert steps.counters() == {count}, where


@pytest.mark.slow
@pytest.mark.parametrize("index", [None, slice(1, 3)])
@pytest.mark.parametrize(("asynchronous", "dtype"), [(True, "float32"), (False, "float64")])
def test_a_handlers_write_survives_an_update_that_takes_two_ops(connect, asynchronous, dtype, index):
    session = connect(asynchronous=asynchronous)
    x, ones = session.put(np.zeros(4, dtype)), session.put(np.ones(1))
    target = x if index is None else x[index]
    for _ in range(2):
        target += ones
    points = at_every_point(lambda: target.__iadd__(ones), lambda: x.__iadd__(1), CLIENT, itertools.count(0, 3))
    for count, (where, _) in enumerate(points, 1):
        assert x[1].item() == 2 + 2 * count, where


def test_a_handler_may_write_to_a_tensor_that_another_thread_is_updating(session):
    x, y, wider = session.put(np.zeros(2, "float32")), session.put(0), session.put(np.ones(2))
    traced, is_done = tt.function(lambda x: x.__iadd__(1)), threading.Event()
    traced(x)
    updates = itertools.cycle([lambda: x.__iadd__(1), lambda: x.__iadd__(wider), lambda: traced(x)])

    def keep_updating():
        return sum(next(updates)() is x for _ in iter(is_done.is_set, True))

    def handler():
        time.sleep(0.001)  # Lets the other thread run into whatever lock the interrupted op holds.
        x.__iadd__(1)

    with ThreadPoolExecutor(1) as pool:
        by_thread = pool.submit(keep_updating)
        try:
            by_handler = len(list(at_every_point(lambda: y + y, handler, CLIENT)))
        finally:
            is_done.set()
    assert x.tolist() == [1 + by_thread.result() + by_handler] * 2


@pytest.mark.parametrize("seed", SEEDS)
def test_ctrl_c_at_random_moments(session, seed):
    moments = random.Random(seed)
    for name in STEPS:
        steps, step = warmed_up(session, name)
        counts = settled_counts(steps, step)
        for _ in range(15):
            delay = moments.uniform(1e-5, 2e-3)
            with without_collections(), contextlib.suppress(Interrupt), alarm_after(delay, interrupt):
                for _ in range(20_000):
                    step()
                pytest.fail(f"the interrupt of {name} was swallowed")
            assert len(steps.counters()) == 1, name
        assert_nothing_lingers(session, step, counts)
        del steps, step
        gc.collect()


@pytest.fixture(scope="module")
def saving_cluster(tmp_path_factory):
    with tt.LocalCluster(2, data_dir=tmp_path_factory.mktemp("data")) as cluster:
        yield cluster


@pytest.mark.parametrize("seed", SEEDS)
def test_a_handler_saves_and_reads_during_training(saving_cluster, seed):
    moments, saved = random.Random(seed), []

    def handler():
        tt.save({"x": steps.x}, "weights")
        saved.append((float(steps.x.sum()), tt.load("weights")["x"].numpy()))

    with tt.EagerSession(saving_cluster) as session:
        for name in "update", "gradient_step", "traced_step", "retraced_step":
            steps, step = warmed_up(session, name)
            count = 2
            for _ in range(8):
                saved.clear()
                with alarm_after(moments.uniform(1e-5, 2e-3), handler):
                    while not saved:
                        step()
                        count += 1
                ((total, values),) = saved
                assert set(values.tolist()) == {total / 6} <= {count - 1, count}
            assert steps.counters() == {count}


def test_no_scope_outlasts_an_interrupt(session):
    first, second, third = session.devices

    def nested():
        with session.device(second), tt.Graph().device("/task:0"), session.device(third):
            xp.zeros(1)

    for where, _ in at_every_point(nested, interrupt, CLIENT):
        assert xp.zeros(1).device is first, where
