"""What the array API is built from: ops on operands of any kind, in the session or graph that they belong to."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.arrays.data_types import result_type
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.tensor.indexing import holds_operands as holds_operands
from teletensor.client.tensor.narrowing import checked_on_worker
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.operand import Evaluator, Operand, apply_ufunc, cast_all, evaluator_of, run_op
from teletensor.client.tensor.values import on_host
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops import OPS


def call(op_type: str, /, *inputs: Any, device: DeviceLike | None = None, **attrs: Any) -> Any:
    """An op's first output. Inputs are as for `EagerSession.execute`, and a tuple of integers is an int64 vector."""
    given, evaluator = _prepared(inputs, device)
    return run_op(evaluator, op_type, *given, device=device, **attrs)


def call_all(op_type: str, /, *inputs: Any, device: DeviceLike | None = None, **attrs: Any) -> list[Any]:
    given, evaluator = _prepared(inputs, device)
    return evaluator.run(OPS[op_type], given, attrs, device)


def elementwise(ufunc: np.ufunc, *operands: Any) -> Any:
    """One of `ufuncs.FUNCTIONS`, with NumPy's promotion."""
    if evaluator := evaluator_of(operands):
        return apply_ufunc(ufunc, operands, evaluator)
    return elementwise(ufunc, operand(operands[0]), *operands[1:])


def operand(value: Any) -> Any:
    """`value` if it is a tensor, a variable or a graph's output, and otherwise its upload."""
    if isinstance(value, Operand):
        return value
    return stacked(value) if holds_operands(value) else evaluator_for(None).put(value)


def stacked(items: Any, dtype: DType | None = None) -> Any:
    """Nested lists that hold tensors, as one tensor."""
    parts = [
        item if isinstance(item, Operand) else stacked(item, dtype) if holds_operands(item) else on_host(item, dtype)
        for item in items
    ]
    if dtype is not None:
        parts = [checked_on_worker(part, dtype) for part in parts]
    return call("Pack", cast_together("Pack", parts, result_type(*parts) if dtype is None else dtype))


def cast_together(op_type: str, operands: Sequence[Any], dtype: DType) -> list[Any]:
    """The inputs of one op, all as `dtype`. NumPy and Python values stay on the host, as arrays."""
    return cast_all(op_type, operands, [dtype] * len(operands), evaluator_of(operands) or evaluator_for(None))


def _prepared(inputs: Sequence[Any], device: DeviceLike | None) -> tuple[list[Any], Evaluator]:
    given, evaluator = [], None
    for item in inputs:
        if type(item) is tuple:
            item = _vector(item)
        elif found := item.evaluator if isinstance(item, Operand) else type(item) is list and evaluator_of(item):
            evaluator = found if evaluator is None or found.defers else evaluator
        given.append(item)
    return given, evaluator or evaluator_for(device)


@functools.lru_cache(maxsize=4096)
def _vector(values: tuple[int, ...]) -> HostArray:
    vector = np.array(values, np.int64)
    vector.flags.writeable = False
    return vector
