"""Reading and writing through tensors of indices: what the ops on tensors and the ops on variables share.

The functions that take shapes are for shape rules. Those that take a namespace are for kernels, and assume that the
rule has passed. Negative indices are errors. All indices are checked before any is used, so a failed write changes
nothing.
"""

import numpy as np

from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.registry import Array, Namespace
from teletensor.common.specs import Shape

BAD_INDICES_POLICY = attrs.string("", allowed=("", "DEFAULT", "ERROR", "IGNORE"))


def check_indices(xp: Namespace, indices: Array, size: int, name: str = "indices") -> None:
    """Raises for the first index that is not in `[0, size)`."""
    if not xp.all_in_range(indices, size):
        position = _first_position(xp, ~_in_range(xp, indices, size))
        raise InvalidArgumentError(f"{name}{list(position) or ''} = {int(indices[position])} is not in [0, {size})")


def gather_shape(params: Shape, indices: Shape, axis: int, batch_dims: int = 0) -> Shape:
    axis = rules.axis_index(axis, len(params))
    rules.require(abs(batch_dims) <= len(indices), f"batch_dims {batch_dims} is out of range for indices of {indices}")
    batch = indices[:batch_dims]
    rules.require(len(batch) <= axis, f"axis {axis} is one of the {len(batch)} batch axes")
    rules.require(params[: len(batch)] == batch, f"params of shape {params} must begin with the batch shape {batch}")
    return params[:axis] + indices[batch_dims:] + params[axis + 1 :]


def gather(xp: Namespace, params: Array, indices: Array, axis: int, batch_dims: int = 0) -> Array:
    """Returns a copy of the slices along `axis`. The first `batch_dims` axes of both inputs are paired up."""
    axis %= params.ndim
    check_indices(xp, indices, params.shape[axis])
    if 0 in params.shape or 0 in indices.shape:  # The other sizes may be huge, so avoid looping over them.
        return xp.empty(gather_shape(params.shape, indices.shape, axis, batch_dims), dtype=params.dtype)
    batch, picks = indices.shape[:batch_dims], indices.shape[batch_dims:]
    if not batch:
        return xp.take_slices(params, indices, axis)
    rank = axis + len(picks)
    grid = [xp.reshape(xp.arange(params.shape[i]), (-1,) + (1,) * (rank - i - 1)) for i in range(axis)]
    return params[*grid, xp.reshape(indices, batch + (1,) * (axis - len(batch)) + picks)]


def gather_nd_shape(params: Shape, indices: Shape) -> Shape:
    rules.require(params and indices, f"neither a tensor nor its indices may be a scalar: {params} and {indices}")
    depth = indices[-1]
    rules.require(depth <= len(params), f"indices of shape {indices} have {depth} coordinates, too many for {params}")
    return indices[:-1] + params[depth:]


def gather_nd(xp: Namespace, params: Array, indices: Array, bad_indices_policy: str = "") -> Array:
    """Returns a copy of the slices whose coordinates lie along the last axis of `indices`."""
    if indices.shape[-1] == 0:
        return xp.broadcast_to(xp.asarray(params, copy=True), indices.shape[:-1] + params.shape)
    index, valid = _nd_index(xp, params.shape, indices, bad_indices_policy)
    if valid is None:
        return xp.take_slices(params, index[0], 0) if len(index) == 1 else params[index]
    output = xp.zeros(gather_nd_shape(params.shape, indices.shape), dtype=params.dtype)
    output[valid] = params[tuple(coordinates[valid] for coordinates in index)]
    return output


def check_scatter_shapes(target: Shape, indices: Shape, updates: Shape) -> None:
    """For a write to the rows `target[indices]`, where one scalar may serve as every update."""
    rules.require(target, "a scalar has no rows to update")
    wanted = indices + target[1:]
    rules.require(updates in (wanted, ()), f"updates must be a scalar or have shape {wanted}, not {updates}")


def check_scatter_nd_shapes(target: Shape, indices: Shape, updates: Shape) -> None:
    """For a write through coordinates. A vector of indices is a list of rows here, but one point to gather_nd."""
    wanted = gather_nd_shape(target, (*indices, 1) if len(indices) == 1 else indices)
    rules.require(len(indices) == 1 or indices[-1] > 0, f"indices of shape {indices} have no coordinates")
    rules.require(updates == wanted, f"updates must have shape {wanted}, not {updates}")


def scatter_nd_operands(
    xp: Namespace, target: Shape, indices: Array, updates: Array, bad_indices_policy: str = ""
) -> tuple[tuple[Array, ...], Array]:
    """Returns the checked index and the updates for `scatter_into`, without those that the policy ignores."""
    index, valid = _nd_index(xp, target, indices[:, None] if indices.ndim == 1 else indices, bad_indices_policy)
    if valid is None:
        return index, updates
    return tuple(coordinates[valid] for coordinates in index), updates[valid]


def _nd_index(xp: Namespace, shape: Shape, indices: Array, policy: str) -> tuple[tuple[Array, ...], Array | None]:
    """Returns an array of coordinates per axis, and a mask of the valid points, or None if all are valid."""
    index = tuple(indices[..., axis] for axis in range(indices.shape[-1]))
    if all(map(xp.all_in_range, index, shape)):
        return index, None
    valid = xp.all(xp.stack([_in_range(xp, *pair) for pair in zip(index, shape, strict=False)]), axis=0)
    if policy == "IGNORE":
        return index, valid
    position = _first_position(xp, ~valid)
    point = [int(coordinates[position]) for coordinates in index]
    raise InvalidArgumentError(f"indices{list(position) or ''} = {point} lies outside shape {shape}")


def _in_range(xp: Namespace, indices: Array, size: int) -> Array:
    wide = xp.astype(indices, xp.int64, copy=False)  # The size need not fit the dtype of the indices.
    return (wide >= 0) & (wide < size)


def _first_position(xp: Namespace, mask: Array) -> tuple[int, ...]:
    first = int(xp.nonzero(xp.reshape(mask, (-1,)))[0][0])
    return tuple(map(int, np.unravel_index(first, mask.shape)))
