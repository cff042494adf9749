"""Issuing ops, and what the session does about their lifetimes, order and concurrency."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor.client.transport import batching, connection, link
from tests.support.helpers import assert_same, describe, eventually, failing, tensor_counts, transports_of


def test_execute_takes_lists_and_gives_flat_outputs(session):
    joined = session.execute("ConcatV2", [session.put([1, 2]), np.array([3]), [4]], 0)
    assert_same(joined[0], [1, 2, 3, 4])
    assert [part.numpy().tolist() for part in session.execute("Split", 0, joined[0], num_split=2)] == [[1, 2], [3, 4]]
    assert session.execute("NoOp") == []


def test_python_values_take_the_dtype_of_a_sibling_or_the_default(session):
    assert_same(session.execute("AddV2", 2, session.put(np.float16(1)))[0], np.float16(3))
    assert_same(session.execute("Range", 0, 3, 1)[0], np.int32([0, 1, 2]))
    assert_same(session.execute("Range", 0, 1, 0.5)[0], [0, 0.5])
    assert_same(session.execute("AddV2", 1, 2, T="uint8")[0], np.uint8(3))
    assert_same(session.execute("Fill", [], np.int8(7))[0], np.int8(7))
    assert_same(session.execute("Const", value=[1, 2], dtype="float32")[0], np.float32([1, 2]))


def test_the_builder_chains(session):
    a = session.put(np.float32([[1, 2]]))
    builder = session.op_builder("MatMul", "gram").add_input(a).add_input(a).set_attr("transpose_a", True)
    operation = builder.set_device("/task:1").build()
    assert (operation.name, operation.type, len(operation.outputs)) == ("gram", "MatMul", 1)
    assert operation.output(0).device is session.devices[1]
    assert_same(operation.output(0), np.float32([[1, 2], [2, 4]]))
    with pytest.raises(IndexError, match="1 outputs"):
        operation.output(1)
    with pytest.raises(tt.errors.FailedPreconditionError, match="has been built"):
        builder.build()


def test_issuing_takes_no_round_trip(session):
    x = session.put(np.zeros(16, "float32"))
    for step in range(5000):
        with session.device(session.devices[step // 1000 % 3]):
            x = x + 1
    assert_same(x, np.full(16, 5000, "float32"))
    stats = session.stats()
    assert (stats.ops, stats.round_trips, stats.bytes_sent, stats.bytes_received) == (5000, 1, 64, 64)


def test_a_value_bounces_for_longer_than_the_window(session, monkeypatch):
    monkeypatch.setattr(link, "WINDOW", 64 * link.OP_WEIGHT)
    monkeypatch.setattr(link, "_YIELD_WEIGHT", 0)
    x = session.put(0)
    for step in range(600):
        with session.device(session.devices[step % 3]):
            x = x + step
    assert_same(x, sum(range(600)))


def test_more_kinds_of_op_than_prepared_slots(session, monkeypatch):
    monkeypatch.setattr(link, "SLOTS", 4)
    x = session.put(0.0)
    results = [(x + np.full(size, 1.0)).sum() for _ in range(3) for size in range(10)]
    assert list(map(float, results)) == list(range(10)) * 3


def test_ops_and_releases_leave_without_a_wait(session, cluster):
    kept = session.put(np.ones(1 << 20)) + 1
    eventually(lambda: describe(cluster, 0).total.tensors == 1, "the op ran and its input went")
    del kept
    eventually(lambda: describe(cluster, 0).total.bytes == 0, "the result went")


@pytest.mark.parametrize("size", [1, 300_000])
def test_an_input_may_be_dropped_right_after_its_use_elsewhere(session, size):
    first, second, _ = session.devices
    results = [session.execute("Neg", session.put(np.full(size, n), first), device=second)[0][0] for n in range(40)]
    assert list(map(int, results)) == [-n for n in range(40)]
    assert tensor_counts(session) == [0, 40, 0]


@pytest.mark.parametrize("steps", [300, pytest.param(12_500, marks=[pytest.mark.slow, pytest.mark.unsampled])])
def test_threads_share_a_session_while_finalizers_fire_anywhere(session, steps):
    def work(number):
        total = session.put(0, session.devices[number % 3])
        for step in range(steps):
            cycle = [total + 1, None]
            cycle[1] = cycle
            total = cycle[0].to_device(session.devices[step // 100 % 3])
        return int(total)

    threshold = gc.get_threshold()
    gc.set_threshold(1, 10, 1000)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == [steps] * 8
    finally:
        gc.set_threshold(*threshold)
    gc.collect()
    assert tensor_counts(session) == [0, 0, 0]


def test_no_wake_up_is_lost_when_threads_switch_often(session):
    interval, x = sys.getswitchinterval(), session.put(0)
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(500):
            assert (x + 1).to_device(session.devices[1]).numpy(timeout=30) == 1
    finally:
        sys.setswitchinterval(interval)


def test_threads_read_one_tensor_together(session):
    tensor = (session.put(np.arange(4)) * 2).to_device(session.devices[1])
    barrier = threading.Barrier(8)

    def read(_):
        barrier.wait()
        return tensor.numpy().tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, range(8))) == [[0, 2, 4, 6]] * 8


def test_sessions_are_apart(connect):
    sessions = [connect() for _ in range(6)]
    tensors = [session.put(number).to_device("/task:1") for number, session in enumerate(sessions)]
    assert list(map(int, tensors)) == list(range(6))
    assert tensor_counts(sessions[0]) == [0, 1, 0]


def test_closing_frees_everything(cluster, monkeypatch):
    monkeypatch.setattr(connection, "_FAREWELL_SECONDS", 60)  # For a worker that stalls.
    session = tt.EagerSession(cluster)
    tensor = session.put(np.ones(1000)) + 1
    session.close()
    session.close()
    assert describe(cluster, 0).total.bytes == 0
    assert tensor.shape == (1000,)


def test_synchronous_ops_raise_at_their_call(connect):
    session = connect(asynchronous=False)
    with pytest.raises(tt.errors.InvalidArgumentError, match="FloorDiv"):
        failing(session)
    with pytest.raises(tt.errors.InvalidArgumentError, match="assertion failed"):
        session.execute("Assert", False, [1])
    two = session.put(2)
    for _ in range(2):
        with pytest.raises(tt.errors.InvalidArgumentError, match="Pow"):
            two**-1
    assert session.execute("Assert", True, [1]) == []
    session.sync()


def test_a_control_input_guards_across_workers_and_moves_no_data(session):
    first, second, _ = session.devices

    def guarded(control):
        return session.op_builder("Neg").add_input(1).set_device(second).add_control_input(control).build().output(0)

    def check(condition):
        return session.op_builder("Assert").add_input(condition).add_input_list([[7, 8]]).set_device(first).build()

    assert_same(guarded(check(True)), -1)
    with pytest.raises(tt.errors.InvalidArgumentError, match=r"assertion failed: \[7 8\]"):
        guarded(check(False)).numpy()
    assert_same(guarded(session.op_builder("Neg").add_input(np.ones(1000)).set_device(first).build()), -1)
    assert session.stats().workers[1].peer_bytes_received < 8


def test_a_read_releases_the_batches_that_are_held_for_any_worker(connect, cluster, monkeypatch):
    monkeypatch.setattr(batching, "_INTERVAL_SECONDS", 3600)
    session = connect()
    eventually(lambda: "grpc" not in transports_of(session), "all links had moved")  # Each move allows a new burst.
    first, second, _ = session.devices
    x = session.put(0, first)
    for _ in range(100):
        x = x + 1
        describe(cluster, 0)  # Lets the sending thread run, and is no wait of the session's.
    assert first.link.outgoing._sequence < 30
    assert x.to_device(second).numpy(timeout=20) == 100
