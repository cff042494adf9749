"""NumPy's objects that build arrays from what stands between brackets: `mgrid`, `ogrid`, `r_` and `c_`."""

import math
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, placed, shared_home
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.ndarray.functions.conversion import with_rank
from teletensor.client.ndarray.functions.creation import arange, linspace, meshgrid
from teletensor.client.ndarray.functions.joining import concatenate
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.tensor import TensorBase
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError


class Grid:
    """Coordinates from slices. An imaginary step is a number of points, of which the last is the stop."""

    def __init__(self, sparse: bool) -> None:
        self.sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        spans = [_bounds(item) for item in (key if isinstance(key, tuple) else (key,))]
        if isinstance(key, slice) and not _is_count(spans[0][2]):
            return arange(*spans[0])
        numbers = [abs(number) if _is_count(number) else number for span in spans for number in span]
        lines = [_line(*span, xp.result_type(0, *numbers)) for span in spans]
        if isinstance(key, slice):
            return lines[0]
        grids = meshgrid(*lines, copy=False, sparse=self.sparse, indexing="ij")
        return grids if self.sparse else xp.stack(grids)


class Concatenator:
    """Joins arrays, numbers and slices. A first item "axis,ndmin,place" sets what the constructor otherwise does.

    Args:
        ndmin: Items get at least this many axes.
        place: Where an item's own axes go among those. A negative number is the position of the last of them.
    """

    def __init__(self, axis: int, ndmin: int, place: int) -> None:
        self.axis, self.ndmin, self.place = axis, ndmin, place

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if isinstance(key, str) or (items and isinstance(items[0], str) and items[0] in ("r", "c")):
            return self._by_numpy(key)  # The result is an `np.matrix`.
        if items and isinstance(items[0], str):
            return self._directed(items[0])[items[1:]]
        try:
            with placed(shared_home(*items)):
                return self._joined(items)
        except InvalidTypeError:
            return self._by_numpy(key)

    def _joined(self, items: tuple[Any, ...]) -> Array:
        values = [_spanned(item) if isinstance(item, slice) else weak_or_array(item) for item in items]
        dtype = xp.result_type(*values)
        arrays = [x if isinstance(x, Operand) else np.asarray(x, dtype) for x in values]
        return concatenate([self._raised(x) for x in arrays], self.axis, dtype=dtype)

    def _raised(self, x: Array) -> Array:
        added = self.ndmin - x.ndim
        if added <= 0 or not x.ndim:
            return with_rank(x, self.ndmin)
        before = self.place if self.place >= 0 else added + 1 + self.place
        return x[(*[None] * before, ..., *[None] * (added - before))]

    def _directed(self, directive: str) -> "Concatenator":
        try:
            numbers = [int(number) for number in directive.split(",")]
        except ValueError:
            raise InvalidArgumentError(f"{directive!r:.80} is not an axis, or 'axis,ndmin,place'.") from None
        return Concatenator(*[*numbers, *(self.axis, self.ndmin, self.place)[len(numbers) :]][:3])

    def _by_numpy(self, key: Any) -> Any:
        theirs: Any = type(np.r_)()
        theirs.axis, theirs.ndmin, theirs.trans1d = self.axis, self.ndmin, self.place
        return theirs[key]


def _bounds(item: slice) -> tuple[Any, Any, Any]:
    if not isinstance(item, slice) or item.stop is None:
        raise InvalidTypeError(f"A grid is made from slices that have a stop, not from {item!r:.80}.")
    bounds = 0 if item.start is None else item.start, item.stop, 1 if item.step is None else item.step
    start, stop, step = (bound.dtype.type(bound.item()) if isinstance(bound, TensorBase) else bound for bound in bounds)
    return start, stop, step


def _is_count(step: Any) -> bool:
    return isinstance(step, complex | np.complexfloating)


def _line(start: Any, stop: Any, step: Any, dtype: Any) -> Array:
    if _is_count(step):
        count = int(abs(step))
        step = (stop - start) / float(count - 1) if count != 1 else 1
    else:
        count = math.ceil((stop - start) / step)
    return xp.arange(count, dtype=dtype) * step + start


def _spanned(item: slice) -> Array:
    start, stop, step = _bounds(item)
    return linspace(start, stop, int(abs(step))) if _is_count(step) else arange(start, stop, step)


mgrid, ogrid = Grid(sparse=False), Grid(sparse=True)
r_, c_ = Concatenator(axis=0, ndmin=1, place=-1), Concatenator(axis=-1, ndmin=2, place=0)
