"""An `Operation` validated once, so that a repeat costs one lookup and its kernel.

The worker distrusts the client: before a kernel first runs on some input specs, the signature, the placement policy,
the shape rule and the size of the outputs are all checked against the values themselves. The outcome is a plan.

A plan runs under the session's meter until it has shown itself to be small. From then on it pays a fixed cost instead.
The commonest small runs skip plans altogether, by `shortcuts`.
"""

import contextlib
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from teletensor.common import codec, dtypes
from teletensor.common.device_arrays import DeviceArray
from teletensor.common.device_names import parse_device_name
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import Error, InvalidArgumentError
from teletensor.common.failure import Failure
from teletensor.common.layout import Layout
from teletensor.common.ops import find_op
from teletensor.common.ops.binding import BoundOp, bind_flat, convert_attrs, count_outputs, flat_args
from teletensor.common.ops.registry import Kernel
from teletensor.common.packed import MAX_OP_ID, OUTPUT_BITS, key_of
from teletensor.common.placement import judge
from teletensor.common.specs import TensorSpec
from teletensor.protos.operation_pb2 import Operation
from teletensor.server.devices.device import Device
from teletensor.server.execution.backups import HALF_WRITTEN, may_have_written, spoil
from teletensor.server.execution.blockwise import plan_blocks
from teletensor.server.execution.context import OpState, SessionContext
from teletensor.server.execution.entries import Entry
from teletensor.server.execution.plans import Deferred, Extras, Plan, make_plan, ufunc_for
from teletensor.server.execution.shortcuts import MAX_REPEATS, Literals, Shortcuts, is_sole_owner
from teletensor.server.memory.budget import LARGE_BYTES, TENSOR_OVERHEAD
from teletensor.server.memory.meter import Demand

MAX_PLANS = 256
_PLAN_BYTES = 2048
_REPEAT_BYTES = 256
_SMALL_RUN_BYTES = 4 * LARGE_BYTES  # All that a small plan may allocate, temporaries included.
MAX_CONST_ELEMENTS = 1 << 17
_spec_in = operator.itemgetter(1)


@dataclass(frozen=True, slots=True)
class PeerInput:
    task: str
    device: str
    loan_bytes: int = 0


class Prepared:
    """An op that fails validation is prepared all the same: it has a `failure`, and each run of it fails alone.

    Attributes:
        is_direct: Every operand is a key of this worker's table.
        indirect: The positions of the other operands, each with the spec of its literal or the peer that has it.
        identity: Stands for it in a cache, which must not keep it alive.
        may_chain: It is of a kind that can join a chain, if its inputs are large.
        lends: Its output is a loan to a peer.
        updates: It writes its result to its first input.
        is_cancellable: False if `cancel_before` must let it run.
        layouts_start: Where the layouts of views begin among a record's operands, or 0 if it has none.
    """

    updates = False
    is_cancellable = True

    def __init__(self, message: Operation, context: SessionContext) -> None:
        self.op_type = message.name[:80]
        self.device_name = message.device[:200]
        self.failure: Failure | None = None
        self.output_count = 1
        self.is_ordered = False
        self.overwrites = self.is_elementwise = self.is_view = self.may_chain = False
        self.consumes_input = message.consumes_input and len(message.op_inputs) > 0
        self.reads_peers = False
        self.is_direct = False
        self.layouts_start = 0
        self.indirect: list[tuple[int, TensorSpec | PeerInput]] = []
        self.meter = context.meter
        self.identity = object()
        self._context = context
        self._allowance = context.allowance
        self._plans: dict[tuple[Hashable, ...], Plan] = {}
        self._const_positions: list[int] = []
        self._binding: tuple[Hashable, BoundOp, Kernel] | None = None
        try:
            # Before validation, so that even a refused op reports that it no longer needs its peers' tensors.
            for position, given in enumerate(message.op_inputs):
                if peer := self._peer_input(given.remote_handle.device, max(message.loan_bytes, 0)):
                    self.reads_peers = True
                    self.indirect.append((position, peer))
                    self.consumes_input &= position > 0  # Its key could be that of a tensor here as well.
            self._validate(message)
        except Error as error:
            self.failure = Failure.of(error)
        self.lends = message.loan_bytes > 0 and not self.reads_peers
        inline = {position: Literals(origin) for position, origin in self.indirect if isinstance(origin, TensorSpec)}
        self._literals = list(map(inline.get, range(len(message.op_inputs))))
        self.shortcuts = Shortcuts(context.allowance, self._literals)

    def run(self, inputs: Sequence[Entry]) -> list[Entry] | Deferred | None:
        """Runs the kernel. Returns None if the op or one of its inputs has failed, or an input is still to come."""
        if self.failure is not None or None in map(_spec_in, inputs):
            return None
        candidates = range(self._input_count) if self.is_elementwise else range(self.overwrites)
        owned = [position for position in candidates if is_sole_owner(inputs, position)] if candidates else ()
        plan, values = self.plan_for(inputs)
        for position in owned:
            if plan.write and plan.can_reuse(position):
                return [(plan.write(*values, out=values[position]), plan.outputs[0])]
        if self.overwrites and not owned:
            return self._run_metered(plan, partial(self._run_on_copy, plan), values)
        try:
            if plan.cost and self._allowance.spend(plan.cost):
                return plan.run(*values)
            return self._run_metered(plan, plan.run, values)
        except Exception as error:
            if self.overwrites and may_have_written(error):
                cast(list[Entry], inputs)[0] = HALF_WRITTEN
            raise

    def failed(self, failure: Failure, inputs: Sequence[Entry], op_id: int) -> list[Entry]:
        """The outputs of a run that has failed. A write keeps its target in them."""
        if inputs and (self.updates or self.overwrites):
            return [spoil(inputs[0], failure, op_id)] * self.output_count
        return [(failure, None)] * self.output_count

    def expected_bytes(self, inputs: Sequence[Entry]) -> int:
        """About how much a run may allocate: its outputs, or a copy of an input."""
        if self.failure is not None or self.lends or self.reads_peers:
            return 0
        size = max((spec.nbytes for _, spec in inputs if spec), default=0)
        if not (self.layouts_start or None in map(_spec_in, inputs)):
            with contextlib.suppress(Exception):  # The run explains the error.
                size = max(size, sum(spec.nbytes for spec in self.plan_for(inputs)[0].outputs))
        return size

    def input_specs(self, inputs: Sequence[Entry]) -> list[TensorSpec | None]:
        """For a profile."""
        return [spec for _, spec in inputs]

    def constant(self, array: HostArray) -> Any:
        """An inline input that every run shares, uploaded ahead of them unless the device is full."""
        with contextlib.suppress(Error):
            return self._device.take(array)
        return array

    def strands(self, inputs: Sequence[Entry]) -> set[Hashable]:
        """The state that the op touches. Ops that share a strand start in the order of their issue."""
        if not self.is_ordered:
            return set()
        strands: set[Hashable] = {value for value, spec in inputs if spec is not None and spec.dtype == dtypes.RESOURCE}
        return strands if self._strand is None else strands | {(self.device_name, self._strand)}

    def synchronize(self) -> None:
        """Waits for the device, whose kernels may only have been launched."""
        if self.failure is None:
            self._device.synchronize()

    def layouts(self, record: Sequence[int]) -> dict[int, Layout]:
        """Those of the inputs that are views, by position."""
        return {}

    def plan_for(self, inputs: Sequence[Entry]) -> tuple[Plan, list[Any]]:
        """Also returns the inputs' values, with those that give shapes or axes on the host."""
        values = []
        signature: list[Any] = []
        for value, spec in inputs:
            values.append(value)
            signature.append(spec)
        for position in self._const_positions:
            values[position], fingerprint = _const_input(values[position])
            signature.append(fingerprint)
        if (plan := self._plans.get(key := tuple(signature))) is None:
            if len(self._plans) >= MAX_PLANS:
                self._forget_plans()
            plan = self._plan(signature[: self._input_count], values)
            size = _PLAN_BYTES + 64 * (len(key) + self.output_count) + sum(map(len, filter(None, key[len(values) :])))
            size += 0 if self._plans else MAX_REPEATS * _REPEAT_BYTES
            self._context.plans.add(self._forget_plans, size)
            self._plans[key] = plan
            is_numpy = not self._device.accelerator and all(isinstance(value, np.ndarray) for value in values)
            is_local = not (self.reads_peers or self.lends)
            if self._op.is_lean and is_numpy and is_local and (kernel := self._shortcut_kernel(plan)):
                self.shortcuts.add(plan, kernel)
        return plan, values

    def _shortcut_kernel(self, plan: Plan) -> Kernel | None:
        return plan.plain

    def _forget_plans(self) -> None:
        self._plans.clear()
        self.shortcuts.clear()

    def _run_on_copy(self, plan: Plan, first: Any, *others: Any) -> list[Entry] | Deferred:
        return plan.run(self._device.xp.asarray(self._device.take(first), copy=True, order="C"), *others)

    def _run_metered(
        self, plan: Plan, run: Callable[..., list[Entry] | Deferred], values: list[Any]
    ) -> list[Entry] | Deferred:
        context, is_staging = self._context, self._strand is not None
        is_numpy = not context.launched_on or not any(isinstance(value, DeviceArray) for value in values)
        scratch = self._op.scratch if is_numpy else None
        demand = Demand(
            arrived=[values[position] for position, _ in self.indirect],
            entries=self.output_count + is_staging * 2 * self._input_count,
            # However full the worker is, a staging area can be drained, and a tensor can replace itself.
            frees_as_much=self.overwrites or (is_staging and not self._input_count),
            scratch=scratch(values[: self._input_count], plan.outputs, plan.bound.attrs) if scratch else 0,
            unasked=plan.unasked_bytes,
            touches_state=self.is_ordered,
            is_numpy=is_numpy,
        )
        outcome = context.meter.run(run, values, demand)
        if not (plan.cost or self.is_ordered) and context.meter.allocated < _SMALL_RUN_BYTES and plan.may_be_small():
            plan.cost = TENSOR_OVERHEAD * self.output_count + sum(spec.nbytes for spec in plan.new_outputs)
            is_repeatable = len(plan.inputs) in (1, 2) and not (
                self._const_positions or self.layouts_start or self.lends
            )
            if plan.plain and is_repeatable and not plan.can_reuse(0):
                self.shortcuts.add_repeat(plan.inputs, plan.plain, plan.outputs[0], plan.cost)
        return outcome

    def _validate(self, message: Operation) -> None:
        self._op = op = find_op(message.name)
        self._device = self._context.device(message.device)
        self.device_name = str(self._device.name)
        self._attrs = convert_attrs(
            op,
            {
                name: codec.decode_attr(name, op.attrs[name], value) if name in op.attrs else None
                for name, value in message.attrs.items()
            },
        )
        self._input_count = len(message.op_inputs)
        self.output_count = count_outputs(op, self._input_count, self._attrs) or int(message.keep_completion)
        args = flat_args(op, self._input_count)
        self._inline_positions = set()
        for position, given in enumerate(message.op_inputs):
            if given.HasField("tensor"):
                self._inline_positions.add(position)
                self.indirect.append((position, codec.decode_header(given.tensor, self.device_name)))
        self._const_positions = [position for position, arg in enumerate(args) if arg.is_const]
        self._strand = op.strand and op.strand({name: attr.default for name, attr in op.attrs.items()} | self._attrs)
        self.is_ordered = self._strand is not None or any(arg.dtype is dtypes.RESOURCE for arg in args)
        self.is_direct = not self.indirect
        self.is_cancellable = op.name != "StageKeep"  # Its get has returned, so the element must not go back.
        self.overwrites, self.is_elementwise = op.overwrites, op.is_elementwise
        self._validate_layouts(message)
        self.is_view = op.is_view
        is_local = not (self._device.accelerator or self.reads_peers)
        self.may_chain = is_local and (op.is_elementwise or op.reduces is not None or op.name == "ArrayWrite")

    def _validate_layouts(self, message: Operation) -> None:
        if has_layouts(message):
            raise InvalidArgumentError("an op in a graph takes no views, and updates no input")

    def _peer_input(self, device: str, loan_bytes: int) -> PeerInput | None:
        name = parse_device_name(device).over(self._context.task)
        is_here = name.task_name == self._context.task.task_name
        return None if is_here else PeerInput(name.task_name, str(name), loan_bytes)

    def _plan(self, specs: list[TensorSpec], values: list[Any]) -> Plan:
        device = self._device_for(specs)
        bound, kernel = self._bind(tuple(spec.dtype for spec in specs), device)
        here = str(device.name)
        verdicts = (
            judge(self._context.policy, self.op_type, bound.input_name(position), spec.dtype, spec.device, here)
            for position, spec in enumerate(specs)
            if spec.device != here and position not in self._inline_positions
        )
        warnings = [warning for warning in verdicts if warning]
        outputs = bound.infer(specs, {position: values[position] for position in bound.const_positions}, here)
        self._context.memory.check_view(max((spec.nbytes for spec in outputs), default=0))
        extras = Extras(warnings, self._context.warn, len(values) > len(specs), self.output_count > len(outputs))
        plan = make_plan(bound, self._context.adapt(kernel, bound, device, specs), specs, outputs, device, extras)
        if device.accelerator:
            plan.unasked_bytes = device.accelerator.host_bytes(self._op, plan.new_outputs)
        elif all(spec.device == here for spec in specs):
            plan_blocks(plan, values, self.meter)
        return plan

    def _device_for(self, specs: list[TensorSpec]) -> Device:
        homes = sorted({spec.device for spec in specs if spec.dtype == dtypes.RESOURCE})
        if len(homes) > 1:
            raise InvalidArgumentError(f"its resources must be on one device, but are on {' and '.join(homes)}")
        return self._context.device(homes[0]) if homes else self._device

    def _bind(self, input_dtypes: tuple[dtypes.DType, ...], device: Device) -> tuple[BoundOp, Kernel]:
        """Remembers the last answer, because shapes and const values change far more often than dtypes."""
        if self._binding is None or self._binding[0] != (input_dtypes, device.name):
            bound = bind_flat(self._op, input_dtypes, self._attrs)
            kernel = ufunc_for(bound, device.xp) or bound.kernel(
                device.xp, OpState(self._context, device, self.op_type)
            )
            self._binding = (input_dtypes, device.name), bound, kernel
        return self._binding[1:]


def has_layouts(message: Operation) -> bool:
    return message.updates_input or any(given.HasField("view") for given in message.op_inputs)


def operands_of(message: Operation) -> list[int | bytes]:
    inputs = [
        given.tensor.tensor_content
        if given.HasField("tensor")
        else checked_key(given.remote_handle.op_id, given.remote_handle.output_num)
        for given in message.op_inputs
    ]
    return inputs + [checked_key(op_id, 0) for op_id in message.control_op_ids]


def checked_key(op_id: int, output_num: int) -> int:
    if not (0 <= op_id <= MAX_OP_ID and 0 <= output_num < 1 << OUTPUT_BITS):
        raise InvalidArgumentError(f"(op {op_id}, output {output_num}) cannot be a handle")
    return key_of(op_id, output_num)


def _const_input(value: Any) -> tuple[Any, bytes | None]:
    """Returns the value on the host, where rules and kernels expect it, and its fingerprint."""
    is_on_host = isinstance(value, np.ndarray)
    if not (is_on_host or isinstance(value, DeviceArray)):
        return value, None  # A resource, which binding refuses.
    if value.size > MAX_CONST_ELEMENTS:
        raise InvalidArgumentError(f"an input that gives shapes or axes has {value.size} elements")
    array = value if is_on_host else value.to_host()
    return array, array.tobytes()
