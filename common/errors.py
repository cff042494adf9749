"""Typed errors: one class per gRPC status code, each also the built-in that Python code expects."""

import errno
from typing import ClassVar

from grpc import StatusCode
from numpy.exceptions import AxisError
from numpy.linalg import LinAlgError as NumpyLinAlgError

from teletensor.common.text import printable


class Error(Exception):
    """The base of everything that teletensor raises."""

    code: ClassVar[StatusCode] = StatusCode.UNKNOWN

    def __str__(self) -> str:
        """One line of printable text, even if it quotes names with control characters."""
        return printable(super().__str__())


class CancelledError(Error):
    """The work was cancelled, for example by closing its session."""

    code = StatusCode.CANCELLED


class UnknownError(Error):
    """A failure that came with no better code."""


class InvalidArgumentError(Error, ValueError):
    """A wrong dtype, shape, attr, device or value."""

    code = StatusCode.INVALID_ARGUMENT


class InvalidTypeError(InvalidArgumentError, TypeError):
    """An invalid argument for which NumPy would raise `TypeError`."""


class InvalidAxisError(InvalidArgumentError, AxisError):
    """An axis that the tensor does not have. Like NumPy's `AxisError`, it is also an `IndexError`."""


class LinAlgError(InvalidArgumentError, NumpyLinAlgError):
    """A matrix is singular or not positive definite, or its factorisation did not converge."""


class OperatorError(InvalidArgumentError, RuntimeError):
    """One of PyTorch's operators refused its arguments. Like PyTorch's own error, it is a `RuntimeError`."""


class DeadlineExceededError(Error, TimeoutError):
    """A timeout passed."""

    code = StatusCode.DEADLINE_EXCEEDED


class NotFoundError(Error, LookupError):
    """No op or resource has that name."""

    code = StatusCode.NOT_FOUND


class AlreadyExistsError(Error):
    """The name or id is taken."""

    code = StatusCode.ALREADY_EXISTS


class PermissionDeniedError(Error, PermissionError):
    """The caller is known, but may not do this."""

    code = StatusCode.PERMISSION_DENIED


class ResourceExhaustedError(Error, MemoryError):
    """Memory or a stated limit ran out."""

    code = StatusCode.RESOURCE_EXHAUSTED


class FailedPreconditionError(Error, RuntimeError):
    """The session, builder or resource is not in a state that allows this."""

    code = StatusCode.FAILED_PRECONDITION


class AbortedError(Error):
    """The work was abandoned before it finished."""

    code = StatusCode.ABORTED


class OutOfRangeError(Error, IndexError):
    """An index lies past the end, or a closed staging area is empty."""

    code = StatusCode.OUT_OF_RANGE


class UnimplementedError(Error, NotImplementedError):
    """The request is well formed, but not supported."""

    code = StatusCode.UNIMPLEMENTED


class InternalError(Error, RuntimeError):
    """A bug in teletensor."""

    code = StatusCode.INTERNAL


class UnavailableError(Error, ConnectionError):
    """A worker cannot be reached, or was lost."""

    code = StatusCode.UNAVAILABLE


class DataLossError(Error):
    """Data arrived incomplete, or a failed write left a tensor half overwritten."""

    code = StatusCode.DATA_LOSS


class UnauthenticatedError(Error, PermissionError):
    """The token is missing or wrong."""

    code = StatusCode.UNAUTHENTICATED


class FileMissingError(NotFoundError, FileNotFoundError):
    """The worker has no such file."""

    errno = errno.ENOENT


class FolderError(InvalidArgumentError, IsADirectoryError):
    """The path names a folder, where a file is needed."""

    errno = errno.EISDIR


class DiskFullError(ResourceExhaustedError, OSError):
    """The worker's disk, or its quota, has no room for the file."""

    errno = errno.ENOSPC


class FileSystemError(FailedPreconditionError, OSError):
    """The worker's file system failed for some other reason."""


_BY_NUMBER: dict[int, type[Error]] = {kind.code.value[0]: kind for kind in Error.__subclasses__()}


def error_class(status_number: int, name: str = "") -> type[Error]:
    """The status code's class, or its subclass of that name if there is one."""
    general = _BY_NUMBER.get(status_number, UnknownError)
    return next((kind for kind in general.__subclasses__() if kind.__name__ == name), general)
