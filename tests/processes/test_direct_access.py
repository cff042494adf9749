"""The direct connection is open to the two ends of its call, and to nobody else. Its protocol is spelt out by hand."""

import contextlib
import hmac
import os
import queue
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
from hypothesis import Phase, given, settings

import teletensor as tt
from teletensor.common.addresses import Address, parse_address
from teletensor.common.direct import bulk, handshake, sockets
from teletensor.common.direct.route import Route
from teletensor.common.packed import key_of
from teletensor.common.transport import MAX_MESSAGE_BYTES, credentials
from teletensor.protos import worker_pb2 as pb
from teletensor.protos.worker_pb2_grpc import WorkerStub
from teletensor.server.services import listener
from tests.support import wire
from tests.support.fuzzing import UNTYPED, garble, peak_memory, randoms
from tests.support.helpers import assert_same, await_transports, eventually

CONTENT = np.random.default_rng(0).bytes(bulk.SPLIT_BYTES + 12_345)
DIRECTIONS = ["upload", "download"]
LOOPBACK = Address("127.0.0.1", 0)


@pytest.fixture(scope="module")
def local():
    with tt.LocalCluster(1, lease=0.1, memory_limit="256M") as cluster:
        yield cluster


@pytest.fixture
def stub(local):
    with wire.plain_channel(local) as channel:
        yield WorkerStub(channel)


@pytest.fixture
def ask(local, stub):
    """Makes a `Transfer` call for `CONTENT`, and gives it and its offer."""
    with tt.EagerSession(local) as session:
        held, session_id = session.put(np.frombuffer(CONTENT, "uint8")), session._connection.issuer.session_id
        session.sync()
        tensor = {"dtype": "DT_UINT8", "tensor_shape": {"dim": [{"size": len(CONTENT)}]}}
        transfers = {"upload": {"upload_id": 99, "tensor": tensor}, "download": {"key": key_of(held.handle.op_id)}}

        def call_transfer(direction, **changes):
            transfer = {direction: transfers[direction] | {"session_id": session_id} | changes}
            call = stub.Transfer(pb.TransferRequest(**transfer), 20, credentials(local.token))
            return call, next(call)

        yield call_transfer


@contextlib.contextmanager
def raw_session(local, stub):
    """Gives a `Session` call, a socket that has been admitted beside it, and the frame that resumes there."""
    versions = {"min_protocol_version": 1, "max_protocol_version": 1}
    opening = pb.Open(session_id=os.urandom(16), task="/job:a/task:0", resumable=True, wants_direct=True, **versions)
    requests = queue.SimpleQueue()
    requests.put(first := pb.SessionRequest(open=opening))
    call = stub.Session(iter(requests.get, None), 20, credentials(local.token))
    try:
        with admitted(next(call).opened.direct) as sock:
            yield call, sock, framed(first)
    finally:
        requests.put(None)
        call.cancel()


def framed(message):
    return struct.pack("<I", message.ByteSize()) + message.SerializeToString()


def next_frame(sock):
    (length,) = struct.unpack("<I", take(sock, 4))
    return take(sock, length)


def take(sock, count):
    """Fewer bytes mean that the other end has hung up."""
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while len(data) < count and (more := sock.recv(count - len(data))):
            data += more
    return bytes(data)


def dial(offer):
    return socket.create_connection(("127.0.0.1", offer.port), 20)


def admitted(offer, secret=None):
    sock = dial(offer)
    sock.sendall(greeting := offer.ticket + os.urandom(16))
    transcript = greeting + take(sock, 16)
    assert take(sock, 32) == hmac.digest(offer.secret, b"worker" + transcript, "sha256")
    sock.sendall(hmac.digest(secret or offer.secret, b"caller" + transcript, "sha256"))
    return sock


def is_refused(offer):
    with dial(offer) as sock:
        sock.sendall(offer.ticket + bytes(16))
        return take(sock, 1) == b""


def test_a_transfer_is_as_the_comments_say_and_an_offer_holds_once(ask):
    call, offer = ask("download", offset=100)
    middle = 100 + (len(CONTENT) - 100) // 2 // 4096 * 4096
    with admitted(offer.parts[0]) as first, admitted(offer.parts[1]) as second:
        assert take(first, middle - 100) + take(second, len(CONTENT) - middle) == CONTENT[100:]
        assert all(map(is_refused, offer.parts))
    assert (list(call), call.code(), offer.size) == ([], grpc.StatusCode.OK, len(CONTENT))
    parts = [*offer.parts, *ask("download")[1].parts]
    assert len({token for part in parts for token in (part.ticket, part.secret)}) == 8


def test_a_session_is_as_the_comments_say(local, stub):
    with raw_session(local, stub) as (call, sock, resumption):
        messages = map(pb.SessionReply.FromString, filter(None, iter(lambda: next_frame(sock), None)))
        sock.sendall(resumption)
        assert next(messages).opened.devices
        sock.sendall(bytes(4))
        assert next_frame(sock) == b""
        sock.sendall(framed(pb.SessionRequest(sequence=1, items=[wire.put(1, np.int8([1, 2]))], reads=[key_of(1)])))
        assert next(messages).answers[0].content == b"\1\2"
        call.cancel()
        assert len(take(sock, 100)) < 100


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_wrong_secret_gets_nothing_and_spoils_nothing(ask, direction):
    _, offer = ask(direction)
    with admitted(offer.parts[0], offer.parts[1].secret) as sock:
        assert take(sock, 1) == b""
    admitted(offer.parts[0]).close()


def test_the_workers_proof_is_no_proof_for_a_caller(ask):
    _, offer = ask("download")
    with dial(offer.parts[0]) as sock:
        sock.sendall(offer.parts[0].ticket + bytes(16))
        sock.sendall(take(sock, 48)[16:])
        assert take(sock, 1) == b""


def test_the_end_of_the_call_withdraws_its_offer_and_ends_its_sockets(ask):
    call, offer = ask("upload")
    with admitted(offer.parts[0]) as sock:
        call.cancel()
        assert take(sock, 1) == b""
    eventually(lambda: is_refused(offer.parts[1]), "the offer was withdrawn")


@pytest.mark.parametrize(
    ("changes", "code"), [({"session_id": bytes(16)}, "NOT_FOUND"), ({"offset": 1 << 30}, "INVALID_ARGUMENT")]
)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_bad_request_gets_no_offer(ask, direction, changes, code):
    with pytest.raises(grpc.RpcError) as raised:
        ask(direction, **changes)
    assert raised.value.code().name == code


def test_strangers_cost_a_bounded_amount_and_keep_nobody_out(local, ask):
    offer, worker = ask("download")[1].parts[0], psutil.Process(local.pids[0])
    files, threads = worker.num_fds(), worker.num_threads()
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(dial(offer)) for _ in range(listener.MAX_STRANGERS)]
        for oldest in strangers[:40]:
            stack.enter_context(dial(offer)).sendall(b"GET / HTTP/1.1")
            assert take(oldest, 1) == b""
        assert worker.num_fds() - files < listener.MAX_STRANGERS + 20
        assert worker.num_threads() - threads < 20
        with tt.EagerSession(local) as session:
            await_transports(session, "unix" if sockets.place() else "tcp")
            assert_same(session.put(1) + 1, 2)


def test_a_silent_stranger_is_hung_up_on(monkeypatch):
    monkeypatch.setattr(handshake, "SECONDS", 0.01)
    port = (own := listener.Listener()).start(LOOPBACK).port
    try:
        with dial(pb.DirectOffer(port=port)) as sock:
            assert take(sock, 1) == b""
    finally:
        own.stop()


def test_a_stranger_at_the_workers_port_is_told_no_secret_and_no_payload():
    offer, group = pb.DirectOffer(ticket=os.urandom(16), secret=os.urandom(16)), sockets.SocketGroup()
    with socket.create_server(LOOPBACK) as stranger, ThreadPoolExecutor(1) as pool:
        offer.port = stranger.getsockname()[1]
        dialing = pool.submit(Route(lambda _: True).pursue, offer, LOOPBACK, group)
        try:
            with stranger.accept()[0] as sock:
                greeting = take(sock, 32)
                sock.sendall(os.urandom(48))
                assert (greeting[:16], offer.secret in greeting, take(sock, 1)) == (offer.ticket, False, b"")
        finally:
            group.cut()
        assert dialing.result() is None


@pytest.mark.parametrize(
    ("host", "changes", "is_dialed"),
    [
        ("10.0.0.1", {}, True),
        ("localhost", {}, False),
        ("localhost", {"port_is_fixed": True}, True),
        ("10.0.0.1", {"port": 22}, False),
        ("10.0.0.1", {"port": 0}, False),
        ("10.0.0.1", {"port": 1 << 16}, False),
        ("10.0.0.1", {"secret": b""}, False),
        ("10.0.0.1", {"name": b"other"}, False),
    ],
)
def test_which_offers_are_dialed(host, changes, is_dialed):
    fields = dict.fromkeys(["ticket", "secret", "name"], bytes(16)) | {"port": 7480, "place": "another host"}
    route = Route(may_dial=lambda address: address.port != 22)
    assert route.learn(pb.DirectOffer(**fields | changes), Address(host, 7470)) == is_dialed


def test_it_listens_only_where_the_worker_does(local):
    listening = [it.laddr for it in psutil.Process(local.pids[0]).net_connections() if it.status == psutil.CONN_LISTEN]
    assert [it.ip.removeprefix("::ffff:") for it in listening] == ["127.0.0.1"] * 2


def test_a_direct_port_in_use_is_refused(local):
    with pytest.raises(tt.errors.UnavailableError, match=r"address in use.*--direct-port"):
        tt.LocalCluster(1, direct_port=parse_address(local.addresses[0]).port)


@pytest.mark.parametrize(
    ("data", "code"),
    [(struct.pack("<I", MAX_MESSAGE_BYTES + 1), "RESOURCE_EXHAUSTED"), (b"\1\0\0\0\xff", "INVALID_ARGUMENT")],
)
def test_a_bad_frame_ends_its_session_with_a_typed_error(local, stub, data, code):
    with raw_session(local, stub) as (call, sock, _):
        sock.sendall(data)
        assert call.code().name == code


def test_garbled_frames_give_a_typed_error_or_leave_the_call_open(local, stub):
    @settings(max_examples=settings().max_examples * 5, phases=[Phase.generate])
    @given(randoms)
    def check(random):
        with raw_session(local, stub) as (call, sock, resumption):
            batch = framed(pb.SessionRequest(sequence=1, items=[wire.put(1, [1, 2])], reads=[key_of(1)]))
            claims = struct.pack(
                "<I", random.choice([MAX_MESSAGE_BYTES, random.getrandbits(32), random.getrandbits(4)])
            )
            data = random.choice([garble(resumption + batch, random), resumption + claims + batch, batch + resumption])
            with contextlib.suppress(OSError):
                sock.sendall(data)
                sock.shutdown(socket.SHUT_WR)
            take(sock, 1 << 20)  # The worker hangs up once it has read all.
            call.cancel()
            assert call.code() not in UNTYPED, data

    with tt.EagerSession(local) as bystander:
        held, before = bystander.put(np.arange(3)), peak_memory(local.pids[0])
        check()
        assert_same(held + 1, [1, 2, 3])
        assert peak_memory(local.pids[0]) - before < MAX_MESSAGE_BYTES
