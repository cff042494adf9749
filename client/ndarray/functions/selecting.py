"""Reading and writing chosen elements."""

from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common.errors import UnimplementedError


@implements(np.copyto)
def copyto(dst: Array, src: Any, casting: Any = "same_kind") -> None:
    source = weak_or_array(src)
    dtype = xp.result_type(dst, source) if type(source) in WEAK_TYPES else source.dtype
    if not np.can_cast(dtype, dst.dtype, casting):
        raise UnimplementedError(f"{dtype} is not copied to {dst.dtype} with {casting!r} casting.")
    dst[...] = source
