"""Staging areas on stock servers, where an op that waits can be neither afforded nor called off."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor.client.state import staging_area
from teletensor.client.tensorflow import areas
from teletensor.common import scheduling
from tests.support.helpers import assert_same, eventually, tensor_counts

pytestmark = pytest.mark.tensorflow


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """Otherwise a starved server passes for one that blocks, or its late answer for none, once an op's time is up."""
    monkeypatch.setattr(areas, "_BLOCKED_SECONDS", 60)
    monkeypatch.setattr(staging_area, "_VERDICT_SECONDS", 60)


@pytest.fixture(params=[None, "area"], ids=["private", "shared"])
def make_area(request, on_stock, container):
    return lambda types, **limits: tt.StagingArea(types, container=container, shared_name=request.param, **limits)


def await_stalled(session, count=1):
    tasks = session._connection.links[0].stream.transport.executor.schedule
    eventually(lambda: tasks.stalled_count >= count, "the wait began")


def test_elements_come_in_order_until_the_area_is_closed(on_stock, make_area):
    area = make_area(["float32", "int64"], capacity=3, device="/task:1")
    for step in range(3):
        area.put([on_stock.put(np.ones(step, "float32"), "/task:0"), step])
    assert (area.size(), int(area.peek(2)[1])) == (3, 2)
    area.close()
    with pytest.raises(tt.errors.FailedPreconditionError, match="closed"):
        area.put([np.ones(1, "float32"), 3])
    assert [(values.shape, int(step)) for values, step in area] == [((0,), 0), ((1,), 1), ((2,), 2)]


def test_a_get_with_a_timeout_is_refused_and_a_peek_is_the_way_round(make_area):
    area = make_area(["int64"])
    with pytest.raises(tt.errors.UnimplementedError, match=r"lose an element.*peek"):
        area.get(timeout=1)
    with pytest.raises(tt.errors.DeadlineExceededError):
        area.peek(timeout=0.01)
    area.put([5])
    assert (int(area.peek(timeout=0)[0]), int(area.get()[0])) == (5, 5)


@pytest.mark.parametrize("limit", [{"capacity": 2}, {"memory_limit": 24}], ids=str)
def test_a_put_waits_for_room_and_adds_nothing_if_it_times_out(on_stock, make_area, limit):
    area = make_area(["int64"], **limit)
    area.put([[1, 1]], timeout=0)
    area.put([2], timeout=0)
    with pytest.raises(tt.errors.DeadlineExceededError):
        area.put([3], timeout=0.01)
    with ThreadPoolExecutor() as pool:
        put = pool.submit(area.put, [4])
        await_stalled(on_stock)
        assert area.size() == 2
        assert [area.get()[0].numpy().tolist() for _ in range(3)] == [[1, 1], 2, 4]
        put.result()


def test_an_interrupted_get_takes_nothing(on_stock, make_area):
    area = make_area(["int64"])

    def interrupt():
        await_stalled(on_stock)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        pool.submit(interrupt)
        area.get()
    area.put([1])
    assert (area.size(), int(area.get()[0])) == (1, 1)


def test_an_element_that_its_taker_did_not_keep_goes_back(make_area):
    area = make_area(["int64"])
    area.put([1])
    assert int(area._issue("StageTake")[0][1]) == 1
    assert (area.size(), int(area.get()[0]), area.size()) == (1, 1, 0)


def test_a_private_area_goes_with_its_object(on_stock):
    area = tt.StagingArea(["float64"])
    area.put([np.ones(1000)])
    del area
    assert tensor_counts(on_stock) == [0, 0]
    eventually(lambda: not on_stock._connection.links[0].stream.transport.server._outputs, "the element was released")


def test_sessions_share_an_area_and_the_wrong_dtype_leaves_the_element(on_stock, stock, container):
    names = {"container": container, "shared_name": "area"}
    with tt.EagerSession(stock) as other, ThreadPoolExecutor() as pool:
        producer = tt.StagingArea(["int32"], capacity=1, device=other.devices[0], **names)
        producer.put([7])
        with pytest.raises(tt.errors.InvalidArgumentError, match=r"\(int32\), not \(float64\)"):
            tt.StagingArea(["float64"], device=on_stock.devices[0], **names).get()
        with pytest.raises(tt.errors.InvalidArgumentError, match="Mismatch"):
            tt.StagingArea(["int32"] * 2, device=on_stock.devices[0], **names).get()
        done = pool.submit(lambda: ([producer.put([step]) for step in range(5)], producer.close()))
        consumer = tt.StagingArea(["int32"], device=on_stock.devices[0], **names)
        assert [int(value) for (value,) in consumer] == [7, 0, 1, 2, 3, 4]
        done.result()


def test_sessions_that_race_for_elements_and_places_block_nothing(stock, container):
    def use(work):
        with tt.EagerSession(stock[:1]) as session:
            device = session.devices[0]
            return work(tt.StagingArea(["int64"], capacity=1, container=container, shared_name="area", device=device))

    with ThreadPoolExecutor(8) as pool:
        takers = [pool.submit(use, lambda area: [int(value) for (value,) in area]) for _ in range(4)]
        list(pool.map(use, [lambda area, n=n: [area.put([n + 4 * k]) for k in range(15)] for n in range(4)]))
        use(lambda area: area.close())
        assert sorted(value for taker in takers for value in taker.result()) == list(range(60))


def test_a_lock_that_has_lost_its_holder_is_broken(on_stock, container, monkeypatch):
    monkeypatch.setattr(areas, "_TRIES_PER_LOCK", 3)
    lock = tt.Variable(np.int32(1), container=container, shared_name=f"area/back/{areas.ANONYMOUS}")
    area = tt.StagingArea(["int64"], container=container, shared_name="area")
    area.put([1])
    assert (area.size(), int(lock)) == (1, 0)


def test_more_waiting_ops_than_the_server_has_threads_hold_nothing_up(on_stock, container):
    named = [{"dtypes": ["int32"], "container": container, "shared_name": f"area{n}"} for n in range(12)]
    total, order = tt.Variable(np.int32(0), device="/task:1"), tt.Variable(np.int32(0), device="/task:1")
    taken = [on_stock.execute("Unstage", device="/task:0", **area)[0] for area in named]
    for value in taken:
        total += value
    order.assign(taken[0])
    order += 100
    assert float(on_stock.put(1.0, "/task:1") + 1) == 2
    assert on_stock.stats().workers[0].tensors == 12
    for number, area in enumerate(named):
        on_stock.execute("Stage", [np.int32(number + 1)], device="/task:0", **area)
    assert (int(total), int(order)) == (78, 101)


def test_closing_cancels_waits_and_leaves_none_on_the_server(on_stock, stock, container):
    names = {"dtypes": ["int32"], "container": container, "shared_name": "area"}
    with tt.EagerSession(stock) as session:
        results = [session.execute("Unstage", **names)[0].to_device("/task:1") + 1 for _ in range(3)]
        with pytest.raises(tt.errors.DeadlineExceededError):
            results[0].numpy(timeout=0.01)
        with pytest.raises(tt.errors.DeadlineExceededError):
            session.sync(timeout=0.01)
    on_stock.execute("Stage", [np.int32(1)], **names)
    assert_same(on_stock.execute("StageSize", **names)[0], np.int32(1))


def test_closing_finishes_the_waits_that_can_end(on_stock, stock, container):
    names = {"dtypes": ["int32"], "container": container, "shared_name": "area"}
    with tt.EagerSession(stock) as session:
        total = tt.Variable(np.int32(0), container=container, shared_name="total")
        for _ in range(6):
            total += session.execute("Unstage", **names)[0]
        await_stalled(session, 12)
        for _ in range(5):
            session.execute("Stage", [np.int32(1)], **names)
    assert int(tt.Variable(np.int32(0), device=on_stock.devices[0], container=container, shared_name="total")) == 5


def test_waiting_ops_are_limited(on_stock, container, monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_STALLED", 4)
    (value,) = on_stock.execute("Unstage", dtypes=["int32"], container=container)
    for _ in range(10):
        with pytest.raises(tt.errors.DeadlineExceededError):
            value.numpy(timeout=0)
    await_stalled(on_stock)
    results = [value + number for number in range(5)]
    with pytest.raises(tt.errors.ResourceExhaustedError, match="100,000 on staging areas"):
        results[4].numpy()
    on_stock.execute("Stage", [np.int32(1)], container=container)
    assert [int(it) for it in results[:3]] == [1, 2, 3]
    with pytest.raises(tt.errors.ResourceExhaustedError):
        on_stock.sync()


def test_a_put_that_blocks_on_the_server_ends_and_says_what_became_of_it(on_stock, stock, container, monkeypatch):
    def finish_once_it_has_begun(*arguments, finish=areas._finish):
        """A server drops a call that is cancelled before then."""
        eventually(lambda: int(lock) == 1, "the put took the lock")
        return finish(*arguments)

    bounded = tt.StagingArea(["int64"], capacity=1, container=container, shared_name="area")
    unaware = tt.StagingArea(["int64"], container=container, shared_name="area")
    bounded.put([1])
    with tt.EagerSession(stock[:1]) as observer, monkeypatch.context() as patch:
        names = {"container": container, "shared_name": f"area/back/{areas.ANONYMOUS}"}
        lock = tt.Variable(np.int32(0), device=observer.devices[0], **names)
        patch.setattr(areas, "_BLOCKED_SECONDS", 0.05)
        patch.setattr(areas, "_finish", finish_once_it_has_begun)
        with pytest.raises(tt.errors.AbortedError, match="add the element once there is room"):
            unaware.put([2], timeout=0)
    assert [int(bounded.get()[0]) for _ in range(2)] == [1, 2]
