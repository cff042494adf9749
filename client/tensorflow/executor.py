"""Runs a session's tasks on one server, from one thread."""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from teletensor.client.tensorflow import copies
from teletensor.client.tensorflow.intake import READ, Intake
from teletensor.client.tensorflow.items import TRUE, Remote, content_of
from teletensor.client.tensorflow.jobs import IDLE_SECONDS, Job, Waiting
from teletensor.client.tensorflow.requests import Abandoned, Request
from teletensor.client.tensorflow.schedule import Schedule, Task, stall
from teletensor.client.tensorflow.server import Server
from teletensor.client.tensorflow.staging import Areas
from teletensor.client.tensorflow.translation import translate
from teletensor.common import codec, dtypes
from teletensor.common.errors import InvalidArgumentError, UnavailableError
from teletensor.common.failure import Failure
from teletensor.common.outages import CallFailed
from teletensor.common.queues import get_within
from teletensor.common.transport import INLINE_BYTES
from teletensor.protos import worker_pb2 as pb

_TASKS_PER_ROUND = 512
_COPIES_AT_ONCE = 4
# Releases wait this long to ride along with a request. A request of their own would delay a busy caller's next op.
_RELEASE_SECONDS = 0.02


class Executors:
    """The newest executor of each of a session's servers, and the lock that guards all their schedules."""

    def __init__(self) -> None:
        self.by_task: dict[str, Executor] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Holds the lock, and afterwards reports the progress of every schedule."""
        with self._lock:
            yield
            for executor in self.by_task.values():
                executor.schedule.report()


class Executor:
    def __init__(
        self, server: Server, opening: pb.Open, session: Executors, deliver: Callable[[pb.SessionReply], None]
    ) -> None:
        self.schedule = Schedule(deliver)
        self.intake = Intake(self.schedule, opening, lambda task: session.by_task[task].intake)
        self.server = server
        self._session = session
        self._request = Request(server, self._end)
        self._areas = Areas()
        self._jobs: dict[Task, Waiting[Sequence[Any]]] = {}
        self._copies: dict[str, deque[Task]] = {}  # By source server. The first few of each are under way.
        self.peer_traffic = pb.Usage()
        with session.changing():
            session.by_task[server.task] = self

    def accept(self, batches: Iterator[pb.SessionRequest]) -> None:
        """Takes in the stream's batches until it ends."""
        with self._losing_on_error():
            for batch in batches:
                with self._session.changing():
                    if self.intake.loss is None:
                        self.intake.accept(batch)
                del batch  # Frees a large batch while waiting for the next.

    def run(self) -> None:
        """Runs tasks until the server is lost."""
        seconds = IDLE_SECONDS
        with self._losing_on_error():
            while self.server.loss is None:
                self._start_ready(seconds)
                seconds = self._resume_jobs()

    def abandon(self, failure: Failure) -> None:
        with self._session.changing():
            self.intake.loss = failure
            self.schedule.abandon(failure, self.intake.table.values())
            for executor in (self, *self._session.by_task.values()):
                executor.schedule.ready.put(None)

    def usage(self) -> pb.Usage:
        with self._session.changing():
            values = [entry.value for entry in self.intake.table.values()]
        usage = pb.Usage(tensors=len(values), bytes=sum(x.spec.nbytes for x in values if _is_data(x) and x.handle))
        usage.MergeFrom(self.peer_traffic)
        return usage

    @contextlib.contextmanager
    def _losing_on_error(self) -> Iterator[None]:
        try:
            yield
        except CallFailed as failed:
            self.server.lose(str(failed))
        except Exception as error:
            self.server.lose(f"the client failed to drive it: {error!r}")

    def _start_ready(self, seconds: float) -> None:
        ready = self.schedule.ready
        try:
            task = get_within(ready, min(seconds, _RELEASE_SECONDS) if self.server.garbage else seconds)
        except queue.Empty:
            self._request.flush()
            return
        for _ in range(min(ready.qsize(), _TASKS_PER_ROUND)):
            self._start(task)
            task = ready.get()
        self._start(task)
        del task
        self._request.flush_if_due()

    def _start(self, task: Task | None) -> None:
        if task is None:
            return
        if task.has_ended or task.has_failed():
            self._request.complete(task)
        elif task.action.waits:
            self._jobs[task] = self._areas.run(self._job(task))
        elif task.action.is_aside:
            self._queue_copy(task)
        else:
            with self._running(task):
                values = self._read(task) if task.action is READ else translate(self._request, task.operands)
                self._finish(task, values)

    def _resume_jobs(self) -> float:
        """Advances each job by one step, and returns the seconds until one wants to go on."""
        seconds, count = IDLE_SECONDS, len(self._jobs)
        for task, job in list(self._jobs.items()):
            with self._running(task):
                try:
                    seconds, count = min(seconds, next(job)), count - 1
                except StopIteration as stop:
                    self._finish(task, stop.value)
        self._request.flush_if_due()
        return 0.0 if count else seconds  # A job that has ended may have unblocked another.

    @contextlib.contextmanager
    def _running(self, task: Task) -> Iterator[None]:
        self._request.task = task
        try:
            yield
            return
        except CallFailed:
            raise
        except Abandoned:
            pass
        except copies.Unreachable as error:
            task.fail(UnavailableError(str(error)), error.task)
        except Exception as error:
            task.fail(error)
        self._finish(task, ())

    def _finish(self, task: Task, values: Sequence[Any]) -> None:
        if task.failure is None:
            for entry, value in zip(task.outputs, values or [TRUE], strict=False):
                entry.value = value
        self._jobs.pop(task, None)
        self._request.complete(task)

    def _end(self, tasks: list[Task]) -> None:
        if not tasks:
            return
        with self._session.changing():
            for task in tasks:
                if task.action is READ:
                    self._answer(task)
                self.schedule.end(task)

    def _job(self, task: Task) -> Job:
        def mark_stalled() -> None:
            if not task.is_stalled:
                with self._session.changing():
                    stall(task)

        return Job(task, self._request, mark_stalled)

    def _queue_copy(self, task: Task) -> None:
        (entry,) = task.inputs
        if entry.value.server is None:  # The value is a constant on the client, such as an op's completion.
            self._finish(task, [entry.value])
            return
        waiting = self._copies.setdefault(entry.value.server.task, deque())
        waiting.append(task)
        if len(waiting) <= _COPIES_AT_ONCE:
            self._jobs[task] = self._copy(task, waiting)

    def _copy(self, task: Task, waiting: deque[Task]) -> Waiting[Sequence[Remote]]:
        x = task.inputs[0].value
        try:
            copy = yield from copies.copy(self._job(task), x)
        finally:
            waiting.remove(task)
            if len(waiting) >= _COPIES_AT_ONCE:
                self._jobs[waiting[_COPIES_AT_ONCE - 1]] = self._copy(waiting[_COPIES_AT_ONCE - 1], waiting)
        self.peer_traffic.peer_bytes_received += x.spec.nbytes
        with self._session.changing():
            self._session.by_task[x.server.task].peer_traffic.peer_bytes_sent += x.spec.nbytes
        return [copy]

    def _read(self, task: Task) -> list[Any]:
        x, answer = task.inputs[0].value, pb.Answer(read=task.read)
        if not _is_data(x):
            if task.read > 0:
                raise InvalidArgumentError("a resource handle has no value to read. Use it as an op's input")
            return [answer]
        answer.dtype = codec.encode_dtype(x.dtype)
        answer.shape.extend(x.shape)
        if task.read > 0 and x.spec.nbytes <= INLINE_BYTES:
            answer.content = content_of(x.operand.tensor if x.handle is None else self._request.fetch(x), x.spec)
        return [answer]

    def _answer(self, task: Task) -> None:
        if task.failure is None:
            self.schedule.reply.answers.append(task.outputs[0].value)
        else:
            self.schedule.reply.answers.add(read=task.read, failure=task.failure.to_proto())


def _is_data(value: Any) -> bool:
    return isinstance(value, Remote) and value.dtype != dtypes.RESOURCE
