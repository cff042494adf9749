"""Records the ops that a gradient will have to pass back through.

A tensor that depends on what is being differentiated carries a `Tracked`, which names the tapes that care. An op on
such a tensor goes on each of those that is still open. So tapes nest, and follow the data into any thread. A step keeps
only the values that its gradient asks for by name, and a closed tape has no steps.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.dispatch.handles import Device
from teletensor.client.support import callsite
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.ops import OPS
from teletensor.common.ops.binding import BoundOp, bind_flat
from teletensor.common.specs import Shape

_INEXACT = frozenset(dtypes.INEXACT)


@dataclass(slots=True, eq=False)
class Tape:
    steps: list["Step"] = field(default_factory=list)


# Testing this is all that an op pays while nothing is being differentiated.
OPEN_TAPES: set[Tape] = set()


class LateShape(NamedTuple):
    """A shape that depends on data, and is not waited for until the way back."""

    tensor: Any


@dataclass(slots=True, eq=False)
class Tracked:
    """One value of a tensor or variable, as tapes know it."""

    tapes: tuple[Tape, ...]
    dtype: DType
    shape: Shape | LateShape
    device: Device


class Partial(NamedTuple):
    """The gradient of one argument, which is at `place` among the flat inputs."""

    place: int | slice
    function: Callable[..., Any]
    needs: tuple[str, ...]


@dataclass(slots=True)
class Step:
    """`partials` is None if the op has no gradient."""

    bound: BoundOp
    device: Device
    source: int
    inputs: list[Tracked | None]
    outputs: list[Tracked | None]
    partials: list[Partial] | None
    saved: dict[str, Any]


def is_tracked(tensor: Any) -> bool:
    """Ask after the tensor's value has been taken, since a view learns both from its base at once."""
    return tensor._node is not None and not OPEN_TAPES.isdisjoint(tensor._node.tapes)


def record(bound: BoundOp, device: Device, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Notes an op that has been issued. Operands are flat, and are tensors or NumPy values."""
    inputs = [item._node if hasattr(item, "_node") and is_tracked(item) else None for item in operands]
    if not any(inputs):
        return
    if not outputs and bound.input_dtypes[0] is dtypes.RESOURCE:
        # What an update gives is the next value of each of its variables.
        outputs = operands[: bound.input_dtypes.count(dtypes.RESOURCE)]
    partials = _partials_of(bound)
    if partials is not None:
        partials = [partial for partial in partials if any(listed(inputs[partial.place]))]
    flowing = inputs if partials is None else [node for partial in partials for node in listed(inputs[partial.place])]
    tapes = tuple({tape: None for node in flowing if node for tape in node.tapes if tape in OPEN_TAPES})
    for output in outputs:
        output._node = tracked(output, tapes) if tapes else None
    nodes = [output._node for output in outputs]
    if any(nodes):
        needs = {name for partial in partials or () for name in partial.needs if name != "reached"}
        saved = {name: _saved(name, bound, operands, outputs) for name in needs}
        step = Step(bound, device, callsite.caller(), inputs, nodes, partials, saved)
        for tape in tapes:
            tape.steps.append(step)


def record_copy(source: Any, copy: Any) -> None:
    record(_identity_of(source.dtype), copy.device, [source], [copy])


def tracked(tensor: Any, tapes: tuple[Tape, ...]) -> Tracked | None:
    """None if the tensor's dtype has no gradients."""
    dtype = (tensor._handle.resource or tensor).dtype
    return Tracked(tapes, dtype, _shape_of(tensor), tensor.device) if dtype in _INEXACT else None


def listed(items: Any) -> list[Any]:
    return items if isinstance(items, list) else [items]


def _shape_of(item: Any) -> Shape | LateShape:
    if isinstance(item, np.ndarray | np.generic):
        return item.shape
    handle = item._handle
    shape = (handle.resource or handle.spec).shape
    return LateShape(type(item)(handle)) if shape is None else shape


def _saved(name: str, bound: BoundOp, operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
    places = {arg.name: place for arg, place in zip(bound.op.inputs, bound.places, strict=True)}
    if (argument := name if name in places else name.removesuffix("_shape")) in places:
        keep, place = _frozen if argument == name else _shape_of, places[argument]
        return list(map(keep, operands[place])) if isinstance(place, slice) else keep(operands[place])
    rest = iter(outputs)
    for arg in bound.op.outputs:
        group = [next(rest) for _ in arg.dtypes(bound.attrs)]
        if name == arg.name:
            return list(map(_frozen, group)) if arg.is_list else _frozen(group[0])
    return bound.attrs if name == "all_attrs" else bound.attrs[name]


def _frozen(item: Any) -> Any:
    """The value as it is now, whatever is written to it later."""
    return np.array(item) if isinstance(item, np.ndarray | np.generic) else item._snapshot()


@functools.lru_cache(maxsize=4096)
def _partials_of(bound: BoundOp) -> list[Partial] | None:
    declared = bound.op.partials(bound.attrs)
    if declared is None:
        return None
    places = {arg.name: place for arg, place in zip(bound.op.inputs, bound.places, strict=True)}
    return [Partial(places[name], function, _needs_of(function)) for name, function in declared.items()]


@functools.lru_cache(maxsize=4096)
def _needs_of(function: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(function).parameters.values())[2:]
    return tuple(parameter.name for parameter in parameters if parameter.default is parameter.empty)


@functools.cache
def _identity_of(dtype: DType) -> BoundOp:
    return bind_flat(OPS["Identity"], [dtype], {})
