"""A context's executor, and the threads that run it.

Each op comes in its own message, so a hand-over between threads would add to the latency of every op. Instead,
whichever thread holds `_executor_lock` runs the executor. If the executor is idle, that is the thread that received the
message. Otherwise it is the context's own thread, which also handles the mail and the ops that were parked.
"""

import contextvars
import itertools
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np

from teletensor.common import dtypes
from teletensor.common.errors import Error, InternalError, error_class
from teletensor.common.failure import Failure
from teletensor.common.specs import spec_of
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry, Pending
from teletensor.server.execution.executor import Executor
from teletensor.server.execution.plans import Deferred
from teletensor.server.execution.scheduler import Runnable
from teletensor.server.memory.process import give_back_free_memory

T = TypeVar("T")

# The output of an op that has none, for others to wait for.
DONE: Entry = (np.array(True), spec_of(dtypes.BOOL, (), ""))

log = logging.getLogger(__name__)


class CancelScope:
    """A call, a context or a function run. Work that belongs to it stops once `error` is set."""

    error: Error | None = None


def check(*scopes: CancelScope) -> None:
    for scope in scopes:
        if scope.error is not None:
            raise type(scope.error)(*scope.error.args)


def settle(future: Future[T], outcome: T | Error) -> None:
    """Does nothing if the future is done or cancelled."""
    try:
        if isinstance(outcome, Error):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
    except InvalidStateError:
        pass


def error_of(failure: Failure) -> Error:
    return error_class(failure.code)(f"{failure.op_type}: {failure.message}" if failure.op_type else failure.message)


def as_error(error: Exception) -> Error:
    """Without the traceback, which would keep tensors alive."""
    return error_of(Failure.of(error))


def deferred(future: Future[list[Entry]]) -> list[Entry] | Deferred:
    if not future.done():
        return Deferred(future, list)
    if isinstance(error := future.exception(), Exception):
        raise as_error(error)  # A copy, or its traceback would lead back to the future, and keep tensors in a cycle.
    return future.result()


class Action:
    """An op that is a function of its inputs' entries. It returns None if one is pending or has failed."""

    failure: Failure | None = None
    is_ordered = reads_peers = lends = False
    device_name = ""

    def __init__(self, op_type: str, output_count: int, run: Callable[..., list[Entry] | Deferred | None]) -> None:
        self.op_type = op_type
        self.output_count = output_count
        self.run = run

    def failed(self, failure: Failure, inputs: Sequence[Entry], op_id: int) -> list[Entry]:
        return [(failure, None)] * self.output_count

    def expected_bytes(self, inputs: Sequence[Entry]) -> int:
        return 0

    def strands(self, inputs: Sequence[Entry]) -> set[Any]:
        return {value for value, spec in inputs if spec is not None and spec.dtype is dtypes.RESOURCE}


class _Ended(BaseException):
    """Unwinds the context's thread."""


class Runner:
    """Each op has a *source*: a number that all ops of one call or function run share.

    Attributes:
        on_failure: By source, the callback for an op that fails itself, and not through a failed input.
        frames: The values of the functions that are running, by the `id` of each list.
    """

    def __init__(self, session: SessionContext, end: Callable[[Error], None], clean_up: Callable[[], None]) -> None:
        self.session = session
        self.ending = CancelScope()
        self.on_failure: dict[int, Callable[[Failure], None]] = {}
        self.frames: dict[int, list[Any]] = {}
        self.new_number = itertools.count(1).__next__
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.executor = Executor(self, session.memory, _never_pull, wake=partial(self._wakes.put, None))
        self.post = self.executor.post
        self._joins: dict[int, Callable[[list[Entry]], None]] = {}
        self._executor_lock = threading.Lock()
        self._numpy = contextvars.Context()
        self._numpy.run(np.seterr, all="ignore")  # Infinities and NaNs are results.
        session.memory.add_holder(self)
        threading.Thread(target=self._execute, args=(end, clean_up), name="teletensor-context", daemon=True).start()

    def submit(self, action: Callable[..., object], *arguments: Any) -> None:
        """Runs `action`, which must not raise, under the executor lock: at once if possible. Any thread may call it."""
        if self.executor.mail or not self._executor_lock.acquire(blocking=False):
            self.post(partial(action, *arguments))  # type: ignore[arg-type]
            return
        try:
            if self.ending.error is None:
                self._numpy.run(action, *arguments)
        finally:
            if self.executor.scheduler.ready:
                self._wakes.put(None)
            self._executor_lock.release()

    def stop(self, error: Error) -> None:
        self.ending.error = error
        self.post(_raise_ended)

    # The methods below need the executor lock.

    def dispatch(self, op: Runnable, source: int, inputs: Sequence[Entry]) -> list[Entry]:
        self.executor.op_count += 1
        return self.executor.dispatch(op, self.new_number(), source, inputs)

    def join(self, source: int, entries: list[Entry], then: Callable[[list[Entry]], None]) -> None:
        """Calls `then` with the entries once each is a value or a failure, unless `source` is cancelled first."""
        op_id = self.new_number()
        self._joins[op_id] = then

        def run(inputs: Sequence[Entry]) -> list[Entry] | None:
            if any(type(value) is Pending for value, _ in inputs):
                return None
            self._joins.pop(op_id)(list(inputs))
            return [DONE]

        self.executor.dispatch(Action("", 1, run), op_id, source, entries)

    def cancel(self, source: int) -> None:
        scheduler = self.executor.scheduler
        for op_id in [op_id for op_id, task in reversed(scheduler.parked.items()) if task.source == source]:
            self._joins.pop(op_id, None)
            scheduler.cancel(op_id)

    def failed(self, failure: Failure) -> None:
        if listener := self.on_failure.get(failure.source):
            listener(failure)
        if then := self._joins.pop(failure.op_id, None):  # The join exceeded the limit on parked ops.
            then([(failure, None)])

    def _ignore(self, *_: Any, **__: Any) -> None:
        """Of the executor's notifications, this protocol needs only failures."""

    answer = stalled = copied = progress = _ignore

    def held(self) -> Iterable[Any]:
        running = [entry[0] for frame in self.frames.copy().values() for entry in frame.copy() if entry]
        return itertools.chain(self.executor.held(), running)

    def held_count(self) -> int:
        return self.executor.held_count() + sum(map(len, self.frames.copy().values()))

    def _execute(self, end: Callable[[Error], None], clean_up: Callable[[], None]) -> None:
        try:
            while True:
                self._wakes.get()
                with self._executor_lock:
                    self._numpy.run(self.executor.catch_up)
        except _Ended:
            pass
        except Exception as error:
            log.error("A context ended by a bug", exc_info=error)
            end(InternalError(f"unexpected {type(error).__name__}: {error}"))
        with self._executor_lock:
            self._joins.clear()
            self.executor.clear()
            self.on_failure.clear()
            self.frames.clear()
            clean_up()
        self.session.empty_caches()
        give_back_free_memory()


def _never_pull(*_: object) -> NoReturn:
    raise InternalError("a context takes other tasks' tensors by ops")


def _raise_ended() -> None:
    raise _Ended
