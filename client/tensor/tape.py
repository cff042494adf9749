"""Records the ops that a gradient will have to pass back through.

A value that depends on what is being differentiated has a `Tracked`, which names the tapes that care. An op on such a
value goes on each of those tapes that is still open. So tapes nest, and follow the data into any thread. An entry keeps
only the values that its gradient asks for by name, and a closed tape has no entries.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.support import callsite
from teletensor.client.tensor.escapes import Escapes
from teletensor.client.tensor.interpreter import RECORDERS, Recorder
from teletensor.client.tensor.storage import Input, Storage, Tracked
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.ops import OPS
from teletensor.common.ops.binding import BoundOp, bind_flat
from teletensor.common.specs import Shape

StandIns: TypeAlias = dict[Hashable, Storage]

_INEXACT = frozenset(dtypes.INEXACT)
# Ops that keep a value but give no float that a tape could follow, and what a warning says that they do.
_ESCAPING_OPS = {"Stage": "stores", "ArrayFileWrite": "stores", "Bitcast": "takes the bits of"}

# Inside `grad`, a variable's resource has a stand-in, by its identity, so that each thread tracks it on its own.
STAND_INS: ContextVar[StandIns | None] = ContextVar("teletensor_stand_ins", default=None)


class Tape(Recorder):
    """The ops of one call of `grad`.

    Attributes:
        variables: The identities of the variables that it differentiates by.
        elsewhere: Marks what other threads compute from those variables. They may have nothing to do with this call,
            so nothing is recorded, but the call's result must not depend on it.
    """

    def __init__(self, stand_ins: StandIns) -> None:
        self.entries: list[Entry] = []
        self.stand_ins = stand_ins
        self.variables: set[Hashable] = set()
        self.escapes = Escapes()
        self.elsewhere = Recorder()


class Partial(NamedTuple):
    """The gradient of one argument, which is at `place` among the flat inputs."""

    place: int | slice
    function: Callable[..., Any]
    needs: tuple[str, ...]


@dataclass(slots=True)
class Entry:
    """One op on a tape. `partials` is None if the op has no gradient."""

    bound: BoundOp
    device: Device
    source: int
    inputs: list[Tracked | None]
    outputs: list[Tracked | None]
    partials: list[Partial] | None
    saved: dict[str, Any]

    def takes_constant(self, tape: Tape) -> bool:
        """Whether a float that `tape` does not follow went into the op."""
        inputs = zip(self.inputs, self.bound.input_dtypes, strict=True)
        return any(
            (dtype in _INEXACT or dtype is dtypes.RESOURCE) and not (given and tape in given.tapes)
            for given, dtype in inputs
        ) or any(isinstance(value, float) for value in self.bound.attrs.values())


def is_marked(storage: Storage) -> bool:
    """Whether ops on this value have to go through `record`."""
    return storage.tracked is not None and not RECORDERS.isdisjoint(storage.tracked.tapes)


def is_tracked(storage: Storage) -> bool:
    """Whether an open tape holds the ops that made this value."""
    return storage.tracked is not None and any(
        type(tape) is Tape and tape in RECORDERS for tape in storage.tracked.tapes
    )


def note_escape(storage: Storage, action: str) -> None:
    """Tells the open tapes that follow a value that it is going where they cannot. `action` is a verb for a warning."""
    for tape in storage.tracked.tapes if storage.tracked else ():
        if type(tape) is Tape and tape in RECORDERS:
            tape.escapes.add(len(tape.entries), action)


def identity_of(variable: Handle) -> Hashable:
    """The same for all handles to one named variable."""
    name = variable.resource and variable.resource.name
    return (variable.device, name) if name else variable


def tapes_by(variable: Handle) -> list[Tape]:
    """The open tapes that differentiate by a variable."""
    return [tape for tape in RECORDERS.copy() if type(tape) is Tape and identity_of(variable) in tape.variables]


def stand_in(resource: Storage) -> Storage:
    """What an op on a variable takes as its resource while tapes are open."""
    own, handle, key = STAND_INS.get(), resource.handle, identity_of(resource.handle)
    resource = resource.read() if own is None else own.get(key) or own.setdefault(key, resource.read())
    if marks := [tape.elsewhere for tape in tapes_by(handle) if tape.stand_ins is not own]:
        if resource.tracked is None:
            resource.tracked = tracking(resource, tuple(marks))
        else:
            resource.tracked.tapes = tuple(RECORDERS.intersection((*resource.tracked.tapes, *marks)))
    return resource


def record(bound: BoundOp, device: Device, inputs: Sequence[Input], outputs: Sequence[Storage]) -> None:
    """Notes an op that has been issued. The remote inputs that its gradient needs must be snapshots."""
    nodes = [given.tracked if type(given) is Storage and is_marked(given) else None for given in inputs]
    if not any(nodes):
        return
    if bound.op.name in _ESCAPING_OPS and _INEXACT.isdisjoint(bound.output_dtypes):
        for given in inputs:
            if type(given) is Storage:
                note_escape(given, _ESCAPING_OPS[bound.op.name])
        return
    if not outputs and bound.input_dtypes[0] is dtypes.RESOURCE:
        # What an update gives is the next value of each of its variables.
        outputs = [given for given in inputs if type(given) is Storage and given.dtype is dtypes.RESOURCE]
    partials = _partials_of(bound)
    if partials is not None:
        partials = [partial for partial in partials if any(listed(nodes[partial.place]))]
    flowing = nodes if partials is None else [node for partial in partials for node in listed(nodes[partial.place])]
    marks = tuple({tape: None for node in flowing if node for tape in node.tapes if tape in RECORDERS})
    for output in outputs:
        output.tracked = tracking(output, marks) if marks else None
    results = [output.tracked for output in outputs]
    if any(results) and (tapes := [tape for tape in marks if type(tape) is Tape]):
        savers = _savers_of(bound)
        saved = {name: savers[name](inputs, outputs) for it in partials or () for name in it.needs if name in savers}
        entry = Entry(bound, device, callsite.caller(), nodes, results, partials, saved)
        for tape in tapes:
            tape.entries.append(entry)


def record_copy(source: Storage, copy: Storage) -> None:
    record(_identity_of(source.dtype), copy.device, [source], [copy])


def tracking(storage: Storage, tapes: tuple[object, ...]) -> Tracked | None:
    """None if the value's dtype has no gradients."""
    dtype = (storage.handle.resource or storage.type).dtype
    return Tracked(tapes, dtype, _shape_of(storage), storage.device) if dtype in _INEXACT else None


def listed(items: Any) -> list[Any]:
    return items if isinstance(items, list) else [items]


def _shape_of(given: Any) -> Shape | Storage:
    """A shape that depends on data is not waited for until the backward pass."""
    shape: Shape | None = (
        given.handle.resource.shape if given.dtype is dtypes.RESOURCE and given.handle.resource else given.shape
    )
    return Storage.of(given.handle) if shape is None else shape


def _frozen(given: Any) -> Any:
    """The value as it is now, whatever is written to it later."""
    return Storage.of(given.handle, given.tracked) if type(given) is Storage else np.array(given)


_Saver: TypeAlias = Callable[[Sequence[Input], Sequence[Storage]], Any]


@functools.lru_cache(maxsize=4096)
def _savers_of(bound: BoundOp) -> dict[str, _Saver]:
    """For each name that a gradient may ask for, how to keep it from an op's flat inputs and outputs."""

    def constant(value: Any) -> _Saver:
        return lambda inputs, outputs: value

    def keeping(keep: Callable[[Any], Any], side: int, place: int | slice) -> _Saver:
        if isinstance(place, slice):
            return lambda *sides: list(map(keep, sides[side][place]))
        return lambda *sides: keep(sides[side][place])

    savers = {name: constant(value) for name, value in {**bound.attrs, "all_attrs": bound.attrs}.items()}
    start = 0
    for arg in bound.op.outputs:
        end = start + len(arg.dtypes(bound.attrs))
        savers[arg.name], start = keeping(_frozen, 1, slice(start, end) if arg.is_list else start), end
    savers |= {
        f"{arg.name}_shape": keeping(_shape_of, 0, at) for arg, at in zip(bound.op.inputs, bound.places, strict=True)
    }
    return savers | {arg.name: keeping(_frozen, 0, at) for arg, at in zip(bound.op.inputs, bound.places, strict=True)}


@functools.lru_cache(maxsize=4096)
def _partials_of(bound: BoundOp) -> list[Partial] | None:
    declared = bound.op.partials(bound.attrs)
    if declared is None:
        return None
    places = {arg.name: place for arg, place in zip(bound.op.inputs, bound.places, strict=True)}
    return [Partial(places[name], function, _needs_of(function)) for name, function in declared.items()]


@functools.lru_cache(maxsize=4096)
def _needs_of(function: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return tuple(parameter.name for parameter in parameters if parameter.default is parameter.empty)


@functools.cache
def _identity_of(dtype: DType) -> BoundOp:
    return bind_flat(OPS["Identity"], [dtype], {})
