"""A failure as data: it replaces the outputs of a failed op, and is sent to whoever reads them."""

import dataclasses
from typing import Any, Self

from teletensor.common import errors
from teletensor.protos import worker_pb2

_MAX_MESSAGE_CHARS = 4000
NO_THREAD = "the worker cannot start a thread: it has run out of memory or of threads. Drop tensors, or close sessions"


def is_shortage(error: BaseException) -> bool:
    """Whether the system has refused memory or a thread. Python has no class for the latter."""
    return isinstance(error, MemoryError) or (type(error) is RuntimeError and str(error) == "can't start new thread")


@dataclasses.dataclass(frozen=True, slots=True)
class Failure:
    """Unlike an exception, a failure has no traceback, so it keeps no tensors alive."""

    code: int
    message: str
    op_id: int = 0
    op_type: str = ""
    device: str = ""
    source: int = 0
    lost_task: str = ""
    kind: str = ""
    spoils: bool = False  # It has failed a write.
    cancelled_before: int = 0  # Its cause is that the client has cancelled the ops below this id.

    @classmethod
    def of(cls, error: Exception, lost_task: str = "") -> Self:
        if isinstance(error, MemoryError) and not isinstance(error, errors.Error):
            error = errors.ResourceExhaustedError(f"the worker is out of memory ({error}). Drop tensors, or use less")
        elif is_shortage(error) and not isinstance(error, errors.Error):
            error = errors.ResourceExhaustedError(NO_THREAD)
        elif type(error) is ValueError and str(error).startswith("array is too big"):
            # NumPy's error for a size that overflows. No shape rule can foresee a size that depends on data.
            error = errors.InvalidArgumentError("the result has more elements than any machine can address")
        elif not isinstance(error, errors.Error):
            error = errors.InternalError(f"unexpected {type(error).__name__}: {error}")
        message = str(error)[:_MAX_MESSAGE_CHARS]
        return cls(error.code.value[0], message, lost_task=lost_task, kind=type(error).__name__)

    @property
    def cause(self) -> "Failure":
        """What a dependent inherits of it."""
        return self

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS}

    def blaming(self, op_id: int, op_type: str, device: str, source: int) -> Self:
        return dataclasses.replace(self, op_id=op_id, op_type=op_type, device=device, source=source)

    def to_proto(self) -> worker_pb2.Failure:
        return worker_pb2.Failure(**self.as_dict())

    @classmethod
    def from_proto(cls, message: worker_pb2.Failure) -> Self:
        return cls(*(getattr(message, name) for name in _FIELDS))


_FIELDS = [field.name for field in dataclasses.fields(Failure)]
