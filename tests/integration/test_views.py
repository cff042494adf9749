"""Writes reach a base and its other views, as in NumPy."""

import contextlib
import threading

import numpy as np
import pytest

import teletensor as tt
from tests.support.helpers import assert_same, tensor_counts
from tests.support.programs import NumpyProgram
from tests.support.sweeps import sweep


@pytest.mark.parametrize("seed", sweep(range(60), quick=range(6)))
def test_random_programs(session, seed):
    program = NumpyProgram(seed, session.devices)
    for _ in range(150):
        program.advance()
    program.compare()


@pytest.mark.current_workers
def test_a_view_issues_no_op_until_it_is_used(session):
    view = session.put(np.arange(24)).reshape(2, 3, 4).T[1:, ::-1][0]
    assert (view.shape, view.dtype, repr(view)[:20]) == ((3, 2), np.int64, "<Tensor int64[3, 2] ")
    assert session.stats().ops == 0
    assert_same(view + view, np.arange(24).reshape(2, 3, 4).T[1, ::-1] * 2)
    assert session.stats().ops == 1


def test_a_single_element_is_a_copy(session):
    x = session.put([1, 2, 3])
    view = x[0, ...]
    x[0], x[2] = x[2], x[0]
    assert_same(x, [3, 2, 1])
    assert view.item() == 3


def test_views_and_writes_stay_on_their_bases_device(connect):
    session = connect(placement_policy=tt.DevicePlacementPolicy.EXPLICIT)
    first, second, _ = session.devices
    x = session.put(np.zeros((4, 100)), first)
    with session.device(second):
        row = x.T[:, 1]
        row[:] = 1
        row += 1
        assert x.device is row.device is x.T.reshape(-1).device is first
        with pytest.raises(ValueError, match="to_device"):
            x[0] = session.put(np.ones(100))
    moved = row.to_device(second)
    assert session.stats().workers[1].peer_bytes_received == 800
    moved[0], row[1] = 7, 8
    assert_same(moved[:2], [7.0, 2.0])
    assert_same(x[1, :2], [2.0, 8.0])


def test_a_write_reaches_no_value_that_was_taken_earlier(session):
    x = session.put(np.zeros(1000))
    x[0] = 0
    area = tt.StagingArea(["float64"])
    area.put(x)
    earlier = [tt.Variable(x), x.copy(), session.put(x), x.to_device(session.devices[1]), x.astype(x.dtype), +x]
    earlier += session.execute("Reshape", x, [1000])
    x[0] = 1
    assert not any(tensor.numpy().any() for tensor in [*earlier, *area.get()])
    variable = earlier[0]
    variable.read_value()[0] = 2
    assert not variable.numpy().any()


def test_a_copy_on_another_worker_follows_writes(session):
    x = session.put(np.zeros(3))
    for step in range(3):
        x[step] = 1
        with session.device(session.devices[1]):
            assert x.sum().item() == x[:].sum().item() == step + 1


@pytest.mark.parametrize("writes_first", [False, True])
def test_views_of_a_shape_that_depends_on_data_write_through(session, writes_first):
    results = []
    for x in np.arange(12).reshape(4, 3), session.put(np.arange(12).reshape(4, 3)):
        base = x[x[:, 0] > 0]
        flat = base.T.reshape(-1)  # A copy, as it turns out.
        views = [base[1:], base.T[0], base[0, 0], base.reshape(-1)[2:], flat, flat[1:]]
        for number, target in enumerate([base, *views[:2], *views[3:]][:: 1 if writes_first else -1]):
            target[number % 2] = -number
        results.append([base, *views])
    for expected, tensor in zip(*results, strict=True):
        assert_same(tensor, expected)


def test_broadcasts_and_diagonals_are_read_only_but_follow_their_base(session):
    x = session.put(np.eye(2))
    views = tt.array_api.broadcast_to(x, (3, 2, 2))[0], x.diagonal()
    for view in views:
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 5
        with pytest.raises(ValueError, match="read-only"):
            view += 1
    x[1, 1] = 4
    assert_same(views[0], [[1.0, 0.0], [0.0, 4.0]])
    assert_same(views[1], [1.0, 4.0])


def test_reshape_says_when_it_would_copy(session):
    x = session.put(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="without a copy"):
        x.T.reshape(-1, copy=False)
    x.reshape(-1, copy=True)[0] = 1
    x.T.reshape(-1, order="F", copy=False)[1] = 2
    assert_same(x[0], [0.0, 2.0, 0.0])
    for shape in (4,), (-1, -1), (-2, -3), (0, -1):
        with pytest.raises(ValueError, match="do not fit"):
            x.reshape(shape)


def test_threads_that_write_to_one_tensor_lose_nothing(session):
    x = session.put(np.zeros((4, 200)))

    def fill(row):
        for column in range(1, 200):
            row[column] = row[column - 1 : column].sum() + row.max() * 0 + 1

    threads = [threading.Thread(target=fill, args=(row,)) for row in x]
    with contextlib.ExitStack() as stack:
        for thread in threads:
            thread.start()
            stack.callback(thread.join)
    assert_same(x, np.tile(np.arange(200.0), (4, 1)))


@pytest.mark.current_workers
def test_the_last_view_frees_its_base(session):
    x = session.put(np.arange(100))
    for _ in range(1000):
        x = x[:-1][::-1] if len(x) > 1 else x[:]
        x.sum()
    assert sum(tensor_counts(session)) == 1
    del x
    assert not any(tensor_counts(session))


@pytest.mark.current_workers
def test_an_update_of_a_slice_is_two_records_whatever_its_length(session):
    expected = np.arange(900.0).reshape(30, 30)
    a = session.put(expected)
    for j in range(30):
        for array in a, expected:
            array[j, j:] -= 0.5 * array[j - 1, j:]
    assert session.stats().ops == 60
    assert len(session.devices[0].link._packers) == 2
    assert_same(a, expected)


@pytest.mark.parametrize("step", [1, 2, -1])
def test_overlapping_operands_are_read_before_they_are_written(session, step):
    expected = np.arange(40.0)
    x = session.put(expected)
    for size in range(1, 12):  # The first takes the worker's full path, and the rest its shortcut.
        target, source = np.s_[12 : 12 + size], np.s_[13 : 13 + step * size : step]
        x[target] = x[source]
        x[source] *= x[target] * 0 + 1
        x[target] += x[source]
        expected[target] = expected[source].copy()
        expected[target] += expected[source].copy()
    assert_same(x, expected)


@pytest.mark.current_workers
def test_integers_from_an_uploaded_table_are_known_without_a_round_trip(cluster):
    session = tt.EagerSession(cluster)
    bounds, x = session.put([0, 2, 5]), session.put(np.arange(5.0))
    parts = [x[bounds[i] : bounds[i + 1]] for i in range(2)]
    last = bounds[2]
    last <<= 1
    assert (last.item(), bool(bounds[1] + bounds[::-1][0] == 7), int(-bounds[1] & 3)) == (10, True, 2)
    assert session.stats().round_trips == 0
    assert_same(last, 10)  # The worker has computed it too.
    assert [part.tolist() for part in parts] == [[0, 1], [2, 3, 4]]
    bounds[1, ...] += 1
    assert [int(bound) for bound in bounds] == [0, 3, 5]
    session.close()
    with pytest.raises(tt.errors.FailedPreconditionError, match="closed"):
        last.item()


def test_the_client_remembers_only_the_latest_tables(session):
    tables = [session.put(np.arange(100) + number) for number in range(65)]
    before = session.stats().round_trips
    assert (int(tables[0][1]), session.stats().round_trips) == (1, before + 1)


@pytest.mark.parametrize("learn", [len, np.ndim, np.asarray, repr])
def test_a_view_of_a_selections_view_writes_through_once_its_own_shape_is_known(session, learn):
    results = []
    for x in np.arange(12.0).reshape(4, 3), session.put(np.arange(12.0).reshape(4, 3)):
        kept = x[x[:, 0] > 0]
        columns = kept.T
        learn(columns)
        later = np.flip(columns)[0]
        for column in columns:
            column -= column.mean()
        results.append([kept, columns, later])
    for expected, tensor in zip(*results, strict=True):
        assert_same(tensor, expected)


def test_an_op_that_overwrites_its_input_takes_a_view(session):
    x = session.put(np.arange(6.0))
    (written,) = session.execute("ArrayWrite", x[1:4], np.int64(0), session.put(5.0), [], shape=(2,), strides=(1,))
    assert (written.tolist(), x.tolist()) == ([5, 5, 3], [0, 1, 2, 3, 4, 5])


def test_a_bad_write_of_a_selection_that_was_copied_earlier_is_refused(session):
    x, target = session.put(np.arange(6.0)), session.put(np.zeros(3), session.devices[-1])
    selection = x[x > 1]
    with session.device(target.device):
        selection + 1
    assert selection.shape == (4,)
    with pytest.raises(tt.errors.InvalidArgumentError):
        target[:] = selection
    assert_same(target, np.zeros(3))
