"""The methods and protocols of NumPy's arrays, in terms of the array API namespace.

The namespace is built on operands, which inherit from this class. So it is imported at the first call.
"""

import functools
import importlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError

Axes: TypeAlias = int | Sequence[int] | None

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
DLPACK_CPU = (1, 0)


@functools.cache
def _xp() -> ModuleType:
    return importlib.import_module("teletensor.array_api")


@functools.cache
def _dispatch() -> ModuleType:
    return importlib.import_module("teletensor.client.ndarray.numpy_dispatch")


class NumpyMethods:
    __slots__ = ()

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise InvalidArgumentError(f"{api_version!r} is not one of the versions {', '.join(API_VERSIONS)}.")
        return _xp()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _dispatch().array_function(function, types, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _dispatch().array_ufunc(ufunc, method, inputs, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        """Where an export lies: no consumer could reach the worker's memory."""
        return DLPACK_CPU

    def __dlpack__(
        self: Any, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy is False:
            raise BufferError("A remote tensor is exported by downloading it, which is a copy.")
        return np.asarray(self).__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __contains__(self: Any, value: Any) -> bool:
        matches = self == value
        return matches if isinstance(matches, bool) else bool(matches.any())

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        """As for NumPy's scalars, which is what a reduction gives there."""
        return round(self.item()) if ndigits is None else self.round(ndigits)

    @property
    def itemsize(self: Any) -> int:
        return int(self.dtype.itemsize)

    @property
    def nbytes(self: Any) -> int:
        return int(math.prod(self.shape) * self.itemsize)

    @property
    def real(self) -> Any:
        return self._part(_xp().real(self))

    @property
    def imag(self) -> Any:
        return self._part(_xp().imag(self))

    def tolist(self: Any) -> Any:
        return self.numpy().tolist()

    def sum(self, axis: Axes = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return written(out, _xp().sum(self, axis=axis, dtype=dtype, keepdims=keepdims))

    def prod(self, axis: Axes = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return written(out, _xp().prod(self, axis=axis, dtype=dtype, keepdims=keepdims))

    def mean(self, axis: Axes = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        return written(out, _xp().mean(self, axis=axis, dtype=dtype, keepdims=keepdims))

    def var(
        self: Any, axis: Axes = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        keeps_dtype = dtype is None or (self.dtype.kind == "c" and np.dtype(dtype).kind != "c")
        result = _xp().var(self if keeps_dtype else self.astype(dtype), axis=axis, correction=ddof, keepdims=keepdims)
        return written(out, result if dtype is None else result.astype(dtype, copy=False))

    def std(
        self, axis: Axes = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False
    ) -> Any:
        return written(out, _xp().sqrt(self.var(axis, dtype, None, ddof, keepdims)))

    def max(self, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
        return written(out, _xp().max(self, axis=axis, keepdims=keepdims))

    def min(self, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
        return written(out, _xp().min(self, axis=axis, keepdims=keepdims))

    def all(self, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
        return written(out, _xp().all(self, axis=axis, keepdims=keepdims))

    def any(self, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
        return written(out, _xp().any(self, axis=axis, keepdims=keepdims))

    def argmax(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return written(out, _xp().argmax(self, axis=axis, keepdims=keepdims))

    def argmin(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return written(out, _xp().argmin(self, axis=axis, keepdims=keepdims))

    def cumsum(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
        x, axis = self._with_axis(axis)
        return written(out, _xp().cumulative_sum(x, axis=axis, dtype=dtype))

    def cumprod(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
        x, axis = self._with_axis(axis)
        return written(out, _xp().cumulative_prod(x, axis=axis, dtype=dtype))

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
        return self.diagonal(offset, axis1, axis2).sum(-1, dtype, out)

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None) -> Any:
        bounds = [_xp().asarray(b) if isinstance(b, list | tuple) else b for b in (min, max) if b is not None]
        return written(out, _xp().clip(self.astype(_xp().result_type(self, *bounds), copy=False), min, max))

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        return written(out, _xp().round(self, decimals))

    def conj(self: Any) -> Any:
        return _xp().conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def dot(self, other: Any, /, out: Any = None) -> Any:
        return written(out, dot(self, other))

    def ravel(self: Any, order: str = "C") -> Any:
        if order not in ("C", "F"):
            raise UnimplementedError(f"A tensor's layout is the worker's affair: `order` is 'C' or 'F', not {order!r}.")
        return (self.T if order == "F" else self).reshape(-1)

    def flatten(self, order: str = "C") -> Any:
        return self.ravel(order).copy()

    def squeeze(self, axis: Axes = None) -> Any:
        return _xp().squeeze(self, axis)

    def swapaxes(self: Any, axis1: int, axis2: int, /) -> Any:
        if axis2 in (axis1 - self.ndim, axis1, axis1 + self.ndim):
            return _xp().moveaxis(self, axis1, axis2)
        return _xp().moveaxis(self, (axis1, axis2), (axis2, axis1))

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
        return _xp().moveaxis(self, (axis1, axis2), (-2, -1))._diagonal(offset)

    def take(self, indices: Any, axis: int | None = None, out: Any = None) -> Any:
        return written(out, _xp().take(self, indices, axis=axis))

    def repeat(self, repeats: Any, axis: int | None = None) -> Any:
        return _xp().repeat(self, repeats, axis=axis)

    def nonzero(self) -> Any:
        return _xp().nonzero(self)

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Any:
        return _xp().searchsorted(self, v, side=side, sorter=sorter)

    def argsort(self, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Any:
        x, axis = self._with_axis(axis)
        return _xp().argsort(x, axis=axis, stable=is_stable(kind, stable))

    def sort(self: Any, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        self[...] = _xp().sort(self, axis=axis, stable=is_stable(kind, stable))

    def fill(self: Any, value: Any) -> None:
        if np.ndim(value):
            raise InvalidArgumentError(f"fill() takes a scalar, not a value of shape {np.shape(value)}.")
        self[...] = value

    def _part(self, part: Any) -> Any:
        """A read-only view of a copy, since NumPy's users expect a write to `z.imag` to reach `z`."""
        return part if part is self or part._known_shape is None else part._broadcast(part._known_shape)

    def _with_axis(self, axis: int | None) -> tuple[Any, int]:
        """NumPy reads a missing axis as that of the flattened array."""
        return (self.ravel(), 0) if axis is None else (self, axis)


def written(out: Any, result: Any) -> Any:
    """`result`, or `out` if there is one, with the result in it. An `out` that is a NumPy array takes a download."""
    if out is None:
        return result
    if out.shape != result.shape:
        raise InvalidArgumentError(f"A result of shape {result.shape} does not fit an `out` of shape {out.shape}.")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise InvalidTypeError(f"A {result.dtype} result does not fit an `out` of {out.dtype}.")
    out[...] = result
    return out


def dot(a: Any, b: Any) -> Any:
    a, b = (x if isinstance(x, NumpyMethods) else np.asarray(x) for x in (a, b))
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    product = a @ b if a.ndim == 1 or b.ndim <= 2 else _xp().tensordot(a, b, axes=(-1, -2))
    return product.astype(_xp().result_type(a, b), copy=False)  # Unlike `@`, this keeps bfloat16.


def is_stable(kind: str | None, stable: bool | None) -> bool:
    if kind not in (None, "quicksort", "heapsort", "mergesort", "stable"):
        raise InvalidArgumentError(f"{kind!r} is not a kind of sort.")
    return bool(stable) or kind in ("mergesort", "stable")
