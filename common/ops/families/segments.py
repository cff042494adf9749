"""Ops that combine each row of their data into the output row that its id selects."""

import itertools

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError, ResourceExhaustedError
from teletensor.common.ops import attrs, index_gradients, indexing, rules
from teletensor.common.ops.derivatives import nonzero
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape, check_shape

FAMILY = Family("Segments")


def _row_shape(data: Operand, ids: Operand) -> Shape:
    rules.require(
        data.shape[: ids.ndim] == ids.shape, f"data of shape {data.shape} must begin with its ids' shape, {ids.shape}"
    )
    return data.shape[ids.ndim :]


def _zero_rows(xp: Namespace, last_id: int, row: Shape, dtype: DType) -> Array:
    """Allocates an output whose size depends on the data, and so has not been checked by a shape rule."""
    shape = (last_id + 1, *row)
    check_shape(shape)
    try:
        return xp.zeros(shape, dtype=dtype)
    except MemoryError:
        raise ResourceExhaustedError(f"id {last_id} asks for an output of shape {shape}, which is too large") from None


def _segment_sum_shape(data: Operand, segment_ids: Operand) -> None:
    rules.require_rank("segment_ids", segment_ids, 1)
    _row_shape(data, segment_ids)


@FAMILY.op(
    "SegmentSum",
    "data: T, segment_ids: Tindices -> output: T",
    attrs={"T": attrs.dtype(dtypes.NUMBERS), "Tindices": attrs.dtype(dtypes.INDICES)},
    shape=_segment_sum_shape,
    widen=True,
    grad={"data": lambda xp, g, segment_ids: g[segment_ids]},
)
def _segment_sum(xp: Namespace, data: Array, ids: Array) -> Array:
    """Sums the rows that share an id, giving a row for each id up to the last. The ids must be sorted and not
    negative."""
    if ids.shape == (0,):
        return data
    (drops,) = xp.nonzero(ids[1:] < ids[:-1])
    if drops.shape != (0,):
        at = int(drops[0])
        raise InvalidArgumentError(f"segment_ids must be sorted, but {int(ids[at + 1])} follows {int(ids[at])}")
    if ids[0] < 0:
        raise InvalidArgumentError(f"segment_ids[0] = {int(ids[0])} must not be negative")
    output = _zero_rows(xp, int(ids[-1]), data.shape[1:], data.dtype)
    xp.scatter_into(output, (ids,), data, "add")
    return output


def _unsorted_shape(data: Operand, segment_ids: Operand, num_segments: HostArray) -> Shape:
    count = rules.int_scalar("num_segments", num_segments)
    rules.require(count >= 0, f"num_segments must not be negative, but is {count}")
    return (count, *_row_shape(data, segment_ids))


def _reduce_unsorted(xp: Namespace, data: Array, ids: Array, count: int, initial: float, combine: str) -> Array:
    output = xp.full((count, *data.shape[ids.ndim :]), initial, dtype=data.dtype)
    if not xp.all_in_range(ids, count):
        kept = ids >= 0
        ids, data = xp.asarray(ids)[kept], xp.asarray(data)[kept]
        if not xp.all_in_range(ids, count):
            raise InvalidArgumentError(f"segment id {int(xp.max(ids))} is not in [0, {count})")
    xp.scatter_into(output, (ids,), data, combine)
    return output


_UNSORTED = "data: T, segment_ids: Tindices, const num_segments: Tnumsegments -> output: T"


def _rows_of(xp: Namespace, g: Array, segment_ids: Array) -> Array:
    """The row for each id, or zeros for a negative one."""
    return xp.op("GatherNd", g, segment_ids[..., None], bad_indices_policy="IGNORE")


@FAMILY.op(
    "UnsortedSegmentSum",
    _UNSORTED,
    attrs={
        "T": attrs.dtype(dtypes.NUMBERS),
        "Tindices": attrs.dtype((dtypes.INT16, *dtypes.INDICES)),
        "Tnumsegments": attrs.index_dtype(),
    },
    shape=_unsorted_shape,
    widen=True,
    grad={"data": _rows_of},
)
def _unsorted_segment_sum(xp: Namespace, data: Array, ids: Array, num_segments: HostArray) -> Array:
    """Sums the slices of `data` that share an id in `[0, num_segments)`. Slices with a negative id are left out."""
    return _reduce_unsorted(xp, data, ids, num_segments.item(), 0, "add")


def _lowest(dtype: DType) -> float:
    if dtype in dtypes.INTEGERS:
        return dtypes.LOWEST[dtype]
    return float(np.nextafter(dtype.type(-np.inf), dtype.type(0)))  # np.finfo does not know bfloat16.


def _max_gradient(xp: Namespace, g: Array, data: Array, segment_ids: Array, output: Array) -> Array:
    """Tied elements share the gradient evenly."""
    is_max = data == _rows_of(xp, output, segment_ids)
    counts = xp.op("UnsortedSegmentSum", is_max.astype(dtypes.INT32), segment_ids, len(g))
    return xp.where(is_max, _rows_of(xp, g / nonzero(counts), segment_ids), 0)


@FAMILY.op(
    "UnsortedSegmentMax",
    _UNSORTED,
    attrs={
        "T": attrs.dtype(dtypes.REALS),
        "Tindices": attrs.dtype(dtypes.INDICES),
        "Tnumsegments": attrs.index_dtype(),
    },
    shape=_unsorted_shape,
    grad={"data": _max_gradient},
)
def _unsorted_segment_max(xp: Namespace, data: Array, ids: Array, num_segments: HostArray) -> Array:
    """As UnsortedSegmentSum, but takes the maximum. It starts from the dtype's lowest finite value, which is thus
    what an empty segment gives."""
    return _reduce_unsorted(xp, data, ids, num_segments.item(), _lowest(data.dtype), "maximum")


def _stitch_shape(indices: list[Operand], data: list[Operand]) -> None:
    first, *others = map(_row_shape, data, indices)
    for row in others:
        rules.require(row == first, f"the slices of data must have one shape, but have {first} and {row}")


def _stitch_gradient(xp: Namespace, g: Array, indices: list[Array]) -> list[Array]:
    rows = index_gradients.written(xp, g, xp.concat([ids.reshape(ids.size, 1) for ids in indices]))
    starts = itertools.accumulate((ids.size for ids in indices), initial=0)
    return [rows[at : at + ids.size].reshape(ids.shape + g.shape[1:]) for at, ids in zip(starts, indices, strict=False)]


@FAMILY.op(
    "DynamicStitch",
    "indices: N * int32, data: N * T -> merged: T",
    attrs={"N": attrs.integer(minimum=1), "T": attrs.dtype()},
    shape=_stitch_shape,
    grad={"data": _stitch_gradient},
)
def _dynamic_stitch(xp: Namespace, indices: list[Array], data: list[Array]) -> Array:
    """Merges the slices of several tensors, so that `merged[indices[n][i]]` is `data[n][i]`. Of repeated indices the
    last wins, and rows that no index names are zero."""
    last = max((int(xp.max(ids)) for ids in indices if 0 not in ids.shape), default=-1)
    merged = _zero_rows(xp, max(last, -1), data[0].shape[indices[0].ndim :], data[0].dtype)
    for n, (ids, rows) in enumerate(zip(indices, data, strict=True)):
        indexing.check_indices(xp, ids, merged.shape[0], f"indices[{n}]")
        xp.scatter_into(merged, (ids,), rows, "update")
    return merged
