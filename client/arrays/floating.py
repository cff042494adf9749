"""Arguments of the functions that compute in floating point, and take integers and booleans as float64."""

from typing import Any

from teletensor.client.arrays.arguments import Array
from teletensor.client.arrays.calls import cast_together, operand
from teletensor.client.arrays.data_types import result_type
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.tensor.operand import Operand
from teletensor.common import dtypes


def floating(x: Array) -> Array:
    x = operand(x)
    return x.astype(dtypes.FLOAT64) if x.dtype.kind in "biu" else x


def floating_together(op_type: str, *given: Any) -> list[Array]:
    """The inputs of one op, in their common dtype. Host values stay on the host."""
    if all(isinstance(x, Operand) and x.dtype is given[0].dtype for x in given) and given[0].dtype.kind in "fc":
        return list(given)
    items = list(map(weak_or_array, given))
    dtype = result_type(*items, dtypes.BOOL)
    return cast_together(op_type, items, dtypes.FLOAT64 if dtype.kind in "biu" else dtype)
