"""What is worked out once for a kind of call, so that a repeat costs one lookup, a shape rule and a record.

A plan depends on the op, its attrs, the device, and its inputs' dtypes and ranks. It never depends on their shapes,
which change all the time in loops over slices.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from teletensor.client.dispatch.handles import Device, TensorType, TypesByRank
from teletensor.client.transport.templates import Template, ViewOfRank, template_of
from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops import OPS
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.binding import BoundOp, bind_flat, convert_attrs
from teletensor.common.ops.registry import Kernel, Op, ShapeRule
from teletensor.common.placement import DevicePlacementPolicy, judge
from teletensor.common.specs import TensorSpec, spec_of

# Host values up to this size travel inside their op's record. Larger ones are uploaded first.
LITERAL_BYTES = 256
WEAK: DType = np.dtype(object)


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """An op with its attrs, or a NumPy ufunc, whose op depends on the dtypes. Calls compare by identity.

    Attributes:
        controls: How many control inputs follow the others.
        keeps_completion: Gives an op that has no outputs one boolean output, to wait for.
        updates: The result is written to the first input.
    """

    function: Op | np.ufunc
    attrs: Attrs = field(default_factory=dict)
    controls: int = 0
    keeps_completion: bool = False
    updates: bool = False


@functools.lru_cache(maxsize=4096, typed=True)
def call_of(op: Op, controls: int = 0, keeps_completion: bool = False, /, **attrs: Hashable) -> Call:
    """Returns the same `Call` for equal arguments, with its attrs checked."""
    return Call(op, convert_attrs(op, attrs), controls, keeps_completion)


COPY = Call(OPS["ArrayCopy"])
# On integers these raise or warn for some values.
_MAY_FAIL = {np.power, np.floor_divide, np.remainder, np.fmod, np.reciprocal, np.matmul}

# A call, the device or scope that it asks for, and each input's type.
PlanKey: TypeAlias = tuple[object, ...]
# An input as a plan sees it: the type of a remote one, or the spec of one on the host.
# A host value that needs converting whatever the op takes, such as a Python number, has the dtype `WEAK`.
InputType: TypeAlias = TensorType | TensorSpec


@dataclass(frozen=True, slots=True)
class Plan:
    """How to issue one kind of call.

    Attributes:
        inputs: The type that each input must be brought to. A spec stands for a literal.
        conversions: For each host value that is not yet a NumPy value of the right dtype, its position and converter.
        outputs: Each output's types. An op that keeps its completion has one boolean output.
        consuming: For an op that writes to its first input, the template that also releases that input.
        is_ready: The inputs go into the record as they are, and there are no warnings.
        is_direct: The op has one output, and needs nothing before its record but `conversions`.
        takes_two_handles: Its inputs are two whole tensors, and nothing else.
        fold: For an op on integer scalars that cannot fail, computes its result on the client.
    """

    bound: BoundOp
    rule: ShapeRule
    device: Device
    inputs: Sequence[InputType]
    conversions: Sequence[tuple[int, Callable[[Any], HostArray]]]
    outputs: Sequence[TypesByRank]
    template: Template
    consuming: Template | None
    warnings: Sequence[str]
    is_ready: bool
    is_direct: bool
    takes_two_handles: bool
    gives_scalars: bool
    fold: Kernel | None


def make_plan(
    call: Call,
    op: Op,
    attrs: Attrs,
    given: Sequence[InputType],
    input_dtypes: Sequence[DType],
    device: Device,
    policy: DevicePlacementPolicy,
    asynchronous: bool,
) -> Plan:
    """`op` and `attrs` compute `call`, once the inputs have been cast to `input_dtypes`."""
    bound = bind_flat(op, input_dtypes, attrs)
    takes_views = device.link.takes_views and not (op.stateful or op.is_view)
    inputs: list[InputType] = []
    conversions: list[tuple[int, Callable[[Any], HostArray]]] = []
    warnings = []
    payload, is_direct = 0, asynchronous and bound.has_bare_output and not call.controls
    for position, (found, dtype, arg) in enumerate(zip(given, input_dtypes, bound.input_args, strict=True)):
        types = device.types(dtype)
        if isinstance(found, TensorSpec):
            if found.dtype is not dtype:
                conversions.append((position, _converter(dtype, is_scalar=not found.shape)))
            literal = spec_of(dtype, found.shape, "")
            inputs.append(literal if literal.nbytes <= LITERAL_BYTES else types.of(found.shape))
            is_direct &= inputs[-1] is literal
            payload += literal.nbytes if inputs[-1] is literal and found.shape and not arg.is_const else 0
            continue
        if warning := judge(policy, op.name, bound.input_name(position), found.dtype, found.device.name, device.name):
            warnings.append(warning)
        needs_handle = arg.is_const or (op.overwrites and position == 0)
        stays_view = takes_views and not needs_handle and found is types.views[found.rank]
        inputs.append(found if stays_view else types[found.rank])
        is_direct &= inputs[-1] is found and found.rank is not None and not arg.is_const
    keeps_completion = not bound.output_dtypes and (call.keeps_completion or not asynchronous)
    wire_forms = tuple(map(_wire_form, inputs))
    template = functools.partial(
        template_of,
        op,
        tuple(attrs.items()),
        device.name,
        wire_forms,
        controls=call.controls,
        keep_completion=keeps_completion,
        updates=call.updates,
        payload=payload,
    )
    return Plan(
        bound,
        bound.rule,
        device,
        inputs,
        conversions,
        [device.types(dtype) for dtype in ([dtypes.BOOL] if keeps_completion else bound.output_dtypes)],
        template(),
        template(consumes=True) if op.overwrites or call.updates else None,
        warnings,
        not (conversions or warnings) and all(map(_is_as_given, inputs, given)),
        is_direct and dtypes.RESOURCE not in bound.output_dtypes,
        wire_forms == ("", "") and not call.controls,
        op.gives_scalars,
        _fold_of(call, bound, inputs),
    )


def _is_as_given(wanted: InputType, found: InputType) -> bool:
    return wanted is found or (isinstance(wanted, TensorSpec) and isinstance(found, TensorSpec))


def _converter(dtype: DType, is_scalar: bool) -> Callable[[Any], Any]:
    """It raises `OverflowError` for a Python integer that is too large."""
    if not is_scalar:
        return functools.partial(np.asarray, dtype=dtype)
    if dtype is dtypes.BFLOAT16:  # Its own conversion would raise `TypeError`.
        return lambda number: dtype.type(np.int64(number) if type(number) is int else number)
    return dtype.type


def _fold_of(call: Call, bound: BoundOp, inputs: Sequence[InputType]) -> Kernel | None:
    remote = [it for it in inputs if isinstance(it, TensorType)]
    are_scalars = all(it.rank == 0 for it in remote) and not any(
        isinstance(it, TensorSpec) and it.shape for it in inputs
    )
    if not are_scalars or any(dtype.kind not in "biu" for dtype in (*bound.input_dtypes, *bound.output_dtypes)):
        return None
    if not isinstance(call.function, np.ufunc):
        return (lambda number: number) if call is COPY else None
    writes_to_view = call.updates and remote[0] is remote[0].views[0]
    return None if writes_to_view or call.function in _MAY_FAIL else call.function


def _wire_form(wanted: InputType) -> TensorSpec | ViewOfRank | str:
    if isinstance(wanted, TensorSpec):
        return wanted
    return ViewOfRank(wanted.rank) if wanted.rank is not None and wanted is wanted.views[wanted.rank] else ""
