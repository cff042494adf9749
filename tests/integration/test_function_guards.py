"""A traced call gives what the plain one would give now, traces again, or says why it cannot."""

import collections
import copy
import datetime
import gc
import itertools
import pickle
import queue
import random
import sys
import textwrap
import time
import types
import warnings

import numpy as np
import pytest
import scipy.stats

import teletensor as tt
import teletensor.numpy
from teletensor.client.transforms.tracing import Trace
from tests.support.helpers import assert_same, tensor_counts

pytestmark = pytest.mark.one_worker

PRELUDE = """
import argparse, collections, contextlib, contextvars, dataclasses, enum, functools, logging, math, operator, os
import threading, time, types, weakref
import numpy as np
import teletensor as tt
NS = types.SimpleNamespace
"""

# Each is a program that defines `f(x)`, and then statements that change its result. `P` is `session.put`.
CHANGES = {
    "global": [
        "k = 1\nf = lambda x: x * k",
        "k = 1.0",
        "k = 2",
        "k = 0.0",
        "k = -0.0",
        "k = np.float32(3)",
        "k = P(4)",
    ],
    "flag": ["k = 1\nf = lambda x: (x > 1) + k", "k = True", "k = None or 2"],
    "shadowed builtin": ["f = lambda x: abs(x)", "abs = lambda x: -x"],
    "closure": [
        """
        def make(k=1):
            def change(new):
                nonlocal k
                k = new
            return (lambda x: x * k), change
        f, change = make()
        """,
        "change(2)",
        "change(2.0)",
    ],
    "helper of a helper": [
        "inner = lambda x: x + 1\nouter = lambda x: inner(x) * 2\nf = lambda x: outer(x)",
        "def inner(x): return x + k\nk = 2",
        "k = 3",
        "inner.__code__ = (lambda x: x - k).__code__",
        "inner = np.negative",
        "inner = np.square",
    ],
    "module": ["m = types.ModuleType('m')\nm.dt = 1\nf = lambda x: x * m.dt", "m.dt = 0.5", "m.dt = P(3)"],
    "import inside": ["k = 1\ndef f(x):\n    from notebook import k as j\n    return x * j", "k = 2"],
    "namespace": ["c = NS(a=NS(dt=1))\nf = lambda x: x * c.a.dt", "c.a.dt = 2", "c.a = NS(dt=3)", "c = NS(a=NS(dt=4))"],
    "passed on": ["c = argparse.Namespace(dt=1)\ng = lambda x, it: x * it.dt\nf = lambda x: g(x, c)", "c.dt = 2"],
    "class": [
        """
        class Base:
            k, training = 2, True
            def run(self, x): return x * self.k if self.training else x
        class Net(Base):
            def run(self, x): return super().run(x) + 1
        net = Net()
        f = lambda x: net.run(x)
        """,
        "Base.k = 3",
        "Net.k = 4",
        "net.k = 5",
        "net.training = False",
        "Base.run = lambda self, x: -x",
        "Net.run = lambda self, x: x * 7",
        "net.run = lambda x: x * 8",
        "del net.run",
        "net.__class__ = Base",
    ],
    "layers": [
        """
        class Layer:
            k = 2
            def __call__(self, x): return x * self.k
        class Net:
            def __init__(self): self.layers = [Layer(), Layer()]
            def run(self, x):
                for layer in self.layers: x = layer(x)
                return x
        net = Net()
        f = net.run
        """,
        "net.layers[1].k = 3",
        "net.layers.append(Layer())",
        "Layer.__call__ = lambda self, x: x + self.k",
        "net.layers.clear()",
    ],
    "descriptors": [
        """
        class C:
            _a = b = 1
            a = property(lambda self: NS(k=self._a))
            by_class = classmethod(lambda cls: cls.b)
            static = staticmethod(lambda: d)
            twice = functools.partialmethod(lambda self, n: n * self.e, 2)
            cached = functools.cached_property(lambda self: self.g)
        c, d = C(), 1
        c.e = c.g = 1
        f = lambda x: x * c.a.k * c.by_class() * c.static() * c.twice() * c.cached
        """,
        *("c._a = 2", "C.b = 2", "d = 2", "c.e = 2", "c.g = 2; del c.cached"),
    ],
    "slots": ["class C: __slots__ = ('k',)\nc = C()\nc.k = 1\nf = lambda x: x * c.k", "c.k = 2", "c = C(); c.k = 3"],
    "dataclass": [
        "C = dataclasses.make_dataclass('C', ['a', 'b'], slots=True)\nc = C(1, C(2, 3))\n"
        "f = lambda x: x * sum(dataclasses.astuple(c)[1])",
        "c.b.a = 3",
    ],
    "compared": [
        "@dataclasses.dataclass\nclass C: k: int\na, b = C(1), C(1)\nf = lambda x: x * (a == b)",
        "b.k = 2",
    ],
    "named tuple": ["c = collections.namedtuple('C', 'a b')(1, 2)\nf = lambda x: x * c.b", "c = c._replace(b=3)"],
    "dict": ["c = {'a': 1}\nf = lambda x: x * c['a'] * c.get('b', 1)", "c['a'] = 1.0", "c['b'] = 2", "del c['b']"],
    "whole dict": [
        "c = collections.OrderedDict(a=1, b=2)\nf = lambda x: x * [*c.values()][0]",
        *("c.move_to_end('a')", "c['b'] = 2.0", "c['b'] = P(5)", "c['b'] = P(6)"),
    ],
    "attribute dict": [
        "class C(dict): __getattr__ = dict.__getitem__\nc = C(a=C(k=1))\nf = lambda x: x * c.a.k",
        "c['a']['k'] = 2",
    ],
    "delegation": [
        "class C:\n    def __getattr__(self, name): return getattr(inner, name)\n"
        "c, inner = C(), NS(k=1)\nf = lambda x: x * c.k",
        "inner.k = 2",
    ],
    "getattr": [
        "c, n = NS(k0=1), 0\nf = lambda x: x * getattr(c, f'k{n}') * getattr(c, 'other', 1)",
        *("c.k0 = 2", "c.other = 3"),
    ],
    "attrgetter": ["c, get = NS(k=1), operator.attrgetter('k')\nf = lambda x: x * get(c)", "c.k = 2"],
    "eval": ["names = {'c': NS(k=1)}\nf = lambda x: x * eval('c.k', dict(names))", "names['c'].k = 2"],
    "format": ["c = NS(k=1)\nf = lambda x: x * int(f'{c.k}')", "c.k = 2"],
    "user dict": ["c = collections.UserDict(k=1)\nf = lambda x: x * c['k']", "c['k'] = 2"],
    "chain map": ["d = {}\nc = collections.ChainMap(d, {'k': 1})\nf = lambda x: x * c.get('k')", "d['k'] = 2"],
    "proxy": ["d = {'k': 1}\nc = types.MappingProxyType(d)\nf = lambda x: x * c['k']", "d['k'] = 2"],
    "default dict": ["k = 1\nc = collections.defaultdict(lambda: k)\nf = lambda x: x * c['a']", "k = 2; c.clear()"],
    "deque": ["c = collections.deque([P(1)])\nf = lambda x: x * c[0]", "c[0] = P(2)", "c.appendleft(3)"],
    "list subclass": [
        "class L(list): k = 1\nc = L([P(1)])\nf = lambda x: x * sum(c) * c.k",
        *("c[0] = P(2)", "c.append(1)", "c.k = 2"),
    ],
    "length": ["c = [0]\nf = lambda x: x * len(c)", "c.append(0)", "c = 'abc'"],
    "set": ["c = {'a'}\nf = lambda x: x * ('a' in c)", "c.clear()"],
    "bytearray": ["c = bytearray([1])\nf = lambda x: x * c[0]", "c[0] = 2"],
    "array": [
        "c = np.ones(2)\nf = lambda x: x * float(c.sum()) + (c * 2)",
        *("c[0] = 2", "c *= 2", "c = c.astype('float32') + 1", "c = c.reshape(2, 1)"),
    ],
    "element": ["c = np.ones(2)\nf = lambda x: x * c[1]", "c[1] = 2"],
    "large array": ["c, i = np.ones((300, 300)), 1\nf = lambda x: x * c[i, :2] * c.max()", "c[-1, -1] = 2"],
    "row of a large array": ["c, i = np.ones((300, 300)), 1\nf = lambda x: x * c[i][:2]", "c[1] = 2", "i = 2"],
    "shape of a tensor": ["c = P([1, 2])\nf = lambda x: x * c.shape[0]", "c = P([1, 2, 3])"],
    "dtype": ["c = np.float32\nf = lambda x: x.astype(c)", "c = np.dtype('int8')", "c = 'float64'"],
    "slice": ["c = slice(1)\nf = lambda x: x[c]", "c = slice(2)"],
    "enum": ["E = enum.Enum('E', 'A B')\nc = E.A\nf = lambda x: x * (c is E.A)", "c = E.B"],
    "sentinel": ["c = unset = object()\nf = lambda x: x * (c is unset)", "c = object()"],
    "same list": ["a = b = [1]\nf = lambda x: x * (a is b)", "b = [1]"],
    "defaults": [
        "c = [1]\ndef f(x, a=c, *, b=1): return x * a[0] * b",
        *("c[0] = 2", "f.__kwdefaults__['b'] = 2", "f.__defaults__ = ([5],)"),
    ],
    "function attribute": ["def f(x): return x * f.k\nf.k = 1", "f.k = 2"],
    "partial": [
        "c = NS(k=1)\nf = functools.partial(lambda it, x, by: x * it.k * by, c, by=1)",
        *("c.k = 2", "f.keywords['by'] = 2"),
    ],
    "decorators": [
        """
        @contextlib.contextmanager
        def scale(): yield a
        @functools.singledispatch
        def g(x): return x
        g.register(tt.Tensor, lambda x: x * b)
        h = tt.function(lambda x: x * c)
        def f(x):
            with scale() as k: return h(g(x)) * k
        a = b = c = 1
        """,
        *("a = 2", "b = 2", "c = 2"),
    ],
    "gradient": ["k = 1\ng = tt.grad(lambda x: (x * k).sum())\nf = lambda x: g(x * 1.0)", "k = 2"],
    "made inside": [
        "class C:\n    def __init__(self): self.k = a\n    def run(self, x): return x * self.k * b\n"
        "a = b = 1\nf = lambda x: C().run(x)",
        *("a = 2", "b = 2"),
    ],
    "comprehension": ["c = [NS(k=1), NS(k=2)]\nf = lambda x: sum(x * it.k for it in c)", "c[1].k = 3"],
    "either": ["a, b, p = NS(k=1), NS(k=2), True\nf = lambda x: x * (a if p else b).k", "a.k = 3", "p = 0", "b.k = 4"],
    "match": [
        "c = NS(k=1)\ndef f(x):\n    match c:\n        case NS(k=k): return x * k",
        "c.k = 2",
    ],
    "thread-local": ["c = threading.local()\nc.k = 1\nf = lambda x: x * c.k", "c.k = 2"],
    "context variable": ["c = contextvars.ContextVar('c', default=1)\nf = lambda x: x * c.get()", "c.set(2)"],
    "weak reference": ["class C: k = 1\nit = C()\nc = weakref.ref(it)\nf = lambda x: x * c().k", "it.k = 2"],
    "weak proxy": ["class C: k = 1\nit = C()\nc = weakref.proxy(it)\nf = lambda x: x * c.k", "it.k = 2"],
    "metaclass": [
        "class M(type): j = property(lambda it: it.k)\nC = M('C', (), {'k': 1})\nf = lambda x: x * C.j",
        "C.k = 2",
    ],
    "record": ["a = np.ones(1, [('k', 'f8')])\nc = a[0]\nf = lambda x: x * c['k']", "a['k'] = 2"],
    "event": ["c = threading.Event()\nf = lambda x: x * c.is_set()", "c.set()"],
    "environment": ["f = lambda x: x * int(os.environ.get('K', 1))", "setenv('K', '2')"],
    "getenv": ["f = lambda x: x * int(os.getenv('K', 1))", "setenv('K', '2')"],
    "library object": [
        "import scipy.interpolate\nc = scipy.interpolate.BSpline([0, 1], [1.0], 0)\nf = lambda x: x * c(0.5)",
        "c.c[0] = 2",
    ],
}

# Each is a program, and a statement that runs between calls and leaves the result alone.
NO_CHANGES = {
    "other global": ["i = k = 1\nf = lambda x: x * k", "i += 1"],
    "equal value": ["k = 1.5\nn = math.nan\nf = lambda x: x * k + (n != n)", "k = float('1.5'); n = float('nan')"],
    "equal contents": ["c = {'k': [1]}\nf = lambda x: x * sum(*c.values())", "c = {'k': [1]}"],
    "same lambda": ["make = lambda: lambda x: -x\ng = make()\nf = lambda x: g(x)", "g = make()"],
    "other item": ["c = {'k': 2, 'step': 0}\nf = lambda x: x * c['k'] * c.get('k', 1)", "c['step'] += 1"],
    "other attribute": [
        """
        class Optimizer:
            def step(self, x): return -x
        class Trainer:
            def __init__(self): self.optimizers, self.step, self.losses = [Optimizer()], 0, []
            def run(self, x): return sum(it.step(x) for it in self.optimizers)
            def report(self): return self.step, self.losses, time.time()
        trainer = Trainer()
        f = trainer.run
        """,
        "trainer.step += 1; trainer.losses.append(1.0)",
    ],
    "other field": [
        "@dataclasses.dataclass\nclass C: k: int; step: int\nc = C(1, 0)\ng = lambda it: it.k\nf = lambda x: x * g(c)",
        "c.step += 1",
    ],
    "array's shape": ["c = np.zeros(3)\nf = lambda x: x * len(c) * c.shape[0]", "c += 1"],
    "tensor's shape": ["c = P([1, 2])\nf = lambda x: x * c.shape[0]", "c = c + 1"],
    "generator that is not drawn from": [
        "rng, noisy = np.random.default_rng(), False\n"
        "f = lambda x: x + (rng.normal() + np.random.rand() if noisy else 0)",
        "rng.normal(); np.random.rand()",
    ],
    "generator made inside": ["f = lambda x: x + np.random.default_rng(0).normal()", "pass"],
    "clock that is not read": ["timed = False\nf = lambda x: x + (time.time() if timed else 0)", "pass"],
    "logging": ["log = logging.getLogger('f')\nf = lambda x: log.warning('traced') or print(end='') or x", "pass"],
    "libraries": ["f = lambda x: np.fft.fft(x).real + math.pi", "pass"],
}


@pytest.fixture
def traces(monkeypatch):
    """A list that gets an item for each trace."""
    made, call = [], Trace.call
    monkeypatch.setattr(Trace, "call", lambda *arguments: made.append(None) or call(*arguments))
    return made


@pytest.fixture
def cell(session, monkeypatch):
    """Runs code as a notebook would, with no source to be found, and returns the module."""
    module = types.ModuleType("notebook")
    module.P, module.setenv = session.put, monkeypatch.setenv
    monkeypatch.setitem(sys.modules, "notebook", module)

    def run(code):
        exec(textwrap.dedent(code), vars(module))
        return module

    run(PRELUDE)
    yield run
    vars(module).clear()


def described(tensor):
    return tensor.dtype, tensor.shape, tensor.numpy().tobytes()


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_what_the_function_reads_is_noticed(session, cell, traces, name):
    program, *changes = CHANGES[name]
    f, x = cell(program).f, session.put(np.int32([1, 2]))
    traced, previous = tt.function(f), None
    for change in "", *changes:
        cell(change)
        actual, expected = described(traced(x)), described(f(x))
        assert actual == expected != previous, change
        traced(x)  # The first call may have filled a cache.
        count, previous = len(traces), expected
        assert (described(traced(x)), len(traces)) == (expected, count), change


@pytest.mark.parametrize("name", NO_CHANGES)
def test_other_changes_cost_no_trace(session, cell, traces, name):
    program, change = NO_CHANGES[name]
    f, x = cell(program).f, session.put([1, 2])
    traced = tt.function(f)
    for _ in range(3):
        assert described(traced(x)) == described(f(x))
        cell(change)
    assert len(traces) == 1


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


def test_arguments_count_with_their_attributes_and_methods(session, cell, traces):
    notebook = cell("""
        class Batch(list): k = 1
        class Pair(collections.namedtuple("Pair", "a b")):
            def mixed(self): return self.a + self.b * weight
        Options = dataclasses.make_dataclass("Options", ["k"], frozen=True)
        weight = 1
    """)
    f = tt.function(lambda batch, pair, options: batch[0] * batch.k * pair.mixed() * options.k.k)

    def call(k, option):
        batch = notebook.Batch([session.put(1)])
        batch.k = k
        return f(
            batch, notebook.Pair(session.put(0), session.put(1)), notebook.Options(notebook.Options(option))
        ).item()

    assert [call(2, 1), call(2, 1), call(3, 1), len(traces)] == [2, 2, 3, 2]
    assert type(call(3, 1.0)) is float
    notebook.weight = 2
    assert call(3, 1) == 6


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
