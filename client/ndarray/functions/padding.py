"""`pad`."""

from typing import Any

import numpy as np

from teletensor.client.arrays.arguments import Array, array_like
from teletensor.client.arrays.calls import call
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common.errors import UnimplementedError


@implements(np.pad)
def pad(array: Array, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Array:
    if mode != "constant" or type(constant_values) not in WEAK_TYPES or array_like(pad_width).dtype.kind != "i":
        raise UnimplementedError("Tensors are padded with one Python number only.")
    widths = np.broadcast_to(np.asarray(pad_width, np.int64), (array.ndim, 2))
    return call("PadV2", array, widths, np.asarray(constant_values, array.dtype))
