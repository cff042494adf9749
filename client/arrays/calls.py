"""What the array API is built from: ops on operands of any kind, in the session or graph that they belong to."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.operand import Operand, apply_ufunc, cast_all, evaluator_of
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops import OPS


def call(op_type: str, /, *inputs: Any, device: DeviceLike | None = None, **attrs: Any) -> Any:
    """An op's first output. Inputs are as for `EagerSession.execute`, and a tuple of integers is an int64 vector."""
    return _outputs(op_type, inputs, device, attrs)[0]


def call_all(op_type: str, /, *inputs: Any, device: DeviceLike | None = None, **attrs: Any) -> list[Any]:
    return _outputs(op_type, inputs, device, attrs)


def elementwise(ufunc: np.ufunc, *operands: Any) -> Any:
    """One of `ufuncs.FUNCTIONS`, with NumPy's promotion."""
    if evaluator := evaluator_of(operands):
        return apply_ufunc(ufunc, operands, evaluator)
    return elementwise(ufunc, operand(operands[0]), *operands[1:])


def operand(value: Any) -> Any:
    """`value` if it is a tensor, a variable or a graph's output, and otherwise its upload."""
    return value if isinstance(value, Operand) else evaluator_for(None).put(value)


def cast_together(op_type: str, operands: Sequence[Any], dtype: DType) -> list[Any]:
    """The inputs of one op, all as `dtype`. NumPy and Python values stay on the host, as arrays."""
    return cast_all(op_type, operands, [dtype] * len(operands), evaluator_of(operands) or evaluator_for(None))


def _outputs(op_type: str, inputs: Sequence[Any], device: DeviceLike | None, attrs: dict[str, Any]) -> list[Any]:
    given: list[Any] = []
    items: list[Any] = []
    for item in inputs:
        given.append(_vector(item) if type(item) is tuple else item)
        items += item if type(item) is list else (item,)
    return (evaluator_of(items) or evaluator_for(device)).run(OPS[op_type], given, attrs, device)


@functools.lru_cache(maxsize=4096)
def _vector(values: tuple[int, ...]) -> HostArray:
    vector = np.array(values, np.int64)
    vector.flags.writeable = False
    return vector
