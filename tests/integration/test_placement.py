"""Where ops run, and what happens to inputs that are elsewhere."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from tests.support.helpers import assert_same, tensor_counts

Policy = tt.DevicePlacementPolicy


@pytest.fixture(params=["two workers", "one worker"])
def workers(request, cluster, two_device_cluster):
    """A cluster whose first two devices are on two workers, or on one."""
    return cluster if request.param == "two workers" else two_device_cluster


def peer_bytes(session):
    return [(worker.peer_bytes_sent, worker.peer_bytes_received) for worker in session.stats().workers]


def test_an_op_runs_with_its_largest_input(session):
    first, second, third = session.devices
    small, large = session.put(np.ones(1), second), session.put(np.ones(9), third)
    assert (small + large).device is third
    assert (small + session.put(np.ones(1), third)).device is second
    assert (small + np.ones(1000)).device is second
    assert session.execute("AddV2", 1, 2)[0].device is first


def test_choosing_a_device_never_waits_for_a_shape(session):
    unknown = session.execute("Where", np.ones(100, bool), device=session.devices[1])[0]
    assert (unknown + session.put([1], session.devices[2])).device is session.devices[2]
    assert session.stats().round_trips == 0


def test_the_call_overrides_the_scope_which_overrides_the_data(session):
    first, second, third = session.devices
    x = session.put(1.0)
    for _ in range(2):
        assert (x + x).device is first
        with session.device(second):
            assert (x + x).device is session.put(2.0).device is second
            assert session.execute("Neg", x, device=third)[0].device is third
            with session.device(None):
                assert (x + x).device is first


def test_a_handle_says_where_the_value_lies(session):
    parts = session.execute("Unpack", np.ones((2, 3), "int8"), num=2, device="/task:2")
    handle = parts[1].handle
    assert isinstance(handle, tt.RemoteTensorHandle)
    assert (handle.op_id, handle.output_num, handle.dtype) == (parts[0].handle.op_id, 1, 6)
    assert handle.device == handle.op_device == "/job:worker/replica:0/task:2/device:CPU:0"


def test_inner_scopes_complete_outer_ones(connect, two_device_cluster):
    session = connect(two_device_cluster)
    with session.device("/job:worker/task:1"), session.device("cpu:1"):
        assert str(session.put(1).device) == "/job:worker/replica:0/task:1/device:CPU:1"


def test_jobs_name_their_workers(connect, cluster):
    session = connect({"ps": cluster.addresses[:1], "trainer": cluster.addresses[1:]}, token=cluster.token)
    assert_same(session.put([1], "/job:ps").to_device("/job:trainer/task:1"), [1])
    with session.device("/job:trainer/task:1"):
        assert session.put(1, "/job:ps").device is session.devices[0]
    assert [worker.task for worker in session.stats().workers] == [
        "/job:ps/task:0",
        "/job:trainer/task:0",
        "/job:trainer/task:1",
    ]


def test_scopes_belong_to_their_thread_or_task(session):
    async def place(device, barrier):
        with session.device(device):
            await barrier.wait()
            return session.put(1).device

    async def place_everywhere():
        barrier = asyncio.Barrier(3)
        return await asyncio.gather(*(place(device, barrier) for device in session.devices))

    assert asyncio.run(place_everywhere()) == session.devices
    with session.device(session.devices[2]), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: session.put(1).device).result() is session.devices[0]


def test_threads_may_share_a_scope_object(session):
    scope, barrier = session.device("/task:1"), threading.Barrier(4)

    def place(_):
        with scope:
            barrier.wait()
            inside = session.put(1).device
        return [session.put(1).device, inside]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(place, range(4))) == [session.devices[:2]] * 4


def test_explicit_refuses_at_the_call_even_with_a_copy_there(connect, workers):
    session = connect(workers, placement_policy=Policy.EXPLICIT)
    first, second = session.devices[:2]
    x = session.put(np.int32([1, 2]), first)
    there = x.to_device(second)
    for use in (lambda: there + x, lambda: there * 0.5 + x, lambda: session.execute("AddN", [there, x])):
        with pytest.raises(tt.errors.InvalidArgumentError) as refusal:
            use()
        assert all(word in str(refusal.value) for word in (str(first), str(second), "to_device", "input '"))
    assert_same(there + there, np.int32([2, 4]))


@pytest.mark.parametrize("policy", Policy)
def test_explicit_copies_and_host_values_are_never_refused(connect, workers, policy):
    session = connect(workers, placement_policy=policy)
    first, second = session.devices[:2]
    x = session.put(np.ones(1000), first)
    with session.device(second):
        total = session.execute("Identity", x)[0] + x.to_device(second) + np.ones(1000) + 1
    assert total.device is second
    assert_same(total, np.full(1000, 4.0))


def test_warn_points_at_the_users_line_on_every_use(connect, workers):
    session = connect(workers, placement_policy=Policy.WARN)
    x = session.put([1.0])
    for _ in range(2):
        with session.device(session.devices[1]), pytest.warns(tt.PlacementWarning, match="AddV2: input 'x'") as caught:
            y, line = x + 1, inspect.currentframe().f_lineno
        assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
        assert_same(y, [2.0])


def test_silent_for_int32_copies_only_int32(connect, workers):
    session = connect(workers, placement_policy=Policy.SILENT_FOR_INT32)
    narrow, wide = session.put(np.int32(1)), session.put(np.int64(1))
    with session.device(session.devices[1]):
        assert_same(narrow + 1, np.int32(2))
        assert_same(narrow * 0.5, 0.5)
        with pytest.raises(tt.errors.InvalidArgumentError, match="int64"):
            wide + 1


@pytest.mark.parametrize("size", [100, 500_000], ids=["inline", "chunked"])
def test_a_tensor_crosses_once_per_destination_and_never_through_the_client(session, size):
    x = session.put(np.ones(size))
    for device in session.devices[1:] * 3:
        with session.device(device):
            _ = x + x, x.to_device(device), x * np.complex64(1)
    stats = session.stats()
    assert peer_bytes(session) == [(16 * size, 0), (0, 8 * size), (0, 8 * size)]
    assert (stats.bytes_sent, stats.bytes_received) == (8 * size, 0)


def test_a_second_device_takes_the_copy_from_its_own_worker(connect, two_device_cluster):
    session = connect(two_device_cluster)
    x = session.put(np.ones(10))
    for device in session.devices:
        assert_same(session.execute("Neg", x, device=device)[0], -np.ones(10))
    assert peer_bytes(session) == [(80, 0), (0, 80)]


def test_a_cached_copy_goes_with_its_source_and_an_explicit_one_with_its_tensor(session):
    x = session.put([1.0])
    session.execute("Neg", x, device=session.devices[1])
    explicit = x.to_device(session.devices[2])
    assert tensor_counts(session) == [1, 1, 1]
    del explicit
    assert tensor_counts(session) == [1, 1, 0]
    del x
    assert tensor_counts(session) == [0, 0, 0]
