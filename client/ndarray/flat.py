"""`Tensor.flat`."""

import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like
from teletensor.client.ndarray.functions.coordinates import unraveled
from teletensor.client.ndarray.functions.writing import write_flat
from teletensor.client.tensor.narrowing import checked_on_worker
from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, OutOfRangeError


def element(x: Array, position: int) -> Array:
    """The element at a position in row-major order."""
    if not -x.size <= position < x.size:
        raise OutOfRangeError(f"Index {position} is out of bounds for size {x.size}.")
    return x[unraveled(position, x.shape)]


def _as_tensor(value: Any) -> Any:
    """A function's argument, with read-only tensors in place of flat iterators."""
    if type(value) in (list, tuple):
        return type(value)(map(_as_tensor, value))
    return xp.broadcast_to(value.copy(), len(value)) if isinstance(value, FlatIterator) else value


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[["FlatIterator", Any], Any]:
    return lambda self, other: compare(self.copy(), _as_tensor(other))


class FlatIterator:
    """A tensor's elements in row-major order, to iterate over, read and write."""

    def __init__(self, base: Array) -> None:
        self.base = base
        self.index = 0

    @property
    def coords(self) -> tuple[int, ...]:
        return unraveled(self.index, self.base.shape)

    def copy(self) -> Array:
        return self.base.flatten()

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Array:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return element(self.base, self.index - 1)

    def __getitem__(self, index: Any) -> Array:
        index = self._positions(index)
        if isinstance(index, int):
            return element(self.base, index)
        picked = self.base.reshape(-1)[index]
        return picked.copy() if isinstance(index, slice) else picked

    def __setitem__(self, index: Any, value: Any) -> None:
        index = self._positions(index)
        value = _as_tensor(value)
        if isinstance(index, int) and array_like(value).size != 1:
            raise InvalidArgumentError(f"One element cannot take a value of shape {np.shape(value)}.")
        if isinstance(index, int):
            index, value = np.array(index), checked_on_worker(value, self.base.dtype)
        write_flat(self.base, index, value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self.copy(), dtype, copy=copy)

    def __array_function__(self, function: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        return function(*map(_as_tensor, args), **{name: _as_tensor(value) for name, value in kwargs.items()})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), inputs, options)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def _positions(self, index: Any) -> int | slice | Array:
        if isinstance(index, tuple):
            if len(index) > 1:
                raise OutOfRangeError(f"`flat` takes one index, not {len(index)}.")
            index = index[0] if index else ...
        if index is ... or isinstance(index, slice):
            return slice(None) if index is ... else index
        if isinstance(index, int | np.integer):
            return int(index)
        positions = array_like(index)
        if positions.dtype == dtypes.BOOL and positions.shape == (len(self),):
            return np.flatnonzero(positions)
        if positions.dtype.kind not in "iu" and positions.size:
            raise OutOfRangeError(
                f"`flat` takes a slice, integers, or a mask of {len(self)} elements, not {index!r:.80}."
            )
        return positions.astype(dtypes.INT64, copy=False)
