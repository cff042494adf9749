"""Copies between servers. The client tells both ends, and the value goes straight from one to the other.

Each end is a function of one op, and the two run as one step. As plain ops, `_Recv` would hold one of the server's
few threads, and all copies would share a step, which the first to go wrong would abort for good.
"""

import hashlib
import math
import secrets
from collections.abc import Callable
from typing import Any

import grpc

from teletensor.client.tensorflow.items import Remote
from teletensor.client.tensorflow.jobs import Job, Waiting
from teletensor.client.tensorflow.server import Server
from teletensor.common.errors import Error
from teletensor.common.outages import GRACE_SECONDS, CallFailed
from teletensor.common.specs import spec_of
from teletensor.common.tensorflow import ENQUEUE, INLINE_OP_ID, RUN_COMPONENT_FUNCTION, signed
from teletensor.protos import tensorflow_pb2 as tf

_SLOWEST_BYTES_PER_SECOND = 1 << 20


class Unreachable(Exception):
    """The server that has the value was lost, or did not hand it over."""

    def __init__(self, task: str, reason: object) -> None:
        super().__init__(f"cannot take its input from {task}: {reason}")
        self.task = task


def copy(job: Job, x: Remote) -> Waiting[Remote]:
    """`_Send` only makes the value available. It runs first, so that `_Recv` waits for nothing but the network."""
    assert x.server is not None
    source, server, device = x.server, job.request.server, job.task.action.device
    step = secrets.randbits(63)
    send, receive = _functions(x, source.incarnations[x.spec.device], device)
    # The servers may be unable to reach each other, though both answer the client.
    timeout = GRACE_SECONDS + x.spec.nbytes / _SLOWEST_BYTES_PER_SECOND
    try:
        try:
            yield from _run(job, source, send, step, [x], None, source.verdict)
        except CallFailed as failed:
            raise Unreachable(source.task, failed) from None
        op_id = yield from _run(job, server, receive, step, [], timeout, lambda it: _blame(it, source, server))
    finally:
        source.finished_steps.append(step)
        server.finished_steps.append(step)
    (result,) = job.adopted(op_id, [spec_of(x.dtype, x.shape, device)])
    result.constant = x.constant
    return result


def _run(
    job: Job,
    server: Server,
    function: tf.FunctionDef,
    step: int,
    inputs: list[Remote],
    timeout: float | None,
    explain: Callable[[grpc.RpcError], Exception],
) -> Waiting[int]:
    """Runs one end's function, and returns the op id of its output, if it has one."""
    source = job.inputs[0].server

    def finish(call: Any) -> Waiting[None]:
        if not (yield from job.awaiting(call, math.inf, unless=lambda: source.loss)):
            call.cancel()
            raise Unreachable(source.task, source.loss)
        if failure := call.exception():
            raise explain(failure)

    name = function.signature.name
    if name not in server.functions:
        item = tf.QueueItem(register_function=tf.RegisterFunctionOp(function_def=function, is_component_function=True))
        yield from finish(server.start(ENQUEUE, tf.EnqueueRequest(queue=[item])))
        server.functions.add(name)
    operation = tf.Operation(
        id=server.new_id() if function.ret else INLINE_OP_ID,
        name=name,
        device=function.node_def[0].device,
        op_inputs=[x.operand for x in inputs],
        is_function=True,
        is_component_function=True,
        func_step_id=step,
    )
    request = tf.RunComponentFunctionRequest(operation=operation, output_num=range(len(function.ret)))
    yield from finish(server.start(RUN_COMPONENT_FUNCTION, request, timeout))
    return operation.id


def _functions(x: Remote, incarnation: int, device: str) -> tuple[tf.FunctionDef, tf.FunctionDef]:
    dtype, origin = x.operand.remote_handle.dtype, x.spec.device
    name = hashlib.sha256(f"{dtype} {origin} {incarnation} {device}".encode()).hexdigest()[:16]
    value = tf.OpDef.ArgDef(name="value", type=dtype)
    route = {
        "tensor_name": tf.AttrValue(s=b"value"),
        "send_device": tf.AttrValue(s=origin.encode()),
        "send_device_incarnation": tf.AttrValue(i=signed(incarnation)),
        "recv_device": tf.AttrValue(s=device.encode()),
    }
    kind = tf.AttrValue(type=dtype)
    send = tf.FunctionDef(
        signature=tf.OpDef(name=f"send_{name}", input_arg=[value], is_stateful=True, control_output=["send"]),
        node_def=[tf.NodeDef(name="send", op="_Send", input=["value"], device=origin, attr=route | {"T": kind})],
        control_ret={"send": "send"},
    )
    receive = tf.FunctionDef(
        signature=tf.OpDef(name=f"receive_{name}", output_arg=[value], is_stateful=True),
        node_def=[tf.NodeDef(name="receive", op="_Recv", device=device, attr=route | {"tensor_type": kind})],
        ret={"value": "receive:tensor:0"},
    )
    return send, receive


def _blame(failure: grpc.RpcError, source: Server, server: Server) -> Unreachable | Error | CallFailed:
    details = " ".join((failure.details() or "").split())
    if failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return Unreachable(source.task, "it did not arrive in time. Each server must reach the others' addresses")
    return Unreachable(source.task, details) if "RecvTensor" in details else server.verdict(failure)
