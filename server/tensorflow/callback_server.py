"""Serves gRPC methods by callbacks, straight from a completion queue of the worker's server.

TensorFlow's client sends a message for each op, and makes a call for each release. grpcio's handlers pass every one of
those between two threads several times, which takes three times as long as a stock server does for the whole op. So
this module, and no other, uses the layer beneath those handlers, which grpcio does not document. No call holds a
thread.

One thread takes events and runs their callbacks, kernels included. If a callback takes long, a new thread takes over.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import grpc
from grpc._cython import cygrpc as core  # type: ignore[attr-defined]

from teletensor.common.errors import CancelledError, Error, ResourceExhaustedError
from teletensor.common.transport import FINAL
from teletensor.server.tensorflow.runner import CancelScope, as_error

MAX_CALLS = 16384
# Below MAX_CALLS, to leave room for the calls that would end these waits.
MAX_WAITING_CALLS = 8192
_MAX_CALLBACK_SECONDS = 0.004
_FINISHED = CancelledError("the call has ended")

log = logging.getLogger(__name__)


class Call(CancelScope):
    """Any thread may use it, with one send and one receive under way at a time. Once it has ended, it does nothing."""

    def __init__(self, call: Any, open_calls: set["Call"], waiting_calls: set["Call"]) -> None:
        self._call = call
        self._open_calls = open_calls
        self._waiting_calls = waiting_calls
        self._lock = threading.Lock()
        self._headers = [core.SendInitialMetadataOperation(None, 0)]
        self._on_end: Callable[[], object] | None = None
        open_calls.add(self)

    @property
    def has_failed(self) -> bool:
        return self.error not in (None, _FINISHED)

    def attempt(self, action: Callable[..., object], *arguments: Any) -> None:
        """If the action raises, that is the call's status."""
        try:
            if self.error is None:
                action(*arguments)
        except Exception as error:
            if not isinstance(error, Error | MemoryError):
                log.error("A call ended by a bug", exc_info=error)
            self.fail(as_error(error))

    def receive(self, then: Callable[[bytes | None], None], after: bytes | None = None) -> None:
        """`then` gets the next message, or None if no more will come. `after` is sent first, in the same event."""
        operations = [core.ReceiveMessageOperation(0)]
        if after is not None:
            operations.append(core.SendMessageOperation(after, 0))
        self._start(
            operations, lambda event: self.attempt(then, event.batch_operations[0].message()), after is not None
        )

    def send(self, message: bytes, then: Callable[[], None]) -> None:
        self._start([core.SendMessageOperation(message, 0)], lambda _: self.attempt(then), True)

    def watch(self, on_end: Callable[[], object]) -> None:
        """Call this once if the call may wait. `on_end` runs however the call ends, even if the client cancels it."""
        if len(self._waiting_calls) >= MAX_WAITING_CALLS:
            self.fail(ResourceExhaustedError(f"the limit is {MAX_WAITING_CALLS:,} streams and calls that wait"))
        with self._lock:
            if self.error is None:
                self._on_end = on_end
                self._waiting_calls.add(self)
                self._call.start_server_batch([core.ReceiveCloseOnServerOperation(0)], self._close)
                return
        on_end()

    def finish(self, message: bytes | None = None) -> None:
        operations = [] if message is None else [core.SendMessageOperation(message, 0)]
        self._end(_FINISHED, [*operations, core.SendStatusFromServerOperation(None, core.StatusCode.ok, b"", 0)])

    def fail(self, error: Error) -> None:
        details = str(error)[:1000].encode()
        self._end(error, [core.SendStatusFromServerOperation((FINAL,), error.code.value[0], details, 0)])

    def _start(self, operations: list[Any], then: Callable[[Any], None], sends: bool) -> None:
        with self._lock:
            if self.error is None:
                if sends and self._headers:
                    operations.append(self._headers.pop())
                self._call.start_server_batch(operations, then)

    def _end(self, error: Error, operations: list[Any]) -> None:
        with self._lock:
            if self.error is not None:
                return
            self.error = error
            # The server cannot stop while anything refers to one of its calls.
            call, self._call, on_end, self._on_end = self._call, None, self._on_end, None
            if operations:
                if on_end is None:
                    operations.append(core.ReceiveCloseOnServerOperation(0))
                call.start_server_batch(operations + self._headers, self._close)
        if on_end is not None:
            self._waiting_calls.discard(self)
            on_end()

    def _close(self, _: object) -> None:
        self._open_calls.discard(self)
        if self.error is None:
            self._end(CancelledError("the call was cancelled"), [])


class _Poller:
    transitions = 0  # Odd while it is in a callback.


class CallbackServer:
    def __init__(self, server: grpc.Server, methods: Mapping[str, Callable[[Call, bytes | None], None]]) -> None:
        """Create this before the server starts. Each method receives its call and that call's first message."""
        self._state = server._state  # type: ignore[attr-defined]  # noqa: SLF001
        self._methods = methods
        self._events = core.CompletionQueue()
        self._open_calls: set[Call] = set()
        self._waiting_calls: set[Call] = set()
        self._saw_event = threading.Event()
        self._state.server.register_completion_queue(self._events)
        for path in methods:
            self._state.server.register_method(path)

    def start(self) -> None:
        """Call it once the server has started."""
        for path in self._methods:
            self._expect(path)
        self._replace_poller()
        threading.Thread(target=self._supervise, name="teletensor-supervise", daemon=True).start()

    def _expect(self, path: str) -> None:
        with self._state.lock:  # Keeps the server from starting to shut down meanwhile.
            if self._state.stage.name == "STARTED":
                self._state.server.request_registered_call(
                    self._events, self._events, path, partial(self._accept, path)
                )

    def _accept(self, path: str, event: Any) -> None:
        if event.success:
            self._expect(path)
            call = Call(event.call, self._open_calls, self._waiting_calls)
            if len(self._open_calls) > MAX_CALLS:
                call.fail(ResourceExhaustedError(f"the limit is {MAX_CALLS:,} calls at a time"))
            call.receive(partial(self._methods[path], call))

    def _replace_poller(self) -> None:
        self._poller = _Poller()
        threading.Thread(target=self._poll, args=(self._poller,), name="teletensor-events", daemon=True).start()

    def _poll(self, poller: _Poller) -> None:
        while self._poller is poller:
            event = self._events.poll()
            poller.transitions += 1
            if not self._saw_event.is_set():
                self._saw_event.set()
            event.tag(event)
            del event
            poller.transitions += 1

    def _supervise(self) -> None:
        while self._saw_event.wait():
            self._saw_event.clear()
            transitions = self._poller.transitions
            time.sleep(_MAX_CALLBACK_SECONDS)
            if transitions % 2 and transitions == self._poller.transitions:
                self._replace_poller()
