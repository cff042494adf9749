"""Gathers TensorFlow's ops into requests, and works out which one failed.

A server stops at the first op that fails, and does not say which that was. But every op here leaves a handle behind,
and none is released before its request has ended, so the first missing handle identifies the op. The ops after it
are then sent again, except those that depend on it.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from teletensor.client.dispatch.plans import LITERAL_BYTES
from teletensor.client.tensorflow.items import TRUE, Remote, constant, item_of, plan_of, template_of
from teletensor.client.tensorflow.schedule import Task
from teletensor.client.tensorflow.server import Server
from teletensor.common import codec, dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import Error
from teletensor.common.ops import OPS
from teletensor.common.ops.binding import flat_args
from teletensor.common.specs import Shape, TensorSpec, spec_of
from teletensor.common.tensorflow import INLINE_OP_ID
from teletensor.protos import tensorflow_pb2 as tf

_MAX_CALLS = 512
_MAX_BYTES = 16 << 20  # Of the values that a request makes, which all live until it has ended.


class Abandoned(Exception):
    """The current task has failed, and its `failure` is already set."""


class _Call(NamedTuple):
    task: Task
    item: tf.QueueItem
    inputs: Sequence[Remote]
    outputs: Sequence[Remote]
    error: Error | None  # Reported in place of the server's error.


class Request:
    """The ops that are about to go to one server. To keep all shapes known, an op of unknown shape goes at once.

    Attributes:
        task: The task whose ops are being added.
    """

    task: Task

    def __init__(self, server: Server, end: Callable[[list[Task]], None]) -> None:
        self.server = server
        self._end = end
        self._calls: list[_Call] = []
        self._complete: list[Task] = []
        self._bytes = 0

    def __call__(self, op_type: str, *inputs: Any, **attrs: Any) -> Remote:
        """`run`, for an op with one output."""
        return self.run(op_type, inputs, attrs)[0]

    def run(self, op_type: str, given: Sequence[Any], attrs: Any, error: Error | None = None) -> list[Remote]:
        """Adds an op of the registry. A tuple is a vector of int64, and a number takes the last tensor's dtype."""
        inputs, op = _remotes(given), OPS[op_type]
        args = flat_args(op, len(inputs)) if op.has_const_inputs else ()
        values = tuple([self.value_of(x).tobytes() for x, arg in zip(inputs, args, strict=False) if arg.is_const])
        specs = tuple([x.spec for x in inputs])
        template, outputs = plan_of(op_type, tuple(attrs.items()), specs, values, self.task.action.device)
        return self._add(template, inputs, outputs, error)

    def foreign(
        self, op_type: str, given: Sequence[Any], outputs: Sequence[tuple[DType, Shape]], **attrs: Any
    ) -> list[Remote]:
        """Adds an op that only TensorFlow has, with all its type attrs."""
        device = self.task.action.device
        specs = [spec_of(dtype, shape, device) for dtype, shape in outputs]
        return self._add(template_of(op_type, device, tuple(attrs.items())), _remotes(given), specs)

    def require(self, condition: Remote, error: Error) -> None:
        """Makes the task fail unless all of `condition` is true, without a round trip."""
        holds = self("All", self.reshape(condition, (condition.size,)), (0,))
        self.run("Assert", [holds, holds], {}, error)

    def cast(self, x: Remote, dtype: DType) -> Remote:
        return x if x.dtype == dtype else self("Cast", x, DstT=dtype)

    def reshape(self, x: Remote, shape: Shape) -> Remote:
        return x if x.shape == shape else self("Reshape", x, shape)

    def stored(self, x: Remote) -> Remote:
        """`x` as a handle on the task's device."""
        if x.spec.device == self.task.action.device:
            return x
        copy = self("Identity", x)
        copy.constant = x.constant if x.spec.nbytes <= LITERAL_BYTES else None
        return copy

    def value_of(self, x: Remote) -> HostArray:
        if x.constant is not None:
            return x.constant
        value = codec.array_from(self.fetch(x).tensor_content, x.spec)
        x.constant = value if x.spec.nbytes <= LITERAL_BYTES else None
        return value

    def fetch(self, x: Remote) -> tf.TensorProto:
        item = item_of("Identity", x.spec.device or self.task.action.device, INLINE_OP_ID, [x], T=x.dtype)
        self._calls.append(_Call(self.task, item, [x], (), None))
        return self._flush_own()[-1].tensor[0]

    def refusal(self, op_type: str, inputs: Sequence[Remote], **attrs: Any) -> Error | None:
        """Runs an op at once on the device of its first input, and returns its error if it fails."""
        probe = item_of(op_type, inputs[0].spec.device, INLINE_OP_ID, inputs, **attrs)
        try:
            self.server.enqueue(tf.EnqueueRequest(context_id=self.server.context_id, queue=[probe]))
        except Error as error:
            return error.with_traceback(None)
        return None

    def settle(self) -> None:
        """Runs what the task has added, before it goes on in calls of its own."""
        if self._calls and self._calls[-1].task is self.task:
            self._flush_own()

    def complete(self, task: Task) -> None:
        """The task has no more ops to add, and ends with the request."""
        self._complete.append(task)

    def flush_if_due(self) -> None:
        """Sends a request if there are ops to run. Releases alone wait for the next one."""
        if self._calls:
            self.flush()
        else:
            self._end_complete()

    def flush(self) -> tf.EnqueueResponse:
        """Runs all that was added, and the releases that are due."""
        calls, self._calls, self._bytes = self._calls, [], 0
        response = tf.EnqueueResponse()
        while calls or self.server.garbage or self.server.finished_steps:
            request = tf.EnqueueRequest(context_id=self.server.context_id)
            self.server.add_releases(request)
            request.queue.extend([call.item for call in calls])
            try:
                response = self.server.enqueue(request)
            except Error as error:
                calls = self._recover(calls, error) if calls else []
            else:
                self._adopt(calls)
                break
        self._end_complete()
        return response

    def adopt(self, x: Remote) -> Remote:
        assert x.handle is not None
        x.server = self.server
        self.server.note_output(x.handle[0])
        return x

    def _add(
        self, template: tf.QueueItem, inputs: Sequence[Remote], specs: Sequence[TensorSpec], error: Error | None = None
    ) -> list[Remote]:
        size = sum([spec.nbytes for spec in specs])
        if self._calls and (len(self._calls) >= _MAX_CALLS or self._bytes + size > _MAX_BYTES):
            self._flush_own()
        item, op_id = tf.QueueItem(), self.server.new_id()
        item.CopyFrom(template)
        item.operation.id = op_id
        item.operation.op_inputs.extend([x.operand for x in inputs])
        outputs = [Remote(spec, (op_id, number)) for number, spec in enumerate(specs)]
        self._calls.append(_Call(self.task, item, inputs, outputs, error))
        self._bytes += size
        if not outputs:
            witness = Remote(spec_of(dtypes.BOOL, (), template.operation.device), (self.server.new_id(), 0))
            item = item_of("Identity", witness.spec.device, witness.operand.remote_handle.op_id, [TRUE], T=dtypes.BOOL)
            self._calls.append(_Call(self.task, item, (), [witness], None))
        elif any(spec.shape is None for spec in specs):
            for x, shape in zip(outputs, self._flush_own()[-1].shape, strict=True):
                x.spec = spec_of(x.dtype, tuple([dim.size for dim in shape.dim]), x.spec.device)
        return outputs

    def _flush_own(self) -> Sequence[tf.QueueResponse]:
        responses = self.flush().queue_response
        if self.task.has_failed():
            raise Abandoned
        return responses

    def _end_complete(self) -> None:
        complete, self._complete = self._complete, []
        self._end(complete)

    def _recover(self, calls: list[_Call], error: Error) -> list[_Call]:
        """Finds the call that failed, fails its task, and returns the calls that are still to run."""
        witnessed = [position for position, call in enumerate(calls) if call.outputs]
        ran = bisect.bisect_left(witnessed, True, key=lambda position: self._lacks(calls[position].outputs[0]))
        position = witnessed[ran - 1] + 1 if ran else 0
        self._adopt(calls[:position])
        culprit = calls[min(position, len(calls) - 1)]
        culprit.task.fail(culprit.error or error)
        for task in self._complete:
            task.has_failed()
        return [call for call in calls[position + 1 :] if not call.task.has_failed()]

    def _lacks(self, x: Remote) -> bool:
        return self.refusal("Rank", [x], T=x.dtype) is not None

    def _adopt(self, calls: list[_Call]) -> None:
        for call in calls:
            for x in call.outputs:
                self.adopt(x)


def _remotes(given: Sequence[Any]) -> Sequence[Remote]:
    tensors = [x for x in given if type(x) is Remote]
    if len(tensors) == len(given):
        return given
    dtype_of = {tuple: dtypes.INT64} | dict.fromkeys((int, float), tensors[-1].dtype if tensors else dtypes.INT64)
    return [x if type(x) is Remote else constant(x, dtype_of.get(type(x))) for x in given]
