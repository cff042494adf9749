"""Request parsing and error reporting for the worker's gRPC services."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from teletensor.common import errors
from teletensor.common.failure import Failure, is_shortage
from teletensor.common.transport import FINAL

M = TypeVar("M", bound=Message)


def parsed(kind: type[M], message: bytes) -> M:
    """If gRPC did the parsing, a malformed message would be an internal error, with a traceback in the log."""
    try:
        return kind.FromString(message)
    except DecodeError:
        raise errors.InvalidArgumentError(f"a message is not a valid {kind.__name__}") from None


@contextlib.contextmanager
def as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, errors.Error) or is_shortage(error)):
            raise
        failure = Failure.of(error)
        context.set_trailing_metadata((FINAL,))
        context.abort(errors.error_class(failure.code).code, failure.message[:1000])
