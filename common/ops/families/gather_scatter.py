"""Ops that read or write a tensor at the indices in another tensor."""

from collections.abc import Callable

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, index_gradients, indexing, rules
from teletensor.common.ops.gradients import AddInto, Partials
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Gather and scatter")

_INDICES = (dtypes.INT16, *dtypes.INDICES)
_POLICY = {"bad_indices_policy": indexing.BAD_INDICES_POLICY}


def _gather_shape(params: Operand, indices: Operand, axis: HostArray, *, batch_dims: int) -> Shape:
    return indexing.gather_shape(params.shape, indices.shape, rules.int_scalar("axis", axis), batch_dims)


def _gather_gradient(
    xp: Namespace, g: Array, params_shape: Shape, indices: Array, axis: HostArray, batch_dims: int
) -> AddInto:
    return index_gradients.gather(xp, g, params_shape, indices, axis.item(), batch_dims)


@FAMILY.op(
    "GatherV2",
    "params: Tparams, indices: Tindices, const axis: Taxis -> output: Tparams",
    attrs={
        "batch_dims": attrs.integer(0),
        "Tparams": attrs.dtype(),
        "Tindices": attrs.dtype(_INDICES),
        "Taxis": attrs.dtype(dtypes.INDICES),
    },
    shape=_gather_shape,
    grad={"params": _gather_gradient},
)
def _gather(xp: Namespace, params: Array, indices: Array, axis: HostArray, *, batch_dims: int) -> Array:
    """Takes the slices at `indices`, which must not be negative, along `axis`. The first `batch_dims` axes of both
    inputs are batch axes: each item of the batch has its own indices."""
    return indexing.gather(xp, params, indices, axis.item(), batch_dims)


def _gather_nd_gradient(xp: Namespace, g: Array, params_shape: Shape, indices: Array, bad_indices_policy: str) -> Array:
    return index_gradients.gather_nd(xp, g, params_shape, indices, bad_indices_policy)


@FAMILY.op(
    "GatherNd",
    "params: Tparams, indices: Tindices -> output: Tparams",
    attrs={"Tparams": attrs.dtype(), "Tindices": attrs.dtype(_INDICES), **_POLICY},
    shape=lambda params, indices: indexing.gather_nd_shape(params.shape, indices.shape),
    grad={"params": _gather_nd_gradient},
)
def _gather_nd(xp: Namespace, params: Array, indices: Array, *, bad_indices_policy: str) -> Array:
    """Takes the elements or slices whose coordinates lie along the last axis of `indices`. Coordinates that are
    negative or too large are an error, or give zeros if `bad_indices_policy` is "IGNORE"."""
    return indexing.gather_nd(xp, params, indices, bad_indices_policy)


def _scattered_shape(target: Shape, indices: Operand, updates: Operand) -> Shape:
    rules.require_min_rank("indices", indices, 2)
    indexing.check_scatter_nd_shapes(target, indices.shape, updates.shape)
    return target


def _at_points(gradient: Callable[..., Array]) -> Callable[..., Array]:
    return lambda xp, g, indices, bad_indices_policy: gradient(xp, g, indices, bad_indices_policy)


@FAMILY.op(
    "ScatterNd",
    "indices: Tindices, updates: T, const shape: Tindices -> output: T",
    attrs={"T": attrs.dtype(), "Tindices": attrs.dtype(_INDICES), **_POLICY},
    shape=lambda indices, updates, shape: _scattered_shape(rules.shape_vector("shape", shape), indices, updates),
    grad={"updates": _at_points(index_gradients.added)},
)
def _scatter_nd(xp: Namespace, indices: Array, updates: Array, shape: HostArray, *, bad_indices_policy: str) -> Array:
    """Adds `updates` into zeros of shape `shape`, where GatherNd would read them. Coordinates out of range are an
    error, or are skipped if `bad_indices_policy` is "IGNORE"."""
    output = xp.zeros(tuple(shape.tolist()), dtype=updates.dtype)
    index, updates = indexing.scatter_nd_operands(xp, output.shape, indices, updates, bad_indices_policy)
    xp.scatter_into(output, index, updates, "add")
    return output


def _add_tensor_scatter(
    name: str, combine: str, index_dtypes: tuple[dtypes.DType, ...], summary: str, grad: Partials
) -> None:
    def kernel(xp: Namespace, tensor: Array, indices: Array, updates: Array, *, bad_indices_policy: str) -> Array:
        index, updates = indexing.scatter_nd_operands(xp, tensor.shape, indices, updates, bad_indices_policy)
        output = xp.asarray(tensor, copy=True, order="C")
        xp.scatter_into(output, index, updates, combine)
        return output

    FAMILY.add(
        name,
        "tensor: T, indices: Tindices, updates: T -> output: T",
        summary,
        attrs={"T": attrs.dtype(), "Tindices": attrs.dtype(index_dtypes), **_POLICY},
        shape=lambda tensor, indices, updates: _scattered_shape(tensor.shape, indices, updates),
        kernel=kernel,
        grad=grad,
    )


_add_tensor_scatter(
    "TensorScatterAdd",
    "add",
    dtypes.INDICES,
    "Adds `updates` into a copy of `tensor`, as ScatterNd does into zeros.",
    grad={"tensor": lambda xp, g: g, "updates": _at_points(index_gradients.added)},
)
_add_tensor_scatter(
    "TensorScatterUpdate",
    "update",
    (*_INDICES, dtypes.UINT16),
    "Writes `updates` into a copy of `tensor`, indexed as in ScatterNd. Of repeated indices, the last wins.",
    grad={"tensor": _at_points(index_gradients.unwritten), "updates": _at_points(index_gradients.written)},
)


def _invert_permutation_shape(x: Operand) -> Shape:
    rules.require_rank("x", x, 1)
    return x.shape


@FAMILY.op("InvertPermutation", "x: T -> y: T", attrs={"T": attrs.index_dtype()}, shape=_invert_permutation_shape)
def _invert_permutation(xp: Namespace, x: Array) -> Array:
    """Gives the permutation that undoes `x`, so that `y[x[i]]` is `i`."""
    (size,) = x.shape
    indexing.check_indices(xp, x, size, "x")
    inverse = xp.full(size, -1, dtype=x.dtype)
    inverse[x] = xp.arange(size, dtype=x.dtype)
    if not xp.all_in_range(inverse, size):
        raise InvalidArgumentError(f"x is not a permutation of [0, {size}): it lacks {int(xp.argmin(inverse))}")
    return inverse
