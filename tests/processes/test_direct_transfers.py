"""Large tensors on the direct connection: when they take it, that chunks stand in for it, and that its waits end."""

import contextlib
import os
import signal
import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import trustme

import teletensor as tt
from teletensor.common import transfers
from teletensor.common.addresses import parse_address
from teletensor.common.direct import bulk, route, sockets, zero_copy
from teletensor.errors import DeadlineExceededError, FailedPreconditionError, ResourceExhaustedError, UnavailableError
from teletensor.server import worker as server
from teletensor.server.devices.device import open_devices
from teletensor.server.sessions.allowed_peers import AllowedPeers
from teletensor.server.sessions.settings import Settings
from tests.support.helpers import assert_same, await_transports, describe, direct_sockets_of, eventually, freeze, script
from tests.support.relay import TOKEN, Worker

pytestmark = pytest.mark.skipif(not sockets.place(), reason="these tests look at Unix sockets")

VALUE = np.arange(1401 * 1403).reshape(1401, 1403).T  # Far more than the sockets hold.
ROUTES = ["up", "down", "peer"]


@pytest.fixture
def spy(monkeypatch):
    """Counts this process's direct transfers. `midway(sockets)` is called in the next, after one step."""
    spy, move = SimpleNamespace(asked=0, used=0, begins=[], midway=None), bulk.BulkSockets._move

    def watched_move(group, mover, meter):
        actions, spy.midway = [spy.midway] if spy.midway else [], None
        spy.used += 1
        spy.begins.append(group.spans[0][0])
        turn = threading.Lock()

        def step(done):
            meter(done)
            with turn:
                while actions:
                    actions.pop()(group)

        return move(group, mover, step)

    def serialize(message, serialize=transfers.TransferRequest.SerializeToString):
        spy.asked += 1
        return serialize(message)

    monkeypatch.setattr(bulk.BulkSockets, "_move", watched_move)
    monkeypatch.setattr(transfers.TransferRequest, "SerializeToString", serialize)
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
    """In this process, where the spy sees its transfers."""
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
    eventually(
        lambda: "_transfer" not in (busy := "".join(worker.busy_threads())) and "bulk.py" not in busy, "it ended"
    )


@pytest.mark.parametrize("way", ROUTES)
@pytest.mark.parametrize("part", [0, 1], ids=["first half", "second half"])
def test_chunks_finish_what_a_broken_socket_began(far, spy, way, part):
    with routes_from(far) as (session, moves):
        spy.midway = lambda group: group._parts[part].cut()
        moves[way]()
        moves[way]()
        assert (spy.asked, spy.used) == (1, 1)
        assert session.stats().workers[0].peer_bytes_sent == 2 * VALUE.nbytes * (way == "peer")
        comes_to_rest(far)


@pytest.mark.parametrize("case", ["shared", "changed", "another user", "forbidden"])
def test_shared_pages_count_only_if_the_worker_has_kept_them_unchanged(monkeypatch, case):
    spans, send = [], zero_copy.send
    if not zero_copy._is_supported():
        pytest.skip("this system forbids vmsplice")

    def watched_send(sock, array, begin, end):
        spans.append(end - begin)
        return send(sock, -array if case == "changed" else array, begin, end)

    monkeypatch.setattr(zero_copy, "send", watched_send)
    if case == "changed":  # As if the worker had given the transfer up, and reused the memory.
        monkeypatch.setattr(zero_copy, "has_unread", lambda _: True)
    elif case == "another user":
        monkeypatch.setattr(zero_copy, "os", SimpleNamespace(geteuid=lambda: os.geteuid() + 1))
    elif case == "forbidden":
        monkeypatch.setattr(zero_copy, "_is_supported", bool)
    with worker_here() as near, tt.EagerSession([str(near.address)], token=TOKEN) as session:
        await_transports(session, "unix")
        assert_same(tt.array_api.arange(VALUE.size)[3:], np.arange(3, VALUE.size))
    assert sum(spans) == (VALUE.nbytes - 24) * (case in ("shared", "changed"))


def test_a_sender_whose_pages_can_still_be_read_does_not_confirm_them():
    array, (ours, theirs) = np.arange(1000), socket.socketpair()
    with theirs, bulk.BulkSockets(0, array.nbytes) as group:
        group.adopt(0, sockets.Socket(fileno=ours.detach()))
        theirs.shutdown(socket.SHUT_WR)  # To the sender, this looks like its own cut.
        with pytest.raises(ConnectionError) if zero_copy._is_supported() else contextlib.nullcontext():
            group.send(array, array.dtype)
        assert theirs.recv(array.nbytes, socket.MSG_WAITALL) == array.tobytes()


def test_the_direct_connection_is_tried_again_after_a_rest(far, spy, monkeypatch):
    monkeypatch.setattr(route, "REST_SECONDS", 0)
    with routes_from(far) as (_, moves):
        spy.midway = bulk.BulkSockets.cut
        moves["up"]()
        used = spy.used
        moves["down"]()
        assert spy.used == used + 1


@pytest.mark.parametrize("way", ROUTES)
def test_a_transfer_that_began_in_chunks_moves_over(far, spy, monkeypatch, way):
    suits = route.Route.suits
    monkeypatch.setattr(route.Route, "suits", lambda self, size: size < VALUE.nbytes - (2 << 20) and suits(self, size))
    with routes_from(far) as (session, moves):
        moves[way]()
        assert session.stats().workers[0].peer_bytes_sent == VALUE.nbytes * (way == "peer")
    assert [2 << 20 < begin <= 3 << 20 for begin in spy.begins] == [True]


def test_a_distant_worker_gets_new_sockets_only_for_tensors_that_repay_them(far):
    with tt.EagerSession([far.address], token=TOKEN) as session:
        await_transports(session, "unix")
        way = session.devices[0].link.stream.transport.bulk_channel.route
        way._round_trip = 0.04
        assert [way.suits(size << 20) for size in (2, 20, 200)] == [False, False, True]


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
        assert (first.direct_address, [it.transport for it in session.stats().workers]) == (None, ["grpc"] * 2)
    assert (spy.asked, spy.used) == (0, 0)


@pytest.mark.parametrize(("rule", "asked"), [("127.0.0.1:{port}", 0), ("127.0.0.1", 1), ("127.0.0.0/8", 1)])
def test_a_worker_dials_a_peer_directly_only_where_it_may(far, spy, rule, asked):
    allowed = AllowedPeers([rule.format(port=parse_address(far.address).port)])
    eventually(lambda: not direct_sockets_of(far.pid), "earlier sessions had gone")
    with routes_from(far, allowed_peers=allowed) as (session, moves):
        moves["peer"]()
        await_transports(session, "unix", "unix")
        eventually(lambda: len(direct_sockets_of(far.pid)) == 1 + asked, "only the streams had sockets")
    assert (spy.asked, spy.used) == (asked, asked)


def test_the_memory_limit_refuses_before_a_byte_moves_and_the_route_stays(far, spy):
    with routes_from(far) as (session, moves):
        with pytest.raises(ResourceExhaustedError, match="--memory-limit"):
            session.put(np.zeros(256 << 20, "uint8"))
        assert spy.used == 0
        moves["up"]()
        assert spy.used == 1


def test_a_default_socket_timeout_does_not_reach_the_sockets(far, spy):
    with routes_from(far) as (_, moves):
        socket.setdefaulttimeout(0)
        try:
            moves["up"](), moves["down"]()
        finally:
            socket.setdefaulttimeout(None)
    assert spy.used == 2


@pytest.mark.parametrize("way", ROUTES)
@pytest.mark.parametrize(
    "fault",
    [signal.SIGKILL, *(pytest.param(it, marks=pytest.mark.slow) for it in (signal.SIGTERM, signal.SIGSTOP))],
    ids=lambda fault: fault.name,
)
def test_a_worker_that_is_lost_in_mid_transfer_is_reported(spy, way, fault):
    with process_worker() as doomed, contextlib.suppress(UnavailableError), routes_from(doomed) as (_, moves):

        def strike(_):
            freeze(doomed.pid) if fault == signal.SIGSTOP else os.kill(doomed.pid, fault)
            if fault == signal.SIGTERM:
                assert doomed.process.wait() == 0

        spy.midway = strike
        with pytest.raises(UnavailableError, match=f"task:0 at {doomed.address}"):
            moves[way]()
    assert spy.used == 1


@pytest.mark.parametrize("way", ROUTES)
def test_closing_the_session_ends_a_transfer_that_is_stuck(far, spy, way):
    with routes_from(far) as (session, moves):
        has_ended = threading.Event()

        def close(_):
            session._close(finish_work=False)
            comes_to_rest(far)
            has_ended.set()

        spy.midway = close
        with pytest.raises(FailedPreconditionError, match="closed"):
            moves[way]()
        assert has_ended.wait(30)


def test_a_timeout_ends_a_transfer_from_a_frozen_worker_and_the_next_one_works(far, spy):
    with routes_from(far) as (session, moves):
        await_transports(session, "unix", "unix")  # The move starts threads that stay.
        threads = set(threading.enumerate())
        spy.midway = lambda _: freeze(far.pid)
        try:
            while spy.midway:  # On a slow machine, the time may be up before the transfer has begun.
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


def test_a_forked_child_holds_no_socket_and_a_killed_client_leaves_none(far):
    code = f"""{STUCK_CLIENT}
    if os.fork() == 0:
        print("forked")
    sys.stdin.read()
    os._exit(0)
    """
    with script(code, SimpleNamespace(addresses=[far.address], token=TOKEN)) as client:
        assert client.stdout.readline() == "forked\n"
        assert len(direct_sockets_of(far.pid)) >= 2
        client.kill()  # The child keeps gRPC's connections open, so only these sockets can tell the worker.
        eventually(lambda: not direct_sockets_of(far.pid), "the worker closed its sockets")
        comes_to_rest(far)


@pytest.mark.slow
def test_a_suspended_client_holds_its_sockets_no_longer_than_its_connection():
    with process_worker("--client-timeout=5", "--lease=0.2") as worker:
        cluster = SimpleNamespace(addresses=[worker.address], token=TOKEN)
        with script(f"{STUCK_CLIENT}\n    print(), input()", cluster) as client:
            client.stdout.readline()
            assert direct_sockets_of(worker.pid)
            client.send_signal(signal.SIGSTOP)
            eventually(lambda: not direct_sockets_of(worker.pid), "the worker closed its sockets")
            comes_to_rest(worker)
            eventually(lambda: not describe(cluster, 0).sessions, "the lease ran out")
