"""Collectives on the session's own tensors, against NumPy."""

import functools

import numpy as np
import pytest

import teletensor as tt
from teletensor.client.collectives import exchanges, packing
from teletensor.common.dtypes import BFLOAT16
from tests.support.helpers import assert_same

UFUNCS = {"sum": np.add, "mean": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def nests(count, shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [[np.asarray(random.normal(0, 9, shape)).astype(dtype) for shape in shapes] for _ in range(count)]


def spread(session, parts):
    return [[session.put(x, device) for x in part] for part, device in zip(parts, session.devices, strict=False)]


def reduced(column, op="sum"):
    total = functools.reduce(UFUNCS[op], column)
    return total / len(column) if op == "mean" else total


def check(session, results, expected):
    for part, wanted, device in zip(results, expected, session.devices, strict=False):
        assert {x.device for x in part} == {device}
        for x, value in zip(part, wanted, strict=True):
            assert_same(x, value)
    assert len(results) == len(expected)


def sent(session):
    return [worker.peer_bytes_sent for worker in session.stats().workers]


@pytest.mark.parametrize(
    ("op", "count"), [*((op, 3) for op in UFUNCS), ("sum", 2), ("mean", 2), ("max", 2), ("mean", 1)]
)
def test_all_reduce_gives_every_device_the_bits_of_a_sum_in_order(session, op, count):
    for shapes in [(), (0, 2), (5,), (2, 3, 4)], [(7, 2)], [()], [(0,)]:
        parts = nests(count, shapes)
        expected = [reduced(column, op) for column in zip(*parts, strict=True)]
        check(session, tt.all_reduce(spread(session, parts), op), [expected] * count)


@pytest.mark.parametrize(("axis", "count"), [(0, 3), (-1, 3), (1, 2), (0, 1)])
def test_reduce_scatter_cuts_as_array_split_and_all_gather_joins_the_pieces(session, axis, count):
    for shapes in [(7, 2), (3, 6, 4), (0, 1)], [(4, 5)]:
        parts = nests(count, shapes, "int16")
        totals = list(map(reduced, zip(*parts, strict=True)))
        pieces = tt.reduce_scatter(spread(session, parts), axis)
        check(session, pieces, list(zip(*[np.array_split(total, count, axis) for total in totals], strict=True)))
        check(session, tt.all_gather(pieces, axis), [totals] * count)


def test_broadcast_takes_tensors_from_anywhere_and_uploads_arrays_once(session):
    first, second, third = session.devices
    values = [*nests(1, [(50, 3), (5,), (2, 2)])[0], np.array([True, False])]
    nest = [values[0], session.put(values[1], third), tt.Variable(values[2], device=second), values[3]]
    before = session.stats().bytes_sent
    check(session, tt.broadcast(nest, [first, "/task:1", third]), [values] * 3)
    assert session.stats().bytes_sent - before == values[0].nbytes + 2
    assert [x.device for x in tt.broadcast(nest[1], [second, first])] == [second, first]


def test_nests_keep_their_form_and_dicts_match_by_key(session):
    a, b = (functools.partial(session.put, device=device) for device in session.devices[:2])
    first, second = tt.all_reduce(
        part
        for part in [{"w": a([1.0]), "b": (a([2]), None), "c": []}, {"c": [], "b": (b([20]), None), "w": b([10.0])}]
    )
    assert (list(first), list(second)) == (["w", "b", "c"], ["c", "b", "w"])
    for part in first, second:
        assert (part["w"].tolist(), part["b"][0].tolist(), part["b"][1:], part["c"]) == ([11.0], [22], (None,), [])
    assert tt.all_reduce([{}, {}]) == [{}, {}]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_results_are_tensors_of_their_own(session, count):
    devices = session.devices[:count]
    for collective in tt.all_reduce, tt.all_gather, tt.reduce_scatter, lambda it: tt.broadcast(it[0], devices):
        parts = [[session.put(np.ones((3, 3)), device).T] for device in devices]
        results = collective(parts)
        expected = [part[0].numpy() for part in results]
        results[0][0] += 1
        assert_same(parts[0][0], np.ones((3, 3)))
        parts[0][0] += 5
        check(session, results, [[expected[0] + 1], *([it] for it in expected[1:])])


def test_a_scalar_stays_a_value_and_an_array_without_axes_stays_an_array(session):
    array = session.put(np.array(1.0))
    for given, expected in (array, 2), (array.sum(), 1):
        for copy in tt.broadcast(given, session.devices):
            alias = copy
            copy += 1
            assert alias.item() == expected
    for total in tt.all_reduce([session.put(np.array(1.0), device) for device in session.devices[:2]]):
        alias = total
        total += 1
        assert alias.item() == 3


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_floats_of_16_bits_are_summed_in_float32(session, dtype):
    parts = np.array([[6e4, 2048], [6e4, 1], [6e4, 1]]).astype(dtype)
    results = tt.all_reduce(spread(session, parts[:, None]), "mean")
    check(session, results, [[parts.astype("float32").mean(0).astype(dtype)]] * 3)


def test_no_worker_sends_more_than_its_share_and_the_client_waits_for_nothing(either_session):
    session, size = either_session, 3 << 20
    parts = [tt.array_api.full(size, index, dtype="int8", device=it) for index, it in enumerate(session.devices)]
    results = tt.all_reduce(parts)
    stats = session.stats()
    assert (stats.round_trips, stats.bytes_received) == (0, 0)
    assert [bool((x == 3).all()) for x in results] == [True] * 3
    assert sent(session) == [size * 4 // 3] * 3
    assert [int(x.max()) for x in tt.broadcast(parts[2], session.devices)] == [2] * 3
    assert [count - size * 4 // 3 for count in sent(session)] == [size // 2, size // 2, size]


def test_small_tensors_travel_together(session, monkeypatch):
    def ops_for(count):
        parts = nests(3, [(3, 2)] * count)
        remote, before = spread(session, parts), session.stats().ops
        results = tt.all_reduce(remote)
        ops = session.stats().ops - before
        check(session, results, [list(map(reduced, zip(*parts, strict=True)))] * 3)
        return ops

    one_pack = ops_for(2)
    assert ops_for(20) == one_pack
    monkeypatch.setattr(packing, "PACK_BYTES", 10 * 24)
    assert ops_for(20) == 2 * one_pack


def test_scopes_and_placement_policies_do_not_apply(connect):
    session = connect(placement_policy=tt.DevicePlacementPolicy.EXPLICIT)
    parts = nests(3, [(3, 4), (6,)])
    remote = [[x.T for x in part] for part in spread(session, parts)]
    with session.device("/task:1"):
        results = tt.all_reduce(remote), tt.all_gather(tt.reduce_scatter(remote))
        copies = tt.broadcast(remote[0], session.devices)
    for result in results:
        check(session, result, [[reduced(column).T for column in zip(*parts, strict=True)]] * 3)
    check(session, copies, [[x.T for x in parts[0]]] * 3)


@pytest.mark.parametrize("wrap", [lambda f: f, tt.function], ids=["eager", "traced"])
def test_gradients_flow_back_to_every_part(session, wrap):
    parts, home = nests(3, [(3, 2), (4,)], "float64"), session.devices[0]
    totals = list(map(reduced, zip(*parts, strict=True)))
    largest = [reduced(column, "max") for column in zip(*parts, strict=True)]
    for collective, slope in [
        (tt.all_reduce, lambda index, at: 3 * totals[at]),
        (lambda it: tt.all_reduce(it, "max"), lambda index, at: 3 * largest[at] * (largest[at] == parts[index][at])),
        (tt.all_gather, lambda index, at: 3 * parts[index][at]),
        (tt.reduce_scatter, lambda index, at: totals[at]),
        (lambda it: tt.broadcast(it[1], session.devices), lambda index, at: 3 * parts[1][at] * (index == 1)),
    ]:

        def loss(given, collective=collective):
            return sum((x * x / 2).sum().to_device(home) for part in collective(given) for x in part)

        gradient = wrap(tt.grad(loss))
        for _ in range(2):
            for index, part in enumerate(gradient(spread(session, parts))):
                for at, x in enumerate(part):
                    assert x.device is session.devices[index]
                    np.testing.assert_allclose(x.numpy(), slope(index, at), rtol=1e-12)


def test_a_constant_that_travels_with_a_tracked_tensor_stays_a_constant(session):
    counts = [session.put([2.0], device) for device in session.devices]

    def loss(xs):
        x, count = tt.all_reduce(zip(xs, counts, strict=True))[0]
        return x.sum() / count.item()

    assert [x.item() for x in tt.grad(loss)(counts)] == [1 / 6] * 3


def test_a_traced_step_keeps_replicas_equal_and_is_traced_once(session, monkeypatch):
    replicas = tt.broadcast({"w": np.ones((2, 2)), "b": np.ones(2)}, session.devices)

    @tt.function
    def step(replicas):
        gradients = [{name: x * index for name, x in it.items()} for index, it in enumerate(replicas)]
        for replica, mean in zip(replicas, tt.all_reduce(gradients, "mean"), strict=True):
            for name in replica:
                replica[name] += mean[name]

    step(replicas)
    monkeypatch.delattr(exchanges, "all_reduce")
    step(replicas)
    step(replicas)
    check(session, [list(it.values()) for it in replicas], [[np.full((2, 2), 8.0), np.full(2, 8.0)]] * 3)


def test_what_does_not_match_raises_at_the_call_and_sends_nothing(session, connect):
    x, y, _ = (session.put(np.ones((2, 3)), device) for device in session.devices)
    integers, flags = ([x.astype(dtype), y.astype(dtype)] for dtype in ("int32", "bool"))
    foreign = connect().put(np.ones((2, 3)), "/task:1")
    argument, kind = tt.errors.InvalidArgumentError, TypeError
    for error, message, function, *arguments in [
        (argument, r"all_reduce: parts\[1\]\['w'\] has shape \(3,\), but", tt.all_reduce, [{"w": x}, {"w": y[0]}]),
        (argument, r"has shape \(1, 3\)", tt.reduce_scatter, [x, y[:1]]),
        (argument, r"has shape \(1, 3\)", tt.all_gather, [x, y[:1]], 1),
        (argument, r"has shape \(2,\)", tt.all_gather, [x, y[:, 0]], 1),
        (kind, r"parts\[1\] is int32, but parts\[0\] is float64", tt.all_gather, [x, integers[1]]),
        (argument, r"parts\[1\]\[1\] is a tensor, but parts\[0\]\[1\] is not", tt.all_reduce, [[x, None], [y, y]]),
        (argument, r"parts\[0\]\['a'\] is a tensor", tt.all_reduce, [{"a": x}, {"b": y}]),
        (argument, r"parts\[0\] and parts\[2\] have the same device", tt.all_reduce, [x, y, x]),
        (argument, "a part lies on one device", tt.all_reduce, [[x, y], [y, x]]),
        (argument, "different sessions", tt.all_reduce, [x, foreign]),
        (argument, "is empty", tt.all_reduce, []),
        (kind, "is a list with", tt.all_reduce, x),
        (kind, "not a dict", tt.all_reduce, {"a": x, "b": y}),
        (kind, r"parts\[1\] is a numpy.ndarray", tt.all_reduce, [x, np.ones((2, 3))]),
        (argument, "one of 'sum', .* not 'avg'", tt.all_reduce, [x, y], "avg"),
        (kind, "is int32, which op='mean' does not take", tt.all_reduce, integers, "mean"),
        (kind, "is bool, which op='sum' does not take", tt.reduce_scatter, flags),
        (argument, "has no axis 2", tt.reduce_scatter, [x, y], 2),
        (argument, "Give it an axis", tt.all_gather, [x.sum(), y.sum()]),
        (kind, "`axis` takes integers", tt.all_gather, [x, y], "rows"),
        (kind, "list of devices", tt.broadcast, x, "/task:1"),
        (argument, "one device or more", tt.broadcast, x, []),
        (argument, "the same device", tt.broadcast, x, ["/task:1", y.device]),
        (argument, "session", tt.broadcast, x, [foreign.device]),
        (kind, r"x\[1\] is a str", tt.broadcast, [x, "name"], session.devices),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments)
    session.sync()
    assert sent(session) == [0, 0, 0]


def test_a_failed_part_fails_every_result_with_its_cause(session):
    parts = [session.put(np.eye(3) * index, device) for index, device in enumerate(session.devices)]
    for result in tt.all_reduce(session.execute("MatrixInverse", x)[0] for x in parts):
        with pytest.raises(np.linalg.LinAlgError, match="task:0"):
            result.numpy()
