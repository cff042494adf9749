"""Tunnels that buffer, and connections that never last. `tests/slow_links.py` measures in real time."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teletensor as tt
from teletensor.common import heartbeats, outages
from teletensor.common.direct import route, sockets
from teletensor.common.transport import SILENCE_SECONDS
from teletensor.errors import UnavailableError
from tests.support.helpers import await_transports, eventually
from tests.support.relay import TOKEN, RelayedCluster
from tests.support.short_limits import lift_limits
from tests.support.tunnel import Tunnel

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not sockets.place(), reason="needs Linux's many loopback addresses")]

SMALL, LARGE = np.ones(400_000, "uint8"), np.ones(3_000_000, "uint8")


@pytest.fixture(scope="module")
def far():
    with RelayedCluster(2, "--lease=600", transports=["tcp", "grpc"]) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A stall of the machine may cost a connection, but loses no worker, and puts off no dial for long."""
    lift_limits(monkeypatch)
    monkeypatch.setattr(route, "REST_SECONDS", 1)


def forward_direct_port(far, tunnel, host):
    target = far.direct_relays[0].target
    tunnel.forward(target, host, int(target.split(":")[1]))


def test_data_that_waits_in_a_tunnel_for_longer_than_a_ping_may_goes_once(far, monkeypatch):
    def goes_once(host, transport, arrays):
        with Tunnel() as tunnel, ThreadPoolExecutor(1) as pool:
            if transport == "tcp":
                forward_direct_port(far, tunnel, host)
            with tt.EagerSession(tunnel.forward(far.workers[0].address, host), token=TOKEN) as session:
                await_transports(session, transport)
                tunnel.rate = 30_000
                total = pool.submit(lambda: sum(x.sum() for x in list(map(session.put, arrays))).item())
                eventually(lambda: tunnel.sent["requests"] > 1_000_000, "the tunnel has read ahead")
                time.sleep(SILENCE_SECONDS + 1)
                tunnel.rate = math.inf
                assert total.result() == sum(map(len, arrays))
            return tunnel.sent["requests"] < 1.02 * total.result()

    monkeypatch.setattr(route, "CHUNKED_BYTES_PER_SECOND", 0)
    monkeypatch.setattr(heartbeats, "QUIET_BEATS", 1)  # So a wrong verdict would come well within the wait.
    cases = [(transport, arrays) for transport in ("grpc", "tcp") for arrays in ([LARGE], [SMALL] * 8)]
    with ThreadPoolExecutor(len(cases)) as pool:
        # If the machine stalls for seconds, heartbeats stop, and a connection is rightly replaced.
        runs = [
            pool.submit(any, (goes_once(host, *case) for host, case in [(f"127.0.1.{number}", case)] * 4))
            for number, case in enumerate(cases, 1)
        ]
        assert [run.result() for run in runs] == [True] * len(cases)


def test_the_move_to_the_direct_connection_repeats_nothing(far):
    def goes_once():
        with Tunnel() as tunnel, tt.EagerSession(tunnel.forward(far.workers[0].address, host), token=TOKEN) as session:
            tunnel.rate = 30_000
            values = [session.put(SMALL) for _ in range(4)]
            eventually(lambda: tunnel.sent["requests"] > SMALL.size, "a put is on its way on gRPC")
            forward_direct_port(far, tunnel, host)
            eventually(lambda: session.devices[0].link.outgoing._sender is None or moved(session), "the move began")
            tunnel.rate = math.inf
            await_transports(session, "tcp")
            assert sum(x.sum() for x in values).item() == 4 * SMALL.size
            return tunnel.sent["requests"] < 4.2 * SMALL.size

    def moved(session):
        return session.devices[0].link.stream.carrier == "tcp"

    host = "127.0.1.9"
    assert any(goes_once() for _ in range(4))


def test_heartbeats_begin_again_after_a_cut_between_transfers(far):
    with tt.EagerSession(far) as session:
        channel = session.devices[1].link.stream.transport.bulk_channel
        session.put(LARGE, session.devices[1])
        first = channel._heartbeat
        far.relays[1].cut()
        eventually(lambda: first.was_cut, "the heartbeats ended")
        session.put(LARGE, session.devices[1])
        assert channel._heartbeat not in (first, None)


def test_connections_that_always_drop_too_early_end_in_an_error_that_says_so(far, monkeypatch):
    def fails(relay, work):
        relay.lifetime = lambda: 100_000
        relay.cut()
        try:
            with pytest.raises(UnavailableError, match=r"connections in a row dropped.*proxy"):
                work()
        finally:
            relay.lifetime = lambda: math.inf
            relay.cut()

    monkeypatch.setattr(outages, "STALL_SECONDS", 0)
    with tt.EagerSession(far) as session:
        small, large = (session.put(array, session.devices[1]) for array in (SMALL, LARGE))
        session.sync()
        for work in small.numpy, large.numpy, lambda: session.put(LARGE, session.devices[1]):
            fails(far.relays[1], work)
            assert small.sum().item() == SMALL.size, "the session goes on"
        fails(far.relays[1], lambda: (session.put(SMALL, session.devices[1]), session.sync()))
