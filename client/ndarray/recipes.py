"""NumPy's functions that the standard lacks or defines otherwise, with NumPy's signatures.

They raise `UnimplementedError` for arguments that are left to NumPy.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from teletensor import array_api as xp
from teletensor.client.arrays import searching
from teletensor.client.arrays.arguments import Array, along, array_like, home_of, integer, integers, one_axis, placed
from teletensor.client.arrays.calls import call, operand
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.ndarray.methods import dot, is_stable
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common.errors import InvalidArgumentError, UnimplementedError


def atleast_1d(x: Array, /) -> Array:
    x = array_like(x)
    return x if x.ndim else x[None]


def atleast_2d(x: Array, /) -> Array:
    x = atleast_1d(x)
    return x if x.ndim > 1 else x[None]


def hstack(tup: Sequence[Array]) -> Array:
    parts = list(map(atleast_1d, tup))
    return xp.concat(parts, axis=int(parts[0].ndim > 1))


def vstack(tup: Sequence[Array]) -> Array:
    return xp.concat(list(map(atleast_2d, tup)))


def column_stack(tup: Sequence[Array]) -> Array:
    return xp.concat([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(array_like, tup)], axis=1)


def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return xp.concat([array_like(arr), array_like(values)], axis=axis)


def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    x = operand(ary)
    if np.ndim(indices_or_sections):
        cuts = integers(indices_or_sections, "indices_or_sections")
    elif (count := int(indices_or_sections)) > 0:
        size, longer = divmod(x.shape[one_axis(axis, x.ndim)], count)
        cuts = tuple(part * size + min(part, longer) for part in range(1, count))
    else:
        raise InvalidArgumentError(f"A tensor cannot be split into {count} parts.")
    return [along(x, axis, slice(*span)) for span in itertools.pairwise((None, *cuts, None))]


def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise InvalidArgumentError(
            f"Axis {axis} of shape {np.shape(ary)} does not divide into {len(parts)} equal parts."
        )
    return parts


def reshape(a: Array, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Array:
    if order not in ("C", "F"):
        raise UnimplementedError("Tensors reshape in order 'C' or 'F'.")
    return operand(a).reshape(shape, order=order, copy=copy)


def pad(array: Array, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Array:
    if mode != "constant" or type(constant_values) not in WEAK_TYPES or array_like(pad_width).dtype.kind != "i":
        raise UnimplementedError("Tensors are padded with one Python number only.")
    widths = np.broadcast_to(np.asarray(pad_width, np.int64), (array.ndim, 2))
    return call("PadV2", array, widths, np.asarray(constant_values, array.dtype))


def diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return v.diagonal(k)
    if v.ndim != 1:
        raise InvalidArgumentError(f"diag takes a vector or a matrix, not shape {v.shape}.")
    k = integer(k, "k")
    with placed(home_of(v)):
        return xp.where(xp.eye(v.shape[0] + abs(k), k=k, dtype=bool), pad(v, (max(k, 0), max(-k, 0))), v.dtype.type(0))


def fill_diagonal(a: Array, val: Any) -> None:
    if not isinstance(a, Operand) or a.ndim != 2 or np.shape(val) not in ((), (min(a.shape),)):
        raise UnimplementedError("A matrix's diagonal is filled with one value, or with one for each element.")
    positions = xp.arange(min(a.shape), device=home_of(a))
    a[positions, positions] = val  # type: ignore[index]


def copyto(dst: Array, src: Any, casting: Any = "same_kind") -> None:
    source = weak_or_array(src)
    dtype = xp.result_type(dst, source) if type(source) in WEAK_TYPES else source.dtype
    if not np.can_cast(dtype, dst.dtype, casting):
        raise UnimplementedError(f"{dtype} is not copied to {dst.dtype} with {casting!r} casting.")
    dst[...] = source


def sort(a: Array, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Array:
    return xp.sort(a.ravel() if axis is None else a, axis=0 if axis is None else axis, stable=is_stable(kind, stable))


def unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    values, *details = searching.unique(ar, return_index, return_inverse, return_counts, equal_nan)
    wanted = list(itertools.compress(details, (return_index, return_inverse, return_counts)))
    return (values, *wanted) if wanted else values


def isclose(a: Array, b: Array, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    a, b, rtol, atol = map(weak_or_array, (a, b, rtol, atol))
    b = b * 1.0 if type(b) in WEAK_TYPES else b.astype(xp.result_type(b, 1.0), copy=False)
    with np.errstate(invalid="ignore"):
        close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


def allclose(a: Array, b: Array, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> bool:
    if not all(isinstance(x, Operand | np.ndarray) for x in (a1, a2)):
        raise UnimplementedError("NumPy compares tensors with what may not be an array at all.")
    a, b = array_like(a1), array_like(a2)
    return a.shape == b.shape and bool(((a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b).all())


def nan_to_num(x: Array, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Array:
    if not isinstance(x, Operand) or x.dtype.kind != "f":
        raise UnimplementedError("Only real floats have their infinities and NaN replaced on workers.")
    largest = xp.finfo(x).max
    replacements = [
        (xp.isnan(x), nan),
        (x == xp.inf, largest if posinf is None else posinf),
        (x == -xp.inf, -largest if neginf is None else neginf),
    ]
    for found, value in replacements:
        x = xp.where(found, array_like(value).astype(x.dtype), x)
    return x


def outer(a: Array, b: Array) -> Array:
    a, b = (x if x.ndim == 1 else x.ravel() for x in (array_like(a), array_like(b)))
    return a[:, None] * b


def ufunc_outer(ufunc: np.ufunc, a: Array, b: Array, /) -> Array:
    a, b = array_like(a), array_like(b)
    return ufunc(a[(..., *[None] * b.ndim)], b)


def inner(a: Array, b: Array, /) -> Array:
    a, b = array_like(a), array_like(b)
    return dot(a, b) if b.ndim < 2 else xp.tensordot(a, b, axes=(-1, -1)) if a.ndim else a * b


def vdot(a: Array, b: Array, /) -> Array:
    a, b = (x if x.ndim == 1 else x.ravel() for x in (array_like(a), array_like(b)))
    return dot(a.conj(), b)


def qr(a: Array, mode: str = "reduced") -> Any:
    if mode == "raw":
        raise UnimplementedError("Workers do not give a factorisation's reflectors.")
    return xp.linalg.qr(a, mode)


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
