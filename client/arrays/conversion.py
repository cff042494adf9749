"""Tensors from values that exist already: on the client, in another library, or in another dtype or place."""

from typing import Any

import numpy as np

from teletensor.client.arrays.arguments import Array, placed
from teletensor.client.arrays.calls import call, holds_operands, operand, stacked
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.scalars import is_scalar, scalar_if
from teletensor.client.tensor.values import on_host
from teletensor.common.dlpack import import_bfloat16
from teletensor.common.dtypes import as_dtype
from teletensor.common.errors import InvalidArgumentError

DLPACK_CPU = (1, 0)


def asarray(obj: Any, /, *, dtype: Any = None, device: DeviceLike | None = None, copy: bool | None = None) -> Array:
    """Lists may hold tensors, which are stacked on the worker."""
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, Operand):
        result = obj if device is None else _moved(obj, device)
        if dtype is not None and dtype != obj.dtype:
            with placed(device):
                result = result.astype(dtype)
        if result is obj and (copy or (copy is None and isinstance(obj, Remote) and is_scalar(obj.resolved()))):
            with placed(device):
                result = obj.copy()
        if result is not obj and copy is False:
            raise InvalidArgumentError(f"{obj!r} cannot change its dtype or device without a copy.")
        return result if result is obj else scalar_if(False, result)
    if copy is False:
        raise InvalidArgumentError("A value on the client cannot reach a worker without a copy.")
    if holds_operands(obj):
        with placed(device):
            return stacked(obj, dtype)
    return evaluator_for(device).put(on_host(obj, dtype), device)


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: DeviceLike | None = None) -> Array:
    if device is None:
        return operand(x).astype(dtype, copy=copy)
    return asarray(operand(x), dtype=as_dtype(dtype), device=device, copy=copy or None)


def from_dlpack(x: Any, /, *, device: DeviceLike | None = None, copy: bool | None = None) -> Array:
    """A tensor stays on its worker. Anything else is uploaded, by way of the client's memory."""
    if isinstance(x, Operand):
        return asarray(x, device=device, copy=copy)
    if copy is False:
        raise InvalidArgumentError("A value on the client cannot reach a worker without a copy.")
    if (array := x if isinstance(x, np.ndarray) else import_bfloat16(x)) is not None:
        return asarray(array, device=device)
    is_in_memory = x.__dlpack_device__()[0] == DLPACK_CPU[0]
    return asarray(np.from_dlpack(x) if is_in_memory else np.from_dlpack(x, device="cpu"), device=device)


def _moved(x: Array, device: DeviceLike) -> Array:
    if hasattr(x, "to_device"):
        return x.to_device(device)
    return x if getattr(x, "device", None) is device else call("Identity", x, device=device)
