"""How to run an op on inputs of given specs, with as little as possible around its kernel."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from teletensor.common import dtypes
from teletensor.common.ops.binding import BoundOp
from teletensor.common.ops.registry import Kernel
from teletensor.common.specs import TensorSpec, spec_of
from teletensor.server.devices.device import Device
from teletensor.server.execution.entries import Entry
from teletensor.server.memory.budget import LARGE_BYTES

_VAST = 1 << 20
_REUSED_BYTES = 128 << 10
_TOUCH_A_PART = ("ArrayView", "ArrayWrite")  # Unless they have a mask, the size of their first input does not matter.
_COMPLETION = np.array(True)


@dataclass(frozen=True, slots=True)
class Deferred:
    """What a kernel gives that must wait, such as a get from an empty staging area."""

    future: Future[Any]
    to_entries: Callable[[Any], list[Entry]]


@dataclass(slots=True)
class Plan:
    run: Callable[..., list[Entry] | Deferred]
    bound: BoundOp
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    plain: Kernel | None = None  # The kernel, if that and its one output's spec are all there is to the plan.
    in_place: Kernel | None = None  # A ufunc whose output fits in the memory of its first input.
    unasked_bytes: int = 0  # Of the host's memory, which the results take without NumPy's allocator.
    cost: int = 0  # The most memory that a run leaves behind, once that is known to be small.

    @property
    def made(self) -> list[TensorSpec]:
        """The outputs that take new memory, given that an op which overwrites its input owns it."""
        return [] if self.bound.op.overwrites else self.outputs

    def may_be_small(self) -> bool:
        """Otherwise its memory may depend on data, on state, or on whether a large input needs a copy."""
        inputs = self.inputs
        if self.bound.op.name in _TOUCH_A_PART and all(spec.dtype != dtypes.BOOL for spec in inputs[3:]):
            inputs = inputs[1:]
        specs = (*inputs, *self.made)
        return not self.bound.op.stateful and all(it.shape is not None and it.nbytes < LARGE_BYTES for it in specs)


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
    if not op.stateful and _is_vast_nothing(inputs, outputs):
        empty = device.xp.empty
        return Plan(lambda *_: [(empty(it.shape, dtype=it.dtype), it) for it in outputs], bound, inputs, outputs)

    is_plain = bound.has_bare_output and not (extras.warnings or extras.has_controls or op.stateful)
    if is_plain and (spec := outputs[0]).shape is not None and spec.dtype is not dtypes.RESOURCE:
        if op.overwrites:
            return Plan(lambda *values: [(kernel(*values), spec)], bound, inputs, outputs)
        in_place = kernel if _can_reuse_first(kernel, inputs, spec) else None
        plain = kernel if spec.shape else _giving_arrays(kernel, device)
        return Plan(lambda *values: [(plain(*values), spec)], bound, inputs, outputs, plain, in_place)

    completion: list[Entry] = [(_COMPLETION, spec_of(dtypes.BOOL, (), str(device.name)))] * extras.keeps_completion

    def to_entries(result: Any) -> list[Entry]:
        if not outputs:
            return completion.copy()
        results = [result] if bound.has_bare_output else result
        return [_entry(value, spec, device) for value, spec in zip(results, outputs, strict=True)]

    def run(*values: Any) -> list[Entry] | Deferred:
        for warning in extras.warnings:
            extras.warn(warning)
        result = kernel(*values[: len(inputs)])
        return Deferred(result, to_entries) if isinstance(result, Future) else to_entries(result)

    return Plan(run, bound, inputs, outputs)


def _is_vast_nothing(inputs: list[TensorSpec], outputs: list[TensorSpec]) -> bool:
    """Whether there is nothing to compute, yet NumPy might loop for days over the other axes of an empty tensor."""
    if not outputs or any(spec.shape is None or spec.nbytes for spec in outputs):
        return False
    return any(math.prod(filter(None, it.shape or ())) > _VAST for it in (*inputs, *outputs) if not it.nbytes)


def _can_reuse_first(kernel: Kernel, inputs: list[TensorSpec], output: TensorSpec) -> bool:
    """On floats such a kernel cannot fail half way. It pays for large tensors, since it keeps the caches warm."""
    is_elementwise = isinstance(kernel, np.ufunc) and kernel.signature is None
    return is_elementwise and output is inputs[0] and output.dtype.kind == "f" and output.nbytes >= _REUSED_BYTES


def _giving_arrays(kernel: Kernel, device: Device) -> Kernel:
    asarray = device.xp.asarray
    return lambda *inputs: asarray(kernel(*inputs))


def _entry(value: Any, spec: TensorSpec, device: Device) -> Entry:
    if spec.dtype is dtypes.RESOURCE:
        return value, spec
    array = device.xp.asarray(value)  # NumPy gives scalars in place of 0-d arrays.
    return array, spec_of(spec.dtype, array.shape, spec.device) if spec.shape is None else spec
