"""Checks of values that may be on a worker, without a wait for them."""

from teletensor.client.arrays.arguments import Array, is_on_older_worker
from teletensor.client.arrays.calls import call
from teletensor.client.tensor.operand import Operand
from teletensor.common.errors import InvalidArgumentError


def required(x: Array, condition: Array, message: str) -> Array:
    """`x`, if all of `condition` is true. Otherwise an error: at once for NumPy values, and else in place of `x`."""
    if isinstance(condition, Operand) and not is_on_older_worker(condition):
        return call("ArrayRequire", x, condition, message=message)
    if not condition.all():
        raise InvalidArgumentError(message)
    return x
