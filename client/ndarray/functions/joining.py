"""Joining and splitting."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, along, array_like, integers, one_axis, placed, shared_home
from teletensor.client.arrays.calls import cast_together, operand
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.arrays.outputs import written
from teletensor.client.ndarray.functions.conversion import native, with_rank
from teletensor.client.ndarray.table import implements
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, ResourceExhaustedError
from teletensor.common.specs import MAX_RANK

MAX_EMPTY_PARTS = 1 << 16


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[Array], /, axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Array:
    return _joined(lambda parts: xp.concat(parts, axis=axis), _parts(arrays, weak_or_array), out, dtype, casting)


@implements(np.stack)
def stack(
    arrays: Sequence[Array], axis: int = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Array:
    return _joined(lambda parts: xp.stack(parts, axis=axis), _parts(arrays, array_like), out, dtype, casting)


@implements(np.hstack)
def hstack(tup: Sequence[Array], *, dtype: Any = None, casting: Any = "same_kind") -> Array:
    parts = _parts(tup, _as_1d)
    return concatenate(parts, int(parts[0].ndim > 1), dtype=dtype, casting=casting)


@implements(np.vstack)
def vstack(tup: Sequence[Array], *, dtype: Any = None, casting: Any = "same_kind") -> Array:
    return concatenate(_parts(tup, _as_2d), dtype=dtype, casting=casting)


@implements(np.dstack)
def dstack(tup: Sequence[Array]) -> Array:
    return xp.concat(_parts(tup, _as_3d), axis=2)


@implements(np.column_stack)
def column_stack(tup: Sequence[Array]) -> Array:
    return xp.concat([x if x.ndim > 1 else x.reshape(-1, 1) for x in _parts(tup, array_like)], axis=1)


@implements(np.append)
def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return xp.concat([array_like(arr), array_like(values)], axis=axis)


@implements(np.block)
def block(arrays: Any) -> Array:
    depths, leaves = zip(*_leaves(arrays, 0), strict=True)
    if len(set(depths)) > 1:
        raise InvalidArgumentError(f"All blocks must be in lists of one depth, but some are at {sorted(set(depths))}.")
    blocks = list(map(array_like, leaves))
    rank, dtype = max(depths[0], *(x.ndim for x in blocks)), xp.result_type(*blocks)
    remaining = iter(blocks)

    def assembled(item: Any, axis: int) -> Array:
        if not isinstance(item, list):
            return with_rank(next(remaining), rank).astype(dtype, copy=False)
        return xp.concat([assembled(inner, axis + 1) for inner in item], axis=axis)

    with placed(shared_home(*blocks)):
        return assembled(arrays, -depths[0]) if depths[0] else operand(blocks[0]).copy()


@implements(np.atleast_1d)
def atleast_1d(*arys: Array) -> Any:
    return _each(_as_1d, arys)


@implements(np.atleast_2d)
def atleast_2d(*arys: Array) -> Any:
    return _each(_as_2d, arys)


@implements(np.atleast_3d)
def atleast_3d(*arys: Array) -> Any:
    return _each(_as_3d, arys)


@implements(np.array_split)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    x = operand(ary)
    if array_like(indices_or_sections).ndim:
        cuts = integers(indices_or_sections, "indices_or_sections")
    else:
        count, length = int(indices_or_sections), x.shape[one_axis(axis, x.ndim)]
        if count <= 0:
            raise InvalidArgumentError(f"A tensor cannot be split into {count} parts.")
        if count - length > MAX_EMPTY_PARTS:
            raise ResourceExhaustedError(
                f"Splitting {length} elements into {count} parts would leave more than {MAX_EMPTY_PARTS} of them empty."
            )
        size, longer = divmod(length, count)
        cuts = tuple(part * size + min(part, longer) for part in range(1, count))
    return [along(x, axis, slice(*span)) for span in itertools.pairwise((None, *cuts, None))]


@implements(np.split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    x = operand(ary)
    if not array_like(indices_or_sections).ndim:
        count = indices_or_sections = array_like(indices_or_sections).item()
        if count > 0 and x.shape[one_axis(axis, x.ndim)] % count:
            raise InvalidArgumentError(f"Axis {axis} of shape {x.shape} does not divide into {count} equal parts.")
    return array_split(x, indices_or_sections, axis)


@implements(np.hsplit)
def hsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    x = _of_rank(ary, 1, "hsplit")
    return split(x, indices_or_sections, int(x.ndim > 1))


@implements(np.vsplit)
def vsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    return split(_of_rank(ary, 2, "vsplit"), indices_or_sections)


@implements(np.dsplit)
def dsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    return split(_of_rank(ary, 3, "dsplit"), indices_or_sections, 2)


def _parts(arrays: Any, convert: Callable[[Any], Array]) -> list[Array]:
    if not hasattr(arrays, "__getitem__"):
        raise InvalidTypeError(f"The arrays to join must be in a sequence, not in a {type(arrays).__name__}.")
    if not (parts := list(map(convert, arrays))):
        raise InvalidArgumentError("There must be at least one array to join.")
    return parts


def _joined(join: Callable[[list[Array]], Array], parts: list[Array], out: Any, dtype: Any, casting: Any) -> Array:
    if out is None and dtype is None and casting == "same_kind":
        return join(parts)
    if out is not None and dtype is not None:
        raise InvalidTypeError("Only one of `out` and `dtype` can be given.")
    dtype = native(out.dtype if out is not None else xp.result_type(*parts) if dtype is None else dtype)
    for part in parts:
        source = xp.result_type(dtype, part) if type(part) in WEAK_TYPES else part.dtype
        if not dtypes.can_cast(source, dtype, casting):
            raise InvalidTypeError(f"{source} does not become {dtype} with {casting!r} casting.")
    return written(out, join(cast_together("ConcatV2", parts, dtype)))


def _leaves(item: Any, depth: int) -> Iterator[tuple[int, Any]]:
    """The blocks in nested lists, each with the number of lists around it."""
    if isinstance(item, tuple):
        raise InvalidTypeError("Blocks are arranged in lists, not in tuples.")
    if not isinstance(item, list):
        yield depth, item
        return
    if not item or depth == MAX_RANK:
        raise InvalidArgumentError(f"Lists of blocks must not be empty, or more than {MAX_RANK} deep.")
    for inner in item:
        yield from _leaves(inner, depth + 1)


def _each(convert: Callable[[Any], Array], arrays: Sequence[Any]) -> Any:
    return convert(arrays[0]) if len(arrays) == 1 else tuple(map(convert, arrays))


def _as_1d(x: Any) -> Array:
    return with_rank(array_like(x), 1)


def _as_2d(x: Any) -> Array:
    return with_rank(array_like(x), 2)


def _as_3d(x: Any) -> Array:
    x = _as_2d(x)
    return x if x.ndim > 2 else x[..., None]


def _of_rank(x: Any, rank: int, name: str) -> Array:
    if (x := operand(x)).ndim < rank:
        raise InvalidArgumentError(f"{name} needs at least {rank} dimensions, but the shape is {x.shape}.")
    return x
