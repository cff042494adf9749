"""Sums of products."""

import functools
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.arrays.arguments import Array, array_like, distinct_axes, integer, integers
from teletensor.client.arrays.calls import call, elementwise
from teletensor.client.arrays.elementwise import conj, promoted
from teletensor.client.arrays.manipulation import moveaxis
from teletensor.client.tensor.operand import Operand
from teletensor.common.errors import InvalidArgumentError

_LABELS = string.ascii_letters + string.digits


def matmul(x1: Array, x2: Array, /) -> Array:
    return elementwise(np.matmul, x1, x2)


def tensordot(x1: Array, x2: Array, /, *, axes: int | Sequence[Any] = 2) -> Array:
    x1, x2 = array_like(x1), array_like(x2)
    if not isinstance(axes, Sequence):
        count = integer(axes, "axes")
        axes = range(-count, 0), range(count)
    if len(axes) != 2 or len(integers(axes[0], "axes")) != len(integers(axes[1], "axes")):
        raise InvalidArgumentError(f"`axes` is a count, or two equally long lists of axes, not {axes}.")
    partners = dict(zip(distinct_axes(axes[1], x2.ndim), distinct_axes(axes[0], x1.ndim), strict=True))
    if x1.ndim + x2.ndim > len(_LABELS):
        raise InvalidArgumentError(f"The operands may have at most {len(_LABELS)} axes between them.")
    left = _LABELS[: x1.ndim]
    right = "".join(_LABELS[partners.get(axis, x1.ndim + axis)] for axis in range(x2.ndim))
    kept = "".join(label for label in left + right if (label in left) != (label in right))
    return contract(f"{left},{right}->{kept}", x1, x2)


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    x1, x2 = array_like(x1), array_like(x2)
    if axis != -1:
        x1, x2 = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if x1.dtype.kind == "c":
        x1 = conj(x1) if isinstance(x1, Operand) else x1.conj()
    return contract("...i,...i->...", x1, x2)


def contract(equation: str, *operands: Array) -> Array:
    if _is_matrix_product(equation):
        return matmul(*operands)
    return call("Einsum", promoted("Einsum", list(operands)), equation=equation)


@functools.lru_cache(maxsize=1024)
def _is_matrix_product(equation: str) -> bool:
    """Whether the equation is that of `@` on vectors and matrices, whose kernel has far less to work out."""
    numbered = "".join(str(equation.index(symbol)) if symbol.isalnum() else symbol for symbol in equation)
    return numbered in ("0,0->", "01,1->0", "0,03->3", "01,14->04")
