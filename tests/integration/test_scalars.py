"""What NumPy gives as a scalar acts as one."""

import warnings

import numpy as np
import pytest

import teletensor as tt
from teletensor import array_api as xp
from teletensor.client.transforms.tracing import Trace
from tests.support.comparing import lines
from tests.support.helpers import assert_same

pytestmark = pytest.mark.one_worker

SCALARS = lines("""
    v.sum() ; v[1] ; m[0, 1] ; m[::-1][0, 1] ; v @ v ; v.max() ; v.argmax() ; v.std() ; s + 1 ; -s ; np.sin(s) ; s[()]
    v[v.argmax()] ; m[v.argmin(), 1] ; v[v > 1].sum() ; v[v > 1][0] ; v[v > 1].sum(0) ; v[v > 1] @ v[v > 1]
    v[v > 1].var() ; np.astype(v.sum(), float) ; np.squeeze(v[0]) ; v[0].T
    v[v > 1].max() * 2 ; v.sum().copy() ; v.sum().astype("int32") ; np.median(v) ; np.linalg.norm(v) ; np.dot(v, v)
    np.einsum("i,i", v, v) ; m.trace() ; v.take(1) ; np.linalg.det(m) ; np.count_nonzero(v) ; next(iter(v))
""")
ARRAYS = lines("""
    s ; s.copy() ; s.astype("int32") ; v[0, ...] ; v[:1].reshape(()) ; v[:1].squeeze() ; v[0, ...].copy() ; v.sum()[...]
    np.zeros_like(s) ; np.ones_like(v.sum()) ; v[v > 1] ; v[v > 1] * 2 ; m[v[:2] > 0].sum(0) ; v[v.argmax(), ...]
    np.where(s > 0, s, 1) ; np.where(v[v > 1].sum(0) > 0, 1, 2) ; np.tensordot(v, v, 1) ; np.linalg.tensordot(m, m)
""")


def operands(put):
    return {"np": np, "s": put(np.array(3)), "v": put(np.array([1, 2, 4])), "m": put(np.array([[1, 2], [4, 9]]))}


def updated(expression, names):
    old = new = eval(expression, names)
    new += 1
    return old, new


@pytest.mark.parametrize("is_traced", [False, True])
def test_augmented_assignment_rebinds_a_scalar_and_writes_to_an_array(session, is_traced):
    for expression in SCALARS + ARRAYS:
        expected = updated(expression, operands(np.copy))
        assert (expected[0] is expected[1]) == (expression in ARRAYS), expression
        for _ in range(2):  # The second time, the ops have plans.
            names = operands(session.put)
            if is_traced:
                with warnings.catch_warnings(action="ignore"):  # Some of these take a plain call.
                    actual = tt.function(updated)(expression, names)
            else:
                actual = updated(expression, names)
            assert actual[1].settled_as_scalar() == (expression in SCALARS), expression
            for tensor, array in zip(actual, expected, strict=True):
                np.testing.assert_allclose(tensor.numpy(), array, err_msg=expression)


def test_what_was_put_created_or_asked_for_by_name_is_an_array(session):
    total = session.put([1, 2]).sum()
    made = [xp.zeros(()), xp.asarray(total), session.put(total), tt.Variable(1).read_value()]
    for old in [*made, *session.execute("AddV2", total, total)]:
        new = old
        new += 1
        assert new is old
        assert hash(old) == object.__hash__(old)
    assert total.item() == 3


def test_newtons_method_finds_the_root_of_two(session):
    x = session.put([1.0]).sum()
    while True:
        old = x
        x -= (x * x - 2) / (2 * x)
        if abs(x - old) < 1e-12:
            break
    assert x.item() == pytest.approx(2**0.5, abs=1e-15)


def test_a_scalar_promotes_and_broadcasts(session):
    total = session.put([1, 2]).sum()
    total /= 2
    assert_same(total, 1.5)
    total += session.put([1, 2])
    assert_same(total, [2.5, 3.5])


def test_a_scalar_has_no_views(session):
    total = session.put([1, 2]).sum()
    for array in total[None], total.reshape(1), total[...], np.atleast_2d(total):
        array += 1
    assert total.item() == 3


def test_an_integer_repeats_a_list(session):
    count = (session.put([1, 0, 1]) > 0).sum()
    assert [0] * count == count * [0] == [0, 0]
    assert_same(np.multiply([1, 2], count), [2, 4])


def test_scalars_hash_by_value(session):
    assert len(set(session.put([3, 1, 3]))) == 2
    assert {3: "a"}.get(session.put([3])[0]) == {1.5: "a"}[session.put([1.0, 2.0]).mean()] == "a"
    missing = session.put([np.nan])[0]
    assert missing in {missing}


def normalize_pivot(matrix):
    row = matrix[abs(matrix[:, 0]).argmax()]
    row /= row[0]


def add_to_pivot(matrix):
    matrix[matrix[:, 0].argmax()] += 1


def write_to_part(matrix):
    matrix[:, np.flatnonzero(matrix[0] > 1)[0]][1:][0] = -1


def read_after_write(matrix):
    index = matrix[:, 0].argmax()
    row = matrix[index]
    index -= 1
    matrix *= 2
    return row + 0


@pytest.mark.parametrize("step", [normalize_pivot, add_to_pivot, write_to_part, read_after_write])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_scalar_index_gives_a_view(session, step, is_traced):
    array = np.array([[1.0, 2], [4, 8]])
    tensor, remote_step = session.put(array), tt.function(step) if is_traced else step
    for _ in range(2):
        with warnings.catch_warnings(action="error" if step is add_to_pivot else "ignore"):
            actual, expected = remote_step(tensor), step(array)
        assert_same(tensor, array)
        if expected is not None:
            assert_same(actual, expected)


def test_a_traced_function_returns_a_view_by_a_scalar_index(session):
    rows = tt.function(lambda matrix, at: (matrix[at], matrix[matrix[:, 0].argmax()][1:]))
    matrix = session.put(np.arange(6).reshape(3, 2))
    for at in np.arange(2):
        for row in rows(matrix, at):
            row *= 10
    assert_same(matrix, [[0, 10], [20, 30], [4, 500]])


def test_reading_by_a_scalar_index_and_updating_by_a_masked_sum_do_not_wait(session):
    matrix, total = session.put(np.eye(3)), 0
    for _ in range(3):
        total += matrix[matrix.sum(0).argmax()][1:].sum() + matrix[matrix > 0].sum()
    assert session.stats().round_trips == 0
    assert total.item() == 9


class Meter:
    __slots__ = ("__dict__", "steps")
    inherited = 0

    def __init__(self, zero):
        self.total = self.steps = self.rate = zero
        self.by_name, self.by_number = {"a": 0, "b": zero}, [zero, 0.5]
        smoothed = zero

        def smooth(x):
            nonlocal smoothed
            smoothed = 0.5 * smoothed + x
            return smoothed

        self.smooth = smooth

    def add(self, x, scale):
        self.total += x.sum()
        self.inherited += x[x > 1].sum()
        steps = self.steps
        steps += 1
        self.steps = steps
        for number, name in enumerate(self.by_name):
            self.by_name[name] += x[number]
            self.by_number[number] -= x[number]
        rate = self.rate
        rate += 1
        scale *= rate + 1
        return self.smooth(scale)

    def state(self):
        return [self.total, self.inherited, self.steps, self.rate, *self.by_name.values(), *self.by_number]


def test_a_traced_function_rebinds_the_scalars_that_it_reaches(session, monkeypatch):
    def history(put, add):
        x = put(np.array([1, 2.5]))
        meter, scale = Meter(put(np.array([0]))[0]), x.sum()
        return [[add(meter, x, scale), scale, *meter.state()] for _ in range(8)]

    traces = []
    monkeypatch.setattr(Trace, "call", lambda *args, call=Trace.call: traces.append(1) or call(*args))
    actual, expected = history(session.put, tt.function(Meter.add)), history(np.copy, Meter.add)
    assert [[float(it) for it in row] for row in actual] == expected
    assert len(traces) == 2


def test_reading_all_elements_takes_a_few_round_trips(session):
    array = np.linspace(0, 1, 5000)[::-1]
    tensor = session.put(array[::-1])[::-1]
    assert [float(element) for element in tensor] == array.tolist()
    assert np.array(list(tensor[:100])).tolist() == array[:100].tolist()
    assert session.stats().round_trips == 3


def test_elements_follow_writes_during_the_loop(session):
    def running_sums(x):
        seen = []
        for position, element in enumerate(x[:-1]):
            seen.append(element)
            x[position + 1] += float(element)
        return list(map(float, seen))

    assert running_sums(session.put(np.arange(6.0))) == running_sums(np.arange(6.0))
