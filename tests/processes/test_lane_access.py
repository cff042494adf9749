"""The local lane is open to the two ends of its call, and to nobody else."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import teletensor as tt
from teletensor.common import lanes
from teletensor.common.packed import key_of
from teletensor.common.transport import credentials
from teletensor.protos import worker_pb2 as pb
from teletensor.protos.worker_pb2_grpc import WorkerStub
from tests.support.helpers import eventually, lanes_of, process
from tests.support.wire import plain_channel

pytestmark = pytest.mark.skipif(not lanes.place(), reason="this platform has no local lane")

CONTENT = np.random.default_rng(0).bytes(lanes.SPLIT_BYTES + 12_345)
DIRECTIONS = ["upload", "download"]


@pytest.fixture(scope="module")
def local():
    with tt.LocalCluster(1) as cluster:
        yield cluster


@pytest.fixture
def ask(local):
    """Makes a `Lane` call for `CONTENT`, and gives it and its offer."""
    with tt.EagerSession(local) as session, plain_channel(local) as channel:
        held, session_id = session.put(np.frombuffer(CONTENT, "uint8")), session._connection.issuer.session_id
        session.sync()
        tensor = {"dtype": "DT_UINT8", "tensor_shape": {"dim": [{"size": len(CONTENT)}]}}
        transfers = {"upload": {"upload_id": 99, "tensor": tensor}, "download": {"key": key_of(held.handle.op_id)}}

        def call_lane(direction, **changes):
            transfer = {direction: transfers[direction] | {"session_id": session_id} | changes}
            request = pb.LaneRequest(place=lanes.place(), pid=os.getpid(), **transfer)
            call = WorkerStub(channel).Lane(request, 20, credentials(local.token))
            return call, next(call)

        yield call_lane
    eventually(lambda: not lanes_of(local.pids[0]), "the worker closed its sockets")


def connected(offer, secret):
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(f"\0teletensor-lane-{offer.name.hex()}")
        sock.sendall(secret)
    except OSError:
        sock.close()
        raise
    return sock


def all_from(sock):
    with sock, sock.makefile("rb") as file:
        return file.read()


def strangers(offer, count, says=b""):
    """Another process of this user, which calls `count` times in turn and prints how many bytes each call got."""
    code = f"""if True:
        import socket
        for _ in range({count}):
            try:
                (sock := socket.socket(socket.AF_UNIX)).connect({lanes.address_of(offer)!r})
                sock.sendall({says!r})
                print(len(sock.recv(100)))
            except OSError:
                print(0)
    """
    with process("-c", code) as child:
        return list(map(int, child.communicate()[0].split()))


def test_the_protocol_is_as_its_comments_say_and_an_offer_holds_once(ask):
    call, offer = ask("download")
    first, second = (connected(offer, part.caller_secret) for part in offer.parts)
    middle = len(CONTENT) // 2 // 4096 * 4096
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(all_from, [first, second])) == [
            offer.parts[0].worker_secret + CONTENT[:middle],
            offer.parts[1].worker_secret + CONTENT[middle:],
        ]
    assert (list(call), call.code(), offer.size) == ([], grpc.StatusCode.OK, len(CONTENT))
    with pytest.raises(ConnectionRefusedError):
        connected(offer, offer.parts[0].caller_secret)
    offers = offer, ask("download")[1]
    drawn = {it for each in offers for part in each.parts for it in (each.name, part.caller_secret, part.worker_secret)}
    assert len(drawn) == 10


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_another_process_is_hung_up_on_even_if_it_knows_the_secret(ask, direction):
    _, offer = ask(direction)
    assert strangers(offer, 2) == strangers(offer, 2, offer.parts[0].caller_secret + bytes(100)) == [0, 0]
    with lanes.Lane() as lane:
        lane.dial(offer, len(CONTENT))  # It would raise if they had spoilt the offer.


def test_a_flood_of_strangers_ends_the_offer(ask):
    call, offer = ask("download")
    assert not any(strangers(offer, lanes.MAX_STRANGERS + 5))
    assert call.code() is grpc.StatusCode.ABORTED


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_wrong_secret_gets_nothing_and_no_second_guess(ask, direction):
    call, offer = ask(direction)
    assert all_from(connected(offer, offer.parts[1].caller_secret)) == b""
    assert call.code() is grpc.StatusCode.ABORTED
    assert call.details() == "the lane failed (the other end does not know the secret). Go on in chunks"
    with pytest.raises(ConnectionRefusedError):
        connected(offer, offer.parts[0].caller_secret)


@pytest.mark.parametrize("is_connected", [False, True])
def test_the_end_of_the_call_ends_the_wait_for_a_silent_caller(ask, local, is_connected):
    call, offer = ask("upload")
    with connected(offer, b"") if is_connected else contextlib.nullcontext():
        assert lanes_of(local.pids[0])
        call.cancel()
        eventually(lambda: not lanes_of(local.pids[0]), "the worker closed its sockets", timeout=5)


@pytest.mark.parametrize(
    ("changes", "code"), [({"session_id": bytes(16)}, "NOT_FOUND"), ({"offset": 8}, "INVALID_ARGUMENT")]
)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_bad_request_gets_no_offer(ask, direction, changes, code):
    with pytest.raises(grpc.RpcError) as raised:
        ask(direction, **changes)
    assert raised.value.code().name == code


@pytest.fixture
def impostor():
    """Listens under the name of an offer whose worker has gone."""
    with lanes.Lane() as gone:
        offer = gone.offer(100)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(lanes.address_of(offer))
        listener.listen(0)
        yield offer, listener


def test_a_process_in_the_workers_place_is_told_nothing(impostor):
    offer, listener = impostor
    offer.pid = os.getppid()
    with lanes.Lane() as lane, pytest.raises(ConnectionError, match="another process"):
        lane.dial(offer, 100)
    assert all_from(listener.accept()[0]) == b""


def test_a_process_with_the_workers_id_must_still_know_its_secret(impostor):
    offer, listener = impostor
    with ThreadPoolExecutor(1) as pool, lanes.Lane() as lane:
        dialing = pool.submit(lane.dial, offer, 100)
        with listener.accept()[0] as sock:
            sock.sendall(sock.recv(16))
            with pytest.raises(ConnectionError, match="secret"):
                dialing.result()


def test_a_full_backlog_is_not_waited_for(impostor):
    offer, _ = impostor
    with connected(offer, b""), lanes.Lane() as lane, pytest.raises(BlockingIOError):
        lane.dial(offer, 100)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda offer: offer.ClearField("size"),
        lambda offer: offer.ClearField("name"),
        lambda offer: offer.ClearField("parts"),
        lambda offer: offer.parts[0].ClearField("worker_secret"),
        lambda offer: offer.parts.extend([offer.parts[0]] * 2),
    ],
)
def test_a_spoilt_offer_is_not_dialled(impostor, spoil):
    offer, _ = impostor
    spoil(offer)
    with lanes.Lane() as lane, pytest.raises(ConnectionError, match="not valid"):
        lane.dial(offer, 100)
