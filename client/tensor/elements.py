"""Iterating over a vector. Programs that do so tend to read every element, so the first read fetches a whole block."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from teletensor.client.dispatch.handles import Handle
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.interpreter import RECORDERS
from teletensor.client.tensor.storage import Region, View
from teletensor.common.dtypes import HostArray

_BLOCK_SIZE = 4096


class _Block:
    """A run of a vector's elements, as they were at one time. It keeps nothing alive on the worker."""

    def __init__(self, vector: Region, start: int) -> None:
        (size,), (stride,), offset = vector.layout
        self.start, self.version = start, vector.storage.handle.key
        self._storage = weakref.ref(vector.storage)
        self._layout = (min(size - start, _BLOCK_SIZE),), (stride,), offset + start * stride
        self._values: HostArray | None = None

    def value_at(self, position: int, element: Remote) -> np.generic | None:
        """None if the vector was dropped or written to before the block's first read."""
        if self._values is None:
            storage = self._storage()
            if storage is None or (whole := storage.read()).handle.key != self.version:
                return None
            evaluator = element.evaluator
            self._values = evaluator.dispatcher.fetch(evaluator.read(View(whole, *self._layout)).handle)
        value: np.generic = self._values[position - self.start]
        return value


_ORIGINS: weakref.WeakKeyDictionary[Handle, tuple[_Block, int]] = weakref.WeakKeyDictionary()


def elements_of(vector: Remote) -> Iterator[Any]:
    region, block = vector.resolved(settle=True), None
    for position in range(vector.shape[0]):
        if RECORDERS:
            yield vector[position]
            continue
        if block is None or block.version != region.storage.handle.key or position - block.start == _BLOCK_SIZE:
            block = _Block(region, position)
        element = vector[position]
        if block.version == region.storage.handle.key:  # Otherwise another thread has just written.
            _ORIGINS[element.region.handle] = block, position
        yield element


def prefetched(element: Remote) -> np.generic | None:
    """The value of an element that came from `elements_of`, by way of its block."""
    origin = _ORIGINS.get(element.root.handle) if _ORIGINS and not RECORDERS else None
    return origin[0].value_at(origin[1], element) if origin and element.root.handle.is_trusted else None
