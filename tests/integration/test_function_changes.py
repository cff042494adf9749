"""Which changes to a program make a traced function trace again, and which do not."""

import sys
import textwrap
import types

import numpy as np
import pytest

import teletensor as tt
import teletensor.numpy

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
