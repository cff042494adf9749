"""An op whose inputs include views, or that writes its result to its first input.

Its last input is its whole record, for the layouts in it. As an input, that waits with the op if the op is parked.
"""

from collections.abc import Sequence
from typing import Any

from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.layout import Layout
from teletensor.common.ops import OPS
from teletensor.common.ops.binding import bind_flat
from teletensor.common.ops.families.views import check_layout, view_of
from teletensor.common.ops.registry import Kernel, Operand
from teletensor.common.packed import FIRST_OPERAND
from teletensor.common.specs import MAX_RANK, TensorSpec, spec_of
from teletensor.protos.operation_pb2 import Operation
from teletensor.server.execution.backups import HALF_WRITTEN, may_have_written
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry
from teletensor.server.execution.plans import Deferred, Plan
from teletensor.server.execution.prepared import Prepared, has_layouts
from teletensor.server.execution.recovery import RECOVERY_OPS
from teletensor.server.execution.shortcuts import Shortcuts, ViewInput, is_sole_owner
from teletensor.server.memory.meter import Demand

LAYOUTS = spec_of(dtypes.INT64, None, "")


def prepare(message: Operation, context: SessionContext) -> Prepared:
    return (PreparedOnViews if has_layouts(message) else RECOVERY_OPS.get(message.name, Prepared))(message, context)


def ranks_of_views(message: Operation) -> list[int]:
    ranks = [len(given.view.shape) for given in message.op_inputs if given.HasField("view")]
    if max(ranks, default=0) > MAX_RANK:
        raise InvalidArgumentError(f"a view has at most {MAX_RANK} dimensions")
    return ranks


def layouts_of(message: Operation) -> list[int]:
    """As a packed record has them."""
    views = [given.view for given in message.op_inputs if given.HasField("view")]
    if any(len(view.shape) != len(view.strides) for view in views):
        raise InvalidArgumentError("a view's shape and strides must be equally long")
    return [number for view in views for number in (view.offset, *view.shape, *view.strides)]


class PreparedOnViews(Prepared):
    def __init__(self, message: Operation, context: SessionContext) -> None:
        self._views: list[ViewInput] = []
        self.updates = message.updates_input
        self._adapted: dict[tuple[Kernel, object], Kernel] = {}
        start = layouts_start = FIRST_OPERAND + len(message.op_inputs) + len(message.control_op_ids)
        positions = [position for position, given in enumerate(message.op_inputs) if given.HasField("view")]
        for position, rank in zip(positions, ranks_of_views(message), strict=True):
            self._views.append(ViewInput(position, start, rank))
            start += 1 + 2 * rank
        super().__init__(message, context)
        self.layouts_start = layouts_start
        self.shortcuts = Shortcuts(context.allowance, self._literals, self._views, self.updates)

    def run(self, inputs: Sequence[Entry]) -> list[Entry] | Deferred | None:
        """Replaces the inputs by their views in place, since another list of them would hide a sole owner."""
        if self.failure is not None or any(spec is None for _, spec in inputs):
            return None
        assert isinstance(inputs, list)
        layouts = self.layouts(inputs.pop()[0])
        if not self.updates:
            self._take_views(inputs, layouts)
            return super().run(inputs)
        is_owned = is_sole_owner(inputs, 0, sum([entry is inputs[0] for entry in inputs]))
        original = inputs[0]
        try:
            return self._update(inputs, layouts, is_owned)
        except Exception:
            if not (is_owned and inputs[0] is HALF_WRITTEN):
                inputs[0] = original  # For `failed`.
            raise

    def _update(self, inputs: list[Entry], layouts: dict[int, Layout], is_owned: bool) -> list[Entry]:
        if 0 in layouts and not is_owned:
            inputs[0], is_owned = self._metered(_copied, inputs[0]), True
        whole = inputs[0]
        self._take_views(inputs, layouts)
        plan, values = self.plan_for(inputs)
        target = plan.inputs[0]
        if (plan.outputs[0].dtype, plan.outputs[0].shape) != (target.dtype, target.shape):
            raise InvalidArgumentError(f"a {plan.outputs[0]} result does not fit in place of {target}")
        if 0 in layouts and layouts[0].may_overlap:
            raise InvalidArgumentError("a view that overlaps itself, such as a broadcast, is read-only")
        into = plan.write if is_owned else None
        result: Any = None if into else super().run(inputs)
        try:
            if into:
                self._context.meter.run(lambda *values: [(into(*values, out=values[0]), None)], values, Demand())
                return [whole]
            return [self._metered(_written, whole, layouts[0], result[0][0])] if 0 in layouts else [*result]
        except Exception as error:
            if may_have_written(error):
                inputs[0] = HALF_WRITTEN
            raise

    def layouts(self, record: Sequence[int]) -> dict[int, Layout]:
        return {
            position: Layout(
                tuple(record[at + 1 : at + 1 + rank]), tuple(record[at + 1 + rank : at + 1 + 2 * rank]), record[at]
            )
            for position, at, rank in self._views
        }

    def input_specs(self, inputs: Sequence[Entry]) -> list[TensorSpec | None]:
        specs = [spec for _, spec in inputs if spec is not LAYOUTS]
        for position, layout in self.layouts(inputs[-1][0]).items() if self.failure is None else ():
            if spec := specs[position]:
                specs[position] = TensorSpec(spec.dtype, layout.shape, spec.device, 0, spec.kind)
        return specs

    def _validate_layouts(self, message: Operation) -> None:
        unsuited = {*self._const_positions, *(position for position, _ in self.indirect)}
        if any(view.position in unsuited for view in self._views) or (self.updates and 0 in unsuited):
            raise InvalidArgumentError("a view or a target must be a tensor on this worker, and give no shapes or axes")
        if self.updates and not self._op.is_elementwise:
            raise InvalidArgumentError("only an elementwise op can update its input")
        if self._op.overwrites and self._views and self._views[0].position == 0:
            raise InvalidArgumentError("it overwrites its first input, which therefore cannot be a view")

    def _shortcut_kernel(self, plan: Plan) -> Kernel | None:
        if not self.updates:
            return super()._shortcut_kernel(plan)
        return plan.into if self.consumes_input and plan.outputs[0].kind is plan.inputs[0].kind else None

    def _take_views(self, inputs: list[Entry], layouts: dict[int, Layout]) -> None:
        for position, layout in layouts.items():
            spec = inputs[position][1]
            assert spec is not None
            if spec.dtype is dtypes.RESOURCE or spec.shape is None:
                raise InvalidArgumentError("a resource has no views")
            check_layout(Operand(spec.dtype, spec.shape), layout)
            viewed = spec_of(spec.dtype, layout.shape, spec.device)
            self._context.memory.check_view(viewed.nbytes)
            inputs[position] = self._metered(_viewed, inputs[position], layout)[0], viewed

    def _metered(self, function: Kernel, entry: Entry, *arguments: Any) -> Entry:
        """Calls a function of the device's namespace and one array, as if it were a kernel."""
        value, spec = entry
        assert spec is not None
        if (kernel := self._adapted.get((function, spec.kind))) is None:
            device, bound = self._device, bind_flat(OPS["Identity"], [spec.dtype], {})
            adapted = self._context.adapt(lambda *given: function(device.xp, *given), bound, device, [spec])
            kernel = self._adapted[function, spec.kind] = adapted
        (result,) = self._context.meter.run(lambda value: [(kernel(value, *arguments), spec)], [value], Demand())
        return result


def _copied(xp: Any, base: Any) -> Any:
    return xp.asarray(base, copy=True, order="C")


def _viewed(xp: Any, base: Any, layout: Layout) -> Any:
    return view_of(xp, base, layout.offset, layout.shape, layout.strides)


def _written(xp: Any, base: Any, layout: Layout, value: Any) -> Any:
    write = xp.own_kernels.get("ArrayWrite", OPS["ArrayWrite"].kernel)
    shape, strides, offset = layout
    return write(xp, base, offset, value, [], T=base.dtype, shape=shape, strides=strides, axis=0, accumulate=False)
