"""Turns failures into exceptions, and remembers those that no caller has seen yet."""

from collections import OrderedDict
from collections.abc import Collection, Mapping

from teletensor.client.support import callsite
from teletensor.common.device_names import parse_device_name
from teletensor.common.errors import Error, error_class
from teletensor.common.failure import Failure

_REMEMBERED = 1024
_SHOWN = 5


class FailureLog:
    """A failure's notice and a read of its dependent may come from different workers, so either may be first.

    Failures are keyed by their cause: the id of an op, or the name of a lost task. The log has no lock, since a signal
    handler may wait for a stream's thread while the caller that it interrupted is in here. Each step is a single dict
    or set operation, and `_reported` overrules `_unreported`.
    """

    def __init__(self, addresses: Mapping[str, object]) -> None:
        self._addresses = addresses
        self._unreported: dict[int | str, Failure] = {}
        self._reported: OrderedDict[int | str, None] = OrderedDict()
        self._overflow: Failure | None = None  # The last failure for which there was no room.
        # Once a task is both lost and blamed in a raised error, whatever else fails for that loss is not reported.
        self._lost: set[str] = set()
        self._blamed: set[str] = set()
        self._returns: dict[str, int] = {}  # The last op that an earlier loss of each task can have failed.
        self._known_until: dict[str, int] = {}  # The same, for the last loss that was blamed.

    def notice(self, failure: Failure) -> None:
        if not failure.op_id:
            self._lost.add(failure.lost_task)
        if _cause(failure) in self._reported:
            return
        if failure.op_id and len(self._unreported) >= _REMEMBERED:
            self._overflow = failure
        else:
            self._unreported[_cause(failure)] = failure

    def report(self, failure: Failure) -> Error:
        """Returns the exception to raise."""
        self._mark_reported(failure)
        return self._exception(failure)

    def dismiss(self, op_id: int) -> None:
        """If this op has failed, or fails later, no `sync` raises that."""
        self._forget(op_id)

    def take_unreported(self, but_loss_of: Collection[str] = ()) -> Error | None:
        """The earliest failure that was never raised, with the others as its notes."""
        known_losses = self._lost & self._blamed
        overflow, self._overflow = self._overflow, None
        # Of two threads that sync at once, only the one that pops a failure raises it.
        taken = filter(None, [self._unreported.pop(cause, None) for cause in self._unreported.copy()])
        failures = sorted((it for it in taken if _cause(it) not in self._reported), key=lambda it: it.op_id)
        failures += [overflow] if overflow else []
        failures = [it for it in failures if not 0 < it.op_id <= self._known_until.get(it.lost_task, 0)]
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
        """The worker is back, so its next loss is reported again."""
        self._reported.pop(task, None)
        self._returns[task] = last_op_id
        if task in self._blamed:
            self._known_until[task] = last_op_id
            self._unreported.pop(task, None)
        self._lost.discard(task)
        self._blamed.discard(task)

    def _mark_reported(self, failure: Failure) -> None:
        self._forget(_cause(failure))
        if not 0 < failure.op_id <= self._returns.get(failure.lost_task, 0):
            self._blamed.add(failure.lost_task)

    def _forget(self, cause: int | str) -> None:
        self._reported[cause] = None
        self._unreported.pop(cause, None)
        if len(self._reported) > _REMEMBERED:
            self._reported.popitem(last=False)

    def _exception(self, failure: Failure) -> Error:
        message = failure.message.rstrip(".") + "."
        if failure.op_id:
            address = self._addresses.get(parse_device_name(failure.device).task_name)
            origin = f"op {failure.op_id}, issued at {callsite.describe(failure.source)}"
            message = f"{failure.op_type} ({origin}) failed on {failure.device} at {address}: {message}"
        if failure.spoils:
            message += " This has spoilt a tensor that was being written to. tt.recover gives back its last good value."
        return error_class(failure.code, failure.kind)(message)


def _cause(failure: Failure) -> int | str:
    return failure.op_id or failure.lost_task
