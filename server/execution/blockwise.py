"""Which ops on large NumPy arrays are cut into blocks for the pool's threads, and how one of them runs alone.

An op is cut in the same places whether it runs alone or in a chain, and on one thread or on many.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.ops import OPS
from teletensor.common.ops.binding import bind_flat
from teletensor.common.ops.registry import Kernel
from teletensor.common.specs import Shape, TensorSpec, spec_of
from teletensor.server.devices.numpy import NUMPY
from teletensor.server.devices.numpy.cutters import Access, collide
from teletensor.server.devices.numpy.formulas import MIN_BLOCK, REDUCED_BLOCK, Ending, Formula, Stage, Step, stage_of
from teletensor.server.devices.numpy.grids import ROW_MAJOR, Order, common_order, grid_of, order_of
from teletensor.server.devices.numpy.threads import BUFFER_ELEMENTS, POOL
from teletensor.server.devices.numpy.totals import Reduction, reduction_of
from teletensor.server.execution.plans import Plan
from teletensor.server.memory.budget import LARGE_BYTES
from teletensor.server.memory.meter import Meter

_CUT_BYTES = 4 << 20  # A simple op on less than this is over before blocks and threads have repaid their setting up.
_PIECE = 1 << 17
_MIN_COLUMNS = 16  # So that two pieces seldom share a cache line.
_PIECE_COPIES = 6  # About the most that a kernel which works on lines makes of its input.


def plan_blocks(plan: Plan, values: Sequence[Any], meter: Meter) -> None:
    """Changes a plan for NumPy's arrays so that it works in blocks, if the op allows that and is large enough."""
    op, kernel = plan.bound.op, plan.plain
    if op.name == "ArrayWrite":
        plan.stage = _stage_of_write(plan)
    if kernel is None:
        return
    (output,), run = plan.outputs, None
    size = max(spec.nbytes for spec in (*plan.inputs, output))
    plan.stage = _stage_of(plan, kernel)
    if plan.stage and is_worth_cutting(size, plan.stage):
        run = _mapping(plan, plan.stage)
        plan.write = plan.into and _writing(run, plan.into)
    elif op.reduces and (function := op.reduces(plan.bound.attrs)):
        plan.reduction = _reduction_of(function, plan.inputs[0], values[1])
        run = plan.reduction and _reducing(plan.reduction, output)
    elif op.batch_axes and plan.inputs[0].nbytes >= _CUT_BYTES:
        run = _in_pieces(plan, kernel, values, meter)
        if op.name == "ArrayVariance" and (run is None or size > _PIECE * output.nbytes):
            run = _variance(plan, values[1]) or run
    if run:
        plan.run = lambda *values: [(run(*values), output)]


def is_worth_cutting(size: int, stage: Stage | None) -> bool:
    """For an op whose largest array has `size` bytes."""
    return size >= LARGE_BYTES and size * (stage.cost if stage else 1) >= _CUT_BYTES


def _stage_of(plan: Plan, kernel: Kernel) -> Stage | None:
    op, attrs, (output,) = plan.bound.op, plan.bound.attrs, plan.outputs
    stays_whole = op.is_view or (op.stays_whole and op.stays_whole(attrs))
    if stays_whole or not (op.is_elementwise and _can_cut(output.shape or (), plan.inputs)):
        return None
    return stage_of(kernel, output.dtype, op.takes_out, may_fail=not (op.takes_out or op.function_name(attrs)))


def _stage_of_write(plan: Plan) -> Stage | None:
    """Without indices, it is ArrayAssign on a view."""
    attrs, (x, _, value, *indices) = plan.bound.attrs, plan.inputs
    if indices or attrs["accumulate"] or not _can_cut(attrs["shape"], [value]):
        return None
    kernel = bind_flat(OPS["ArrayAssign"], [x.dtype, value.dtype], {}).kernel(NUMPY)
    return stage_of(kernel, x.dtype, takes_out=True, may_fail=False)


def _can_cut(shape: Shape, inputs: Sequence[TensorSpec]) -> bool:
    """An assigned value may have more axes than its target."""
    return math.prod(shape) >= MIN_BLOCK and all(len(spec.shape or ()) <= len(shape) for spec in inputs)


def _reduction_of(function: str, x: TensorSpec, axes: HostArray) -> Reduction | None:
    if not (x.shape and axes.size) or x.nbytes < 2 * _CUT_BYTES or math.prod(x.shape) < 2 * REDUCED_BLOCK:
        return None
    return reduction_of(function, x.dtype, tuple(sorted(axis % len(x.shape) for axis in axes.ravel().tolist())))


def _mapping(plan: Plan, stage: Stage) -> Kernel:
    """The kernel of a lone elementwise op. No input may `collide` with `out`."""
    specs, count, is_row_major = [*plan.inputs, *plan.outputs], len(plan.inputs), plan.bound.op.is_row_major
    shape, width = specs[-1].shape or (), max(spec.dtype.itemsize for spec in specs)
    accesses: list[Access | None] = [Access(at, spec.shape or ()) for at, spec in enumerate(specs)]

    @functools.lru_cache(maxsize=2)
    def formula_in(order: Order) -> Formula:
        return Formula(shape, order, width, accesses, [Step(stage, range(count), count)])

    def run(*values: HostArray, out: HostArray | None = None) -> HostArray:
        orders = (order_of(value.shape, value.strides, shape) for value in values)
        formula = formula_in(ROW_MAJOR if is_row_major else common_order(orders))
        out = formula.empty(stage.dtype) if out is None else out
        formula.run([*values, out])
        return out

    return run


def _writing(in_blocks: Kernel, whole: Kernel) -> Kernel:
    """A kernel that takes any `out`. NumPy makes the copy that an overlap needs."""
    return lambda *values, out: (whole if any(collide(it, out) for it in values) else in_blocks)(*values, out=out)


def _reducing(reduction: Reduction, output: TensorSpec) -> Kernel:
    def run(x: HostArray, _axes: HostArray) -> HostArray:
        order = order_of(x.shape, x.strides, x.shape) or ROW_MAJOR
        out = np.empty(output.shape or (), output.dtype)
        Formula(x.shape, order, x.itemsize, [Access(0, x.shape)], [], Ending(reduction, 0, 1)).run([x, out])
        return out

    return run


def _variance(plan: Plan, axes: HostArray) -> Kernel | None:
    """Two passes, as in the op's kernel, but the deviations are never stored."""
    spec, (output,) = plan.inputs[0], plan.outputs
    mean, total = (_reduction_of(function, spec, axes) for function in ("mean", "sum"))
    if not (mean and total and spec.shape and spec.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)):
        return None
    shape, kept = spec.shape, tuple(1 if axis in mean.axes else size for axis, size in enumerate(spec.shape))
    find_means = _reducing(mean, spec_of(spec.dtype, kept, spec.device))
    subtract, square = (stage_of(ufunc, spec.dtype, True, False) for ufunc in (np.subtract, np.square))
    values, steps = [Access(0, shape), Access(1, kept), None, None], [Step(subtract, (0, 1), 2), Step(square, (2,), 3)]

    def run(x: HostArray, axes: HostArray, correction: HostArray) -> HostArray:
        order = order_of(shape, x.strides, shape) or ROW_MAJOR
        out = np.empty(output.shape or (), x.dtype)
        Formula(shape, order, x.itemsize, values, steps, Ending(total, 3, 2)).run([x, find_means(x, axes), out])
        out /= max(x.size // out.size - float(correction), 0)
        return out.astype(output.dtype, copy=False)

    return run


def _in_pieces(plan: Plan, kernel: Kernel, values: Sequence[Any], meter: Meter) -> Kernel | None:
    """The kernel of an op that works on each line or slice of its first input apart, if that has enough of them."""
    bound, op, inputs, (output,) = plan.bound, plan.bound.op, plan.inputs, plan.outputs
    assert op.batch_axes
    shape = inputs[0].shape or ()
    axes = op.batch_axes(bound.attrs, len(shape), *values[1:])
    batch = tuple(shape[axis] for axis in axes)
    least = -(-_PIECE * math.prod(batch) // math.prod(shape))
    if not batch or (grid := grid_of(batch, max(least, _MIN_COLUMNS * (len(shape) - 1 in axes)))).blocks == 1:
        return None
    piece_bytes = max(inputs[0].nbytes, output.nbytes) // grid.blocks

    def run(x: HostArray, *others: HostArray) -> Any:
        if not x.flags.c_contiguous:  # Its pieces might each touch all of its cache lines.
            return kernel(x, *others)
        out = np.empty(output.shape or (), output.dtype)

        def fill(number: int) -> None:
            parts = dict(zip(axes, grid.block(number), strict=False))
            index = tuple(parts.get(axis, slice(None)) for axis in range(max(parts) + 1))
            out[index] = kernel(x[index], *others)

        unasked = op.scratch([x, *others], [output], bound.attrs) if op.scratch else 0
        with meter.room_for_threads(_PIECE_COPIES * piece_bytes + unasked) as threads:
            if threads > 1:
                POOL.run(fill, grid.blocks)
                return out
        with np.errstate():  # It restores the buffer's size, which is the pool's since it can decide a sum's order.
            np.setbufsize(BUFFER_ELEMENTS)
            for number in range(grid.blocks):  # Here the meter is asked for each temporary.
                fill(number)
        return out

    return run
