"""Staging areas: first-in, first-out queues of tensor tuples on a device, named by `container` and `shared_name`."""

import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidTypeError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.ops.state import Area, KernelState, Outcome
from teletensor.common.specs import Shape

FAMILY = Family("Staging areas", stateful=True)

_CONTAINER = re.compile(r"([A-Za-z0-9.][A-Za-z0-9./-]*)?")
_NAMES = {"container": attrs.string(""), "shared_name": attrs.string("")}


def _strand(end: str) -> Callable[[Attrs], Hashable]:
    return lambda bound: (end, bound["container"], bound["shared_name"])


def _area_op(
    name: str, signature: str, *, shape: Callable[..., Any], end: str, min_dtypes: int | None = 1, **fields: Any
) -> Callable[[Callable[..., Any]], None]:
    """Declares an op from a function of state, area, dtypes and inputs. Ops at the same `end` run in order."""

    def rule(*inputs: Any, container: str, shared_name: str, dtypes: tuple[DType, ...]) -> Any:
        rules.require(
            _CONTAINER.fullmatch(container),
            f"container {container!r:.80} may hold only letters, digits, '.', '-' and '/'",
        )
        rules.require(not shared_name.startswith("_"), f"shared_name {shared_name!r:.80} may not begin with '_'")
        return shape(len(dtypes), *inputs)

    def declare(use: Callable[..., Any]) -> None:
        @attrs.as_keywords("container", "shared_name", "capacity", "memory_limit")
        def kernel(xp: Namespace, *inputs: Any, state: KernelState, dtypes: tuple[DType, ...], **area: Any) -> Any:
            return use(state, state.staging_area(**area), dtypes, *inputs)

        limits = {"capacity": attrs.integer(0, minimum=0), "memory_limit": attrs.integer(0, minimum=0)}
        described = {**limits, "dtypes": attrs.dtype_list(min_dtypes), **_NAMES}
        kernel.__doc__ = use.__doc__
        FAMILY.op(name, signature, attrs=described, shape=rule, strand=_strand(end), **fields)(kernel)

    return declare


def _peek_shapes(count: int, index: Operand) -> list[Shape | None]:
    rules.require_rank("index", index, 0)
    return [None] * count


@_area_op("Stage", "values: dtypes ->", shape=rules.no_outputs, end="back")
def stage(state: KernelState, area: Area, types: tuple[DType, ...], values: list[Array]) -> Outcome:
    """Adds an element, without copying it, once `capacity` (elements) and `memory_limit` (bytes) allow. A limit of 0
    accepts the area's limit, and means no limit for a new area."""
    return area.put(values)


@_area_op("Unstage", "-> values: dtypes", shape=lambda count: [None] * count, end="front")
def unstage(state: KernelState, area: Area, types: tuple[DType, ...]) -> Outcome:
    """Takes the oldest element, once there is one. If it does not have `dtypes`, the op fails and the element stays."""
    return area.take(types, reserve=False, taker=state.client)


@_area_op("StagePeek", "index: int32 -> values: dtypes", shape=_peek_shapes, end="front")
def peek(state: KernelState, area: Area, types: tuple[DType, ...], index: Array) -> Outcome:
    """The element at `index`, counted from the oldest, once there is one. It stays in the area."""
    position = int(index)
    rules.require(position >= 0, f"index {position} is negative")
    return area.peek(position, types)


@_area_op("StageSize", "-> size: int32", shape=rules.scalar, end="back", min_dtypes=None)
def size(state: KernelState, area: Area, types: tuple[DType, ...]) -> Array:
    """The number of elements."""
    return np.int32(area.size())


@_area_op("StageClear", "->", shape=rules.no_outputs, end="back", min_dtypes=None)
def clear(state: KernelState, area: Area, types: tuple[DType, ...]) -> None:
    """Drops all elements, which lets waiting producers go on."""
    area.clear()


@_area_op("StageClose", "->", shape=rules.no_outputs, end="back", min_dtypes=None, origin=Origin.TELETENSOR)
def close(state: KernelState, area: Area, types: tuple[DType, ...]) -> None:
    """Fails waiting and later puts. Gets drain the area, and then fail with `OutOfRangeError`."""
    area.close()


@_area_op(
    "StagingAreaHandle",
    "-> resource: resource",
    shape=rules.scalar,
    end="back",
    min_dtypes=None,
    origin=Origin.TELETENSOR,
)
def area_handle(state: KernelState, area: Area, types: tuple[DType, ...]) -> Area:
    """Opens the area and checks its limits. The handle keeps an anonymous area alive."""
    return area


@_area_op(
    "StageTake",
    "-> receipt: resource, values: dtypes",
    shape=lambda count: [(), *[None] * count],
    end="front",
    origin=Origin.TELETENSOR,
)
def take(state: KernelState, area: Area, types: tuple[DType, ...]) -> Outcome:
    """`Unstage` that only reserves the element. When `receipt` is released, or its session ends, the element goes back
    to the front unless `StageKeep` has said otherwise."""
    return area.take(types, reserve=True, taker=state.client)


@_area_op(
    "StageReserve",
    "-> receipt: resource, is_confirmed: bool, values: dtypes",
    shape=lambda count: [(), (), *[None] * count],
    end="front",
    origin=Origin.TELETENSOR,
)
def reserve(state: KernelState, area: Area, types: tuple[DType, ...]) -> Outcome:
    """`StageTake` for a client that may be suspended. If it had to wait, `is_confirmed` is false, and the element goes
    back to the front after three seconds unless `StageConfirm` comes first."""
    return area.reserve(types, state.client)


@FAMILY.op(
    "StageConfirm", "receipt: resource -> is_confirmed: bool", attrs={}, shape=rules.scalar, origin=Origin.TELETENSOR
)
def confirm(xp: Namespace, receipt: Any) -> Array:
    """Keeps the reservation of a `StageReserve` from lapsing. If it gives false, the element has gone back."""
    return np.bool_(_checked(receipt).confirm())


@FAMILY.op(
    "StageKeep",
    "receipt: resource ->",
    attrs={"keep": attrs.flag(True)},
    shape=rules.no_outputs,
    origin=Origin.TELETENSOR,
)
def mark_kept(xp: Namespace, receipt: Any, *, keep: bool) -> None:
    """Says whether the element of a `StageTake` or `StageReserve` is gone for good once `receipt` is released."""
    _checked(receipt).is_kept = keep


def _checked(receipt: Any) -> Any:
    if not hasattr(receipt, "is_kept"):
        raise InvalidTypeError("its resource is not a receipt from StageTake")
    return receipt


@FAMILY.op("StageDelete", "->", attrs=_NAMES, shape=rules.no_outputs, strand=_strand("back"), origin=Origin.TELETENSOR)
def delete(xp: Namespace, *, state: KernelState, container: str, shared_name: str) -> None:
    """Closes the area, drops its elements, and frees its name for a new one."""
    state.delete_staging_area(container, shared_name)
