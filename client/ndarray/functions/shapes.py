"""Changes of shape and order."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from teletensor.client.arrays.arguments import Array
from teletensor.client.arrays.calls import operand
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.eager import Remote
from teletensor.common.errors import UnimplementedError


@implements(np.reshape)
def reshape(a: Array, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Array:
    if order not in ("C", "F"):
        raise UnimplementedError("Tensors reshape in order 'C' or 'F'.")
    return operand(a).reshape(shape, order=order, copy=copy)


@implements(np.shares_memory, np.may_share_memory)
def shares_memory(a: Array, b: Array, /) -> bool:
    """Whether a write to one could show in the other."""
    if not (isinstance(a, Remote) and isinstance(b, Remote)):
        return a is b
    regions = a.resolved(settle=True), b.resolved(settle=True)
    if regions[0].storage is not regions[1].storage:
        return False
    # NumPy's solver looks at addresses alone, so the elements need not exist.
    memory = as_strided(np.empty(1, np.int8), (regions[0].storage.size,), (1,))
    layouts = [region.layout for region in regions]
    first, second = (as_strided(memory[offset:], shape, strides) for shape, strides, offset in layouts)
    return np.shares_memory(first, second)
