"""What an op does in a chain, and the formula for a row of such links. Neither refers to arrays, so both are cached."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from teletensor.common.layout import Layout
from teletensor.common.specs import Shape, TensorSpec, spec_of
from teletensor.server.devices.numpy.cutters import Access
from teletensor.server.devices.numpy.formulas import Ending, Formula, Step
from teletensor.server.devices.numpy.grids import ROW_MAJOR, Order, common_order, order_of
from teletensor.server.execution.blockwise import is_worth_cutting
from teletensor.server.execution.entries import Entry
from teletensor.server.execution.plans import Plan
from teletensor.server.execution.prepared import Prepared
from teletensor.server.execution.profiling import SharedTime
from teletensor.server.execution.shortcuts import STENCIL_BYTES
from teletensor.server.memory.budget import LARGE_BYTES


@dataclass(frozen=True, slots=True, eq=False)
class Link:
    """An op, checked for its inputs' specs and layouts.

    Attributes:
        shape: What it works over, which for a reduction is its input's shape.
        operands: The positions of the inputs that its stage or reduction reads.
        writes: Its result goes to the view of its first input, and its output is the whole of that input.
        is_worth_a_chain: It is large enough to begin one. With views it may be smaller, since those are slow otherwise.
    """

    plan: Plan
    output: TensorSpec
    shape: Shape
    order: Order
    layouts: dict[int, Layout]
    operands: Sequence[int]
    writes: bool
    is_worth_a_chain: bool


class Joint(NamedTuple):
    """A link in a chain, with the places of its inputs and its output among the chain's values."""

    link: Link
    inputs: tuple[int, ...]
    output: int


class Fusion(NamedTuple):
    """A formula whose arrays are the chain's values. Its results are `new` arrays, or `reused` from another place."""

    formula: Formula
    new: list[Joint]
    reused: dict[int, int]


def link_for(op: Prepared, record: Sequence[Any] | None, inputs: list[Entry], order: Order) -> Link | None:
    """None if the op cannot run in blocks, and raises if it is invalid.

    An input that the chain has yet to compute has no array, but it has its spec, and will be laid out in `order`.
    """
    layouts, viewed = op.layouts(record) if record else {}, inputs.copy()
    for position, layout in layouts.items():
        base, spec = inputs[position]
        if spec is None or not _is_view_of(base, layout):
            return None
        viewed[position] = base, spec_of(spec.dtype, layout.shape, spec.device)
    plan, values = op.plan_for(viewed)
    first, (output,), attrs = plan.inputs[0], plan.outputs, plan.bound.attrs
    operands: Sequence[int] = range(len(plan.inputs))
    shape = output.shape or ()
    if plan.reduction:
        operands, shape = (0,), first.shape or ()
    elif plan.stage is None or (op.updates and (output.dtype, shape) != (first.dtype, first.shape)):
        return None
    elif op.overwrites:  # ArrayWrite, whose layout is in its attrs.
        shape = attrs["shape"]
        operands, layouts[0] = (0, 2), Layout(shape, attrs["strides"], int(values[1]))
        if not _is_view_of(values[0], layouts[0]):
            return None
    writes = (op.updates or op.overwrites) and 0 in layouts
    if writes and layouts[0].may_overlap:
        return None
    arrays = [layouts.get(position) or values[position] for position in operands]
    orders = [order_of(it.shape, it.strides, shape) if isinstance(it, Layout | np.ndarray) else order for it in arrays]
    order = ROW_MAJOR if plan.bound.op.is_row_major else common_order(orders)
    size = math.prod(shape) * max(first.dtype.itemsize, output.dtype.itemsize)
    has_views = bool(record and layouts) and size >= (LARGE_BYTES if writes else STENCIL_BYTES)
    is_worth_a_chain = has_views or is_worth_cutting(size, plan.stage)
    return Link(plan, (writes and inputs[0][1]) or output, shape, order, layouts, operands, writes, is_worth_a_chain)


def fuse(
    joints: Sequence[Joint],
    specs: Sequence[TensorSpec],
    needed: Sequence[int],
    spare: Sequence[int],
    clock: SharedTime | None,
) -> Fusion | None:
    """None if it ends in a write that must not begin before the other links have finished.

    Args:
        specs: Those of the chain's values, by place.
        needed: The outputs that are asked for afterwards.
        spare: The inputs that nothing can see afterwards.
    """
    last = joints[-1]
    may_fail = any(link.plan.stage and link.plan.stage.may_fail for link, _, _ in joints)
    if may_fail and last.link.writes:
        return None
    stored = [joint for joint in joints if joint.output in needed or joint.link.plan.reduction or joint.link.writes]
    reused = {} if may_fail else _reuse(joints, stored, specs, spare)
    outs = {joint.output: Access(joint.output, joint.link.shape) for joint in stored}
    target = Access(last.inputs[0], last.link.shape, last.link.layouts[0]) if last.link.writes else None
    if target:
        reused[last.output], outs[last.output] = target.array, target
        if _only_stores_previous(joints, specs, needed):
            joints = joints[:-1]
            outs[joints[-1].output] = target
    values: list[Access | None] = []
    numbers: dict[tuple[int, Layout | None], int] = {}
    steps, ending = [], None
    for position, (link, places, output) in enumerate(joints):
        inputs = []
        for operand in link.operands:
            place, layout = places[operand], link.layouts.get(operand)
            if (place, layout) not in numbers:
                access = Access(place, layout.shape if layout else specs[place].shape or (), layout)
                if target and access.collides_with(target):
                    return None
                numbers[place, layout] = len(values)
                values.append(access)
            inputs.append(numbers[place, layout])
        if reduction := link.plan.reduction:
            ending = Ending(clock.timed(position, reduction) if clock else reduction, inputs[0], output)
        elif stage := link.plan.stage:
            steps.append(Step(clock.timed(position, stage) if clock else stage, inputs, len(values)))
            numbers[output, None] = len(values)
            values.append(outs.get(output))
    width = max(specs[place].dtype.itemsize for place, _ in numbers)
    formula = Formula(last.link.shape, last.link.order, width, values, steps, ending)
    return Fusion(formula, [joint for joint in stored if joint.output not in reused], reused)


def _reuse(
    joints: Sequence[Joint], stored: Sequence[Joint], specs: Sequence[TensorSpec], spare: Sequence[int]
) -> dict[int, int]:
    """For some of the results, an input that is of no more use by the time that the result is written."""
    first = joints[0].link
    viewed = {inputs[position] for link, inputs, _ in joints for position in link.layouts}
    last_readers = {place: output for _, inputs, output in joints for place in inputs}
    free = [place for place in spare if specs[place].shape == first.shape and place not in viewed and not first.order]
    reused = {}
    for link, _, output in stored:
        for place in () if link.writes or link.plan.reduction else free:
            if specs[place].dtype == link.output.dtype and last_readers[place] <= output:
                reused[output] = place
                free.remove(place)
                break
    return reused


def _only_stores_previous(joints: Sequence[Joint], specs: Sequence[TensorSpec], needed: Sequence[int]) -> bool:
    """Whether the write at the end is a plain copy of a temporary, which may as well be computed in its place."""
    link, inputs, _ = joints[-1]
    value = inputs[link.operands[-1]]
    is_previous = len(joints) > 1 and value == joints[-2].output and value not in needed
    return is_previous and link.plan.assigns and specs[value].dtype == link.output.dtype


def _is_view_of(base: Any, layout: Layout) -> bool:
    lowest, highest = layout.bounds
    return isinstance(base, np.ndarray) and base.flags.c_contiguous and lowest >= 0 and highest < base.size
