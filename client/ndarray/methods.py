"""The methods of NumPy's arrays, in terms of the array API namespace."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays import folds
from teletensor.client.arrays.outputs import written
from teletensor.client.arrays.searching import take_in_mode
from teletensor.client.ndarray.orders import raveled
from teletensor.client.tensor.rearrangements import Broadcast, Diagonal
from teletensor.common.errors import InvalidArgumentError

Axes: TypeAlias = int | Sequence[int] | None


class NumpyMethods:
    __slots__ = ()

    def __contains__(self: Any, value: Any) -> bool:
        matches = self == value
        return matches if isinstance(matches, bool) else bool(matches.any())

    def __divmod__(self: Any, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> Any:
        return other // self, other % self

    def __round__(self: Any, ndigits: int | None = None) -> Any:
        """As for NumPy's scalars, which is what a reduction gives there."""
        return round(self._number()) if ndigits is None else self.round(ndigits)

    @property
    def itemsize(self: Any) -> int:
        return int(self.dtype.itemsize)

    @property
    def nbytes(self: Any) -> int:
        return int(math.prod(self.shape) * self.itemsize)

    @property
    def real(self) -> Any:
        return self._part(xp.real(self))

    @property
    def imag(self) -> Any:
        return self._part(xp.imag(self))

    def tolist(self: Any) -> Any:
        return self.numpy().tolist()

    def sum(
        self,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        return folds.reduce(np.add, self, axis, dtype, out, keepdims, initial, where)

    def prod(
        self,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        return folds.reduce(np.multiply, self, axis, dtype, out, keepdims, initial, where)

    def mean(
        self, axis: Axes = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        return folds.mean(self, axis, dtype, out, keepdims, where)

    def var(
        self,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Any:
        return folds.var(self, axis, dtype, out, folds.lost_freedom(ddof, correction), keepdims, where, mean, 0)

    def std(
        self,
        axis: Axes = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Any:
        variance = self.var(axis, dtype, out, ddof, keepdims, where=where, mean=mean, correction=correction)
        return folds.root(variance, out)

    def max(
        self, axis: Axes = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        return folds.reduce(np.maximum, self, axis, None, out, keepdims, initial, where)

    def min(
        self, axis: Axes = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        return folds.reduce(np.minimum, self, axis, None, out, keepdims, initial, where)

    def all(self, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
        return folds.reduce(np.logical_and, self, axis, None, out, keepdims, None, where)

    def any(self, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
        return folds.reduce(np.logical_or, self, axis, None, out, keepdims, None, where)

    def argmax(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return written(out, xp.argmax(self, axis=axis, keepdims=keepdims))

    def argmin(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return written(out, xp.argmin(self, axis=axis, keepdims=keepdims))

    def cumsum(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
        x, axis = self._with_axis(axis)
        return folds.accumulate(np.add, x, axis, dtype, out)

    def cumprod(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> Any:
        x, axis = self._with_axis(axis)
        return folds.accumulate(np.multiply, x, axis, dtype, out)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
        return self.diagonal(offset, axis1, axis2).sum(-1, dtype, out)

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None) -> Any:
        bounds = [xp.asarray(b) if isinstance(b, list | tuple) else b for b in (min, max) if b is not None]
        return written(out, xp.clip(self.astype(xp.result_type(self, *bounds), copy=False), min, max))

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        return written(out, xp.round(self, decimals))

    def conj(self: Any) -> Any:
        return xp.conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def dot(self, other: Any, /, out: Any = None) -> Any:
        return written(out, dot(self, other))

    def ravel(self: Any, order: Any = "C") -> Any:
        return raveled(self, order)

    def flatten(self, order: Any = "C") -> Any:
        return self.ravel(order).copy()

    def squeeze(self, axis: Axes = None) -> Any:
        return xp.squeeze(self, axis)

    def swapaxes(self: Any, axis1: int, axis2: int, /) -> Any:
        if axis2 in (axis1 - self.ndim, axis1, axis1 + self.ndim):
            return xp.moveaxis(self, axis1, axis2)
        return xp.moveaxis(self, (axis1, axis2), (axis2, axis1))

    def diagonal(self: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
        is_in_order = (axis1, axis2, self.ndim) == (0, 1, 2)
        return (self if is_in_order else xp.moveaxis(self, (axis1, axis2), (-2, -1))).rearranged(Diagonal(offset))

    def take(self, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
        return written(out, take_in_mode(self, indices, axis, mode))

    def repeat(self, repeats: Any, axis: int | None = None) -> Any:
        return xp.repeat(self, repeats, axis=axis)

    def nonzero(self) -> Any:
        return xp.nonzero(self)

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Any:
        return xp.searchsorted(self, v, side=side, sorter=sorter)

    def argsort(
        self, axis: int | None = -1, kind: str | None = None, order: None = None, *, stable: bool | None = None
    ) -> Any:
        x, axis = self._with_axis(axis)
        return xp.argsort(x, axis=axis, stable=is_stable(kind, stable, order))

    def sort(
        self: Any, axis: int = -1, kind: str | None = None, order: None = None, *, stable: bool | None = None
    ) -> None:
        self[...] = xp.sort(self, axis=axis, stable=is_stable(kind, stable, order))

    def fill(self: Any, value: Any) -> None:
        if np.ndim(value):
            raise InvalidArgumentError(f"fill() takes a scalar, not a value of shape {np.shape(value)}.")
        self[...] = value

    def _part(self, part: Any) -> Any:
        """A read-only view of a copy, since NumPy's users expect a write to `z.imag` to reach `z`."""
        return part if part is self or part.known_shape is None else part.rearranged(Broadcast(part.known_shape))

    def _with_axis(self: Any, axis: int | None) -> tuple[Any, int]:
        """NumPy reads a missing axis as that of the flattened array."""
        if axis is not None:
            return self, axis
        return self if len(self.known_shape or ()) == 1 else self.ravel(), 0


def dot(a: Any, b: Any) -> Any:
    a = a if isinstance(a, NumpyMethods) else np.asarray(a)
    b = b if isinstance(b, NumpyMethods) else np.asarray(b)
    a_rank, b_rank = a.ndim, b.ndim
    if not (a_rank and b_rank):
        return a * b
    return a @ b if a_rank == 1 or b_rank <= 2 else xp.tensordot(a, b, axes=(-1, -2))


def is_stable(kind: str | None, stable: bool | None, order: None) -> bool:
    if order is not None:
        raise InvalidArgumentError("A tensor has no fields to order by.")
    if kind not in (None, "quicksort", "heapsort", "mergesort", "stable"):
        raise InvalidArgumentError(f"{kind!r} is not a kind of sort.")
    return bool(stable) or kind in ("mergesort", "stable")
