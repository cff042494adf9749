"""Values arrive as they were, by every route and at every size."""

import copy
import pickle

import numpy as np
import pytest

import teletensor as tt
from teletensor.common import dtypes
from teletensor.common.direct.bulk import SPLIT_BYTES
from teletensor.common.transport import INLINE_BYTES
from tests.support.helpers import assert_same
from tests.support.sweeps import slow_except

MIB = 1 << 20


def sample(dtype, shape):
    random = np.random.default_rng(0)
    values = random.integers(0, 100, shape)
    return np.asarray(values + 1j * values if np.dtype(dtype).kind == "c" else values).astype(dtype)


@pytest.mark.parametrize("dtype", slow_except(dtypes.ALL, [dtypes.BOOL, dtypes.BFLOAT16, dtypes.COMPLEX128]), ids=str)
def test_every_dtype_takes_every_route(either_session, dtype):
    for shape in [(), (0,), (2, 0, 3), (3, 5), (INLINE_BYTES // dtype.itemsize + 7,)]:
        value = sample(dtype, shape)
        assert_same(either_session.put(value).to_device(either_session.devices[1]), value)


@pytest.mark.parametrize("size", [0, 256, 257, MIB - 1, MIB, MIB + 1, SPLIT_BYTES - 1, SPLIT_BYTES + 1, 65 * MIB])
def test_sizes_around_every_threshold(either_session, size):
    value = np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)
    assert_same(either_session.put(value).to_device(either_session.devices[2]), value)
    assert_same(either_session.execute("Identity", value, device=either_session.devices[1])[0], value)


@pytest.mark.parametrize("side", [4, 1501], ids=["inline", "large"])
@pytest.mark.parametrize(
    "view",
    [np.transpose, lambda x: x[::-1, ::2], lambda x: x.astype(">f8"), lambda x: np.broadcast_to(x[0], x.shape)],
    ids=["transposed", "strided", "big-endian", "broadcast"],
)
def test_layout_never_changes_the_meaning(either_session, side, view):
    value = view(sample("float64", (side, side)))
    expected = value.astype("float64")
    assert_same(either_session.put(value), expected)
    assert_same(either_session.put(1.0) * value, expected)


def test_a_large_view_on_a_worker_arrives_in_row_major_order(either_session):
    value = sample("float32", (2101, 2103))
    view = either_session.put(value).T[::-2]
    assert_same(view, value.T[::-2])
    assert_same(view.to_device(either_session.devices[1]), value.T[::-2])


@pytest.mark.parametrize("size", [4, 1000, MIB])
def test_put_takes_the_value_at_the_call(either_session, size):
    value = np.zeros(size, "float32")
    uploaded, operand = either_session.put(value), either_session.put(np.float32(0)) + value
    value[:] = 1
    assert not uploaded.numpy().any()
    assert not operand.numpy().any()


@pytest.mark.parametrize("size", [4, MIB])
def test_a_fetched_array_is_private_and_writable(either_session, size):
    tensor = either_session.put(np.zeros(size, "float32"))
    tensor.numpy()[:] = 1
    assert not tensor.numpy().any()


def test_many_small_values_add_up_past_a_message(session):
    parts = [np.full(MIB // 4, number, "int32") for number in range(80)]
    total = session.execute("AddN", parts)[0]
    copies = [session.put(part).to_device(session.devices[1]) for part in parts]
    assert_same(total, sum(parts))
    assert_same(session.execute("AddN", copies)[0], sum(parts))


def test_put_gives_python_values_numpys_dtypes(session):
    for value in (1, 2.5, True, 1j, [[1, 2]], [], range(3)):
        assert_same(session.put(value), value)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("text", "has dtype <U4"),
        (None, "has dtype object"),
        ([[1], [2, 3]], "not an array"),
        (np.ma.array([1], mask=[True]), "mask"),
        (np.zeros((1,) * 33), "at most 32 dimensions"),
    ],
)
def test_put_refuses_what_is_not_a_tensor(session, value, cause):
    with pytest.raises(tt.errors.InvalidArgumentError, match=cause):
        session.put(value)


def test_repr_neither_waits_nor_downloads(session):
    where = session.execute("Where", [True, False])[0]
    before = session.stats().round_trips
    assert repr(where) == "<Tensor int64[?] on /job:worker/replica:0/task:0/device:CPU:0>"
    assert repr(session.put(np.ones((2, 3), "float32"))).startswith("<Tensor float32[2, 3] on ")
    assert session.stats().round_trips == before


def test_a_shape_that_depends_on_data_is_fetched_once(session):
    doubled = session.execute("Where", session.put([True, False, True]))[0] * 2
    before = session.stats()
    assert doubled.shape == doubled.shape == (2, 1)
    after = session.stats()
    assert (after.round_trips, after.bytes_received) == (before.round_trips + 1, before.bytes_received)


def test_shapes_follow_from_small_constants_without_waiting(session):
    shape = session.put([3, 2], device=session.devices[1])
    assert session.execute("Reshape", session.put(np.arange(6)), shape)[0].shape == (3, 2)
    assert session.stats().round_trips == 0


def test_conversions_to_python(session):
    three = session.put(np.int32(3))
    assert (int(three), float(three), complex(three), bool(three), three.item()) == (3, 3.0, 3, True, 3)
    assert "abcd"[three] == "d"
    assert f"{three / 2:.2f}" == "1.50"
    assert [row.numpy().tolist() for row in session.put([[1], [2]])] == [[1], [2]]
    with pytest.raises(ValueError, match="one element"):
        bool(session.put([1, 2]))
    with pytest.raises(TypeError, match="no length"):
        len(three)


def test_a_tensor_copies_but_does_not_pickle(session):
    original = session.put([1.0])
    duplicate = copy.deepcopy(original)
    duplicate += 1
    assert_same(original, [1.0])
    with pytest.raises(TypeError, match=r"tensor\.numpy"):
        pickle.dumps(original)
