"""`nditer`, which visits elements in their order in memory. A plain download would be row-major."""

import itertools
from typing import Any

import numpy as np

from teletensor.client.ndarray import orders
from teletensor.client.ndarray.tensor import Tensor
from teletensor.common.errors import InvalidArgumentError


class _AnyIterator(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, np.nditer)

    def __call__(
        cls,
        op: Any,
        flags: Any = None,
        op_flags: Any = None,
        op_dtypes: Any = None,
        order: Any = "K",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        operands = list(op) if isinstance(op, list | tuple) else [op]
        flags_of_each = op_flags if op_flags and not isinstance(op_flags[0], str) else itertools.repeat(op_flags or ())
        for index, (operand, uses) in enumerate(zip(operands, flags_of_each, strict=False)):
            if not isinstance(operand, Tensor):
                continue
            if "readwrite" in uses or "writeonly" in uses:
                raise InvalidArgumentError(
                    "nditer cannot write to a tensor. Loop over np.ndindex(x.shape) and assign to x[index], or "
                    "iterate over a = x.numpy() and then assign x[...] = a."
                )
            if (letter := orders.order_letter(order, "K")) in "KA":
                orders.warn_unless_known(operand, letter)
            operands[index] = _download_in_own_order(operand)
        return np.nditer(operands, flags, op_flags, op_dtypes, order, *args, **kwargs)


class nditer(metaclass=_AnyIterator):
    """Makes NumPy's iterator, but refuses to write to a tensor, and warns if the order could differ from NumPy's."""


def _download_in_own_order(x: Tensor) -> Any:
    """Its strides have the signs and the order of the tensor's."""
    if x.ndim == 0:
        return np.array(x)
    strides = orders.layout_of(x).strides
    steps = tuple(slice(None, None, -1 if stride < 0 else 1) if stride else slice(1) for stride in strides)
    axes = sorted(range(x.ndim), key=lambda axis: -abs(strides[axis]))
    stored = np.array(x[steps].transpose(axes), order="C")
    return np.broadcast_to(stored.transpose(np.argsort(axes))[steps], x.shape)
