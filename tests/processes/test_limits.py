"""All that a client can make grow has a bound, and a clear refusal past it. Limits too large to reach are lowered."""

import itertools
from unittest import mock

import grpc
import numpy as np
import pytest

import teletensor as tt
from teletensor.client.graphs import graph_runner
from teletensor.common.addresses import parse_address
from teletensor.common.device_names import parse_device_name
from teletensor.common.ops.attrs import Attr
from teletensor.common.packed import key_of
from teletensor.common.specs import spec_of
from teletensor.common.transport import MAX_MESSAGE_BYTES
from teletensor.errors import InvalidArgumentError, ResourceExhaustedError
from teletensor.protos.operation_pb2 import Graph
from teletensor.protos.worker_pb2 import Item, SessionRequest
from teletensor.server.execution import context, executor, prepared, scheduler
from teletensor.server.memory import quotas
from teletensor.server.sessions import uploads
from teletensor.server.sessions.registry import MAX_SESSIONS
from teletensor.server.sessions.session import MAX_OWED
from teletensor.server.state import resources
from teletensor.server.state.files.data_dir import DataDir
from tests.support.bare_executor import Worker
from tests.support.wire import PEER, operation, put, raw_sessions

EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED


def send(worker, *items):
    worker.send(SessionRequest(sequence=1, items=items))


def run(worker, *operations):
    send(worker, *(Item(operation=it) for it in operations))
    return [failure.message for failure in worker.failures]


@pytest.fixture
def stream(cluster):
    with raw_sessions(cluster) as open_stream:
        yield open_stream


def refusal_of(replies):
    with pytest.raises(grpc.RpcError) as raised:
        list(replies)
    assert raised.value.code() is EXHAUSTED
    return raised.value.details()


def test_rank(session):
    assert session.put(np.ones((1,) * 32)).ndim == 32
    with pytest.raises(InvalidArgumentError, match="at most 32 dimensions"):
        session.put(np.ones((1,) * 33))


def test_outputs_of_an_op(session):
    with pytest.raises(InvalidArgumentError, match="at most 65535"):
        session.execute("Split", 0, np.ones(1 << 16), num_split=1 << 16)


def test_elements_of_an_input_that_gives_shapes():
    (message,) = run(Worker(), operation(1, "Sum", np.ones(2), np.zeros(prepared.MAX_CONST_ELEMENTS + 1, "int32")))
    assert "gives shapes or axes has 131073 elements" in message


@pytest.mark.parametrize(
    ("attr", "value", "limit"),
    [
        (Attr("string"), "x" * 65_537, "65,536 bytes"),
        (Attr("int", is_list=True), itertools.count(), "262,144 items"),
        (Attr("shape"), [1] * 33, "32 dimensions"),
    ],
    ids=["string", "list", "shape"],
)
def test_size_of_an_attr(attr, value, limit):
    with pytest.raises(InvalidArgumentError, match=f"attr 'a': the limit is {limit}"):
        attr.convert("a", value)


@pytest.mark.slow
def test_size_of_all_attrs_of_an_op(session):
    with pytest.raises(ResourceExhaustedError, match="16 MiB"):
        session.execute("VarHandleOp", dtype="int32", shape=[], allowed_devices=["x" * 65_536] * 257)
    assert session.put(1).item() == 1


def test_length_of_names(session):
    with pytest.raises(InvalidArgumentError, match="1,024 characters"):
        tt.Variable(1, shared_name="x" * 1025).read_value().item()
    with pytest.raises(InvalidArgumentError, match="1024 characters"):
        parse_device_name(" " * 1025)
    with pytest.raises(InvalidArgumentError, match="not an address"):
        parse_address("x" * 255 + ":1")


@pytest.mark.slow
def test_size_of_a_message(stream, session):
    with pytest.raises(grpc.RpcError) as raised:
        list(stream({"packed": bytes(MAX_MESSAGE_BYTES + 1)}))
    assert raised.value.code() is EXHAUSTED
    assert session.put(1).item() == 1


@pytest.mark.slow
def test_sessions_on_a_worker(stream):
    streams = [stream() for _ in range(MAX_SESSIONS)]
    assert all(next(replies).HasField("opened") for replies in streams)
    assert "256 sessions" in refusal_of(stream())


@pytest.mark.slow
def test_workers_in_a_session(stream):
    items = [Item(lost_task=f"/job:worker/task:{task}") for task in range(4097)]
    assert "4,096 workers" in refusal_of(stream({"items": items}))


@pytest.mark.slow
def test_reads_that_wait(stream):
    assert "2,000,000 reads" in refusal_of(stream({"reads": [1] * (MAX_OWED + 1)}))


def test_size_of_a_graph(session, monkeypatch):
    monkeypatch.setattr(graph_runner, "_MAX_PART_BYTES", 100)
    graph = tt.Graph()
    with pytest.raises(ResourceExhaustedError, match="Run the graph in several steps"):
        session.run(graph, [graph.execute("Fill", [2], 1.0)[0] + 1 + 2 + 3])


def test_graphs_and_prepared_ops_of_a_session(monkeypatch):
    monkeypatch.setattr(quotas, "MIN_DEFINITION_BYTES", 0)
    worker = Worker(memory_limit=1 << 20)
    graphs = [Item(register_graph={"graph_id": number}) for number in range(200)]
    for graph in graphs:
        send(worker, graph, Item(drop_graph=graph.register_graph.graph_id))
    slots = [Item(prepare={"slot": slot, "operation": operation(0, "Neg", 1)}) for slot in range(1, 300)]
    wide = Graph(operations=[operation(1, "Unstage", dtypes=["bool"] * 10_000)])
    for items in (graphs, slots, [Item(register_graph=wide)]):
        with pytest.raises(ResourceExhaustedError, match=r"graphs and prepared ops would take more than 512\.0 KiB"):
            send(Worker(memory_limit=1 << 20), *items)


def test_number_of_a_slot():
    with pytest.raises(InvalidArgumentError, match="between 1 and 65535"):
        send(Worker(), Item(prepare={"slot": 65_536}))


@pytest.mark.slow
def test_the_client_reuses_slots_that_hold_large_ops(session):
    for number in range(100):
        session.execute("VarHandleOp", dtype="int32", shape=[], debug_name=f"{number:65536}")
    assert len(session.devices[0].link._packers) < 34


def test_handles_of_a_session(monkeypatch):
    monkeypatch.setattr(executor, "MAX_HANDLES", 3)
    worker = Worker()
    assert len(run(worker, *(operation(op_id, "Neg", 99) for op_id in (1, 2, 3)))) == 3
    with pytest.raises(ResourceExhaustedError, match="3 handles"):
        run(worker, operation(4, "Neg", 99))


def test_parked_ops(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PARKED", 2)
    worker = Worker()
    first, _, third = (worker.issue("Neg", PEER) for _ in range(3))
    assert "too many of this session's ops are waiting" in worker.value(third).message
    worker.arrive(0, 5)
    assert worker.value(first) == -5


@pytest.mark.parametrize(
    ("name", "attrs"), [("VarHandleOp", {"dtype": "int32", "shape": []}), ("StageSize", {"dtypes": ["int32"]})]
)
def test_named_resources(monkeypatch, name, attrs):
    monkeypatch.setattr(resources, "MAX_NAMED", 2)
    worker = Worker()
    (message,) = run(worker, *(operation(i, name, shared_name=it, **attrs) for i, it in enumerate("abca", 1)))
    assert "which is the limit. Delete some" in message
    assert worker.failures[0].op_id == 3


@pytest.mark.slow
def test_open_files(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(1))
    worker, most = Worker(data_dir=DataDir(tmp_path)), context.MAX_OPEN_FILES
    opens = [operation(op_id, "ArrayFileOpen", path="x.npy") for op_id in range(1, most + 3)]
    assert run(worker, *opens[:-1]) == ["this session has 256 files open, which is the limit"]
    send(worker, Item(release={"op_id": 1}))
    assert len(run(worker, opens[-1])) == 1
    worker.executor.clear()


@pytest.mark.slow
def test_unclaimed_uploads():
    waiting, spec = uploads.Uploads(Worker().context.allocate), spec_of(np.dtype("int8"), (0,), "")
    for upload_id in range(uploads.MAX_UPLOADS):
        waiting.open(upload_id, spec)
    with pytest.raises(ResourceExhaustedError, match="4,096 uploads"):
        waiting.open(-1, spec)


def test_plans_are_forgotten_and_made_again(monkeypatch):
    monkeypatch.setattr(quotas, "MAX_PLAN_BYTES", 20_000)
    worker = Worker()
    ops = [prepared.Prepared(operation(0, "Neg", 1), worker.context) for _ in range(50)]
    send(worker, put(1, np.ones(2)))
    for op_id, op in enumerate(ops * 2, 2):
        worker.executor.start(op, op_id, 0, [key_of(1)])
        assert worker.value(op_id).tolist() == [-1, -1]
    assert 0 < sum(bool(op.shortcuts.repeats) for op in ops) < 10


def test_seeded_streams_are_forgotten(monkeypatch):
    monkeypatch.setattr(context, "MAX_SEEDED_STREAMS", 2)
    state = context.OpState(Worker().context, mock.Mock(), "RandomUniform")
    draws = [state.generator(seed, 0).random() for seed in (1, 1, 2, 3, 1)]
    assert draws[4] == draws[0] != draws[1]
