"""What becomes of the ops that a client's `cancel_before` has overtaken."""

import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar, cast

from teletensor.common.errors import CancelledError
from teletensor.common.failure import Failure
from teletensor.server.execution.entries import Entry, Pending


class _Named(Protocol):
    op_type: str
    device_name: str


Op = TypeVar("Op", bound=_Named)

_CANCELLATION = Failure.of(CancelledError("session.cancel() was called before it had run"))


class _Cancelled:
    """Stands in for one run of an op. It still takes its turn, since a write must get its target to keep it."""

    shortcuts = SimpleNamespace(repeats=None, by_kinds=None)
    may_chain = False

    def __init__(self, op: Any, failure: Failure) -> None:
        self._op = op
        self._failure = failure

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def run(self, inputs: Sequence[Entry]) -> list[Entry] | None:
        if any(type(value) is Pending for value, _ in inputs):
            return None
        outputs: list[Entry] = self._op.failed(self._failure, inputs, self._failure.op_id)
        return outputs


class Cancellation:
    """The client has cancelled the ops whose ids are below `before`, unless they had started."""

    def __init__(self) -> None:
        self.before = 0

    def failure(self) -> Failure:
        return dataclasses.replace(_CANCELLATION, cancelled_before=self.before)

    def applied_to(self, op: Op, op_id: int, source: int) -> Op:
        """The op itself, or its stand-in."""
        if op_id >= self.before or isinstance(op, _Cancelled) or not getattr(op, "is_cancellable", True):
            return op
        # A failure that names its op is not reported, and the client has asked for this one.
        return cast(Op, _Cancelled(op, self.failure().blaming(op_id, op.op_type, op.device_name, source)))
