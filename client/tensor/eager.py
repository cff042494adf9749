"""The side of a session that runs ops. Every op comes through here, to be issued or traced, and taped."""

from collections.abc import Hashable, Sequence
from typing import Any

from teletensor.client.dispatch.dispatcher import Dispatcher, Input, Plan, named
from teletensor.client.dispatch.handles import Device, Handle, resource_made_by
from teletensor.client.dispatch.op_builder import ExecutionEnvironment, Operation, OpRequest
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.support import callsite
from teletensor.client.tensor import tape
from teletensor.client.tensor.inputs import constant_value, flatten_inputs
from teletensor.client.tensor.interpreter import TRACE
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.repeats import describe_attrs, describe_inputs
from teletensor.client.tensor.tape import OPEN_TAPES
from teletensor.client.tensor.tensor import Tensor
from teletensor.common import dtypes
from teletensor.common.errors import Error, InvalidArgumentError
from teletensor.common.ops import OPS, find_op
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.binding import convert_attrs
from teletensor.common.ops.registry import Op
from teletensor.common.packed import OUTPUT_BITS


class EagerEnvironment(ExecutionEnvironment):
    _defers = False
    _dispatcher: Dispatcher

    def execute(self, op_type: str, /, *inputs: Any, device: DeviceLike | None = None, **attrs: Any) -> list[Tensor]:
        """Runs one op and returns its outputs, flat. An input that is a list of tensors is a Python list."""
        return self._run(find_op(op_type), inputs, attrs, device, describe_attrs(attrs))[0]

    def _build(self, request: OpRequest) -> Operation:
        controls = list(map(_control, request.controls))
        outputs, done = self._run(request.op, request.inputs, request.attrs, request.device, None, controls, True)
        return Operation(request.name or request.op.name, request.op.name, outputs, done)

    def _apply(self, op_type: str, *inputs: Any, **attrs: Any) -> Tensor:
        return self._run(OPS[op_type], inputs, attrs, None, tuple(attrs.items()))[0][0]

    def _apply_all(self, op_type: str, inputs: Sequence[Any], attrs: Attrs, device: Any = None) -> list[Tensor]:
        return self._run(OPS[op_type], inputs, attrs, device, tuple(attrs.items()))[0]

    def _colocate(self, op_type: str, operands: list[Any]) -> list[Any]:
        if TRACE.get() is not None:
            return operands
        tensors = [item for item in operands if isinstance(item, Tensor)]
        handles = iter(self._dispatcher.colocate(op_type, [tensor._handle for tensor in tensors]))
        return [item._as_copy(next(handles)) if isinstance(item, Tensor) else item for item in operands]

    def _run(
        self,
        op: Op,
        given: Sequence[Any],
        attrs: Attrs,
        device: DeviceLike | None,
        attrs_key: Hashable | None = None,
        controls: Sequence[Handle] = (),
        keep_completion: bool = False,
        may_wait: bool = True,
    ) -> tuple[list[Tensor], Handle | None]:
        """Gives the outputs, and a handle that succeeds or fails with the op, if there is one.

        Args:
            attrs_key: Stands for `attrs` in recognizing a repeat. Without it, the call is checked in full.
        """
        dispatcher = self._dispatcher
        if (trace := TRACE.get()) is not None:
            traced: tuple[list[Tensor], Handle] = trace.record(self, *self._checked(op, given, attrs), device, controls)
            return traced
        wait = may_wait and not dispatcher.asynchronous
        plan, operands = self._plan(op, given, attrs, device, attrs_key, len(controls), keep_completion or wait)
        done: Handle | None
        if plan.is_direct and not controls:
            done = _issue_direct(plan, operands)
            outputs = [Tensor(done)]
        else:
            handles, done = dispatcher.issue(plan, _unwrapped(operands), controls)
            outputs = list(map(Tensor, handles))
            if done is not None and done.spec.dtype is dtypes.RESOURCE:
                done.resource = resource_made_by(op, plan.bound.attrs, operands)
        if wait and done is not None:
            dispatcher.wait_for_op(done)
        if OPEN_TAPES:
            tape.record(plan.bound, plan.device, operands, outputs)
        return outputs, done

    def _overwrite(self, op_type: str, base: Tensor, inputs: Sequence[Any], attrs: Attrs) -> None:
        """Binds `base` to the op's output in one step, so that threads which write to one tensor lose nothing."""
        op, given, dispatcher = OPS[op_type], (base, *inputs), self._dispatcher
        if TRACE.get() is not None:
            base._rebind(self._run(op, given, attrs, base._device)[0][0])
            return
        plan, operands = self._plan(op, given, attrs, base._device, tuple(attrs.items()), 0, False)
        others = dispatcher.bring(plan, _unwrapped(operands[1:]))
        plan.device._link.make_room()
        with base._lock:
            self._swap(plan, base, others)
            if OPEN_TAPES:
                tape.record(plan.bound, plan.device, operands, [base])
        if not dispatcher.asynchronous:
            dispatcher.wait(base._handle)

    def _swap(self, plan: Plan, base: Tensor, others: Sequence[Handle | bytes]) -> None:
        """Issues an op that overwrites `base`, and binds that to the output. Make room first."""
        with plan.device._link.issuer.lock:
            box = [base._value or base._handle]
            try:
                self._dispatcher.overwrite(plan, box, base._surrender(box), others)
            finally:
                base._value = box[0]

    def _plan(
        self,
        op: Op,
        given: Sequence[Any],
        attrs: Attrs,
        device: DeviceLike | None,
        attrs_key: Hashable | None,
        controls: int,
        keep_completion: bool,
    ) -> tuple[Plan, list[Any]]:
        """Gives the inputs too, flat: tensors and NumPy values."""
        dispatcher = self._dispatcher
        key = None
        if attrs_key is not None and (device is None or isinstance(device, (Device, str))):
            signature = [op, attrs_key, device, dispatcher.placer.scope.get(), keep_completion]
            if (operands := describe_inputs(op, given, signature)) is not None:
                try:
                    if plan := dispatcher.shortcuts.get(key := tuple(signature)):
                        return plan, operands
                except TypeError:
                    key = None  # An attr is a list, say.
        dispatcher.connection.check()
        checked, operands, attrs = self._checked(op, given, attrs)
        requested = dispatcher.placer.requested(device)
        plan = dispatcher.plan(checked, _unwrapped(operands), attrs, requested, controls, keep_completion)
        if key is not None and checked is op:
            dispatcher.remember(key, plan)
        return plan, operands

    def _checked(self, op: Op, given: Sequence[Any], attrs: Attrs) -> tuple[Op, list[Any], Attrs]:
        try:
            if op.name == "Const" and not given:
                # As an attr the value would have to fit one message.
                op, given, attrs = OPS["Identity"], [constant_value(op, attrs)], {}
            attrs = convert_attrs(op, attrs)
            operands = flatten_inputs(self, op, given, attrs)
        except Error as error:
            raise named(error, op.name) from None
        for item in operands:
            if isinstance(item, Operand) and not isinstance(item, Tensor):
                raise InvalidArgumentError(f"{item!r} has no value here. Fetch it with session.run().")
        return op, operands, attrs


def _issue_direct(plan: Plan, operands: Sequence[Any]) -> Handle:
    """`Dispatcher.issue` for the commonest ops, in a third of its time."""
    held, wire = [], []  # Held, or a write in another thread could release them before the op is queued.
    for item in operands:
        if type(item) is Tensor:
            held.append(handle := item._value or item._handle)
            wire.append(handle.key)
        else:
            wire.append(item.tobytes())
    device = plan.device
    return Handle(device, device._link.issue(plan.template, callsite.caller(4), wire) << OUTPUT_BITS, plan.outputs[0])


def _unwrapped(operands: Sequence[Any]) -> list[Input]:
    return [item._value or item._handle if type(item) is Tensor else item for item in operands]


def _control(control: Any) -> Handle:
    done = control._traced()._handle if isinstance(control, Tensor) else getattr(control, "_done", None)
    if not isinstance(done, Handle):
        raise InvalidArgumentError(f"A control input is an operation or tensor of this session, not {control!r:.80}.")
    return done
