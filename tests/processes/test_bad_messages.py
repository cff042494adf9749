"""A real worker outlasts spoilt, garbled and made-up messages, on every method and from its peers."""

import contextlib
import itertools
import queue
from concurrent.futures import ThreadPoolExecutor
from random import Random

import grpc
import numpy as np
import pytest
from google.protobuf.message_factory import GetMessageClass
from hypothesis import Phase, given, settings

import teletensor as tt
from teletensor.common import chunks, codec, errors
from teletensor.common.addresses import parse_address
from teletensor.common.packed import key_of
from teletensor.common.transport import INLINE_BYTES, PROTOCOL_VERSIONS, SERVICE, credentials, open_channel
from teletensor.protos import inspection_pb2 as inspection
from teletensor.protos import worker_pb2 as pb
from tests.support import wire
from tests.support.fuzzing import UNTYPED, garble, generate, mutate, parsed, parts_of, peak_memory, randoms

SERVICES = pb.DESCRIPTOR.services_by_name["Worker"], inspection.DESCRIPTOR.services_by_name["Inspector"]
METHODS = [method for service in SERVICES for method in service.methods]
TASK, PEER_TASK = "/job:worker/task:0", "/job:worker/task:1"
MEMORY_LIMIT = 64 << 20
UPLOAD_IDS = itertools.count(1)
SESSION_IDS = Random(0)  # In a garbled message, the bytes of an id may be read as fields.


class Target:
    """A worker, called with raw bytes."""

    def __init__(self, cluster, channel):
        self.channel, self.metadata = channel, credentials(cluster.token)

    def call(self, method, messages, timeout=20):
        (service,) = (it.full_name for it in SERVICES if method in it.methods_by_name)
        return self.channel.stream_stream(f"/{service}/{method}")(iter(messages), timeout, self.metadata)

    @contextlib.contextmanager
    def session(self, *items, read):
        """Gives the id of an open session that has run the items, and the answer to the read."""
        first, requests = opening(), queue.SimpleQueue()
        for request in first, pb.SessionRequest(sequence=1, items=items, reads=[read]):
            requests.put(request.SerializeToString())
        replies = self.call("Session", iter(requests.get, None), timeout=80)
        try:
            answers = (answer for reply in replies for answer in pb.SessionReply.FromString(reply).answers)
            yield first.open.session_id, next(answers)
        finally:
            requests.put(None)
        list(replies)


def opening():
    versions = {"min_protocol_version": PROTOCOL_VERSIONS[0], "max_protocol_version": PROTOCOL_VERSIONS[-1]}
    return pb.SessionRequest(open={"session_id": SESSION_IDS.randbytes(16), "task": TASK, **versions})


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with tt.LocalCluster(1, data_dir=tmp_path_factory.mktemp("data"), memory_limit=MEMORY_LIMIT) as cluster:
        yield cluster


@pytest.fixture
def target(local):
    """Afterwards, a session that was open all along still works, and the worker has never taken much memory."""
    with tt.EagerSession(local) as bystander, open_channel(parse_address(local.addresses[0])) as channel:
        held, before = bystander.put(np.arange(3)), peak_memory(local.pids[0])
        yield Target(local, channel)
        assert (held + 1).numpy().tolist() == [1, 2, 3]
        assert peak_memory(local.pids[0]) - before < 2 * MEMORY_LIMIT


def valid_calls(session_id):
    header = {
        "session_id": session_id,
        "upload_id": next(UPLOAD_IDS),
        "tensor": {"dtype": "DT_INT8", "tensor_shape": {"dim": [{"size": 4}]}},
    }
    return {
        "Session": [opening(), wire.every_kind_of_item()],
        "End": [pb.EndRequest(session_id=SESSION_IDS.randbytes(16), task=TASK)],
        "Upload": [pb.UploadRequest(header=header, data=b"ab"), pb.UploadRequest(data=b"cd")],
        "Download": [pb.DownloadRequest(session_id=session_id, key=key_of(1))],
        "Transfer": [pb.TransferRequest(download={"session_id": session_id, "key": key_of(1)})],
        "Lane": [pb.LaneRequest(place="elsewhere", download={"session_id": session_id, "key": key_of(1)})],
        "Exchange": [pb.ExchangeRequest(session_id=session_id, task=TASK), pb.ExchangeRequest(reads=[key_of(1)])],
        "Heartbeat": [pb.HeartbeatRequest(session_id=session_id)],
        "Describe": [pb.DescribeRequest(session_id=session_id, list_resources=True)],
        "Status": [inspection.StatusRequest(limit=3)],
        "Clock": [inspection.ClockRequest()],
        "Record": [inspection.RecordRequest(session_id=session_id, begin=True)],
        "Collect": [inspection.CollectRequest(session_id=session_id)],
    }


def spoil(messages, random):
    """Serializes the messages, with one of them spoilt. By default, the order of a map differs between runs."""
    position = random.randrange(len(messages))
    serialized = [it.SerializeToString(deterministic=True) for it in messages]
    kind = type(messages[position])
    data = random.choice(
        [
            *[mutate(messages[position], random).SerializeToString()] * 3,
            generate(kind, random).SerializeToString(),
            garble(serialized[position], random),
            random.randbytes(random.randrange(20)),
        ]
    )
    if message := parsed(kind, data):
        addresses = [
            (part, it.name)
            for part in parts_of(message)
            for it, _ in part.ListFields()
            if "address" in it.name or it.name == "direct"
        ]
        for part, name in addresses:
            part.ClearField(name)  # Or the worker might dial it.
        data = message.SerializeToString() if addresses else data
    return [*serialized[:position], data, *serialized[position + 1 :]]


def replies_of(method, call):
    """A transfer that has made its offer would wait for sockets, and heartbeats go on, so those calls are cancelled."""
    for reply in call:
        yield reply
        if method in ("Transfer", "Heartbeat"):
            call.cancel()
            return


def repeatedly(check):
    limits = settings(max_examples=settings().max_examples * 10, phases=[Phase.generate])
    limits(given(randoms)(check))()


@pytest.mark.slow
def test_every_method_ends_with_a_result_or_a_typed_error(target):
    def check(random):
        for method in METHODS:
            messages = spoil(valid_calls(session_id)[method.name], random)
            call, replies = target.call(method.name, messages), []
            with contextlib.suppress(grpc.RpcError):
                replies += map(GetMessageClass(method.output_type).FromString, replies_of(method.name, call))
            assert call.code() not in {*UNTYPED, grpc.StatusCode.DEADLINE_EXCEEDED}, (method.name, messages, call)
            assert (call.details() or "").isprintable()
            for failure in (part for reply in replies for part in parts_of(reply) if isinstance(part, pb.Failure)):
                assert errors.error_class(failure.code).code not in UNTYPED, (failure, messages)

    with target.session(wire.put(1, [1, 2]), read=key_of(1)) as (session_id, _):
        for method, messages in valid_calls(session_id).items():
            list(replies_of(method, target.call(method, [message.SerializeToString() for message in messages])))
        repeatedly(check)


@pytest.mark.parametrize("method", [method.name for method in METHODS])
def test_bytes_that_are_no_message_are_an_invalid_argument(target, method):
    assert target.call(method, [b"\xff"]).code() == grpc.StatusCode.INVALID_ARGUMENT


@contextlib.contextmanager
def peer_that_sends(script):
    """Gives the address of a server that sends `script[method]`, and then holds an exchange open as a worker would."""

    def exchange(requests, context):
        next(requests), next(requests)
        yield pb.ExchangeReply().SerializeToString()
        yield from script["Exchange"]
        list(requests)

    handlers = {
        "Exchange": grpc.stream_stream_rpc_method_handler(exchange),
        "Download": grpc.unary_stream_rpc_method_handler(lambda *_: iter(script["Download"])),
    }
    with ThreadPoolExecutor(8) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler(SERVICE, handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def pull(target, address):
    copy = wire.operation(2, "Identity", wire.on_peer(1))
    with target.session({"peers": {"addresses": {PEER_TASK: address}}}, {"operation": copy}, read=-key_of(2)) as opened:
        return opened[1]


def test_a_peer_whose_reply_is_no_message_is_not_asked_again_and_again(target):
    with peer_that_sends({"Exchange": [b"\xff"]}) as address:
        assert "its reply is not a valid message" in pull(target, address).failure.message


@pytest.mark.slow
def test_whatever_a_peer_sends_a_pull_ends_with_a_whole_tensor_or_a_failure(target):
    script = {}

    def tell_truth(size):
        array = np.zeros(size, np.int8)
        content = array.tobytes() if size <= INLINE_BYTES else b""
        answer = pb.Answer(read=key_of(1), dtype=codec.encode_dtype(array.dtype), shape=[size], content=content)
        reply = pb.ExchangeReply(stalled=[key_of(1)], answers=[answer])
        script.update(Exchange=[reply.SerializeToString()], Download=list(chunks.split(array, array.dtype)))
        return reply

    def check(random):
        reply = tell_truth(random.choice([4, INLINE_BYTES + 4]))
        if reply.answers[0].content or random.random() < 0.5:
            script["Exchange"][:0] = spoil([reply], random)  # The truth follows, in case this is no answer at all.
        else:
            script["Download"][-1:] = spoil([pb.Chunk(data=bytes(4))], random)
        failure = pull(target, address).failure
        assert failure.kind not in ("InternalError", "UnknownError"), (failure, script["Exchange"])

    with peer_that_sends(script) as address:
        assert tell_truth(INLINE_BYTES + 4).answers[0].shape == pull(target, address).shape
        repeatedly(check)
