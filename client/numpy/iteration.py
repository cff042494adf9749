"""NumPy's iterators over tensors. They read downloads, which have to follow the writes that the loop makes."""

import itertools
from typing import Any, Self

import numpy as np

from teletensor.client.ndarray import orders
from teletensor.client.ndarray.tensor import Tensor
from teletensor.common.errors import InvalidArgumentError

_READING = ("iters", "itviews", "operands", "value")  # The attributes that give elements.


class _Download:
    """A tensor's value in a row-major array."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._version = tensor.root.handle.key
        self.array = np.array(tensor, order="C")

    @property
    def is_stale(self) -> bool:
        return self.tensor.root.handle.key != self._version

    def refresh(self) -> None:
        if self.is_stale:
            self._version = self.tensor.root.handle.key
            self.array[...] = np.array(self.tensor)


class ndenumerate(np.ndenumerate):
    """After a write to the tensor it reads single elements, since a loop that writes tends to do so at each step."""

    def __init__(self, arr: Any) -> None:
        self._download = _Download(arr) if isinstance(arr, Tensor) else None
        super().__init__(self._download.array if self._download else arr)

    def __next__(self) -> Any:
        index, value = super().__next__()
        if self._download and self._download.is_stale:
            value = self._download.tensor[index].numpy()[()]
        return index, value


class _RefreshingIterator:
    """Stands for an `nditer` or a `broadcast`, which cannot be subclassed, and refreshes downloads before a read."""

    __slots__ = ("downloads", "iterator")

    def __init__(self, iterator: Any, downloads: list[_Download]) -> None:
        self.iterator, self.downloads = iterator, downloads

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.iterator)

    def __getattr__(self, name: str) -> Any:
        if name == "copy" and isinstance(self.iterator, np.nditer):
            return lambda: _RefreshingIterator(self.iterator.copy(), self.downloads)
        return getattr(self._refreshed() if name in _READING else self.iterator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.iterator, name, value)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._refreshed())

    def __len__(self) -> int:
        return len(self.iterator)

    def __bool__(self) -> bool:
        return bool(self.iterator)

    def __getitem__(self, index: Any) -> Any:
        return self._refreshed()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.iterator[index] = value

    def __enter__(self) -> Self:
        self.iterator.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.iterator.__exit__(*error)

    def _refreshed(self) -> Any:
        for download in self.downloads:
            download.refresh()
        return self.iterator


class _AnyBroadcast(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, np.broadcast)

    def __call__(cls, *arrays: Any) -> Any:
        operands, downloads = list(arrays), []
        for index, operand in enumerate(arrays):
            if isinstance(operand, Tensor):
                downloads.append(download := _Download(operand))
                operands[index] = download.array
            elif type(operand) is _RefreshingIterator:  # NumPy takes another `broadcast` for all its operands.
                downloads += operand.downloads
                operands[index] = operand.iterator
        iterator = np.broadcast(*operands)
        return _RefreshingIterator(iterator, downloads) if downloads else iterator


class broadcast(metaclass=_AnyBroadcast):
    """Makes NumPy's iterator, which sees the writes to tensors during the loop."""


class _AnyIterator(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, np.nditer)

    def __call__(
        cls,
        op: Any,
        flags: Any = None,
        op_flags: Any = None,
        op_dtypes: Any = None,
        order: Any = "K",
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        operands = list(op) if isinstance(op, list | tuple) else [op]
        flags_of_each = op_flags if op_flags and not isinstance(op_flags[0], str) else itertools.repeat(op_flags or ())
        downloads = []
        for index, (operand, uses) in enumerate(zip(operands, flags_of_each, strict=False)):
            if not isinstance(operand, Tensor):
                continue
            if "readwrite" in uses or "writeonly" in uses:
                raise InvalidArgumentError(
                    "nditer cannot write to a tensor. Loop over np.ndindex(x.shape) and assign to x[index], or "
                    "iterate over a = x.numpy() and then assign x[...] = a."
                )
            if (letter := orders.order_letter(order, "K")) in "KA":
                orders.warn_unless_known(operand, letter)
            download, operands[index] = _download_in_own_order(operand)
            downloads.append(download)
        iterator = np.nditer(operands, flags, op_flags, op_dtypes, order, *args, **kwargs)
        return _RefreshingIterator(iterator, downloads) if downloads else iterator


class nditer(metaclass=_AnyIterator):
    """Makes NumPy's iterator, but refuses to write to a tensor, and warns if the order could differ from NumPy's."""


def _download_in_own_order(x: Tensor) -> tuple[_Download, Any]:
    """A download, and a view of it whose strides have the signs and the order of the tensor's."""
    if x.ndim == 0:
        return (download := _Download(x)), download.array
    strides = orders.layout_of(x).strides
    steps = tuple(slice(None, None, -1 if stride < 0 else 1) if stride else slice(1) for stride in strides)
    axes = sorted(range(x.ndim), key=lambda axis: -abs(strides[axis]))
    download = _Download(x[steps].transpose(axes))
    return download, np.broadcast_to(download.array.transpose(np.argsort(axes))[steps], x.shape)
