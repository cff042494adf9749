"""Dropped connections heal, and every op applies exactly once."""

import contextlib
import itertools
import math
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor.common import outages
from teletensor.common.direct import sockets
from tests.support.helpers import assert_same, describe, eventually, failing, frozen, tensor_counts
from tests.support.relay import Relay, RelayedCluster
from tests.support.short_limits import lift_limits


@pytest.fixture(scope="module")
def shared():
    with RelayedCluster(2) as cluster:
        yield cluster


@pytest.fixture
def relayed(shared):
    yield shared
    for relay in shared.all_relays:
        relay.start_afresh()
    eventually(lambda: not any(describe(shared.unrelayed, index).sessions for index in (0, 1)), "all sessions ended")
    eventually(lambda: not any(worker.busy_threads() for worker in shared.workers), "the workers came to rest")


def keep_cutting(relays, shortest, longest):
    lengths = random.Random(0)
    for relay in relays:
        relay.lifetime = lambda: lengths.randint(shortest, longest)
        relay.cut()


def test_updates_puts_and_gets_apply_once_while_the_connection_keeps_breaking(relayed, monkeypatch):
    lift_limits(monkeypatch)
    with tt.EagerSession(relayed) as session:
        counter, area = tt.Variable(0), tt.StagingArea(["int64"], capacity=1, device=session.devices[1])
        keep_cutting(relayed.relays + relayed.peer_relays, 600, 3000)
        with ThreadPoolExecutor(1) as pool:
            taken = pool.submit(lambda: [element.item() for (element,) in area])
            for _ in range(100):
                area.put([counter.assign_add(1)])
            area.close()
        assert (counter.item(), taken.result()) == (100, list(range(1, 101)))
        assert tensor_counts(session) == [1, 1]
    assert min(relay.connections for relay in (*relayed.relays, relayed.peer_relays[0])) > 3


@pytest.mark.parametrize("tell_worker", [True, False], ids=["reset", "half open"])
@pytest.mark.slow
def test_a_lost_request_or_reply_is_made_good(relayed, tell_worker, container, monkeypatch):
    lift_limits(monkeypatch)
    relay = relayed.relays[0]
    with tt.EagerSession(relayed) as session, ThreadPoolExecutor(1) as pool:
        counter = tt.Variable(0, container=container, shared_name="counter")
        with tt.EagerSession(relayed.unrelayed):
            watched = tt.Variable(0, container=container, shared_name="counter")
            for count, lost in enumerate(["requests", "replies"], 1):
                session.sync()
                relay.swallows, relay.swallowed = {lost}, 0
                moved = session.put(np.ones(9000), session.devices[1]).to_device(session.devices[0])
                failing(session, session.devices[0])
                value = pool.submit(counter.assign_add(1).item)
                eventually(lambda: relay.swallowed if lost == "requests" else watched.item() == 2, "it was lost")  # noqa: B023
                relay.swallows = set()
                relay.cut(tell_worker)
                assert value.result() == watched.item() == count
                with pytest.raises(ValueError, match="division by zero"):
                    session.sync()
                assert tensor_counts(session)[1] == 0, "the source of the copy was released"
                del moved


@pytest.mark.slow
def test_a_get_that_waits_across_a_cut_keeps_its_place_and_takes_one_element(relayed):
    attrs = {"dtypes": ["int64"], "shared_name": "area"}
    with tt.EagerSession(relayed) as session:
        gets = [session.execute("Unstage", **attrs)[0] for _ in range(2)]
        crossing = gets[1].to_device(session.devices[1])
        session.stats()
        for relay, tell_worker in itertools.product(relayed.relays + relayed.peer_relays, [False, True]):
            relay.cut(tell_worker)
            session.stats()
        for number in range(3):
            session.execute("Stage", [np.int64(number)], **attrs)
        assert [gets[0].item(), crossing.item(), session.execute("StageSize", **attrs)[0].item()] == [0, 1, 1]


def test_a_transfer_goes_on_from_where_it_was_cut(relayed):
    array = np.random.default_rng(0).integers(0, 2**31, (3001, 2003), "int32").T
    with tt.EagerSession(relayed) as session:
        keep_cutting(relayed.relays + relayed.peer_relays, 5 << 20, 9 << 20)  # No connection lasts for a whole one.
        moved = session.put(array).to_device(session.devices[1])
        assert zlib.crc32(moved.T.numpy().T.copy()) == zlib.crc32(array.copy())
        assert [worker.bytes for worker in session.stats().workers] == [0, array.nbytes]
    assert min(relay.connections for relay in (*relayed.relays, relayed.peer_relays[0])) > 4


@pytest.mark.slow
def test_a_session_opens_although_the_reply_to_its_first_try_is_lost(relayed):
    relay = relayed.relays[0]
    with ThreadPoolExecutor(1) as pool:
        with frozen(relayed.workers[0].pid):
            opening = pool.submit(tt.EagerSession, relayed)
            eventually(lambda: relay.connections, "the client connected")
            relay.delay = 0.2
        eventually(lambda: describe(relayed.unrelayed, 0).sessions, "the worker opened the session")
        relay.delay = 0
        relay.cut()
        with opening.result() as session:
            assert_same(session.put(1) + 1, 2)
            assert describe(relayed.unrelayed, 0).sessions == 1


@pytest.mark.slow
@pytest.mark.skipif(not sockets.place(), reason="needs Linux's many loopback addresses")
def test_a_connection_that_goes_silent_is_replaced(monkeypatch):
    """One way or both. Each case takes 8 s, so all run at once. The workers would wait for an hour."""
    lift_limits(monkeypatch)
    array = np.ones(1 << 18)
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(16))
        cluster = stack.enter_context(
            RelayedCluster(2, "--client-timeout=3600", "--lease=3600", transports=["tcp", "grpc"])
        )
        both_ways, transfers = (stack.enter_context(Relay(cluster.workers[1].address)) for _ in range(2))

        def prepared(addresses, source, target, size):
            """Returns work whose connections are all open."""
            session = stack.enter_context(tt.EagerSession(addresses, token=cluster.token))

            def work():
                return (
                    session.put(array[:size], session.devices[source]).to_device(session.devices[target]).sum().item()
                )

            assert work() == size
            return work, size

        # The first worker has the direct connection, and the second has not. Large values go beside the streams.
        cases = [prepared([both_ways.address], 0, 0, 1)]
        for size in 1, array.size:
            cases += [prepared([address], 0, 0, size) for address in cluster.addresses]
            cases += [prepared(cluster.unrelayed.addresses, source, 1 - source, size) for source in (0, 1)]
        cases.append(prepared([transfers.address], 0, 0, array.size))

        both_ways.silence("requests", "replies")
        transfers.rate = 1 << 20
        for relay in cluster.all_relays:
            relay.silence("requests")
        carried = transfers.carried
        runs = [pool.submit(work) for work, _ in cases]
        eventually(lambda: transfers.carried > carried + (1 << 16), "the upload began")
        transfers.silence("requests")
        transfers.rate = math.inf
        assert [run.result(timeout=200) for run in runs] == [size for _, size in cases]
        assert all(relay.swallowed for relay in (*cluster.relays, *cluster.peer_relays, both_ways))


@pytest.mark.slow
def test_an_upload_that_outlasts_the_grace_period_survives_a_cut_at_each_end(relayed, monkeypatch):
    lift_limits(monkeypatch)  # Or else so short a grace period would leave a connection a second to open.
    monkeypatch.setattr(outages, "GRACE_SECONDS", 2)
    relay, array = relayed.relays[0], np.arange(1 << 20)
    with tt.EagerSession(relayed) as session:
        lifetimes = [3 << 20, 2000]
        relay.rate, relay.lifetime = 3 << 20, lambda: lifetimes.pop() if lifetimes else math.inf
        total = session.put(array[: 1 << 19]).sum()
        assert (total.item(), lifetimes) == (array[: 1 << 19].sum(), [])


@pytest.mark.parametrize("path", ["upload", "download", "peer"])
@pytest.mark.slow
def test_the_worker_lets_go_of_a_transfer_whose_connection_is_half_open(relayed, path):
    worker, relay = relayed.workers[0], (relayed.peer_relays if path == "peer" else relayed.relays)[0]
    array = np.ones(1 << 22)
    with tt.EagerSession(relayed) as session, ThreadPoolExecutor(1) as pool:
        x = session.put(array)
        x[: 1 << 18].to_device(session.devices[1]).sum().item()  # So that the connection for transfers is open.
        threads, carried = len(worker.busy_threads()), relay.carried
        moves = {
            "upload": lambda: session.put(array),
            "download": x.numpy,
            "peer": lambda: x.to_device(session.devices[1]),
        }
        relay.rate = 1 << 20
        total = pool.submit(lambda: moves[path]().sum().item())
        eventually(lambda: relay.carried > carried + (1 << 16), "the transfer began")
        relay.cut(tell_worker=False)
        relay.rate = math.inf
        assert total.result() == array.size
        # The first count may have caught gRPC's poller at work. Left alone, the tries would last for ten minutes.
        eventually(lambda: len(worker.busy_threads()) <= threads, "the first tries ended")


def test_a_transfer_that_hears_of_a_lost_session_first_raises_as_for_any_loss(relayed):
    relay = relayed.relays[0]
    with tt.EagerSession(relayed) as session:
        relay.silence("requests", "replies")  # The op stream's connection. That for transfers is not open yet.
        relayed.expire(session, 0)
        with pytest.raises(tt.errors.UnavailableError, match="/job:worker/task:0"):
            session.put(np.ones(1 << 18))
        relay.cut()
        with contextlib.suppress(tt.errors.UnavailableError):
            session.sync()


@pytest.mark.slow
def test_closing_frees_the_session_although_the_connection_breaks(relayed):
    relay = relayed.relays[0]
    with tt.EagerSession(relayed) as session:
        stream = session.devices[0].link.stream
        close = stream.close

        def cut_and_close(seconds):
            lifetimes = [200, 200]
            relay.lifetime = lambda: lifetimes.pop() if lifetimes else math.inf
            relay.cut(tell_worker=False)
            close(seconds)

        stream.close = cut_and_close
    assert describe(relayed.unrelayed, 0).sessions == 0
