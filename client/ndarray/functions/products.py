"""Products and linear algebra."""

from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like
from teletensor.client.ndarray.methods import dot
from teletensor.client.ndarray.table import implements
from teletensor.common.errors import UnimplementedError


@implements(np.outer)
def outer(a: Array, b: Array) -> Array:
    a, b = (x if x.ndim == 1 else x.ravel() for x in (array_like(a), array_like(b)))
    return a[:, None] * b


@implements(np.inner)
def inner(a: Array, b: Array, /) -> Array:
    a, b = array_like(a), array_like(b)
    return dot(a, b) if b.ndim < 2 else xp.tensordot(a, b, axes=(-1, -1)) if a.ndim else a * b


@implements(np.vdot)
def vdot(a: Array, b: Array, /) -> Array:
    a, b = (x if x.ndim == 1 else x.ravel() for x in (array_like(a), array_like(b)))
    return dot(a.conj(), b)


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Any:
    if mode == "raw":
        raise UnimplementedError("Workers do not give a factorisation's reflectors.")
    return xp.linalg.qr(a, mode)
