"""Serves the queue items of one call, streaming or unary.

- Items start in order, and requests are answered in order. The first failure ends the call, since the protocol has no
  other way to report it, and that cancels the call's parked ops.
- While an op is parked, later ones are read and run: the parked op may be waiting for one of them.
- Nothing starts while a function runs, because strands cannot order a function's effects.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

from teletensor.common import dtypes
from teletensor.common.errors import Error, InvalidArgumentError, ResourceExhaustedError
from teletensor.common.failure import Failure
from teletensor.common.transport import MAX_MESSAGE_BYTES
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.server.execution.entries import Entry, Pending
from teletensor.server.services.rpc import parsed
from teletensor.server.tensorflow import tensors
from teletensor.server.tensorflow.callback_server import Call
from teletensor.server.tensorflow.context import Context, Started
from teletensor.server.tensorflow.runner import error_of

MAX_UNANSWERED = 1 << 17


def write_reply(reply: tf.QueueResponse | tf.RunComponentFunctionResponse, started: Started, room: int) -> int:
    """Raises if the item has failed. Returns the bytes left for tensors in the message."""
    for value, spec in started.outputs:
        if spec is None:
            raise error_of(value)
    outputs = started.outputs[: started.result_count]
    if started.is_inline:
        return tensors.write((reply.tensor.add() for _ in outputs), outputs, room)
    for _, spec in outputs:
        tensors.write_shape(reply.shape.add(), spec)
    if started.function_device and isinstance(reply, tf.QueueResponse):
        reply.device.extend(
            spec.device if spec and spec.dtype is dtypes.RESOURCE else started.function_device for _, spec in outputs
        )
    return room


class Queue:
    """Its state may be used only with the runner's executor lock held."""

    def __init__(self, context: Context, call: Call, is_stream: bool) -> None:
        self._context = context
        self._call = call
        self._frame = context.open(call)
        self._is_stream = is_stream
        # In both, None follows the last item of each request.
        self._unstarted: deque[tf.QueueItem | None] = deque()
        self._unanswered: deque[Started | None] = deque()
        self._function: Started | None = None  # The one that is running.
        self._response = tf.EnqueueResponse()
        self._room = MAX_MESSAGE_BYTES
        self._takes_more = is_stream
        self._is_sending = self._is_receiving = self._has_parked = False

    def take(self, request: tf.EnqueueRequest) -> None:
        if len(request.queue) > MAX_UNANSWERED:
            self._stop(ResourceExhaustedError(f"the limit is {MAX_UNANSWERED:,} items in a request"))
        elif request.context_id != self._context.id:
            self._stop(InvalidArgumentError("the requests of a stream must all be for one context"))
        else:
            self._context.idle_seconds = 0
            self._unstarted += request.queue
            self._unstarted.append(None)
        self._advance()

    def held(self) -> Iterator[Any]:
        return (value for started in self._unanswered.copy() if started for value, _ in started.outputs)

    def held_count(self) -> int:
        return len(self._unanswered)

    def _advance(self) -> None:
        while self._unstarted and self._function is None and self._call.error is None:
            self._start(self._unstarted.popleft())
        if self._is_sending:
            return
        response = self._next_response()
        may_receive = self._takes_more and not (self._is_receiving or self._unstarted)
        if response is not None and not self._is_stream:
            self._call.finish(response)
        elif response is not None and (self._unanswered or not may_receive):
            self._is_sending = True
            self._call.send(response, partial(self._context.submit, self._call, self._sent))
        elif may_receive:
            # With a response, nothing is unanswered. So nothing else is sent until this receive has ended.
            self._is_receiving = True
            self._call.receive(partial(self._context.submit, self._call, self._received), after=response)
        elif not (self._takes_more or self._unanswered):
            self._call.finish()

    def _sent(self) -> None:
        self._is_sending = False
        self._advance()

    def _received(self, message: bytes | None) -> None:
        self._is_receiving = False
        if message is not None and self._takes_more:
            self.take(parsed(tf.EnqueueRequest, message))
        else:
            self._takes_more = False
            self._advance()

    def _start(self, item: tf.QueueItem | None) -> None:
        if len(self._unanswered) >= MAX_UNANSWERED:
            raise ResourceExhaustedError(f"the limit is {MAX_UNANSWERED:,} unanswered requests and items in a call")
        if item is None:
            self._unanswered.append(None)
            return
        try:
            started = self._context.start(self._frame, item)
        except Error as error:
            self._stop(error)
            return
        self._unanswered.append(started)
        for value, spec in started.outputs:
            if spec is None:
                if type(value) is Pending:
                    self._park(started)
                else:
                    self._stop()
                break

    def _park(self, started: Started) -> None:
        if not self._has_parked:
            self._has_parked = True
            self._context.context.memory.add_holder(self)
        started.is_parked = True
        if started.function_device:
            self._function = started
        self._context.runner.join(self._frame.source, started.outputs, partial(self._resume, started))

    def _resume(self, started: Started, outputs: list[Entry]) -> None:
        started.outputs, started.is_parked = outputs, False
        if self._function is started:
            self._function = None
        if not all(spec for _, spec in outputs):
            self._stop()
        self._context.runner.post(partial(self._call.attempt, self._advance))

    def _stop(self, error: Error | None = None) -> None:
        """Takes no more items. Those before the failure are still answered."""
        if error is not None:
            self._unanswered.append(Started([(Failure.of(error), None)]))
        self._unstarted.clear()
        self._takes_more = False

    def _next_response(self) -> bytes | None:
        unanswered = self._unanswered
        while unanswered:
            if (oldest := unanswered[0]) is None:
                unanswered.popleft()
                response, self._response, self._room = self._response, tf.EnqueueResponse(), MAX_MESSAGE_BYTES
                return response.SerializeToString()
            if oldest.is_parked:
                break
            self._room = write_reply(self._response.queue_response.add(), oldest, self._room)
            unanswered.popleft()
        return None
