"""Indexing and assignment give what NumPy gives."""

import numpy as np
import pytest

import teletensor as tt
from tests.support.helpers import assert_same
from tests.support.indices import BAD_INDICES, GRID, INDICES, ROWS, assert_index_is_refused, at, remote

pytestmark = pytest.mark.one_worker


@pytest.mark.parametrize("index", INDICES, ids=range(len(INDICES)))
def test_reading_and_assigning(session, index):
    selected = GRID[index]
    for given in index, remote(session, index):
        assert_same(session.put(GRID)[given], selected)
        for value in -1, -selected, np.int16(selected[..., :1] if selected.shape[-1:] > (0,) else 7):
            for source in value, session.put(value):
                expected, tensor = GRID.copy(), session.put(GRID)
                expected[index] = value
                tensor[given] = source
                assert_same(tensor, expected)
        expected[index] += 1
        tensor[given] += 1
        assert_same(tensor, expected)


@pytest.mark.parametrize("index", BAD_INDICES, ids=range(len(BAD_INDICES)))
def test_a_bad_index_raises_and_a_write_changes_nothing(session, index):
    assert_index_is_refused(session, index)


def test_an_index_that_only_the_worker_can_check_raises_at_the_write(session):
    tensor, mask = session.put([1, 2, 3]), session.put([True, False, True])
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        tensor[session.put([0, 2]) + 1] = 9
    with pytest.raises(ValueError, match=r"shape \(3,\) does not broadcast to the selected shape, \(2,\)"):
        tensor[mask] = [7, 8, 9]
    with pytest.raises(ValueError, match="does not broadcast"):
        tensor[:] = tensor[mask]
    assert_same(tensor, [1, 2, 3])


def test_other_writes_and_all_reads_wait_for_nothing(session):
    tensor, index = session.put(GRID), session.put([1, 0])
    tensor[0, 1] = tensor[index][0, 2]
    tensor[tensor > 100] = 0
    tensor[tensor[..., 0] > 3] = np.arange(5)
    tensor[[0, 1], 2] = tensor[index][:, 0]
    tensor[tensor < 5][1:].T.reshape(-1, 1)[0].sum()
    assert session.stats().round_trips == 0


def test_values_convert_as_in_numpy(session):
    tensor = session.put(np.zeros(3, "int8"))
    tensor[0], tensor[1:] = 2.9, session.put([[[-1.5, True]]])
    assert_same(tensor, np.int8([2, -1, 1]))
    tensor[:2] = [tensor[1], tensor[0]]
    for value, error in [(300, ValueError), (np.nan, ValueError), (1j, TypeError), (np.ones(1, complex), TypeError)]:
        with pytest.raises(error):
            tensor[0] = value
    for value in "x", None, [1, 2], np.ones((2, 3)):
        with pytest.raises(tt.errors.InvalidArgumentError):
            tensor[:] = value
    assert_same(tensor, np.int8([-1, 2, 1]))


def test_slices_take_tensors_and_refuse_nonsense(session):
    tensor = session.put(np.arange(5))
    assert_same(tensor[tensor[1] : tensor[3]], [1, 2])
    for unknown in tensor, tensor[tensor >= 0]:
        with pytest.raises(ValueError, match="step"):
            unknown[::0]
        with pytest.raises(TypeError, match="bounds"):
            unknown[0.5:]


def test_a_mask_may_turn_out_to_be_a_scalar(session):
    x = session.put([1, 2])
    assert_same(x[x[x > 1].sum() > 0], [[1, 2]])
    x[x[x > 1].sum() > 0] = 5
    assert_same(x, [5, 5])


def test_graphs_and_variables_index_too(session):
    graph, variable = tt.Graph(), tt.Variable(GRID)
    (x,) = graph.execute("Placeholder", dtype="float64", shape=GRID.shape)
    for index in at[0, :, ROWS], at[..., 1::2], GRID > 7:
        assert_same(session.run(graph, x[index], {x: GRID})[0], GRID[index])
        assert_same(variable[index], GRID[index])
    with pytest.raises(TypeError, match="assign"):
        variable[0] = 1
    for part in variable[0], variable.T, variable.reshape(-1):
        with pytest.raises(ValueError, match="read-only"):
            part[0] = 1


def test_a_scalar_of_numpys_must_fit_a_signed_integer(session):
    x = session.put(np.zeros(3, np.int8))
    for value in np.float64("nan"), np.float32("inf"), np.int64(300):
        with pytest.raises(ValueError, match="cannot be stored as int8"):
            x[0] = value
    x[1], x[[2]] = np.float64(-2.9), np.int64(300)  # With an index array, NumPy wraps around.
    assert_same(x, np.int8([0, -2, 44]))


@pytest.mark.parametrize("wrap", [lambda function: function, tt.function], ids=["eager", "traced"])
def test_a_list_that_holds_tensors_is_stacked_on_the_worker(session, wrap):
    def pivot(a):
        p = a[:, 0].argmax()
        a[[0, p]] = a[[p, 0]]
        return a[[[p], [np.uint8(1)]], (p.astype("int8") - 2, -1)], a[[p > 0, False, p > 5]], a[[a[0] % 3, [0, 1]]]

    array = np.array([[1, 2], [3, 4], [5, 7]])
    x = session.put(array)
    for actual, expected in zip((*wrap(pivot)(x), x), (*pivot(array), array), strict=True):
        assert_same(actual, expected)
    for other in 0.5, None, slice(1):
        with pytest.raises(IndexError, match="An index is made of"):
            x[[x[0, 0], other]]


def store(index):
    def run(x, value):
        x[index] = value
        return x

    return run


def store_in_a_list(x, value):
    x[:2] = [value, 1]
    return x


def store_flat(x, value):
    x.flat[1] = value
    return x


STORES = {
    "element": store(0),
    "slice": store(slice(2)),
    "computed index": lambda x, value: store(x.argmax())(x, value),
    "flat": store_flat,
    "padding": lambda x, value: np.pad(x, 1, constant_values=value),
    "list": store_in_a_list,
    "creation": lambda x, value: np.array([value, 1], x.dtype, like=x),
}


@pytest.mark.parametrize(
    "wrap",
    [pytest.param(lambda f: f, id="eager"), pytest.param(tt.function, id="traced", marks=pytest.mark.current_workers)],
)
@pytest.mark.parametrize("name", STORES)
def test_a_scalar_tensor_must_fit_a_signed_integer(session, name, wrap):
    for dtype, value in (np.int8, -128.9), (np.int8, np.uint64(127)), (np.int64, -(2.0**63)), (np.uint8, 3.5):
        expected = STORES[name](np.zeros(3, dtype), np.array([value])[0])
        assert_same(wrap(STORES[name])(session.put(np.zeros(3, dtype)), session.put([value])[0]), expected)
    for dtype, value in (np.int64, np.nan), (np.int8, np.inf), (np.int8, 128.0), (np.int32, 1 << 36):
        with pytest.raises((ValueError, OverflowError)):
            STORES[name](np.zeros(3, dtype), np.array([value])[0])
        with pytest.raises(ValueError, match="cannot be stored as int"):
            wrap(STORES[name])(session.put(np.zeros(3, dtype)), session.put([value])[0]).numpy()


def test_a_scalar_tensor_wraps_around_where_numpys_does(session):
    x, value = session.put(np.zeros(3, np.int8)), session.put([300])[0]
    np.copyto(x, value, casting="unsafe")
    x[[1]] = value + 1
    assert_same(x, np.int8([44, 45, 44]))
