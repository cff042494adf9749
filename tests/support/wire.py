"""Builds a session's messages by hand, without the client."""

import contextlib
import os
import queue

import grpc
import numpy as np

from teletensor.common import codec
from teletensor.common.ops import OPS
from teletensor.common.ops.state import ANONYMOUS
from teletensor.common.packed import RELEASE_RECORD, RELEASE_SLOT, key_of, record_layout
from teletensor.common.transport import credentials
from teletensor.protos.operation_pb2 import Graph, Operation
from teletensor.protos.tensor_pb2 import RemoteTensorHandle
from teletensor.protos.worker_pb2 import Item, Open, SessionRequest
from teletensor.protos.worker_pb2_grpc import WorkerStub

PEER = "/job:worker/replica:0/task:1/device:CPU:0"


def operation(op_id, name, *inputs, **attrs):
    """An input is an op's id, a handle or an array."""
    declared = OPS[name].attrs
    encoded = {key: codec.encode_attr(declared[key], declared[key].convert(key, it)) for key, it in attrs.items()}
    message = Operation(id=op_id, name=name, attrs=encoded, keep_completion=True)
    for given in inputs:
        if isinstance(given, np.ndarray | np.generic):
            codec.write_tensor(message.op_inputs.add().tensor, np.asarray(given))
        else:
            message.op_inputs.add(remote_handle={"op_id": given} if isinstance(given, int) else given)
    return message


def on_peer(op_id):
    return RemoteTensorHandle(op_id=op_id, device=PEER)


def put(op_id, array):
    return Item(put={"op_id": op_id, "tensor": codec.encode_tensor(np.asarray(array))})


def record(slot, message):
    """The packed form of an op whose pattern is prepared in `slot`."""
    operands = [
        given.tensor.tensor_content
        if given.HasField("tensor")
        else key_of(given.remote_handle.op_id, given.remote_handle.output_num)
        for given in message.op_inputs
    ]
    layout = record_layout(len(operand) if isinstance(operand, bytes) else None for operand in operands)
    return layout.pack(slot, message.id, message.source, *operands)


def plain_channel(cluster):
    return grpc.insecure_channel(
        cluster.addresses[0], [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    )


@contextlib.contextmanager
def raw_sessions(cluster):
    """Yields a function that opens a session on the first worker, sends it batches, and returns its replies."""
    streams = []

    def open_stream(*batches):
        opening = Open(
            min_protocol_version=1, max_protocol_version=9, session_id=os.urandom(16), task="/job:worker/task:0"
        )
        streams.append(requests := queue.SimpleQueue())
        requests.put(SessionRequest(open=opening))
        for sequence, fields in enumerate(batches, 1):
            requests.put(SessionRequest(sequence=sequence, **fields))
        return WorkerStub(channel).Session(iter(requests.get, None), metadata=credentials(cluster.token))

    with plain_channel(cluster) as channel:
        try:
            yield open_stream
        finally:
            for requests in streams:
                requests.put(None)


def every_kind_of_item():
    """A valid first batch, in which op 11 gives [-2, -4]. It names no address."""
    add = operation(4, "AddV2", 1, np.float32([1, 2]))
    graph = Graph(operations=[operation(1, "Neg", {"output_num": 0})], feed_count=1, kept=[key_of(1)])
    items = [
        put(1, np.float32([1, 2])),
        Item(operation=operation(2, "VarHandleOp", dtype="float32", shape=[2], shared_name=ANONYMOUS)),
        Item(operation=operation(3, "AssignVariableOp", 2, 1, dtype="float32")),
        Item(prepare={"slot": 1, "operation": add}),
        Item(packed=record(1, add) + RELEASE_RECORD.pack(RELEASE_SLOT, key_of(3))),
        Item(operation=operation(5, "Unstage", dtypes=["float32"], shared_name=ANONYMOUS)),
        Item(operation=operation(6, "Neg", 5)),
        Item(cancel=6),
        Item(stop_waiting=5),
        Item(register_graph=graph),
        Item(run_graph={"base_op_id": 10, "feeds": [key_of(4)], "consumed": [key_of(4)]}),
        Item(drop_graph=0),
        Item(release={"op_id": 2}),
        Item(discard_upload=1),
        Item(lost_task="/job:worker/task:2"),
        Item(peers={}),
    ]
    add.id = 12
    return SessionRequest(sequence=1, items=items, packed=record(1, add), reads=[key_of(11), -key_of(12)])
