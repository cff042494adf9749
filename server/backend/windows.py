"""What pooling and activations need beyond the array API standard."""

import numpy as np
from numpy import fmin

from teletensor.common.dtypes import HostArray

__all__ = ["fmin", "maximum_into"]


def maximum_into(target: HostArray, x: HostArray) -> None:
    """What `target += x` is to addition. `target` may be a view."""
    np.maximum(target, x, out=target)
