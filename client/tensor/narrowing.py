"""NumPy checks that a scalar fits the signed integers that it is stored in. Other conversions wrap around."""

from typing import Any

import numpy as np

from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.interpreter import is_tracing
from teletensor.client.tensor.operand import cast, lower_and_run, run_op
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError


def is_checked(source: DType, target: DType) -> bool:
    return target.kind == "i" and source.kind in "iuf" and not dtypes.can_cast(source, target, "safe")


def checked_on_worker(value: Any, dtype: DType) -> Any:
    """A scalar tensor that needs the check, as `dtype` or else as a failure. Any other value is returned as it is."""
    if not (isinstance(value, Remote) and is_checked(value.dtype, dtype) and value.known_shape == ()):
        return value
    evaluator, device = value.evaluator, value.region.type.device
    if not value.settled_as_scalar() or (is_tracing() and not device.is_current):
        return value
    whole = lower_and_run(np.trunc, [value], evaluator, device) if value.dtype.kind == "f" else value
    narrow = cast(value, dtype, evaluator, device)
    fits = lower_and_run(np.equal, [narrow, whole], evaluator, device)
    message = f"this {value.dtype} scalar is NaN, infinite or out of range, so it cannot be stored as {dtype}"
    if device.is_current:
        return run_op(evaluator, "ArrayRequire", narrow, fits, message=message, device=device)
    if not fits:  # An older worker lacks that op, so the client waits for the answer.
        raise InvalidArgumentError(message)
    return narrow
