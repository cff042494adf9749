"""The wire protocol, driven as a client in another language would: by generated stubs and plain messages alone."""

import contextlib
import itertools
import os
import queue
import struct

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from teletensor.protos import inspection_pb2, operation_pb2, tensor_pb2, worker_pb2, worker_pb2_grpc
from teletensor.protos.worker_pb2 import Item

INVALID_ARGUMENT, NOT_FOUND = 3, 5


class Stream:
    """One session on one worker."""

    def __init__(self, stub, metadata, session_id, task, **opening):
        self.requests = queue.SimpleQueue()
        self.sequence = itertools.count(1)
        self.warnings = []
        opening = {
            "min_protocol_version": 1,
            "max_protocol_version": 9,
            "session_id": session_id,
            "task": task,
        } | opening
        self.requests.put(worker_pb2.SessionRequest(open=worker_pb2.Open(**opening)))
        self.replies = stub.Session(iter(self.requests.get, None), metadata=metadata)

    def send(self, *items, reads=()):
        self.requests.put(worker_pb2.SessionRequest(sequence=next(self.sequence), items=items, reads=reads))

    def read(self, op_id, output_num=0):
        self.send(reads=[op_id * 65536 + output_num])
        for reply in self.replies:
            self.warnings += reply.warnings
            if reply.answers:
                return reply.answers[0]
        raise AssertionError("the stream ended")

    def floats(self, op_id):
        answer = self.read(op_id)
        assert not answer.HasField("failure"), answer.failure
        return [value for (value,) in struct.iter_unpack("<f", answer.content)]


@pytest.fixture
def channels(cluster):
    with contextlib.ExitStack() as stack:
        options = [("grpc.enable_http_proxy", 0)]
        yield [stack.enter_context(grpc.insecure_channel(address, options)) for address in cluster.addresses[:2]]


@pytest.fixture
def metadata(cluster):
    return [("authorization", f"Bearer {cluster.token}")]


@pytest.fixture
def start(channels, metadata):
    streams = []

    def start_stream(index=0, session_id=None, **opening):
        stub = worker_pb2_grpc.WorkerStub(channels[index])
        streams.append(Stream(stub, metadata, session_id or os.urandom(16), f"/job:worker/task:{index}", **opening))
        return streams[-1]

    yield start_stream
    for stream in streams:
        stream.requests.put(None)


@pytest.fixture
def pair(start, cluster):
    def open_pair(**opening):
        session_id = os.urandom(16)
        streams = [start(index, session_id, **opening) for index in range(2)]
        for stream in streams:
            assert next(stream.replies).opened.protocol_version == 1
        addresses = {f"/job:worker/task:{index}": cluster.addresses[index] for index in range(2)}
        for stream in streams:
            stream.send(Item(peers=worker_pb2.Peers(addresses=addresses)))
        return streams

    return open_pair


def tensor(*values, dtype=tensor_pb2.DT_FLOAT, shape=None):
    dims = [tensor_pb2.TensorShapeProto.Dim(size=size) for size in shape or [len(values)]]
    content = struct.pack(f"<{len(values)}{'i' if dtype == tensor_pb2.DT_INT32 else 'f'}", *values)
    return tensor_pb2.TensorProto(
        dtype=dtype, tensor_shape=tensor_pb2.TensorShapeProto(dim=dims), tensor_content=content
    )


def handle(op_id, task=None):
    device = "" if task is None else f"/job:worker/replica:0/task:{task}/device:CPU:0"
    return tensor_pb2.RemoteTensorHandle(op_id=op_id, device=device)


def op(op_id, name, *inputs, **fields):
    kinds = {tensor_pb2.TensorProto: "tensor", tensor_pb2.RemoteTensorHandle: "remote_handle"}
    op_inputs = [operation_pb2.Operation.Input(**{kinds[type(given)]: given}) for given in inputs]
    return Item(operation=operation_pb2.Operation(id=op_id, name=name, op_inputs=op_inputs, **fields))


def const(op_id, value):
    attrs = {"value": operation_pb2.AttrValue(tensor=value), "dtype": operation_pb2.AttrValue(type=value.dtype)}
    return op(op_id, "Const", attrs=attrs)


def test_two_workers_compute_together(pair):
    first, second = pair()
    # The consumer asks before the producer has even heard of the op.
    second.send(op(3, "AddV2", handle(2, task=0), tensor(10, 20)))
    first.send(const(1, tensor(1, 2)), op(2, "Square", handle(1)), Item(release=handle(1)))
    assert second.floats(3) == [11, 24]
    next(reply for reply in first.replies if reply.finished == 2)  # A read may overtake the rest of a batch.
    assert "released" in first.read(1).failure.message


@pytest.mark.parametrize(
    ("policy", "copies_float", "copies_int32", "warns"),
    [
        (worker_pb2.PLACEMENT_SILENT, True, True, False),
        (worker_pb2.PLACEMENT_WARN, True, True, True),
        (worker_pb2.PLACEMENT_EXPLICIT, False, False, False),
        (worker_pb2.PLACEMENT_SILENT_FOR_INT32, False, True, False),
    ],
)
def test_the_worker_applies_the_placement_policy(pair, policy, copies_float, copies_int32, warns):
    first, second = pair(placement_policy=policy)
    first.send(const(1, tensor(1)), const(2, tensor(1, dtype=tensor_pb2.DT_INT32)))
    second.send(op(3, "Neg", handle(1, 0)), op(4, "Neg", handle(2, 0)), op(5, "Identity", handle(1, 0)))
    for op_id, copies in ((3, copies_float), (4, copies_int32)):
        failure = second.read(op_id).failure
        assert failure.code == (0 if copies else INVALID_ARGUMENT)
        assert copies or ("task:0" in failure.message and "task:1" in failure.message)
    assert second.floats(5) == [1]
    assert len(second.warnings) == (2 if warns else 0)


def test_prepared_ops_run_from_packed_records(start):
    stream = start()
    pattern = op(0, "Mul", handle(0), tensor(0)).operation
    records = struct.pack("<Hqqqf", 7, 2, 0, 1 << 16, 3) + struct.pack("<Hqqqf", 7, 3, 0, 2 << 16, 5)
    release = struct.pack("<Hq", 0, 2 << 16)
    prepare = operation_pb2.PreparedOperation(slot=7, operation=pattern)
    stream.send(const(1, tensor(1, 2)), Item(prepare=prepare), Item(packed=records + release))
    next(reply for reply in stream.replies if reply.finished)  # Or else the reads may overtake the release.
    assert stream.floats(3) == [15, 30]
    assert stream.read(2).failure.code == INVALID_ARGUMENT


def test_batches_are_acknowledged_and_a_repeated_one_is_ignored(start):
    stream = start()
    batch = worker_pb2.SessionRequest(sequence=next(stream.sequence), items=[const(1, tensor(1))])
    stream.requests.put(batch)
    stream.requests.put(batch)
    assert next(reply for reply in stream.replies if reply.finished).settled == 1
    assert stream.floats(1) == [1]


BAD_OPS = {
    "unknown op": (op(1, "Eval"), NOT_FOUND, "no op named"),
    "unknown attr": (op(1, "Neg", tensor(1), attrs={"x": operation_pb2.AttrValue(i=1)}), INVALID_ARGUMENT, "no attr"),
    "attr kind": (op(1, "Cast", tensor(1), attrs={"DstT": operation_pb2.AttrValue(i=1)}), INVALID_ARGUMENT, "takes a"),
    "unknown device": (op(1, "Neg", tensor(1), device="/task:1"), INVALID_ARGUMENT, "No device matches"),
    "unknown dtype": (op(1, "Neg", tensor(1, dtype=99)), INVALID_ARGUMENT, "dtype"),
    "resource as data": (op(1, "Identity", tensor(1, dtype=tensor_pb2.DT_RESOURCE)), INVALID_ARGUMENT, "dtype"),
    "negative shape": (op(1, "Neg", tensor(1, shape=[-1])), INVALID_ARGUMENT, "negative"),
    "overflowing shape": (op(1, "Neg", tensor(shape=[2**62, 2**62, 0])), INVALID_ARGUMENT, "more elements"),
    "byte count": (op(1, "Neg", tensor(1, shape=[2**40])), INVALID_ARGUMENT, "bytes of content"),
    "shapes": (op(1, "AddV2", tensor(1, 2), tensor(1, 2, 3)), INVALID_ARGUMENT, "broadcast"),
    "input count": (op(1, "AddV2", tensor(1)), INVALID_ARGUMENT, "signature"),
    "unknown handle": (op(1, "Neg", handle(77)), INVALID_ARGUMENT, "no tensor"),
    "itself": (op(1, "Neg", handle(1)), INVALID_ARGUMENT, "no tensor"),
    "unknown peer": (op(1, "Neg", handle(1, task=7)), 9, "no address"),
    "unknown upload": (Item(put=worker_pb2.Put(op_id=1, upload_id=5)), INVALID_ARGUMENT, "upload 5"),
}


@pytest.mark.parametrize("name", BAD_OPS)
def test_a_bad_op_fails_alone(start, name):
    item, code, cause = BAD_OPS[name]
    stream = start()
    stream.send(item, op(2, "Neg", handle(1)), op(3, "Neg", tensor(1)))
    failure = stream.read(2).failure
    assert (failure.code, failure.op_id) == (code, 1)
    assert cause in failure.message
    assert stream.floats(3) == [-1]


def test_a_read_of_what_was_never_made_is_answered(pair):
    first, second = pair()
    assert first.read(99).failure.code == INVALID_ARGUMENT
    second.send(op(6, "Neg", handle(5, task=0)))
    first.send(const(7, tensor(1)))
    assert "no tensor" in second.read(6).failure.message


def test_a_session_cannot_name_anothers_handle(start):
    owner, other = start(), start()
    owner.send(const(1, tensor(1)))
    assert owner.floats(1) == [1]
    assert other.read(1).failure.code == INVALID_ARGUMENT


BREACHES = {
    "reused id": ([const(1, tensor(1)), const(1, tensor(2))], "is taken"),
    "cyclic graph": (
        [Item(register_graph={"operations": [op(1, "Neg", handle(2)).operation, op(2, "Neg", handle(1)).operation]})],
        "no earlier output",
    ),
    "unknown graph": ([Item(run_graph={"graph_id": 4})], "not registered"),
    "empty item": ([Item()], "empty"),
    "unknown slot": ([Item(packed=bytes([9] * 40))], "slot unknown"),
    "short record": ([Item(packed=bytes(5))], "cut short"),
    "negative handle": ([op(1, "Neg", handle(-1))], "cannot be a handle"),
}


@pytest.mark.parametrize("name", BREACHES)
def test_breaking_the_protocol_ends_only_that_session(start, name):
    items, cause = BREACHES[name]
    stream, bystander = start(), start()
    stream.send(*items)
    with pytest.raises(grpc.RpcError, match=cause) as raised:
        list(stream.replies)
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    bystander.send(op(1, "Neg", tensor(1)))
    assert bystander.floats(1) == [-1]


def test_a_gap_in_the_batch_numbers_is_refused(start):
    stream = start()
    stream.requests.put(worker_pb2.SessionRequest(sequence=2))
    with pytest.raises(grpc.RpcError, match="batch 2 came where 1 was due"):
        list(stream.replies)


def test_closing_the_request_stream_finishes_the_work(start):
    stream = start()
    stream.send(op(1, "Neg", tensor(1)), reads=[1 << 16])
    stream.requests.put(None)
    assert [answer.content for reply in stream.replies for answer in reply.answers] == [struct.pack("<f", -1)]


def test_a_version_mismatch_shows_both_ranges(start):
    with pytest.raises(grpc.RpcError, match="versions 4 to 9, and the worker 1 to 1") as raised:
        next(start(min_protocol_version=4).replies)
    assert raised.value.code() is grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize(("size", "code"), [(4, grpc.StatusCode.DATA_LOSS), (12, grpc.StatusCode.INVALID_ARGUMENT)])
def test_an_upload_of_the_wrong_length_makes_no_tensor(start, channels, metadata, size, code):
    session_id = os.urandom(16)
    stream = start(session_id=session_id)
    next(stream.replies)
    header = worker_pb2.UploadRequest.Header(session_id=session_id, upload_id=1, tensor=tensor(shape=[2]))
    requests = [worker_pb2.UploadRequest(header=header, data=bytes(size))]
    with pytest.raises(grpc.RpcError) as raised:
        worker_pb2_grpc.WorkerStub(channels[0]).Upload(iter(requests), metadata=metadata)
    assert raised.value.code() is code
    stream.send(Item(put=worker_pb2.Put(op_id=1, upload_id=1)))
    assert stream.read(1).HasField("failure")


def test_a_large_value_goes_up_and_down_in_chunks(start, channels, metadata):
    session_id, content = os.urandom(16), os.urandom(3 << 20)
    stub, stream = worker_pb2_grpc.WorkerStub(channels[0]), start(session_id=session_id)
    next(stream.replies)
    header = worker_pb2.UploadRequest.Header(session_id=session_id, upload_id=1, tensor=tensor(shape=[3 << 18]))
    cuts = itertools.pairwise([5, 5, 6, 133, 261, 16644, 33028, len(content)])
    requests = [worker_pb2.UploadRequest(data=content[low:high]) for low, high in cuts]
    stub.Upload(iter([worker_pb2.UploadRequest(header=header, data=content[:5]), *requests]), metadata=metadata)
    stream.send(Item(put=worker_pb2.Put(op_id=1, upload_id=1)))
    answer = stream.read(1)
    assert (answer.shape, answer.content) == ([3 << 18], b"")
    chunks = stub.Download(worker_pb2.DownloadRequest(session_id=session_id, key=answer.read), metadata=metadata)
    assert b"".join(chunk.data for chunk in chunks) == content


@pytest.mark.parametrize("given", [[], [("authorization", "Bearer wrong")]])
def test_every_method_needs_the_token(channels, given):
    services = [*worker_pb2.DESCRIPTOR.services_by_name.values(), *inspection_pb2.DESCRIPTOR.services_by_name.values()]
    paths = [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]
    for path in [*paths, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
        with pytest.raises(grpc.RpcError) as raised:
            list(channels[0].stream_stream(path)(iter([b""]), metadata=given))
        assert raised.value.code() is grpc.StatusCode.UNAUTHENTICATED


def test_health_is_open_and_reflection_describes_the_service(channels, metadata):
    for service in ("", "teletensor.v1.Worker"):
        reply = health_pb2_grpc.HealthStub(channels[0]).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == reply.SERVING
    requests = [
        reflection_pb2.ServerReflectionRequest(list_services=""),
        reflection_pb2.ServerReflectionRequest(file_containing_symbol="teletensor.v1.Worker"),
    ]
    stub = reflection_pb2_grpc.ServerReflectionStub(channels[0])
    listing, description = stub.ServerReflectionInfo(iter(requests), metadata=metadata)
    names = {service.name for service in listing.list_services_response.service}
    assert {"teletensor.v1.Worker", "teletensor.v1.Inspector"} <= names
    assert description.file_descriptor_response.file_descriptor_proto
