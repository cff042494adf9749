"""Turns failures into exceptions, and remembers those that nobody has seen yet."""

import threading
from collections.abc import Collection, Mapping

from teletensor.client.support import callsite
from teletensor.common.device_names import parse_device_name
from teletensor.common.errors import Error, error_class
from teletensor.common.failure import Failure

_REMEMBERED = 1024
_SHOWN = 5


class FailureLog:
    """A failure's notice and a read of its dependent come from different workers, so either may be first."""

    def __init__(self, addresses: Mapping[str, object]) -> None:
        self._addresses = addresses
        self._lock = threading.Lock()
        self._unreported: dict[int | str, Failure] = {}
        self._reported: dict[int | str, None] = {}  # A set that knows its oldest member.
        self._overflow: Failure | None = None  # The last of those for which there was no room.
        # Once the loss of a worker has been raised, in any form, what else fails for that loss is no news.
        self._lost: set[str] = set()
        self._blamed: set[str] = set()
        self._returns: dict[str, int] = {}  # The last op that an earlier loss of each worker can have failed.

    def notice(self, failure: Failure) -> None:
        with self._lock:
            if not failure.op_id:
                self._lost.add(failure.lost_task)
            if _cause(failure) in self._reported:
                return
            if failure.op_id and len(self._unreported) >= _REMEMBERED:
                self._overflow = failure
            else:
                self._unreported[_cause(failure)] = failure

    def report(self, failure: Failure) -> Error:
        """Gives the exception to raise."""
        with self._lock:
            self._mark_reported(failure)
        return self._exception(failure)

    def dismiss(self, op_id: int) -> None:
        with self._lock:
            self._unreported.pop(op_id, None)

    def take_unreported(self, but_loss_of: Collection[str] = ()) -> Error | None:
        """The earliest failure that was never raised, with the others as its notes."""
        with self._lock:
            known_losses = self._lost & self._blamed
            failures = sorted(self._unreported.values(), key=lambda failure: failure.op_id)
            overflow, self._overflow = self._overflow, None
            failures += [overflow] if overflow else []
            for failure in failures:
                self._mark_reported(failure)
            self._blamed &= self._lost  # A worker that only its peers could not reach may yet be lost.
        news = [
            it for it in failures if it.lost_task not in known_losses and (it.op_id or it.lost_task not in but_loss_of)
        ]
        if not news:
            return None
        error = self._exception(news[0])
        for other in news[1:_SHOWN]:
            error.add_note(f"Also failed: {self._exception(other)}")
        if len(news) > _SHOWN or overflow:
            error.add_note("More ops failed than are shown here.")
        return error

    def forget_loss(self, task: str, last_op_id: int) -> None:
        """The worker is back, so losing it again will be news."""
        with self._lock:
            self._reported.pop(task, None)
            self._returns[task] = last_op_id
            self._lost.discard(task)
            self._blamed.discard(task)

    def renew_lock(self) -> None:
        """For a forked child, in which the thread that held the lock does not exist."""
        self._lock = threading.Lock()

    def _mark_reported(self, failure: Failure) -> None:
        self._unreported.pop(_cause(failure), None)
        self._reported[_cause(failure)] = None
        if not 0 < failure.op_id <= self._returns.get(failure.lost_task, 0):
            self._blamed.add(failure.lost_task)
        if len(self._reported) > _REMEMBERED:
            del self._reported[next(iter(self._reported))]

    def _exception(self, failure: Failure) -> Error:
        message = failure.message.rstrip(".") + "."
        if failure.op_id:
            address = self._addresses.get(parse_device_name(failure.device).task_name)
            origin = f"op {failure.op_id}, issued at {callsite.describe(failure.source)}"
            message = f"{failure.op_type} ({origin}) failed on {failure.device} at {address}: {message}"
        return error_class(failure.code, failure.kind)(message)


def _cause(failure: Failure) -> int | str:
    return failure.op_id or failure.lost_task
