"""Runs elementwise work of several passes one block at a time, so that its temporaries stay in the cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from teletensor.common.dtypes import HostArray

LARGE = 1 << 14  # With fewer elements, setting the blocks up costs more than they save.
BLOCK = 120_000  # A temporary of 8-byte elements is still too small to count against the worker's memory.


def by_blocks(fill: Callable[..., object], dtype: DTypeLike, *operands: Any) -> HostArray:
    """Calls `fill(out, *vectors)` on matching parts of a new array and of the operands, which broadcast."""
    modes: Any = [["writeonly", "allocate"]] + [["readonly"]] * len(operands)
    types = [dtype] + [None] * len(operands)
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    with np.nditer([None, *operands], flags, modes, types, buffersize=BLOCK) as blocks:
        for vectors in blocks:
            fill(*vectors)
        return blocks.operands[0]
