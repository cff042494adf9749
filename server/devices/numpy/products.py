"""Matrix products: long ones with small results, and those of 16-bit floats, which BLAS lacks.

16-bit products are computed in float32 and rounded once. The larger 16-bit operand, usually a model's weights, is
widened a block at a time. Each block is multiplied while it is still in the cache, and no wide copy of the whole is
ever made.
"""

import math
from typing import Any

import numpy as np

from teletensor.common.dtypes import FLOAT32, HostArray
from teletensor.server.devices.numpy.blocks import BLOCK
from teletensor.server.devices.numpy.casts import astype
from teletensor.server.devices.numpy.lapack import FEW_RESULTS

__all__ = ["half_matmul", "matmul"]

# BLAS packs the other operand anew for each block. So blocks grow with that operand, up to this many lines.
_MAX_LINES = 512
_LONG_WORK = 1 << 24  # Multiplications.
_LONG_AXIS = _LONG_WORK // FEW_RESULTS


def matmul(x: HostArray, y: HostArray, out: HostArray | None = None) -> Any:
    """`np.matmul` holds the GIL if its result is small, however long the shared axis. `np.dot` releases it."""
    if x.shape[-1] < _LONG_AXIS or out is not None:
        return np.matmul(x, y, out)
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    shape = batch + x.shape[-2:-1] + y.shape[1:][-1:]
    copies = x.dtype.kind in "fc" and not (x.flags.forc and y.flags.forc)  # `np.dot` would copy for BLAS.
    if math.prod(shape) > FEW_RESULTS or math.prod(shape) * x.shape[-1] < _LONG_WORK * (16 if copies else 1):
        return np.matmul(x, y)
    x, y = (np.broadcast_to(each, batch + each.shape[-2:]) if batch else each for each in (x, y))
    product = np.empty(shape, np.result_type(x, y))
    for index in np.ndindex(batch):
        product[index] = np.dot(x[index], y[index])
    return product[()]


def half_matmul(x: HostArray, y: HostArray) -> HostArray:
    """`matmul` of two arrays of the same 16-bit dtype, or of one such array and one of float32."""
    return astype(np.asarray(_product(x, y), order="C"), x.dtype if x.dtype == y.dtype else FLOAT32, copy=False)


def _product(x: HostArray, y: HostArray) -> HostArray:
    larger = x if y.dtype == FLOAT32 or (x.dtype != FLOAT32 and x.size > y.size) else y
    if larger.ndim < 2 or larger.shape[-2] * larger.shape[-1] <= BLOCK or not (x.size and y.size):
        return np.asarray(np.matmul(_wide(x), _wide(y)))
    if x.ndim == 1:
        return _product(x[None], y)[..., 0, :]
    if y.ndim == 1:
        return _product(x, y[:, None])[..., 0]
    if x.ndim == y.ndim == 2:
        return _by_blocks(_wide(x), y) if larger is y else _by_blocks(_wide(y).T, x.T).T
    if y.ndim == 2:
        return _product(x.reshape(-1, x.shape[-1]), y).reshape(*x.shape[:-1], y.shape[-1])
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (np.broadcast_to(each, batch + each.shape[-2:]) for each in (x, y))
    product = np.empty((*batch, x.shape[-2], y.shape[-1]), FLOAT32)
    for index in np.ndindex(batch):
        product[index] = _product(x[index], y[index])
    return product


def _by_blocks(wide: HostArray, narrow: HostArray) -> HostArray:
    """A block is some of the rows or of the columns of `narrow`, whichever lie together in memory."""
    (inner, columns), rows = narrow.shape, len(wide)
    product = np.zeros((rows, columns), FLOAT32)
    if abs(narrow.strides[0]) < abs(narrow.strides[1]):
        for part in _parts(columns, inner, rows):
            product[:, part] = wide @ _wide(narrow[:, part])
    else:
        for part in _parts(inner, columns, rows):
            product += wide[:, part] @ _wide(narrow[part])
    return product


def _parts(lines: int, length: int, other_lines: int) -> list[slice]:
    step = max(BLOCK // length, min(2 * other_lines, _MAX_LINES))
    return [slice(start, start + step) for start in range(0, lines, step)]


def _wide(x: HostArray) -> HostArray:
    return astype(x, FLOAT32, copy=False)
