import contextlib
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor import errors
from teletensor.client.state import staging_area
from teletensor.client.transport import link
from tests.support.helpers import assert_same, describe, eventually, failing, script


@pytest.fixture
def named(container):
    def open_area(session, dtypes=("int64",), **limits):
        return tt.StagingArea(dtypes, container=container, shared_name="area", device=session.devices[1], **limits)

    return open_area


@pytest.fixture
def raw(container):
    """The attrs by which raw ops reach the area of `named`."""
    return {"dtypes": ["int64"], "container": container, "shared_name": "area", "device": "/task:1"}


@pytest.fixture
def patient(monkeypatch):
    """A get with a timeout of 0 succeeds even if its worker stalls for longer than the client would wait."""
    monkeypatch.setattr(staging_area, "_VERDICT_SECONDS", 60)


def waiting(session, pool, function, *arguments):
    """Starts a call in another thread, and returns once its op has reached the worker."""
    ops = session.stats().ops
    future = pool.submit(function, *arguments)
    eventually(lambda: session.stats().ops > ops, "the op was issued")
    session.stats()
    return future


def test_first_in_first_out_on_the_device(session):
    area = tt.StagingArea(["float32", "int8"], device=session.devices[1])
    for size in range(3):
        area.put([session.put(np.ones(size, "float32")), size])
    assert area.size() == 3
    assert_same(area.peek(2)[1], np.int8(2))
    before = session.stats()
    elements = [area.get() for _ in range(3)]
    assert [(values.shape, values.device) for values, _ in elements] == [((size,), area.device) for size in range(3)]
    after = session.stats()
    assert (after.round_trips - before.round_trips, after.bytes_received) == (3, before.bytes_received)
    assert [int(number) for _, number in elements] == [0, 1, 2]


def test_ops_go_to_the_areas_device_whatever_the_scope(session):
    with session.device(session.devices[2]):
        area = tt.StagingArea("int64")
    with session.device(session.devices[0]):
        area.put(5)
        assert area.size() == 1
        assert area.get()[0].device is session.devices[2]


def test_anonymous_areas_are_apart_and_go_with_their_object(session, cluster):
    first, second = tt.StagingArea(["float64"]), tt.StagingArea(["float64"])
    first.put([np.ones(100)])
    assert (second.size(), session.stats().workers[0].bytes) == (0, 800)
    del first
    assert session.stats().workers[0].bytes == 0


def test_200_blocked_getters_hold_no_threads_and_are_served_in_order(connect, cluster, named, raw):
    consumer, producer = connect(), connect()
    area = named(producer, capacity=1)
    gets = [consumer.execute("Unstage", **raw)[0] for _ in range(100)]
    shared = named(consumer)
    with ThreadPoolExecutor(100) as pool:
        blocked = [pool.submit(shared.get) for _ in range(100)]
        eventually(lambda: consumer.stats().ops == 201, "all gets were issued")
        assert describe(cluster, 1).sessions == 2
        for number in range(200):
            area.put([number])
        assert sorted(int(get.result()[0]) for get in blocked) == list(range(100, 200))
    assert list(map(int, gets)) == list(range(100))


def test_an_unstage_may_come_before_its_stage_and_more_than_a_window_may_wait_for_it(session, raw, monkeypatch):
    monkeypatch.setattr(link, "WINDOW", 64 * link.OP_WEIGHT)
    monkeypatch.setattr(link, "_YIELD_WEIGHT", 0)
    (x,) = session.execute("Unstage", **raw)
    for step in range(500):
        with session.device(session.devices[step // 20 % 3]):
            x = x + 1
    with pytest.raises(TimeoutError):
        session.sync(timeout=0.05)
    session.execute("Stage", [7], **raw)
    assert_same(x, 507)


def test_puts_keep_their_order_when_one_waits_for_its_value(session, named, raw):
    gate = raw | {"shared_name": "gate", "device": "/task:0"}
    session.execute("Stage", session.execute("Unstage", **gate), **raw)
    session.execute("Stage", [2], **raw)
    session.execute("Stage", [1], **gate)
    area = named(session)
    assert [int(area.get()[0]) for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("limit", [{"capacity": 2}, {"memory_limit": 16}], ids=str)
def test_limits_block_producers(session, limit):
    area = tt.StagingArea(["int64"], **limit)
    area.put([0], timeout=0)
    area.put([1], timeout=0)
    with pytest.raises(errors.DeadlineExceededError, match="room in"):
        area.put([-1], timeout=0.01)
    with ThreadPoolExecutor(1) as pool:
        blocked = waiting(session, pool, area.put, [2])
        assert not blocked.done()
        assert int(area.get()[0]) == 0
        blocked.result()
        blocked = waiting(session, pool, area.put, [3])
        area.clear()
        blocked.result()
    assert [area.size(), int(area.get()[0])] == [1, 3]


def test_a_put_that_timed_out_on_its_value_does_not_hold_up_the_area(session, raw):
    area, (never,) = tt.StagingArea(["int64"]), session.execute("Unstage", **raw)
    with pytest.raises(errors.DeadlineExceededError):
        area.put([never], timeout=0.01)
    area.put([1], timeout=0)
    assert [area.size(), int(area.get()[0])] == [1, 1]
    session.execute("Stage", [0], **raw)


def test_an_element_over_the_memory_limit_is_refused_at_once(session):
    area = tt.StagingArea(["int64"], memory_limit=16)
    area.put([[1, 2]])
    with pytest.raises(errors.ResourceExhaustedError, match="24 bytes"):
        area.put([[1, 2, 3]])


def test_conflicting_limits_are_refused_and_absent_ones_adopted(connect, named):
    consumer = named(connect())
    named(connect(), capacity=1).put([1])
    with pytest.raises(errors.DeadlineExceededError):
        consumer.put([2], timeout=0)
    with pytest.raises(errors.InvalidArgumentError, match="has capacity 1, not 5"):
        named(connect(), capacity=5)


def test_a_wrong_dtype_or_count_loses_nothing(session, named):
    area = named(session)
    area.put([5])
    for dtypes in (["float32"], ["int64", "int64"]):
        with pytest.raises(errors.InvalidArgumentError, match="stays in the area"):
            named(session, dtypes).get()
    for values in ([1, 2], [np.float32(1)], [0.5], [failing(session).astype("int64")]):
        with pytest.raises(errors.InvalidArgumentError):
            area.put(values)
    assert [area.size(), int(area.get()[0])] == [1, 5]


@pytest.mark.parametrize(
    "options", [{"capacity": -1}, {"container": "a_b"}, {"shared_name": "_x"}, {"dtypes": []}, {"dtypes": ["text"]}]
)
def test_bad_arguments(session, options):
    with pytest.raises(errors.InvalidArgumentError):
        tt.StagingArea(**{"dtypes": ["int64"]} | options)


@pytest.mark.parametrize("asynchronous", [True, False])
def test_the_worker_decides_a_timeout(connect, asynchronous, patient):
    session = connect(asynchronous=asynchronous)
    area = tt.StagingArea(["int64"])
    for wait in (area.get, area.peek):
        with pytest.raises(errors.DeadlineExceededError, match="StagingArea"):
            wait(timeout=0.01)
    area.put([1])
    assert int(area.get(timeout=0)[0]) == 1
    with pytest.raises(errors.InvalidArgumentError, match="negative"):
        area.peek(-1)
    session.sync()


def test_getters_that_time_out_at_random_lose_nothing(connect, named):
    area, done = named(connect(), capacity=1), threading.Event()

    def consume(own, seed):
        timeouts, got = random.Random(seed), []
        with contextlib.suppress(errors.OutOfRangeError):
            while not done.is_set():
                with contextlib.suppress(TimeoutError):
                    got.append(int(own.get(timeout=timeouts.random() * 0.003)[0]))
        return got

    with ThreadPoolExecutor(3) as pool:
        try:
            consumers = [pool.submit(consume, named(connect()), seed) for seed in range(3)]
            for number in range(200):
                area.put([number])
            area.close()
            results = [consumer.result() for consumer in consumers]
        finally:
            done.set()
    assert sorted(number for got in results for number in got) == list(range(200))


def test_a_getter_that_dies_takes_nothing_even_once_it_was_served(session, cluster, container, named):
    code = f"""
        session = tt.EagerSession()
        attrs = dict(dtypes=["int64"], container="{container}", shared_name="area", device="/task:1")
        served, unserved = session.execute("StageTake", **attrs), session.execute("StageTake", **attrs)
        print(int(served[1]), session.stats().ops)
        input()
    """
    area = named(session)
    area.put([1])
    with script(code, cluster) as doomed:
        assert doomed.stdout.readline() == "1 2\n"
    eventually(lambda: area.size() == 1, "the element came back")
    area.put([2])
    assert [int(area.get()[0]) for _ in range(2)] == [1, 2]


def test_an_interrupted_get_takes_nothing(session, patient):
    area = tt.StagingArea(["int64"])
    ops, main = session.stats().ops, threading.get_ident()

    def interrupt():
        eventually(lambda: session.stats().ops > ops, "the get was issued")
        session.stats()
        signal.pthread_kill(main, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(interrupt)
            with pytest.raises(KeyboardInterrupt):
                area.get()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    area.put([1])
    assert int(area.get(timeout=0)[0]) == 1
    session.sync()


def test_a_closed_area_drains_and_then_ends(session):
    area = tt.StagingArea(["int64"], capacity=2)
    area.put([0])
    area.put([1])
    with ThreadPoolExecutor(1) as pool:
        blocked = waiting(session, pool, area.put, [2])
        area.close()
        with pytest.raises(errors.FailedPreconditionError, match="closed"):
            blocked.result()
    assert [int(value) for (value,) in area] == [0, 1]
    with pytest.raises(errors.OutOfRangeError, match="closed"):
        area.get()
    session.sync()


def test_closing_a_session_cancels_its_waits_and_finishes_the_rest(connect, cluster, container, named, raw):
    with ThreadPoolExecutor(1) as pool, tt.EagerSession(cluster) as session:
        counter = tt.Variable(0, container=container, shared_name="counter")
        blocked = waiting(session, pool, named(session).get)
        counter.assign_add(session.execute("Unstage", **raw)[0]).assign_add(5)
        session.close()
        with pytest.raises((errors.CancelledError, errors.FailedPreconditionError)):
            blocked.result()
    survivor = connect()
    assert_same(tt.Variable(0, container=container, shared_name="counter"), 5)
    named(survivor).put([1])
    assert named(survivor).size() == 1


def test_a_named_area_is_listed_and_deleting_it_wakes_its_waiters(session, container, named):
    area = named(session, ["int64", "int8"])
    area.put([1, 2])
    (listed,) = (resource for resource in session.list_resources() if resource.container == container)
    assert (listed.kind, listed.device, listed.size, listed.bytes) == ("staging area", str(area.device), 1, 9)
    with ThreadPoolExecutor(1) as pool:
        blocked = waiting(session, pool, area.peek, 3)
        session.delete_resource(listed)
        with pytest.raises(errors.OutOfRangeError):
            blocked.result()
    assert not [resource for resource in session.list_resources() if resource.container == container]


@pytest.mark.parametrize("is_notice_first", [True, False])
@pytest.mark.parametrize("error", [errors.UnavailableError, errors.DeadlineExceededError, KeyboardInterrupt])
def test_a_get_that_raised_before_its_answer_came_has_no_second_error(session, monkeypatch, error, is_notice_first):
    area = tt.StagingArea(["int64"])
    area.close()

    def lose_the_answer_but_not_the_notice(*_, **__):
        if is_notice_first:
            session.stats()
        raise error("no answer")

    wait = "wait_for_flag" if area.device.is_current else "wait"
    monkeypatch.setattr(area._dispatcher, wait, lose_the_answer_but_not_the_notice)
    with pytest.raises(error):
        area.get(timeout=0)
    assert session.sync() is None
