"""How to run an op on inputs of given specs, with as little as possible around its kernel."""

import contextlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from teletensor.common import dtypes
from teletensor.common.ops.binding import BoundOp
from teletensor.common.ops.registry import Kernel, Namespace
from teletensor.common.specs import TensorSpec, spec_of
from teletensor.server.devices.device import Device
from teletensor.server.devices.numpy.formulas import Stage
from teletensor.server.devices.numpy.totals import Reduction
from teletensor.server.execution.entries import Entry
from teletensor.server.memory.budget import LARGE_BYTES

_HUGE_EXTENT = 1 << 20
_REUSED_BYTES = 128 << 10
_COMPLETION = np.array(True)


@dataclass(frozen=True, slots=True)
class Deferred:
    """The result of a kernel that must wait, such as a get from an empty staging area."""

    future: Future[Any]
    to_entries: Callable[[Any], list[Entry]]


@dataclass(slots=True)
class Plan:
    """An op, checked for one list of input specs.

    Attributes:
        plain: The kernel, if that and its one output's spec are all there is to the plan.
        into: The same, if it can also write its result to the NumPy array `out`.
        write: What a run calls for that, which for large arrays works in blocks.
        stage: How it works on a block in a chain, if it is elementwise or a write, and large.
        reduction: Likewise, if it is a reduction.
        unasked_bytes: The host memory that the results take without NumPy's allocator.
        cost: The most memory that a run leaves behind, once that is known to be small.
    """

    run: Callable[..., list[Entry] | Deferred]
    bound: BoundOp
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    plain: Kernel | None = None
    into: Kernel | None = None
    write: Kernel | None = None
    stage: Stage | None = None
    reduction: Reduction | None = None
    unasked_bytes: int = 0
    cost: int = 0

    @property
    def new_outputs(self) -> list[TensorSpec]:
        """The outputs that take new memory, given that an op which overwrites its input owns it."""
        return [] if self.bound.op.overwrites else self.outputs

    @property
    def assigns(self) -> bool:
        """Whether its stage only casts and broadcasts its last operand."""
        return self.bound.op.name in ("ArrayAssign", "ArrayWrite")

    def can_reuse(self, position: int) -> bool:
        """Writing over a spent input pays for large tensors, since it keeps the caches warm."""
        spec = self.inputs[position]
        return isinstance(self.into, np.ufunc) and spec is self.outputs[0] and spec.nbytes >= _REUSED_BYTES

    def may_be_small(self) -> bool:
        """False if its memory may depend on data, on state, or on whether a large input needs a copy."""
        inputs, op = self.inputs, self.bound.op
        if op.touches_part and all(spec.dtype != dtypes.BOOL for spec in inputs[3:]):  # A mask is read in full.
            inputs = inputs[1:]
        specs = (*inputs, *self.new_outputs)
        return not op.stateful and all(it.shape is not None and it.nbytes < LARGE_BYTES for it in specs)


class Extras(NamedTuple):
    """What a run has to do besides calling the kernel."""

    warnings: Sequence[str]
    warn: Callable[[str], None]
    has_controls: bool
    keeps_completion: bool


def make_plan(
    bound: BoundOp, kernel: Kernel, inputs: list[TensorSpec], outputs: list[TensorSpec], device: Device, extras: Extras
) -> Plan:
    op = bound.op
    if not op.stateful and _is_huge_empty(inputs, outputs):
        empty = device.xp.empty
        return Plan(lambda *_: [(empty(it.shape, dtype=it.dtype), it) for it in outputs], bound, inputs, outputs)

    is_plain = bound.has_bare_output and not (extras.warnings or extras.has_controls or op.stateful)
    if is_plain and (spec := outputs[0]).shape is not None and spec.dtype is not dtypes.RESOURCE:
        if op.overwrites:
            return Plan(lambda *values: [(kernel(*values), spec)], bound, inputs, outputs)
        is_local = not device.accelerator and all(given.device == spec.device for given in inputs)
        into = kernel if is_local and op.is_elementwise and (op.takes_out or isinstance(kernel, np.ufunc)) else None
        asarray = device.xp.asarray  # NumPy gives scalars in place of 0-d arrays.
        run: Kernel = kernel if spec.shape else lambda *values: asarray(kernel(*values))
        plain = kernel if is_local else run
        return Plan(lambda *values: [(run(*values), spec)], bound, inputs, outputs, plain, into, write=into)

    completion: list[Entry] = [(_COMPLETION, spec_of(dtypes.BOOL, (), str(device.name)))] * extras.keeps_completion

    def to_entries(result: Any) -> list[Entry]:
        if not outputs:
            return completion.copy()
        results = [result] if bound.has_bare_output else result
        return [_entry(value, spec, device) for value, spec in zip(results, outputs, strict=True)]

    def run_in_full(*values: Any) -> list[Entry] | Deferred:
        for warning in extras.warnings:
            extras.warn(warning)
        result = kernel(*values[: len(inputs)])
        return Deferred(result, to_entries) if isinstance(result, Future) else to_entries(result)

    return Plan(run_in_full, bound, inputs, outputs)


def ufunc_for(bound: BoundOp, xp: Namespace) -> np.ufunc | None:
    """A NumPy ufunc that can stand for the op's kernel, which saves a call and gives it `out`."""
    ufunc = getattr(xp, bound.op.function_name(bound.attrs) or "", None)
    with contextlib.suppress(TypeError):  # The kernel names the dtypes that it does not take.
        if (
            isinstance(ufunc, np.ufunc)
            and ufunc.resolve_dtypes((*bound.input_dtypes, None))[-1:] == bound.output_dtypes
        ):
            return ufunc
    return None


def _is_huge_empty(inputs: list[TensorSpec], outputs: list[TensorSpec]) -> bool:
    """Whether there is nothing to compute, yet NumPy might loop for days over the other axes of an empty tensor."""
    if not outputs or any(spec.shape is None or spec.nbytes for spec in outputs):
        return False
    return any(math.prod(filter(None, it.shape or ())) > _HUGE_EXTENT for it in (*inputs, *outputs) if not it.nbytes)


def _entry(value: Any, spec: TensorSpec, device: Device) -> Entry:
    if spec.dtype is dtypes.RESOURCE:
        return value, spec
    array = device.xp.asarray(value)
    return array, spec_of(spec.dtype, array.shape, spec.device) if spec.shape is None else spec
