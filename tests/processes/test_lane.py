"""The local lane: when it is taken, that chunks stand in for it, and that its waits end."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import trustme

import teletensor as tt
from teletensor.common import lanes, transfers
from teletensor.common.addresses import parse_address
from teletensor.errors import DeadlineExceededError, FailedPreconditionError, ResourceExhaustedError, UnavailableError
from teletensor.server import worker as server
from teletensor.server.devices.device import open_devices
from teletensor.server.sessions.allowed_peers import AllowedPeers
from teletensor.server.sessions.settings import Settings
from tests.support.helpers import assert_same, describe, eventually, lanes_of, script
from tests.support.relay import TOKEN, RelayedCluster, Worker

pytestmark = pytest.mark.skipif(not lanes.place(), reason="this platform has no local lane")

VALUE = np.arange(1401 * 1403).reshape(1401, 1403).T  # Far more than the sockets hold.
ROUTES = ["up", "down", "peer"]


@pytest.fixture
def spy(monkeypatch):
    """Counts the lanes that this process asks for and uses. `midway(lane)` is called in the next, after one step."""
    spy, move, request = SimpleNamespace(asked=0, used=0, midway=None), lanes.Lane._move, transfers.LaneRequest

    def watched_move(lane, mover, size, meter):
        actions, spy.midway = [spy.midway] if spy.midway else [], None
        spy.used += 1
        turn = threading.Lock()

        def step(done):
            meter(done)
            with turn:
                while actions:
                    actions.pop()(lane)

        return move(lane, mover, size, step)

    def serialize(message, serialize=request.SerializeToString):
        spy.asked += 1
        return serialize(message)

    monkeypatch.setattr(lanes.Lane, "_move", watched_move)
    monkeypatch.setattr(request, "SerializeToString", serialize)
    return spy


@contextlib.contextmanager
def process_worker(*flags):
    worker = Worker(*flags)
    try:
        worker.start()
        yield worker
    finally:
        worker.kill()


@contextlib.contextmanager
def worker_here(**settings):
    """In this process, where the spy sees its lanes."""
    listen, devices = parse_address("127.0.0.1:0"), open_devices(["cpu"])
    worker = server.Worker(Settings(listen=listen, devices=devices, memory_limit=1 << 30, token=TOKEN, **settings))
    try:
        yield worker
    finally:
        worker.stop()


@pytest.fixture(scope="module")
def far():
    with process_worker("--memory-limit=200M") as worker:
        yield worker


@contextlib.contextmanager
def routes_from(far, **settings):
    """Gives a session, and for each route a function that moves `VALUE` between `far` and this process."""
    with worker_here(**settings) as near, tt.EagerSession([far.address, str(near.address)], token=TOKEN) as session:
        first, second = session.devices

        def value_on(device):
            return tt.array_api.arange(VALUE.size, device=device).reshape(VALUE.T.shape).T

        def arrives(tensor):
            assert (tensor == value_on(tensor.device)).all().item()

        held = value_on(first)
        session.sync()
        moves = {
            "up": lambda: arrives(session.put(VALUE, first)),
            "down": lambda **options: np.testing.assert_array_equal(held.numpy(**options), VALUE),
            "peer": lambda: arrives(value_on(first).to_device(second)),
        }
        yield session, moves


def comes_to_rest(worker):
    eventually(lambda: not lanes_of(worker.pid), "the worker closed its sockets")
    eventually(lambda: "lanes.py" not in "".join(worker.busy_threads()), "the lane's threads ended")


def test_large_tensors_bypass_grpc_only_where_both_ends_have_the_lane():
    with RelayedCluster(3, lanes=(0, 1)) as cluster, tt.EagerSession(cluster) as session:

        def through_grpc(move):
            relays = cluster.relays + cluster.peer_relays
            before, result = sum(relay.carried for relay in relays), move()
            session.sync()
            return result, sum(relay.carried for relay in relays) - before > 1 << 16

        value = np.arange(1 << 18)
        for source, target in (0, 1), (1, 2), (2, 0):
            tensor, up = through_grpc(lambda: session.put(value, session.devices[source]))  # noqa: B023
            tensor, peer = through_grpc(lambda: tensor.to_device(session.devices[target]))  # noqa: B023
            array, down = through_grpc(tensor.numpy)
            assert (up, peer, down) == (source == 2, 2 in (source, target), target == 2)
            np.testing.assert_array_equal(array, value)
        assert {(it.peer_bytes_sent, it.peer_bytes_received) for it in session.stats().workers} == {(2 << 20, 2 << 20)}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("part", [0, 1], ids=["first half", "second half"])
def test_chunks_finish_what_a_broken_lane_began(far, spy, route, part):
    with routes_from(far) as (session, moves):
        spy.midway = lambda lane: lane._parts[part].shutdown(socket.SHUT_RDWR)
        moves[route]()
        moves[route]()
        assert (spy.asked, spy.used) == (1, 1)
        assert session.stats().workers[0].peer_bytes_sent == 2 * VALUE.nbytes * (route == "peer")
        comes_to_rest(far)


def test_the_lane_is_tried_again_after_a_rest(far, spy, monkeypatch):
    monkeypatch.setattr(transfers, "LANE_REST_SECONDS", 0)
    with routes_from(far) as (session, _):
        spy.midway = lanes.Lane.cut
        assert_same(session.put(VALUE), VALUE)
        assert spy.used == 2


@pytest.mark.parametrize(("place", "asked"), [("another host", 2), ("", 0)], ids=["another host", "another platform"])
def test_from_elsewhere_each_line_asks_at_most_once(far, spy, monkeypatch, place, asked):
    monkeypatch.setattr(lanes, "place", lambda: place)
    with routes_from(far) as (_, moves):
        for route in ROUTES * 2:
            moves[route]()
    assert (spy.asked, spy.used) == (asked, 0)


def test_a_worker_that_predates_the_lane_is_asked_once(spy, monkeypatch):
    make_handler = grpc.method_handlers_generic_handler

    def without_lane(service, methods):
        return make_handler(service, {name: method for name, method in methods.items() if name != "Lane"})

    monkeypatch.setattr(grpc, "method_handlers_generic_handler", without_lane)
    with worker_here() as old, tt.EagerSession([str(old.address)], token=TOKEN) as session:
        assert_same(session.put(VALUE), VALUE)
    assert (spy.asked, spy.used) == (1, 0)


@pytest.mark.parametrize("namespace", ["--net", "--pid"])
def test_a_container_is_another_place(namespace):
    unshare = ["unshare", "--map-root-user", "--fork", namespace]
    if subprocess.run(["env", *unshare, "true"], capture_output=True).returncode:
        pytest.skip("cannot make namespaces here")
    code = "from teletensor.common import lanes; print(lanes.place())"
    assert subprocess.check_output([*unshare, sys.executable, "-c", code], text=True).strip() not in ("", lanes.place())


def test_with_tls_every_byte_travels_inside_it(spy, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "worker.pem")
    tls = tt.Tls(ca=ca, cert=both, key=both)
    with (
        worker_here(tls=tls) as first,
        worker_here(tls=tls) as second,
        tt.EagerSession([str(first.address), str(second.address)], token=TOKEN, tls=tls) as session,
    ):
        assert_same(session.put(VALUE).to_device(session.devices[1]), VALUE)
    assert (spy.asked, spy.used) == (0, 0)


@pytest.mark.parametrize(("rule", "asked"), [("127.0.0.1:{port}", 0), ("127.0.0.1", 1), ("127.0.0.0/8", 1)])
def test_a_worker_dials_a_lane_only_if_it_may_dial_every_local_port(far, spy, rule, asked):
    allowed = AllowedPeers([rule.format(port=parse_address(far.address).port)])
    with routes_from(far, allowed_peers=allowed) as (_, moves):
        moves["peer"]()
    assert (spy.asked, spy.used) == (asked, asked)


def test_the_memory_limit_refuses_before_a_byte_moves_and_the_lane_stays(far, spy):
    with routes_from(far) as (session, moves):
        with pytest.raises(ResourceExhaustedError, match="--memory-limit"):
            session.put(np.zeros(256 << 20, "uint8"))
        assert spy.used == 0
        moves["up"]()
        assert spy.used == 1


def test_a_default_socket_timeout_does_not_reach_the_lane(far, spy):
    with routes_from(far) as (_, moves):
        socket.setdefaulttimeout(0)
        try:
            moves["up"](), moves["down"]()
        finally:
            socket.setdefaulttimeout(None)
    assert spy.used == 2


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "fault",
    [signal.SIGKILL, *(pytest.param(it, marks=pytest.mark.slow) for it in (signal.SIGTERM, signal.SIGSTOP))],
    ids=lambda fault: fault.name,
)
def test_a_worker_that_is_lost_in_mid_lane_is_reported(spy, route, fault):
    with process_worker() as doomed, contextlib.suppress(UnavailableError), routes_from(doomed) as (_, moves):

        def strike(_):
            os.kill(doomed.pid, fault)
            if fault == signal.SIGTERM:
                assert doomed.process.wait() == 0

        spy.midway = strike
        with pytest.raises(UnavailableError, match=f"task:0 at {doomed.address}"):
            moves[route]()
    assert spy.used == 1


@pytest.mark.parametrize("route", ROUTES)
def test_closing_the_session_ends_a_lane_that_is_stuck(far, spy, route):
    with routes_from(far) as (session, moves):
        has_ended = threading.Event()

        def close(_):
            session._close(finish_work=False)
            comes_to_rest(far)
            has_ended.set()

        spy.midway = close
        with pytest.raises(FailedPreconditionError, match="closed"):
            moves[route]()
        assert has_ended.wait(30)


def test_a_timeout_ends_a_lane_to_a_frozen_worker_and_the_next_transfer_takes_another(far, spy):
    with routes_from(far) as (_, moves):
        threads = set(threading.enumerate())
        spy.midway = lambda _: os.kill(far.pid, signal.SIGSTOP)
        try:
            while spy.midway:  # On a slow machine, the time may be up before the lane has begun.
                with pytest.raises(DeadlineExceededError):
                    moves["down"](timeout=0.2)
            eventually(lambda: set(threading.enumerate()) <= threads, "its threads ended", timeout=5)
        finally:
            os.kill(far.pid, signal.SIGCONT)
        comes_to_rest(far)
        moves["down"]()
    assert spy.used == 2


STUCK_CLIENT = """
    import os, sys, threading
    from teletensor.client.support import progress
    session, is_stuck = tt.EagerSession(), threading.Event()
    x = session.put(np.ones(1 << 22))
    progress.Transfer.reach = lambda *_: (is_stuck.set(), threading.Event().wait())
    threading.Thread(target=x.numpy, daemon=True).start()
    is_stuck.wait()
"""


def test_a_forked_child_holds_no_lane_and_a_killed_client_leaves_none(far):
    code = f"""{STUCK_CLIENT}
    import psutil
    unix_sockets = lambda: len(psutil.Process().net_connections("unix"))
    before = unix_sockets()
    if os.fork() == 0:
        print(before - unix_sockets())
    sys.stdin.read()
    os._exit(0)
    """
    with script(code, SimpleNamespace(addresses=[far.address], token=TOKEN)) as client:
        assert client.stdout.readline() == "2\n"
        assert lanes_of(far.pid)
        client.kill()
        comes_to_rest(far)


@pytest.mark.slow
def test_a_suspended_client_holds_its_lane_no_longer_than_its_connection():
    with process_worker("--client-timeout=2", "--lease=0.2") as worker:
        cluster = SimpleNamespace(addresses=[worker.address], token=TOKEN)
        with script(f"{STUCK_CLIENT}\n    print(), input()", cluster) as client:
            client.stdout.readline()
            assert lanes_of(worker.pid)
            client.send_signal(signal.SIGSTOP)
            comes_to_rest(worker)
            eventually(lambda: not describe(cluster, 0).sessions, "the lease ran out")
