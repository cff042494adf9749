"""What becomes of the ops that a client's `cancel_all` has overtaken."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from teletensor.common.errors import CancelledError
from teletensor.common.failure import Failure
from teletensor.server.execution.entries import Entry, Pending

Op = TypeVar("Op")

CANCELLED_BY_CLIENT = CancelledError("session.cancel() was called before it had run")
CANCELLATION = Failure.of(CANCELLED_BY_CLIENT)


class _Cancelled:
    """Stands in for one run of an op. It still takes its turn, since a write must get its target to keep it."""

    shortcuts = SimpleNamespace(repeats=None, by_kinds=None)
    may_chain = False

    def __init__(self, op: Any, op_id: int, source: int) -> None:
        self._op = op
        # A failure that names its op is not reported, and the client has asked for this one.
        self._failure = CANCELLATION.blaming(op_id, op.op_type, op.device_name, source)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def run(self, inputs: Sequence[Entry]) -> list[Entry] | None:
        if any(type(value) is Pending for value, _ in inputs):
            return None
        outputs: list[Entry] = self._op.failed(self._failure, inputs, self._failure.op_id)
        return outputs


def cancelled(op: Op, op_id: int, source: int) -> Op:
    is_due = getattr(op, "is_cancellable", True) and not isinstance(op, _Cancelled)
    return cast(Op, _Cancelled(op, op_id, source)) if is_due else op
