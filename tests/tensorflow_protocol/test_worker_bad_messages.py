"""A real worker outlasts spoilt, garbled and made-up messages of TensorFlow's protocol."""

import grpc
import numpy as np
import pytest
from hypothesis import Phase, given, settings

import teletensor as tt
from teletensor.common import tensorflow as protocol
from teletensor.common.addresses import parse_address
from teletensor.common.transport import open_channel
from teletensor.protos import tensorflow_pb2 as tf
from tests.support.fuzzing import UNTYPED, garble, generate, mutate, peak_memory, randoms
from tests.support.tensorflow import raw_client as raw
from tests.support.tensorflow.raw_client import const, func, function, handle, node, op, put, types

MEMORY_LIMIT = 64 << 20
CONTEXT_ID = 7


@pytest.fixture(scope="module")
def channel():
    # A spoilt message may name any address, and the worker must dial none. No port is 1.
    with (
        tt.LocalCluster(1, tensorflow=True, memory_limit=MEMORY_LIMIT, allow_peer="127.0.0.1:1") as local,
        open_channel(parse_address(local.addresses[0])) as channel,
    ):
        bystander, before = raw.Context(channel), peak_memory(local.pids[0])
        bystander.enqueue(put(1, 5))
        yield channel
        assert bystander.read(1) == 5
        assert peak_memory(local.pids[0]) - before < 4 * MEMORY_LIMIT


def valid_items(context):
    """Each list is a request of its own."""
    local, scalar = context.edge("e", raw.device(0)), {"dtype": {"type": 9}}
    texts = {"dtype": raw.STRING, "tensor_shape": {"dim": [{"size": 2}]}}
    halves = {"dtype": 19, "tensor_shape": {"dim": [{"size": 3}]}, "half_val": [1, 2]}
    resource = tf.ResourceHandleProto(device=raw.CLIENT).SerializeToString()
    tensors = [texts | {"string_val": [b"a"]}, texts | {"tensor_content": b"\1\2abc"}, halves]
    tensors.append({"dtype": 20, "tensor_content": bytes([len(resource)]) + resource})
    branches = {"Tout": types(9), "then_branch": func("next"), "else_branch": func("count")}
    nodes = [
        const("yes", True),
        node("text", "Const", "^yes", value={"tensor": tensors[1]}),
        node("check", "Assert", "yes:output:0", "text:output:0", "x"),
        node("if", "If", "yes:output:0", "x", "^check", **branches),
        node("switch", "Switch", "if:output:0", "yes:output:0"),
        node("neg", "Neg", "switch:output_false:0"),
        node("merge", "Merge", "neg:y:0", "switch:output_true:0"),
        node("send", "_Send", "merge:output:0", **local),
        node(
            "case", "Case", "merge:value_index:0", "x", Tout=types(9), branches={"list": {"func": [{"name": "next"}]}}
        ),
        node("call", "PartitionedCall", "case:output:0", Tout=types(9), f=func("count")),
    ]
    lowered = [
        node("enter", "Enter", "x", frame_name="w"),
        node("merge", "Merge", "enter:output:0", "again:output:0"),
        node("less", "below", "merge:output:0"),
        node("goes", "LoopCond", "less:out0:0"),
        node("switch", "Switch", "merge:output:0", "goes:output:0"),
        node("add", "next", "switch:output_true:0"),
        node("again", "NextIteration", "add:out0:0"),
        node("exit", "Exit", "switch:output_false:0"),
    ]
    nodes[5].device = "/job:worker/task:1"
    return [
        [tf.QueueItem(send_tensor={"op_id": 2, "tensors": tensors}), op(-1, "IdentityN", handle(2), handle(2, 2))],
        [put(2, np.eye(2)), op(3, "MatMul", handle(2), handle(2), transpose_a={"b": True}), raw.release(3)],
        [op(2, "VarHandleOp", shape={"shape": {}}, **scalar), op(3, "AssignVariableOp", handle(2), handle(1))],
        [op(2, "_Send", handle(1), **local), op(3, "_Recv", **local), tf.QueueItem(cleanup_function={"step_id": 1})],
        [function("f", ["x"], nodes, ["call:output:0"], ["check"]), op(2, "f", handle(1))],
        [function("f", ["x"], nodes, ["call:output:0"], ["check"]), op(-1, "f", 1)],
        [function("f", ["x"], lowered, ["exit:output:0"]), op(-1, "f", 1)],
    ]


def valid_calls(context):
    server = {"job_name": "worker", "cluster": {"job": [{"name": "worker", "tasks": {1: "127.0.0.1:2"}}]}}
    key = protocol.rendezvous_key(raw.device(0), context.devices[0].incarnation, raw.CLIENT, "sent")
    own = {"context_id": CONTEXT_ID}
    calls = [
        (protocol.GET_STATUS, {}),
        (protocol.RECV_TENSOR, {"step_id": CONTEXT_ID, "rendezvous_key": key}),
        (protocol.CREATE_CONTEXT, own | {"server_def": server, "keep_alive_secs": 1}),
        (protocol.UPDATE_CONTEXT, own | {"server_def": server, "context_view_id": 1}),
        (protocol.KEEP_ALIVE, own),
        (protocol.CLOSE_CONTEXT, own),
        (protocol.WAIT_QUEUE_DONE, own),
        (protocol.RUN_COMPONENT_FUNCTION, own | {"operation": op(2, "count", handle(1)).operation, "output_num": [1]}),
    ]
    for method in protocol.ENQUEUE, protocol.STREAMING_ENQUEUE:
        calls += [(method, own | {"queue": items}) for items in valid_items(context)]
    return [(method.path, method.request(**fields)) for method, fields in calls]


def fresh_context(channel):
    channel.unary_unary(protocol.CLOSE_CONTEXT.path)(
        tf.CloseContextRequest(context_id=CONTEXT_ID, context_view_id=2**64 - 1).SerializeToString()
    )
    context = raw.Context(channel, context_id=CONTEXT_ID)
    context.enqueue(*raw.loop_functions(3), put(1, 0), op(2, "_Send", 1, **context.edge("sent")))
    return context


def test_the_messages_are_valid_to_begin_with(channel):
    for path, request in valid_calls(fresh_context(channel)):
        fresh_context(channel)
        assert len(list(channel.stream_stream(path)(iter([request.SerializeToString()]), timeout=20))) == 1


@settings(max_examples=settings().max_examples * 40, phases=[Phase.generate])
@given(randoms)
@pytest.mark.slow
def test_a_bad_message_gets_a_typed_error(channel, random):
    context = fresh_context(channel)
    path, request = random.choice(valid_calls(context))
    data = random.choice(
        [
            *[mutate(request, random).SerializeToString()] * 6,
            generate(type(request), random).SerializeToString(),
            garble(request.SerializeToString(deterministic=True), random),  # A map has no fixed order otherwise.
        ]
    )
    try:
        # A spoilt message may rightly wait, or loop.
        list(channel.stream_stream(path)(iter([data]), timeout=0.2))
    except grpc.RpcError as error:
        assert error.code() not in UNTYPED, error.details()  # noqa: PT017
