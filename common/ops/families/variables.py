"""Variables. An update is atomic, and makes all its checks before it writes, so one that fails changes nothing.

Any session may assign or destroy a variable, so a handle guarantees nothing about its dtype or shape. These kernels
therefore make the checks of a shape rule themselves, under the variable's lock.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    InvalidTypeError,
    NotFoundError,
)
from teletensor.common.ops import attrs, index_gradients, indexing, rules
from teletensor.common.ops.attrs import Attr
from teletensor.common.ops.gradients import ZERO, AddInto, Partials
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.ops.state import KernelState, VariableCell
from teletensor.common.specs import PartialShape, Shape, fits

FAMILY = Family("Variables", stateful=True)

_DTYPE = {"dtype": attrs.dtype()}
_INDICES = {"Tindices": attrs.dtype(dtypes.INDICES)}
_OPTIMIZER = {"T": attrs.dtype(dtypes.NUMBERS), "use_locking": attrs.flag(False)}
_NESTEROV = _OPTIMIZER | {"use_nesterov": attrs.flag(False)}


def _cell(resource: object) -> VariableCell:
    if not isinstance(resource, VariableCell):
        raise InvalidTypeError("its resource is not a variable")
    return resource


def _check(cell: VariableCell, dtype: DType | None, shape: PartialShape, missing: type[Error] = NotFoundError) -> Shape:
    """Checks the variable and returns its shape. The caller holds the lock."""
    if cell.value is None:
        raise missing(
            f"{cell.name} has no value: it was never assigned, its first assignment failed, or it was deleted"
        )
    if dtype is not None and cell.value.dtype != dtype:
        raise InvalidTypeError(f"{cell.name} is {cell.value.dtype}, not {dtype}")
    if cell.value.shape != shape and not fits(cell.value.shape, shape):
        raise InvalidArgumentError(f"{cell.name} has shape {cell.value.shape}, not {shape}")
    return tuple(cell.value.shape)


@contextlib.contextmanager
def _locked(like: Array, *resources: object) -> Iterator[None]:
    """Locks variables and checks them against `like`. All callers lock in the same order, so they cannot deadlock."""
    with contextlib.ExitStack() as stack:
        for cell in sorted(set(map(_cell, resources)), key=id):
            stack.enter_context(cell.lock)
            _check(cell, like.dtype, like.shape)
        yield


@FAMILY.op(
    "VarHandleOp",
    "-> resource: resource",
    attrs={
        "container": attrs.string(""),
        "shared_name": attrs.string(""),
        "debug_name": attrs.string(""),
        **_DTYPE,
        "shape": Attr("shape"),
        "allowed_devices": Attr("string", (), is_list=True),
    },
    shape=rules.scalar,
)
def var_handle(xp: Namespace, *, state: KernelState, container: str, shared_name: str) -> VariableCell:
    """Names a variable on this device, which the first assignment creates. An empty `shared_name` is an ordinary name;
    TensorFlow's reserved name gives a new anonymous variable."""
    return state.variable(container, shared_name)


@FAMILY.op("VarIsInitializedOp", "resource: resource -> is_initialized: bool", attrs={}, shape=rules.scalar)
def is_initialized(xp: Namespace, resource: object) -> Array:
    """Whether the variable has a value."""
    return xp.asarray(_cell(resource).value is not None)


@FAMILY.op(
    "DestroyResourceOp",
    "resource: resource ->",
    attrs={"ignore_lookup_error": attrs.flag(True)},
    shape=rules.no_outputs,
    grad=ZERO,
)
def destroy(xp: Namespace, resource: object, *, ignore_lookup_error: bool) -> None:
    """Deletes a named variable's value. A later assignment creates it anew."""
    with (cell := _cell(resource)).lock:
        if not ignore_lookup_error:
            _check(cell, None, None)
        cell.destroy()


@FAMILY.op(
    "ReadVariable",
    "resource: resource -> value: dtype",
    attrs={**_DTYPE, "shape": Attr("shape")},
    shape=lambda _, *, shape: None if shape is None or None in shape else shape,
    grad={"resource": lambda xp, g: g},
    origin=Origin.TELETENSOR,
    is_view=True,
)
def read_as(xp: Namespace, resource: object, *, dtype: DType, shape: PartialShape) -> Array:
    """`ReadVariableOp` that also checks `shape`, so that the result's shape is known at once."""
    with (cell := _cell(resource)).lock:
        _check(cell, dtype, shape, FailedPreconditionError)
        return cell.value


@FAMILY.op(
    "ReadVariableOp",
    "resource: resource -> value: dtype",
    attrs=_DTYPE,
    shape=rules.data_dependent,
    grad={"resource": lambda xp, g: g},
    is_view=True,
)
def read(xp: Namespace, resource: object, *, dtype: DType) -> Array:
    """The variable's value now. Later updates do not change it, and reading copies nothing."""
    return read_as(xp, resource, dtype=dtype, shape=None)


@FAMILY.op(
    "VariableShape",
    "input: resource -> output: out_type",
    attrs={"out_type": attrs.index_dtype()},
    shape=rules.data_dependent,
)
def variable_shape(xp: Namespace, resource: object, *, out_type: DType) -> Array:
    """The variable's shape."""
    with (cell := _cell(resource)).lock:
        shape = _check(cell, None, None)
    rules.require(max(shape, default=0) <= xp.iinfo(out_type).max, f"shape {shape} does not fit {out_type}")
    return xp.asarray(shape, dtype=out_type)


@FAMILY.op(
    "AssignVariableOp",
    "resource: resource, value: dtype ->",
    attrs={**_DTYPE, "validate_shape": attrs.flag(False)},
    shape=rules.no_outputs,
    grad={"value": lambda xp, g: g},
)
def assign(xp: Namespace, resource: object, value: Array, *, validate_shape: bool) -> None:
    """Sets the variable. The first assignment fixes the dtype; the shape may change unless `validate_shape` is set."""
    with (cell := _cell(resource)).lock:
        if cell.value is not None:
            _check(cell, value.dtype, value.shape if validate_shape else None)
        cell.assign(value)


@FAMILY.op(
    "InitializeVariable",
    "resource: resource, value: dtype ->",
    attrs=_DTYPE,
    shape=rules.no_outputs,
    origin=Origin.TELETENSOR,
)
def initialize(xp: Namespace, resource: object, value: Array) -> None:
    """Sets the variable if it has no value, and otherwise checks that it has this dtype and shape."""
    with (cell := _cell(resource)).lock:
        if cell.value is None:
            cell.assign(value)
        _check(cell, value.dtype, value.shape)


@FAMILY.op(
    "PlaceInContainer",
    "resource: resource ->",
    attrs={"position": attrs.integer(minimum=0), "size": attrs.integer(minimum=0)},
    shape=rules.no_outputs,
    grad=ZERO,
    origin=Origin.TELETENSOR,
)
def place_in_container(xp: Namespace, resource: object, *, position: int, size: int) -> None:
    """Notes a named variable's position in its container, and how many variables that has on all workers together.
    A listing of resources reports both. A `size` of 0 means unknown, and leaves the position as it is."""
    cell = _cell(resource)
    if cell.container is not None:
        cell.position, cell.container.size = position if size else cell.position, size


def _require_number(dtype: DType) -> None:
    if dtype == dtypes.BOOL:
        raise InvalidTypeError("a bool variable has no arithmetic")


def _arithmetic_shape(resource: Operand, *operands: Operand) -> list[Shape]:
    _require_number(operands[-1].dtype)
    return []


def _updating(update: Callable[[Array, Array], Any]) -> Callable[[Namespace, object, Array], None]:
    def kernel(xp: Namespace, resource: object, value: Array) -> None:
        with (cell := _cell(resource)).lock:
            _check(cell, value.dtype, value.shape)
            update(cell.writable(xp), value)

    return kernel


_add_to, _subtract_from = _updating(operator.iadd), _updating(operator.isub)
for _name, _verb, _kernel, _by_value in (
    ("Add", "Adds to", _add_to, lambda xp, g: g),
    ("Sub", "Subtracts from", _subtract_from, lambda xp, g: -g),
):
    FAMILY.add(
        f"Assign{_name}VariableOp",
        "resource: resource, value: dtype ->",
        f"{_verb} the variable a value of the same shape.",
        attrs=_DTYPE,
        shape=_arithmetic_shape,
        kernel=_kernel,
        grad={"resource": lambda xp, g: g, "value": _by_value},
    )


def _gather_gradient(xp: Namespace, g: Array, resource_shape: Shape, indices: Array, batch_dims: int) -> AddInto:
    return index_gradients.gather(xp, g, resource_shape, indices, len(indices.shape[:batch_dims]), batch_dims)


@FAMILY.op(
    "ResourceGather",
    "resource: resource, indices: Tindices -> output: dtype",
    attrs={"batch_dims": attrs.integer(0), "validate_indices": attrs.flag(True), **_DTYPE, **_INDICES},
    shape=rules.data_dependent,
    grad={"resource": _gather_gradient},
)
def gather(xp: Namespace, resource: object, indices: Array, *, batch_dims: int, dtype: DType) -> Array:
    """`GatherV2` on the variable, along the first axis after the batch axes."""
    axis = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    with (cell := _cell(resource)).lock:
        indexing.gather_shape(_check(cell, dtype, None), indices.shape, axis, batch_dims)
        return indexing.gather(xp, cell.value, indices, axis, batch_dims)


@FAMILY.op(
    "ResourceGatherNd",
    "resource: resource, indices: Tindices -> output: dtype",
    attrs=_DTYPE | _INDICES,
    shape=rules.data_dependent,
    grad={"resource": lambda xp, g, resource_shape, indices: index_gradients.gather_nd(xp, g, resource_shape, indices)},
)
def gather_nd(xp: Namespace, resource: object, indices: Array, *, dtype: DType) -> Array:
    """`GatherNd` on the variable."""
    with (cell := _cell(resource)).lock:
        indexing.gather_nd_shape(_check(cell, dtype, None), indices.shape)
        return indexing.gather_nd(xp, cell.value, indices)


def _scatter(combine: str, xp: Namespace, resource: object, indices: Array, updates: Array) -> None:
    with (cell := _cell(resource)).lock:
        shape = _check(cell, updates.dtype, None)
        indexing.check_scatter_shapes(shape, indices.shape, updates.shape)
        indexing.check_indices(xp, indices, shape[0])
        xp.scatter_into(cell.writable(xp), (indices,), updates, combine)


def _scatter_nd(
    combine: str, xp: Namespace, resource: object, indices: Array, updates: Array, *, bad_indices_policy: str
) -> None:
    with (cell := _cell(resource)).lock:
        shape = _check(cell, updates.dtype, None)
        indexing.check_scatter_nd_shapes(shape, indices.shape, updates.shape)
        index, updates = indexing.scatter_nd_operands(xp, shape, indices, updates, bad_indices_policy)
        xp.scatter_into(cell.writable(xp), index, updates, combine)


def _scatter_gradients(name: str, target: str) -> Partials | None:
    """None if the gradient needs the overwritten value. `target` is the input's name, which is `ref` in the Nd ops."""

    def at_points(gradient: Callable[..., Array]) -> Callable[..., Array]:
        if target == "resource":
            return lambda xp, g, indices: gradient(xp, g, indices[None, ..., None])
        return lambda xp, g, indices, bad_indices_policy: gradient(
            xp, g, indices[:, None] if indices.ndim == 1 else indices, bad_indices_policy
        )

    return {
        "Update": {target: at_points(index_gradients.unwritten), "updates": at_points(index_gradients.written)},
        "Add": {target: lambda xp, g: g, "updates": at_points(index_gradients.added)},
        "Sub": {target: lambda xp, g: g, "updates": at_points(lambda *given: -index_gradients.added(*given))},
    }.get(name)


_SCATTERS = {
    "Update": ("update", "Replaces by `updates`"),
    "Add": ("add", "Adds `updates` to"),
    "Sub": ("subtract", "Subtracts `updates` from"),
    "Mul": ("multiply", "Multiplies by `updates`"),
    "Div": ("divide", "Divides by `updates`"),
    "Min": ("minimum", "Lowers to at most `updates`"),
    "Max": ("maximum", "Raises to at least `updates`"),
}
for _name, (_combine, _verb) in _SCATTERS.items():
    _repeats = "Of repeated indices the last wins." if _name == "Update" else "Repeated indices all count."
    FAMILY.add(
        f"ResourceScatter{_name}",
        "resource: resource, indices: Tindices, updates: dtype ->",
        f"{_verb} the variable's rows at `indices`. {_repeats}",
        attrs={"dtype": attrs.dtype(dtypes.ALL if _name == "Update" else dtypes.NUMBERS), **_INDICES},
        shape=rules.no_outputs,
        kernel=functools.partial(_scatter, _combine),
        grad=_scatter_gradients(_name, "resource"),
    )
    if _name in ("Update", "Add", "Sub"):
        FAMILY.add(
            f"ResourceScatterNd{_name}",
            "ref: resource, indices: Tindices, updates: T ->",
            f"{_verb} the variable's slices at the coordinates in `indices`. {_repeats}",
            attrs={
                "T": attrs.dtype(),
                **_INDICES,
                "use_locking": attrs.flag(True),
                "bad_indices_policy": indexing.BAD_INDICES_POLICY,
            },
            shape=rules.no_outputs if _name == "Update" else _arithmetic_shape,
            kernel=functools.partial(_scatter_nd, _combine),
            grad=_scatter_gradients(_name, "ref"),
        )


def _scalars(first: int, *names: str) -> Callable[..., list[Shape]]:
    """An optimizer's shape rule. `names` are its inputs from position `first` on: scalars, or "" for any other."""

    def rule(*operands: Operand) -> list[Shape]:
        for name, operand in zip(names, operands[first:], strict=False):
            if name:
                rules.require_rank(name, operand, 0)
        return []

    return rule


def _assign_all(xp: Namespace, dtype: DType, *updates: tuple[VariableCell, Array]) -> None:
    values = [xp.astype(xp.asarray(value), dtype, copy=False) for _, value in updates]
    for (cell, _), value in zip(updates, values, strict=True):
        cell.assign(value)


@FAMILY.op(
    "ResourceApplyGradientDescent",
    "var: resource, alpha: T, delta: T ->",
    attrs=_OPTIMIZER,
    shape=_scalars(1, "alpha"),
    grad={"var": lambda xp, g: g, "alpha": lambda xp, g, delta: -g * delta, "delta": lambda xp, g, alpha: -g * alpha},
)
def apply_gradient_descent(xp: Namespace, var: object, alpha: Array, delta: Array) -> None:
    """`var -= alpha * delta`."""
    _subtract_from(xp, var, xp.asarray(alpha * delta))


@FAMILY.op(
    "ResourceApplyMomentum",
    "var: resource, accum: resource, lr: T, grad: T, momentum: T ->",
    attrs=_NESTEROV,
    shape=_scalars(2, "lr", "", "momentum"),
)
def apply_momentum(
    xp: Namespace,
    var: VariableCell,
    accum: VariableCell,
    lr: Array,
    grad: Array,
    momentum: Array,
    *,
    use_nesterov: bool,
) -> None:
    """`accum = accum * momentum + grad`, then `var -= lr * accum`, or a look-ahead step under `use_nesterov`."""
    with _locked(grad, var, accum):
        velocity = accum.value * momentum + grad
        step = grad + velocity * momentum if use_nesterov else velocity
        _assign_all(xp, grad.dtype, (accum, velocity), (var, var.value - lr * step))


@FAMILY.op(
    "ResourceApplyAdam",
    "var: resource, m: resource, v: resource, beta1_power: T, beta2_power: T, lr: T, beta1: T, beta2: T, epsilon: T, "
    "grad: T ->",
    attrs=_NESTEROV,
    shape=_scalars(3, "beta1_power", "beta2_power", "lr", "beta1", "beta2", "epsilon"),
)
def apply_adam(
    xp: Namespace, var: VariableCell, m: VariableCell, v: VariableCell, *inputs: Array, use_nesterov: bool
) -> None:
    """One step of Adam, with the moments in `m` and `v`."""
    beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad = inputs
    with _locked(grad, var, m, v):
        mean = m.value + (grad - m.value) * (1 - beta1)
        variance = v.value + (grad * grad - v.value) * (1 - beta2)
        direction = grad * (1 - beta1) + mean * beta1 if use_nesterov else mean
        rate = lr * xp.sqrt(1 - beta2_power) / (1 - beta1_power)
        step = direction * rate / (xp.sqrt(variance) + epsilon)
        _assign_all(xp, grad.dtype, (m, mean), (v, variance), (var, var.value - step))
