"""TensorFlow's `EagerService`, and the part of its `WorkerService` that eager execution needs."""

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from google.protobuf.message import Message

from teletensor.common import tensorflow as protocol
from teletensor.common.device_names import JOB_NAME, DeviceName, parse_device_name
from teletensor.common.errors import AbortedError, Error, InvalidArgumentError, UnimplementedError
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.transport import MAX_MESSAGE_BYTES
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.server.execution.entries import Entry
from teletensor.server.services.rpc import parsed
from teletensor.server.sessions.registry import Sessions
from teletensor.server.sessions.settings import Settings
from teletensor.server.state.resources import Resources
from teletensor.server.tensorflow import tensors
from teletensor.server.tensorflow.callback_server import Call
from teletensor.server.tensorflow.cluster import DEAD
from teletensor.server.tensorflow.context import Context
from teletensor.server.tensorflow.frames import Frame
from teletensor.server.tensorflow.queues import Queue, write_reply
from teletensor.server.tensorflow.rendezvous import Rendezvous

# TensorFlow's clients exit without closing their contexts, so even one that asks to live for ever must expire.
LONGEST_LEASE_SECONDS = 86400
_TICK_SECONDS = 0.25
# The name that devices have outside any context. A client replaces it with its own.
_SOME_TASK = DeviceName(job="worker", replica=0, task=0)
_RELEASED = tf.EnqueueResponse(queue_response=[tf.QueueResponse()]).SerializeToString()


class TensorFlowService:
    def __init__(self, settings: Settings, sessions: Sessions) -> None:
        self._settings = settings
        self._sessions = sessions
        self._incarnations = {device.name.local_name: secrets.randbits(64) or 1 for device in settings.devices}
        self._rendezvous = Rendezvous()
        sessions.memory.add_holder(self._rendezvous)
        self._lock = threading.RLock()
        self._contexts: dict[int, Context] = {}
        threading.Thread(target=self._expire_contexts, name="teletensor-lease", daemon=True).start()

    def methods(self) -> dict[str, Callable[[Call, bytes | None], None]]:
        """The handlers by path. A method that returns no response finishes its call itself."""
        methods: dict[protocol.Method, Callable[[Any, Call], Message | None]] = {
            protocol.GET_STATUS: self.GetStatus,
            protocol.RECV_TENSOR: self.RecvTensor,
            protocol.CREATE_CONTEXT: self.CreateContext,
            protocol.UPDATE_CONTEXT: self.UpdateContext,
            protocol.KEEP_ALIVE: self.KeepAlive,
            protocol.CLOSE_CONTEXT: self.CloseContext,
            protocol.WAIT_QUEUE_DONE: self.WaitQueueDone,
            protocol.ENQUEUE: self.Enqueue,
            protocol.STREAMING_ENQUEUE: self.StreamingEnqueue,
            protocol.RUN_COMPONENT_FUNCTION: self.RunComponentFunction,
        }
        return {method.path: partial(_answer, method, answer) for method, answer in methods.items()}

    def GetStatus(self, request: tf.GetStatusRequest, call: Call) -> tf.GetStatusResponse:
        return tf.GetStatusResponse(device_attributes=self._devices(_SOME_TASK))

    def CreateContext(self, request: tf.CreateContextRequest, call: Call) -> tf.CreateContextResponse:
        """Ignores `clear_existing_contexts`, since the other contexts belong to other clients."""
        server, sessions = request.server_def, self._sessions
        if not (JOB_NAME.fullmatch(server.job_name) and len(server.job_name) <= 256 and 0 <= server.task_index < 10**9):
            raise InvalidArgumentError(f"job {server.job_name!r:.100} and index {server.task_index} name no task")
        task = DeviceName(job=server.job_name, replica=0, task=server.task_index)
        session = sessions.new_context(task, DevicePlacementPolicy.SILENT, warn=lambda _: None)
        if server.default_session_config.isolate_session_state:
            session.resources = Resources()
            session.memory.add_holder(session.resources)
        with self._lock:
            if old := self._contexts.get(request.context_id):
                if old.context.task != task:
                    raise InvalidArgumentError(
                        f"this worker is {old.context.task} already, so two addresses lead to it"
                    )
                old.end(AbortedError("the context has been created afresh"))
            self._rendezvous.clean_up(protocol.signed(request.context_id))
            context = sessions.open_tensorflow(
                lambda: Context(
                    request.context_id, session, self._rendezvous, self._settings.allowed_peers, self._forget
                )
            )
            context.view_id = request.context_view_id
            seconds = request.keep_alive_secs
            context.lease_seconds = seconds if 0 < seconds < LONGEST_LEASE_SECONDS else LONGEST_LEASE_SECONDS
            self._contexts[context.id] = context
        try:
            context.cluster.learn(server.cluster)
        except Error as error:
            context.end(error)
            raise
        return tf.CreateContextResponse(device_attributes=self._devices(task))

    def UpdateContext(self, request: tf.UpdateContextRequest, call: Call) -> tf.UpdateContextResponse:
        context = self._find(request.context_id)
        if request.context_view_id != context.view_id + 1:
            raise InvalidArgumentError(f"view {request.context_view_id} cannot follow view {context.view_id}")
        is_changed = bool(request.server_def.cluster.job)
        if is_changed:
            context.cluster.learn(request.server_def.cluster)
        context.view_id = request.context_view_id
        return tf.UpdateContextResponse(device_attributes=self._devices(context.context.task) if is_changed else ())

    def KeepAlive(self, request: tf.KeepAliveRequest, call: Call) -> tf.KeepAliveResponse:
        return tf.KeepAliveResponse(context_view_id=self._find(request.context_id).view_id)

    def CloseContext(self, request: tf.CloseContextRequest, call: Call) -> tf.CloseContextResponse:
        context = self._contexts.get(request.context_id)
        if context is not None and request.context_view_id >= context.view_id:
            context.end(AbortedError("the context was closed"))
        return tf.CloseContextResponse()

    def WaitQueueDone(self, request: tf.WaitQueueDoneRequest, call: Call) -> None:
        if request.op_id:
            raise UnimplementedError("WaitQueueDone waits for all ops, so it takes no op_id")
        context = self._find(request.context_id)
        context.submit(call, _finish_when_idle, context.open(call), call)

    def Enqueue(self, request: tf.EnqueueRequest, call: Call) -> None:
        context = self._find(request.context_id)
        if len(request.queue) == 1 and (item := request.queue[0]).HasField("handle_to_decref"):
            context.release(item.handle_to_decref)  # One such call comes for each tensor that the client ever makes.
            call.finish(_RELEASED)
        else:
            context.submit(call, Queue(context, call, is_stream=False).take, request)

    def StreamingEnqueue(self, request: tf.EnqueueRequest, call: Call) -> None:
        context = self._find(request.context_id)
        context.submit(call, Queue(context, call, is_stream=True).take, request)

    def RunComponentFunction(self, request: tf.RunComponentFunctionRequest, call: Call) -> None:
        context, step_id = self._find(request.context_id), request.operation.func_step_id

        def on_end() -> None:
            if call.error and call.has_failed:  # The other components must not wait for this one's tensors.
                self._rendezvous.fail(step_id, call.error)

        context.submit(call, _run_component, context, context.open(call, step_id, on_end), call, request)

    def RecvTensor(self, request: tf.RecvTensorRequest, call: Call) -> None:
        parts = request.rendezvous_key.split(";", 4)
        if len(parts) != 5:
            raise InvalidArgumentError(f"{request.rendezvous_key!r:.200} is not a rendezvous key")
        if parts[1] != f"{self._incarnations.get(parse_device_name(parts[0]).local_name, -1):016x}":
            raise AbortedError(f"{parts[0]} has another incarnation than {parts[1]:.20}. Has the worker restarted?")
        future = self._rendezvous.receive(request.step_id, request.rendezvous_key)
        if not future.done():
            call.watch(future.cancel)
        future.add_done_callback(partial(call.attempt, _deliver, call))

    def _devices(self, task: DeviceName) -> list[tf.DeviceAttributes]:
        return [
            tf.DeviceAttributes(
                name=str(device.within(task).name),
                device_type=device.name.kind or "",
                memory_limit=self._settings.memory_limit,
                incarnation=self._incarnations[device.name.local_name],
            )
            for device in self._settings.devices
        ]

    def _find(self, context_id: int) -> Context:
        if (context := self._contexts.get(context_id)) is None:
            raise AbortedError("the worker has no such context: it has expired or been closed, or the worker restarted")
        context.idle_seconds = 0
        return context

    def _forget(self, context: Context) -> None:
        with self._lock:
            if self._contexts.get(context.id) is context:
                del self._contexts[context.id]
        self._sessions.ledger.remove(context, context.runner.ending.error)

    def _expire_contexts(self) -> None:
        # Counts ticks instead of reading the clock, so that a worker which was suspended expires no context on waking.
        while True:
            time.sleep(_TICK_SECONDS)
            for context in self._contexts.copy().values():
                context.tick(_TICK_SECONDS)


def _answer(method: protocol.Method, answer: Callable[..., Message | None], call: Call, message: bytes | None) -> None:
    if message is None and method is protocol.STREAMING_ENQUEUE:
        call.finish()
    elif message is None:
        raise InvalidArgumentError(f"{method.name} takes a request")
    elif (response := answer(parsed(method.request, message), call)) is not None:
        call.finish(response.SerializeToString())


def _finish_when_idle(frame: Frame, call: Call) -> None:
    parked = frame.runner.executor.scheduler.parked.values()
    frame.runner.join(frame.source, [(task.outputs[0], None) for task in parked], lambda _: call.finish(b""))


def _run_component(context: Context, frame: Frame, call: Call, request: tf.RunComponentFunctionRequest) -> None:
    started = context.operate(frame, request.operation, request.output_num)

    def answer(outputs: list[Entry]) -> None:
        response, started.outputs = tf.RunComponentFunctionResponse(), outputs
        write_reply(response, started, MAX_MESSAGE_BYTES)
        call.finish(response.SerializeToString())

    frame.runner.join(frame.source, started.outputs, partial(call.attempt, answer))


def _deliver(call: Call, future: Future[list[Entry]]) -> None:
    response = tf.RecvTensorResponse(is_dead=future.result()[0][0] is DEAD[0])
    if not response.is_dead:
        tensors.write([response.tensor], future.result())
    call.finish(response.SerializeToString())
