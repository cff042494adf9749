"""Turns failures into exceptions, and remembers those that nobody has seen yet."""

import threading
from collections.abc import Collection, Mapping

from teletensor.client import sources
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

    def notice(self, failure: Failure) -> None:
        with self._lock:
            if _cause(failure) not in self._reported and len(self._unreported) < _REMEMBERED:
                self._unreported.setdefault(_cause(failure), failure)

    def report(self, failure: Failure) -> Error:
        """Gives the exception to raise."""
        with self._lock:
            self._mark_reported(failure)
        return self._exception(failure)

    def take_unreported(self, but_loss_of: Collection[str] = ()) -> Error | None:
        """The earliest failure that was never raised, with the others as its notes."""
        with self._lock:
            failures = sorted(self._unreported.values(), key=lambda failure: failure.op_id)
            for failure in failures:
                self._mark_reported(failure)
        errors = [self._exception(item) for item in failures if item.op_id or item.lost_task not in but_loss_of]
        for other in errors[1:_SHOWN]:
            errors[0].add_note(f"Also failed: {other}")
        if len(errors) > _SHOWN:
            errors[0].add_note(f"At least {len(errors) - _SHOWN} more ops failed.")
        return errors[0] if errors else None

    def renew_lock(self) -> None:
        """For a forked child, in which the thread that held the lock does not exist."""
        self._lock = threading.Lock()

    def _mark_reported(self, failure: Failure) -> None:
        self._unreported.pop(_cause(failure), None)
        self._reported[_cause(failure)] = None
        if len(self._reported) > _REMEMBERED:
            del self._reported[next(iter(self._reported))]

    def _exception(self, failure: Failure) -> Error:
        message = failure.message.rstrip(".") + "."
        if failure.op_id:
            address = self._addresses.get(parse_device_name(failure.device).task_name)
            origin = f"op {failure.op_id}, issued at {sources.describe(failure.source)}"
            message = f"{failure.op_type} ({origin}) failed on {failure.device} at {address}: {message}"
        return error_class(failure.code)(message)


def _cause(failure: Failure) -> int | str:
    """Everything that fails for the loss of one worker has one cause."""
    return failure.lost_task or failure.op_id
