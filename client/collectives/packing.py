"""Small tensors travel together as one vector, since a copy between workers costs far more than an op on one."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from teletensor.client.collectives.backends import Backend

K = TypeVar("K")

# Packing and unpacking a larger tensor takes longer than sending it alone.
SMALL_BYTES = 1 << 20
PACK_BYTES, PACK_TENSORS = 16 << 20, 1024


def groups_of(backend: Backend, columns: Mapping[K, Sequence[Any]]) -> Iterator[list[K]]:
    """The keys of the columns that travel together.

    Tensors with and without gradients stay apart, or the results of the latter would seem to have them.
    """
    filling: dict[Hashable, tuple[list[K], int]] = {}
    for key, column in columns.items():
        first = column[0]
        size = max([math.prod(x.shape) for x in column]) * first.dtype.itemsize
        if size > SMALL_BYTES:
            yield [key]
            continue
        kind = first.dtype, backend.device_of(first), any(map(backend.has_gradient, column))
        keys, filled = filling.pop(kind, ([], 0))
        keys.append(key)
        if filled + size >= PACK_BYTES or len(keys) == PACK_TENSORS:
            yield keys
        else:
            filling[kind] = keys, filled + size
    yield from (keys for keys, _ in filling.values())


def pack(backend: Backend, tensors: Sequence[Any]) -> Any:
    """One tensor is left as it is."""
    if len(tensors) == 1:
        return tensors[0]
    with backend.on(backend.device_of(tensors[0])):
        return backend.join([x if len(x.shape) == 1 else x.reshape(-1) for x in tensors], 0)


def unpack(backend: Backend, packed: Any, like: Sequence[Any]) -> list[Any]:
    shapes = [tuple(x.shape) for x in like]
    with backend.on(backend.device_of(packed)):
        if len(shapes) == 1:
            return [packed if packed.shape == shapes[0] else packed.reshape(shapes[0])]
        return backend.unpack(packed, list(map(math.prod, shapes)), shapes)
