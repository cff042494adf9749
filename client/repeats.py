"""Recognizes a call of `execute` that has been checked before, at a fraction of the cost of checking it."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.handles import Handle
from teletensor.client.tensor import Tensor
from teletensor.common.ops.attrs import Attrs

_PLAIN = (str, bytes, int, float, type, np.dtype, type(None))


class Call(NamedTuple):
    """Calls of one op with equal signatures have the same plan."""

    signature: list[Hashable]
    handles: list[Handle]


def call_on_tensors(inputs: Sequence[Any], attrs: Attrs) -> Call | None:
    """Gives None unless all inputs are tensors, or lists of them, and all attrs are plain values, or lists of them."""
    signature: list[Any] = []
    handles = []
    for given in inputs:
        is_list = type(given) is list
        signature.append(is_list)
        for item in given if is_list else (given,):
            if type(item) is not Tensor:
                return None
            handle = item._handle
            handles.append(handle)
            signature += (handle.spec, handle.device, handle.resource)
    for name, value in attrs.items():
        is_list = type(value) is list or type(value) is tuple
        signature += (name, is_list)
        for item in value if is_list else (value,):
            if not isinstance(item, _PLAIN):
                return None
            signature += (type(item), item)  # 1, 1.0 and True are equal, but not equally valid.
    return Call(signature, handles)
