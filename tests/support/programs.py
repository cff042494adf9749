"""Seeded random programs of views, writes and moves, run on NumPy arrays and on tensors side by side."""

import random
import warnings

import numpy as np

import teletensor as tt
from tests.support.helpers import assert_same

MAX_LIVE = 10
KINDS = ("slice", "transpose", "reshape", "write", "write", "copy_between", "update", "move", "compute", "gather")
KINDS += ("scatter", "fill_where", "check", "filter")


def fresh(value):
    """Copies a NumPy result to row-major order. Tensor results are always row-major; NumPy's follow their inputs."""
    return np.array(value, order="C") if isinstance(value, np.ndarray) else _kept(value)


class Program:
    """Each step takes the list of live arrays, and returns a new array or None. `steps` can be replayed."""

    def __init__(self, seed, devices, traceable=False):
        self.random = random.Random(seed)
        self.devices = devices
        self.steps = []
        self.kinds = KINDS[:-1] if traceable else KINDS  # A trace cannot write to a shape that depends on data.
        self.local = [np.arange(60).reshape(3, 4, 5), np.arange(24).reshape(4, 6) * 7, np.arange(8)]
        self.remote = [device.session.put(array, device) for array, device in zip(self.local, devices, strict=True)]

    def advance(self):
        target = self.random.randrange(len(self.local))
        step = getattr(self, self.random.choice(self.kinds))(target, self.local[target])
        if step is not None:
            slot = self.random.randrange(3, MAX_LIVE)
            self.steps.append(lambda live: _place(live, slot, step(live)))
            for live in self.local, self.remote:
                self.steps[-1](live)

    def compare(self):
        for tensor, array in zip(self.remote, self.local, strict=True):
            assert_same(tensor, array)

    def check(self, target, array):
        assert_same(self.remote[target], array)

    def slice(self, target, array):
        index = self._index(array)
        return lambda live: _kept(live[target][index])

    def transpose(self, target, array):
        axes = self.random.sample(range(array.ndim), array.ndim)
        return lambda live: live[target].transpose(axes)

    def reshape(self, target, array):
        shape, left = [], array.size
        for _ in range(self.random.randrange(3) if left else 0):
            shape.append(self.random.choice([size for size in range(1, left + 1) if left % size == 0]))
            left //= shape[-1]
        return lambda live: live[target].reshape(*shape, left)

    def write(self, target, array):
        index = self._index(array)
        value = self._values(array[index].shape[self.random.randrange(3) :])
        return lambda live: live[target].__setitem__(index, value)

    def copy_between(self, target, array):
        source = self.random.randrange(len(self.local))
        if self.local[source].ndim < array.ndim:
            return None
        leading = (0,) * (self.local[source].ndim - array.ndim)
        sizes = list(map(min, array.shape, self.local[source].shape[len(leading) :]))
        to, since = ([self._span(size) for size in sizes] for _ in range(2))
        if self.local[source].size:
            # NumPy does not guard every overlap of vectors, so its side copies first.
            return lambda live: live[target].__setitem__((*to, ...), fresh(live[source][(*leading, *since, ...)]))
        return None

    def update(self, target, array):
        source, index = self.random.randrange(len(self.local)), self._index(array)

        def step(live):
            live[target][index] += live[source].sum() % 5
            live[target] ^= 3

        return step

    def move(self, target, array):
        device = self.random.choice(self.devices)
        return lambda live: (
            live[target].to_device(device).copy() if isinstance(live[target], tt.Tensor) else fresh(live[target])
        )

    def compute(self, target, array):
        return lambda live: fresh(live[target] * 3 % 101)

    def gather(self, target, array):
        index = self._arrays(array)
        return index and (lambda live: fresh(live[target][index]))

    def scatter(self, target, array):
        index, device = self._arrays(array), self.random.choice([None, *self.devices])
        value = index and self._values(array[index].shape)

        def step(live):
            is_remote = device and isinstance(live[target], tt.Tensor)
            live[target][(*index[:-1], device.session.put(index[-1], device)) if is_remote else index] = value

        return index and step

    def fill_where(self, target, array):
        return lambda live: live[target].__setitem__(live[target] % 3 == 0, 11)

    def filter(self, target, array):
        """A view of a result whose shape the client does not know yet."""
        return lambda live: fresh(live[target][live[target] % 2 == 1])[::-1]

    def _span(self, size):
        return self.random.choice([slice(0, size), slice(-size, None) if size else slice(0, 0)])

    def _values(self, shape):
        return np.random.default_rng(self.random.randrange(1000)).integers(0, 100, shape)

    def _index(self, array):
        index = []
        for size in array.shape[: self.random.randint(0, array.ndim)]:
            bounds = [self.random.choice([None, None, self.random.randint(-size, size)]) for _ in range(2)]
            choices = [slice(*bounds, self.random.choice([1, 1, 2, -1, -2])), slice(None)]
            index.append(self.random.choice([*choices, self.random.randrange(-size, size)] if size else choices))
        if array.ndim < 5 and self.random.random() < 0.2:
            index.insert(self.random.randint(0, len(index)), None)
        return tuple(index)

    def _arrays(self, array):
        if not array.ndim or not array.size:
            return None
        axis = self.random.randrange(array.ndim)
        return (*[slice(None)] * axis, self._values(self.random.randint(1, 3)) % array.shape[axis] - 1)


class NumpyProgram(Program):
    """Adds scalars, `out=`, `where=` and orders."""

    def __init__(self, seed, devices, traceable=False):
        super().__init__(seed, devices, traceable)
        self.traceable = traceable
        self.kinds += ("accumulate", "pick", "ufunc_into", "reduce_into", "flatten", "reorder")

    def accumulate(self, target, array):
        first = (0,) * array.ndim
        start = self.random.choice([np.sum, np.count_nonzero, *[lambda x: x[first], np.argmax] * bool(array.size)])

        def step(live):
            old = total = start(live[target])
            total += 3
            total %= 50
            live[target] ^= 1
            halved = total
            halved /= 2
            return np.stack([old, total, (halved * 4).astype(int)])

        return step

    def pick(self, target, array):
        """A row by a scalar. A trace cannot write through one, except by `+=`."""
        source = self.random.randrange(len(self.local))

        def step(live):
            row = live[target][live[source].sum() % len(array)]
            row += 1
            return row.copy() if self.traceable else row

        return step if array.ndim > 1 and array.size else None

    def ufunc_into(self, target, array):
        index, ufunc = (*self._index(array), ...), self.random.choice([np.add, np.maximum, np.bitwise_xor])
        values, is_masked = self._values(array[index].shape[1:]), self.random.random() < 0.7

        def step(live):
            part = live[target][index]
            return ufunc(part, values, out=part, where=part % 2 == 0 if is_masked else True)

        return step

    def reduce_into(self, target, array):
        reduce = self.random.choice([np.sum, np.max, np.minimum.reduce])

        def step(live):
            x = live[target]
            reduce(x[1:] % 7, axis=0, out=x[0, ...], where=x[1:] % 3 > 0, initial=2)

        return step if array.ndim and array.size else None

    def flatten(self, target, array):
        order, name = self.random.choice("CFAK"), self.random.choice(["ravel", "flatten"])
        return _row_major(lambda live: getattr(live[target], name)(order))

    def reorder(self, target, array):
        order = self.random.choice("CFAK")
        if order != "K" and self.random.random() < 0.5:
            return _row_major(lambda live: live[target].reshape(array.shape[::-1], order=order))
        return _row_major(lambda live: live[target].copy(order))


def _row_major(step):
    """`fresh` makes NumPy's results row-major, so the warning that they might not be does not apply."""

    def quiet(live):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Order '[AK]' takes the result of an op to be row-major")
            return step(live)

    return quiet


def _kept(value):
    """Makes an array of a scalar, so that later steps can write to it."""
    return tt.array_api.asarray(value) if isinstance(value, tt.Tensor) else np.asarray(value)


def _place(live, slot, value):
    if value is not None:
        live[slot : slot + 1] = [value]
