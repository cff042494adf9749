"""TensorFlow's messages, made and sent by hand, so that a test chooses their order and needs no TensorFlow."""

import contextlib
import itertools
import queue
import secrets

import grpc
import numpy as np
import pytest

from teletensor.common import codec
from teletensor.common import tensorflow as protocol
from teletensor.protos import tensorflow_pb2 as tf

FLOAT, INT32, STRING = 1, 3, 7
CLIENT = "/job:localhost/replica:0/task:0/device:CPU:0"


def device(task=0):
    return f"/job:worker/replica:0/task:{task}/device:CPU:0"


def tensor(value):
    return tf.TensorProto.FromString(codec.encode_tensor(np.asarray(value)).SerializeToString())


def array(message):
    return np.frombuffer(message.tensor_content, codec.decode_dtype(message.dtype)).reshape(shape(message.tensor_shape))


def shape(message):
    return tuple(dim.size for dim in message.dim)


def attr(value):
    if isinstance(value, dict):
        return tf.AttrValue(**value)
    return tf.AttrValue(s=value.encode()) if isinstance(value, str) else tf.AttrValue(i=value)


def types(*numbers):
    return {"list": {"type": numbers}}


def func(name):
    return {"func": {"name": name}}


def handle(op_id, output_num=0, **fields):
    return tf.RemoteTensorHandle(op_id=op_id, output_num=output_num, **fields)


def op(op_id, name, *inputs, **attrs):
    operands = [
        {"remote_handle": it} if isinstance(it, tf.RemoteTensorHandle) else {"tensor": tensor(it)} for it in inputs
    ]
    return tf.QueueItem(
        operation={"id": op_id, "name": name, "op_inputs": operands, "attrs": {k: attr(v) for k, v in attrs.items()}}
    )


def put(op_id, value):
    return tf.QueueItem(send_tensor={"op_id": op_id, "tensors": [tensor(value)]})


def release(op_id, output_num=0):
    return tf.QueueItem(handle_to_decref=handle(op_id, output_num))


def node(name, op_type, *inputs, **attrs):
    return tf.NodeDef(name=name, op=op_type, input=inputs, attr={key: attr(value) for key, value in attrs.items()})


def const(name, value):
    return node(name, "Const", value={"tensor": tensor(value)})


def function(name, arguments, nodes, results, effects=()):
    """Returns the queue item that registers a function."""
    returned = {f"out{number}": result for number, result in enumerate(results)}
    signature = {"name": name, "input_arg": [{"name": it} for it in arguments]}
    signature["output_arg"] = [{"name": it} for it in returned]
    body = {"signature": signature, "node_def": nodes, "ret": returned, "control_ret": {it: it for it in effects}}
    return tf.QueueItem(register_function={"function_def": body})


def loop_functions(limit):
    """`count` counts from its argument up to `limit`."""
    return [
        function("below", ["i"], [const("n", limit), node("less", "Less", "i", "n:output:0")], ["less:z:0"]),
        function("next", ["i"], [const("one", 1), node("add", "AddV2", "i", "one:output:0")], ["add:z:0"]),
        function("count", ["i"], [node("w", "While", "i", cond=func("below"), body=func("next"))], ["w:output:0"]),
    ]


@contextlib.contextmanager
def refused(code, match=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code().name, match in caught.value.details()) == (code, True), caught.value.details()


class Context:
    """An eager context on one worker. `addresses` is the cluster that the worker is given."""

    def __init__(self, channel, task=0, addresses=(), context_id=None, **fields):
        self.channel, self.task = channel, task
        self.id = secrets.randbits(64) if context_id is None else context_id
        server = {"job_name": "worker", "task_index": task}
        server["cluster"] = {"job": [{"name": "worker", "tasks": dict(enumerate(addresses))}]}
        server["default_session_config"] = fields.pop("config", {})
        self.devices = self.call(protocol.CREATE_CONTEXT, server_def=server, **fields).device_attributes
        self._streams = []

    def stub(self, method):
        return self.channel.unary_unary(method.path, method.request.SerializeToString, method.response.FromString)

    def begin(self, method, **fields):
        if "context_id" in method.request.DESCRIPTOR.fields_by_name:
            fields.setdefault("context_id", self.id)
        return self.stub(method).future(method.request(**fields), timeout=60)

    def call(self, method, **fields):
        return self.begin(method, **fields).result()

    def enqueue(self, *items):
        return self.call(protocol.ENQUEUE, queue=items).queue_response

    def compute(self, name, *inputs, **attrs):
        return array(self.enqueue(op(-1, name, *inputs, **attrs))[0].tensor[0]).tolist()

    def read(self, op_id, output_num=0):
        return self.compute("Identity", handle(op_id, output_num))

    def stream(self, *items):
        """Opens a streaming call and sends each item as its own request. The call's `.send` sends more."""
        requests, method = queue.SimpleQueue(), protocol.STREAMING_ENQUEUE
        stub = self.channel.stream_stream(method.path, method.request.SerializeToString, method.response.FromString)
        call = stub(itertools.chain.from_iterable(iter(requests.get, None)), timeout=60)
        call.send = lambda *items: requests.put([tf.EnqueueRequest(context_id=self.id, queue=[it]) for it in items])
        call.close = lambda: requests.put(None)
        call.send(*items)
        self._streams.append(call)
        return call

    def edge(self, name, receiver=CLIENT):
        """The attrs of a `_Send` on this worker and of its `_Recv`."""
        incarnation = protocol.signed(self.devices[0].incarnation)
        ends = {"send_device": device(self.task), "recv_device": receiver}
        return {"tensor_name": name, "send_device_incarnation": incarnation, **ends}

    def receive(self, name, step_id=None):
        key = protocol.rendezvous_key(device(self.task), self.devices[0].incarnation, CLIENT, name)
        return self.begin(protocol.RECV_TENSOR, step_id=step_id or protocol.signed(self.id), rendezvous_key=key)

    def component(self, item, step_id, **fields):
        item.operation.func_step_id, item.operation.is_function = step_id, True
        return self.begin(protocol.RUN_COMPONENT_FUNCTION, operation=item.operation, **fields)

    def close(self):
        for call in self._streams:
            call.close()
            call.cancel()
        self.call(protocol.CLOSE_CONTEXT, context_view_id=2**63)
