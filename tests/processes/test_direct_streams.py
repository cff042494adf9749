"""A session's ops and its workers' exchanges move to the direct connection, and back to gRPC whenever that fails."""

import math
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor.client.transport import watchdog
from teletensor.common.direct import bulk, frames, handshake, poller, route, sockets
from tests.support.helpers import assert_same, await_transports, describe, eventually, failing, frozen, transports_of
from tests.support.relay import RelayedCluster
from tests.support.signal_points import at_every_point, interrupt

pytestmark = pytest.mark.skipif(not sockets.place(), reason="the relays need Linux's many loopback addresses")

TRANSPORTS = ["tcp", "unix", "grpc"]
LARGE = np.arange(1 << 19)


@pytest.fixture(scope="module")
def shared():
    """With so short a lease, a session would hardly survive a move that let go of its call."""
    with RelayedCluster(3, "--lease=0.1", transports=TRANSPORTS) as cluster:
        yield cluster


@pytest.fixture
def relayed(shared, monkeypatch):
    monkeypatch.setattr(route, "REST_SECONDS", 0.01)
    monkeypatch.setattr(route, "CHUNKED_BYTES_PER_SECOND", 1)
    yield shared
    for relay in shared.all_relays:
        relay.swallows, relay.is_down, relay.lifetime = set(), False, lambda: math.inf
        relay.end_half_open()


@pytest.fixture
def session(relayed):
    with tt.EagerSession(relayed) as session:
        await_transports(session, *TRANSPORTS)
        yield session


def carried_by(relays, work):
    before = sum(relay.carried for relay in relays)
    work()
    return sum(relay.carried for relay in relays) - before


@pytest.mark.parametrize("size", [1 << 14, LARGE.size], ids=["inline", "large"])
def test_tensors_bypass_grpc_only_where_both_ends_have_the_direct_connection(relayed, session, size):
    assert [worker.transport for worker in session.stats().workers] == TRANSPORTS

    def passes_grpc(source, target):
        def tour():
            assert_same(session.put(LARGE[:size], session.devices[source]).to_device(session.devices[target]), value)

        return round(carried_by(relayed.relays + relayed.peer_relays, tour) / value.nbytes)

    value = LARGE[:size]
    eventually(lambda: passes_grpc(0, 1) == passes_grpc(1, 0) == 0, "the peers had dialed each other")
    assert (passes_grpc(0, 2), passes_grpc(2, 1)) == (2, 2)


@pytest.mark.parametrize("fault", ["closed", "filtered"])
def test_without_the_port_a_session_stays_on_grpc_and_moves_once_it_opens(relayed, fault, monkeypatch):
    relay, began, dial, transfer_dials = relayed.direct_relays[0], time.monotonic(), route.Route.dial, []
    monkeypatch.setattr(route.Route, "dial", lambda *arguments: transfer_dials.append(1) or dial(*arguments))
    relay.is_down, relay.swallows, relay.swallowed = fault == "closed", {"requests"}, 0
    with tt.EagerSession(relayed) as session:
        eventually(lambda: relay.is_down or relay.swallowed, "the client dialed")
        assert_same(session.put(LARGE) + 1, LARGE + 1)
        assert transports_of(session)[0] == "grpc"
        assert not transfer_dials, "only a dial in the background has waited"
        assert relay.swallowed <= 32 * (1 + (time.monotonic() - began) // handshake.SECONDS), "one at a time"
        relay.is_down, relay.swallows = False, set()
        relay.cut()
        await_transports(session, *TRANSPORTS)


def test_updates_puts_and_gets_apply_once_while_the_direct_connection_keeps_breaking(relayed, session, monkeypatch):
    monkeypatch.setattr(watchdog, "QUIET_TICKS", math.inf)  # Its connection would count.
    counter, area = tt.Variable(0), tt.StagingArea(["int64"], capacity=1, device=session.devices[1])
    lengths, relay = random.Random(0), relayed.direct_relays[0]
    calls, dials, count = relayed.relays[0].connections, relay.connections, 0
    for broken in relay, relayed.direct_peer_relays[0]:
        broken.lifetime = lambda: lengths.randint(50, 1500)
        broken.cut()
    with ThreadPoolExecutor(1) as pool:
        taken = pool.submit(lambda: [element.item() for (element,) in area])
        while count < 100 or relay.connections < dials + 10:
            area.put([counter.assign_add(1)])
            count += 1
        area.close()
    assert (counter.item(), taken.result()) == (count, list(range(1, count + 1)))
    assert relayed.relays[0].connections == calls


@pytest.mark.parametrize("lost", ["requests", "replies"])
def test_a_direct_connection_that_goes_silent_is_left_and_nothing_is_lost(relayed, monkeypatch, lost):
    monkeypatch.setattr(poller, "CHECK_SECONDS", 0.05)
    with tt.EagerSession(relayed) as session:
        await_transports(session, *TRANSPORTS)
        counter = tt.Variable(0)
        relayed.direct_relays[0].swallows = {lost}
        failing(session)
        assert counter.assign_add(1).item() == 1
        with pytest.raises(ValueError, match="division by zero"):
            session.sync()
        session.sync()


def test_a_transfer_whose_sockets_go_silent_ends_in_chunks(relayed, session, monkeypatch):
    relay, move = relayed.direct_relays[0], bulk.BulkSockets._move

    def move_into_silence(group, *arguments):
        relay.swallows = {"requests"}
        try:
            return move(group, *arguments)
        finally:  # The sender may have given up before it had sent all.
            eventually(lambda: relay.swallowed > 4096, "more than pings was lost")
            relay.swallows = set()

    monkeypatch.setattr(route, "REST_SECONDS", 60)
    monkeypatch.setattr(bulk, "SILENT_SECONDS", 1)
    monkeypatch.setattr(bulk.BulkSockets, "_move", move_into_silence)
    session.sync()
    relay.swallowed = 0
    assert session.put(LARGE).sum().item() == LARGE.sum()


def test_a_worker_that_is_only_busy_is_waited_for_on_grpc(relayed, monkeypatch):
    monkeypatch.setattr(poller, "CHECK_SECONDS", 0.05)
    with tt.EagerSession(relayed) as session:
        await_transports(session, *TRANSPORTS)
        with frozen(relayed.workers[0].pid):
            x = session.put(1) + 1
            eventually(lambda: transports_of(session)[0] == "grpc", "the client left the socket")
        assert_same(x, 2)
        assert describe(relayed.unrelayed, 0).sessions_away == 0


def test_ctrl_c_in_the_middle_of_a_frame_tears_nothing(session, monkeypatch):
    write, receive, signals = frames.FramedSocket._write, frames.FramedSocket.receive, []

    def strike():
        if signals and threading.current_thread() is threading.main_thread():
            signal.raise_signal(signals.pop())

    def write_a_little(stream, data):
        count = write(stream, data[:7])
        strike()
        return count

    def receive_a_little(stream, scratch):
        is_open = receive(stream, scratch[:5])
        strike()
        return is_open

    monkeypatch.setattr(frames.FramedSocket, "_write", write_a_little)
    monkeypatch.setattr(frames.FramedSocket, "receive", receive_a_little)
    counter, steps, interrupts = tt.Variable(0, device=session.devices[1]), 0, 0
    while interrupts < 10:
        value, steps = counter.assign_add(1), steps + 1
        try:
            signals[:] = [signal.SIGINT]
            value.numpy()
        except KeyboardInterrupt:
            interrupts += 1
        signals.clear()
        assert value.numpy() == steps
    assert transports_of(session) == TRANSPORTS


@pytest.mark.parametrize("raises", [False, True], ids=["uses the session", "raises"])
def test_a_signal_at_any_point_of_a_callers_own_io(session, raises):
    x = session.put(1, session.devices[1])

    def read():
        assert (x + 1).numpy(timeout=30) == 2

    for where, has_raised in at_every_point(read, interrupt if raises else read, ("common/direct/",)):
        assert has_raised == raises, where
        read()
    assert transports_of(session) == TRANSPORTS


def test_a_long_kernel_holds_up_no_read_of_a_finished_tensor():
    with tt.LocalCluster(2) as cluster:
        session = tt.EagerSession(cluster)
        await_transports(session, "unix", "unix")
        ready = session.put(np.arange(3.0)) + 1
        (view,) = session.execute("BroadcastTo", np.int8(1), np.int32([1 << 15] * 2))
        maxima = [view.max() for _ in range(5000)]
        for tensor in ready, ready.to_device(session.devices[1]):
            assert tensor.numpy(timeout=20).tolist() == [1, 2, 3]
        with pytest.raises(TimeoutError):
            maxima[-1].numpy(timeout=0.01)
        session._close(finish_work=False)
