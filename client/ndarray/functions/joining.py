"""Joining and splitting."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, along, array_like, integers, one_axis
from teletensor.client.arrays.calls import operand
from teletensor.client.ndarray.table import implements
from teletensor.common.errors import InvalidArgumentError


@implements(np.atleast_1d)
def atleast_1d(x: Array, /) -> Array:
    x = array_like(x)
    return x if x.ndim else x[None]


@implements(np.atleast_2d)
def atleast_2d(x: Array, /) -> Array:
    x = atleast_1d(x)
    return x if x.ndim > 1 else x[None]


@implements(np.hstack)
def hstack(tup: Sequence[Array]) -> Array:
    parts = list(map(atleast_1d, tup))
    return xp.concat(parts, axis=int(parts[0].ndim > 1))


@implements(np.vstack)
def vstack(tup: Sequence[Array]) -> Array:
    return xp.concat(list(map(atleast_2d, tup)))


@implements(np.column_stack)
def column_stack(tup: Sequence[Array]) -> Array:
    return xp.concat([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(array_like, tup)], axis=1)


@implements(np.append)
def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return xp.concat([array_like(arr), array_like(values)], axis=axis)


@implements(np.array_split)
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


@implements(np.split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise InvalidArgumentError(
            f"Axis {axis} of shape {np.shape(ary)} does not divide into {len(parts)} equal parts."
        )
    return parts
