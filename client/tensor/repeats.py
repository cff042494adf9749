"""Recognizes a call that has been checked before, at a fraction of the cost of checking it."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from teletensor.client.tensor.tensor import Tensor
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.registry import Op

_PLAIN = (str, bytes, int, float, type, np.dtype, type(None))


def describe_inputs(op: Op, inputs: Sequence[Any], signature: list[Hashable]) -> list[Any] | None:
    """Adds to `signature` all about the inputs that a plan depends on, and gives them flat.

    Gives None unless they are tensors and NumPy values, which need no conversion.
    """
    if len(inputs) != len(op.inputs):
        return None
    flat = []
    for arg, given in zip(op.inputs, inputs, strict=True):
        if not arg.is_list:
            given = (given,)
        elif type(given) is list:
            signature.append(len(given))
        else:
            return None
        for item in given:
            if type(item) is Tensor and not arg.is_const:
                handle = item._value or item._handle
                signature += (handle.spec, handle.device, handle.resource)
            elif (type(item) is np.ndarray and item.dtype.isnative) or isinstance(item, np.generic):
                signature += (item.dtype, item.shape, arg.is_const and item.tobytes())
            else:
                return None
            flat.append(item)
    return flat


def describe_attrs(attrs: Attrs) -> Hashable | None:
    """For attrs as users set them: 1, 1.0 and True are equal, but not equally valid. None unless all are plain."""
    signature: list[Any] = []
    for name, value in attrs.items():
        is_list = type(value) is list or type(value) is tuple
        signature += (name, is_list)
        for item in value if is_list else (value,):
            if not isinstance(item, _PLAIN):
                return None
            signature += (type(item), item)
    return tuple(signature)
