"""`np.nditer` visits elements in their order in memory, and takes a tensor as any C function does: by `__array__`.

A download is row-major, and programs rely on that. So it takes the tensor's own order only in code that names `nditer`.
"""

from types import FrameType
from typing import Any

import numpy as np

from teletensor.client.ndarray import orders
from teletensor.client.tensor.implicit import watched
from teletensor.common.dtypes import HostArray

_ITERATORS = frozenset({"nditer", "nested_iters"})


def iterates(frame: FrameType) -> bool:
    return not _ITERATORS.isdisjoint(frame.f_code.co_names)


def in_own_order(x: Any) -> HostArray:
    """A download whose strides have the signs and the order of the tensor's."""
    strides = orders.layout_of(x).strides
    steps = tuple(slice(None, None, -1 if stride < 0 else 1) if stride else slice(1) for stride in strides)
    axes = sorted(range(x.ndim), key=lambda axis: -abs(strides[axis]))
    stored = watched(np.array(x[steps].transpose(axes), order="C"), x, insists=True)
    array = stored.transpose(np.argsort(axes))[steps]
    return array if array.shape == x.shape else np.broadcast_to(array, x.shape)
