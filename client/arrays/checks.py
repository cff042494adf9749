"""Errors that depend on values. They are raised where the result is read, unless the caller is ready to catch them.

NumPy raises at the call, and programs rely on that: `try: cholesky(a)` is how they ask whether a matrix is positive
definite. So a call from code with a fitting handler waits for the worker, and any other call goes on at once.
"""

from typing import Any, TypeVar

from teletensor.client.arrays.arguments import Array, is_on_older_worker
from teletensor.client.arrays.calls import call, call_all
from teletensor.client.support.handlers import caller_may_catch
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.interpreter import is_tracing
from teletensor.client.tensor.operand import Operand
from teletensor.common.errors import InvalidArgumentError, UnimplementedError

T = TypeVar("T")


def required(x: Array, holds: Array, message: str) -> Array:
    """`x`, which is a failure with the message unless all of `holds` is true."""
    if isinstance(holds, Operand) and not (_can_wait_for(holds) and is_on_older_worker(holds)):
        return settled(call("ArrayRequire", x, holds, message=message), ValueError)
    if not holds.all():
        raise InvalidArgumentError(message)
    return x


def settled(result: T, failure: type[Exception]) -> T:
    """An op's output or outputs. If the op has failed and the caller may catch that, it is raised here."""
    first: Any = result[0] if isinstance(result, tuple) else result
    if _can_wait_for(first) and caller_may_catch(failure):
        first.evaluator.dispatcher.wait(first.resolved().storage.read().handle)
    return result


def call_recent(op_type: str, /, *inputs: Any, **attrs: Any) -> list[Array]:
    """`call_all` for an op that older workers lack. They would refuse it too late for NumPy to step in."""
    if any(map(is_on_older_worker, inputs)):
        raise UnimplementedError(f"This worker has no {op_type}. Upgrade it, or work on .numpy().")
    return call_all(op_type, *inputs, **attrs)


def _can_wait_for(x: Array) -> bool:
    return isinstance(x, Remote) and not is_tracing()
