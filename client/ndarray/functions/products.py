"""Products of arrays."""

import operator
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, together
from teletensor.client.arrays.einsum import einsum as contract_all
from teletensor.client.arrays.outputs import written
from teletensor.client.ndarray.methods import dot
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.operand import Operand
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


@implements(np.outer, creates=True)
def outer(a: Array, b: Array) -> Array:
    a, b = (x if x.ndim == 1 else x.ravel() for x in (array_like(a), array_like(b)))
    return xp.multiply(a[:, None], b)


@implements(np.inner)
def inner(a: Array, b: Array, /) -> Array:
    a, b = array_like(a), array_like(b)
    return dot(a, b) if b.ndim < 2 else xp.tensordot(a, b, axes=(-1, -1)) if a.ndim else a * b


@implements(np.vdot)
def vdot(a: Array, b: Array, /) -> Array:
    a, b = (x if x.ndim == 1 else x.ravel() for x in (array_like(a), array_like(b)))
    return dot(a.conj(), b)


@implements(np.kron, creates=True)
def kron(a: Array, b: Array) -> Array:
    a, b = together(a, b)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = a.reshape([n for size in left for n in (size, 1)]) * b.reshape([n for size in right for n in (1, size)])
    return blocks.reshape(list(map(operator.mul, left, right))) if rank else blocks


@implements(np.cross)
def cross(a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Array:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else [axis] * 3
    a, b = (xp.moveaxis(x, own, -1) for x, own in zip(together(a, b), (axisa, axisb), strict=True))
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise InvalidArgumentError(f"Vectors have 2 or 3 elements here, not {a.shape[-1]} and {b.shape[-1]}.")
    if a.shape[-1] == b.shape[-1] == 2:
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    a, b = (x if x.shape[-1] == 3 else xp.concat([x, xp.zeros_like(x[..., :1])], axis=-1) for x in (a, b))
    return xp.moveaxis(xp.linalg.cross(a, b), -1, axisc)


@implements(np.einsum)
def einsum(
    *operands: Any, out: Array = None, dtype: Any = None, order: str = "K", casting: Any = "safe", optimize: Any = False
) -> Array:
    subscripts, given = _as_equation(operands)
    if dtype is None and out is None and casting == "safe":
        return contract_all(subscripts, *given)
    arrays = list(map(array_like, given))
    dtype = xp.result_type(*arrays, *[] if out is None else [out]) if dtype is None else dtypes.as_dtype(dtype)
    if not all(dtypes.can_cast(x.dtype, dtype, casting) for x in arrays):
        raise InvalidTypeError(f"An operand of einsum cannot become {dtype} by the rule {casting!r}.")
    return written(out, contract_all(subscripts, *(x.astype(dtype, copy=False) for x in arrays)), casting)


@implements(np.einsum_path)
def einsum_path(*operands: Any, optimize: Any = "greedy") -> Any:
    sketches = (np.broadcast_to(0, it.shape) if isinstance(it, Operand) else it for it in operands)
    return np.einsum_path(*sketches, optimize=optimize)


def _as_equation(operands: Sequence[Any]) -> tuple[str, Sequence[Array]]:
    """In NumPy's other notation, each array is followed by a list of numbers for its axes."""
    if isinstance(operands[0], str):
        return operands[0], operands[1:]

    def term(numbers: Sequence[Any]) -> str:
        if not all(it is ... or 0 <= it < len(_LETTERS) for it in numbers):
            raise InvalidArgumentError(f"Axes are numbered from 0 to {len(_LETTERS) - 1}, unlike in {numbers}.")
        return "".join("..." if it is ... else _LETTERS[it] for it in numbers)

    output = f"->{term(operands[-1])}" if len(operands) % 2 else ""
    return ",".join(map(term, operands[1::2])) + output, operands[: len(operands) // 2 * 2 : 2]
