"""Runs elementwise kernels over one shape block by block, on the pool's threads.

A result that only later steps read exists one block at a time, in the cache. The kernels are the ops' own, and a block
is never so small that one of them would choose another method, so each element gets the bits that it would otherwise.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops.registry import Kernel
from teletensor.common.specs import Shape
from teletensor.server.devices.numpy import cutters
from teletensor.server.devices.numpy.cutters import Access
from teletensor.server.devices.numpy.grids import Grid, Index, Order, grid_of
from teletensor.server.devices.numpy.threads import POOL
from teletensor.server.devices.numpy.totals import Reduction, Totals

MIN_BLOCK = 1 << 15
REDUCED_BLOCK = 1 << 18  # A reduction has more Python around each call.
# Smaller blocks suit the cache, and with larger ones the threads meet less often at the interpreter's lock.
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 256 << 10, 512 << 10
_LONE_BLOCK_BYTES = 2 << 20  # For one call that makes no temporary, and so has nothing to keep in the cache.
_ENOUGH_BLOCKS = 16
_SHARED_BYTES = 3 << 20  # A simple ufunc takes about as long over this much as a helper needs to repay its waking.
_KERNEL_TEMPORARIES = 4
_SIMPLE = frozenset(
    getattr(np, name)
    for name in """absolute add bitwise_and bitwise_or bitwise_xor ceil divide equal floor greater greater_equal invert
    isfinite isinf isnan less less_equal logical_and logical_not logical_or maximum minimum multiply negative not_equal
    positive rint square subtract trunc""".split()  # noqa: SIM905
)


class Stage(NamedTuple):
    """An elementwise kernel that takes `out`, and otherwise returns an array of its own.

    Attributes:
        is_ufunc: It makes no temporaries, and `out` may be any of its inputs.
        cost: Its time for each byte of the result, roughly, where an addition takes 1.
        may_fail: Some values make it raise.
    """

    kernel: Kernel
    dtype: DType
    is_ufunc: bool
    cost: int
    may_fail: bool


def stage_of(kernel: Kernel, dtype: DType, takes_out: bool, may_fail: bool) -> Stage:
    if isinstance(kernel, np.ufunc):
        return Stage(kernel, dtype, True, 1 if kernel in _SIMPLE else 8, may_fail)
    if takes_out:
        return Stage(kernel, dtype, False, 1, may_fail)

    def run(*inputs: HostArray, out: HostArray | None) -> Any:
        result = kernel(*inputs)
        if out is None:
            return result.copy() if any(np.may_share_memory(result, given) for given in inputs) else result
        out[...] = result
        return out

    return Stage(run, dtype, False, 2, may_fail)


class Step(NamedTuple):
    """Reads values, by their numbers, and gives the value `result`."""

    stage: Stage
    inputs: Sequence[int]
    result: int


class Ending(NamedTuple):
    """Reduces a value into one of the run's arrays, which is row-major, with or without the reduced axes."""

    reduction: Reduction
    value: int
    array: int


class Formula:
    """It holds no arrays, and can be run again and again. Everything broadcasts to `shape`, and blocks follow `order`.

    `values` has for each value the array that it is read from or that its step writes it to, or None for a temporary.
    An array that is written must not collide with any that is read, and only the same or earlier steps may read it.

    Attributes:
        scratch: An estimate of the bytes that each thread takes for temporaries.
    """

    def __init__(
        self,
        shape: Shape,
        order: Order,
        width: int,
        values: list[Access | None],
        steps: list[Step],
        ending: Ending | None = None,
    ) -> None:
        """`width` is the size of the widest element."""
        self._kept = [1 if ending and axis in ending.reduction.axes else size for axis, size in enumerate(shape)]
        if order:
            shape = tuple([shape[axis] for axis in order])
        if order and ending:
            axes = tuple(sorted(map(order.index, ending.reduction.axes)))
            ending = ending._replace(reduction=ending.reduction._replace(axes=axes))
        self._shape, self._order, self._ending = shape, order, ending
        self._grid = grid = _grid_for(shape, width, steps, ending)
        nbytes = math.prod(shape) * width
        self._is_light = nbytes * (sum([step.stage.cost for step in steps]) + bool(ending)) < _SHARED_BYTES
        # A temporary is laid out as it would be if it were stored, since the order of a sum follows the layout.
        self._laid_out: Kernel = np.ascontiguousarray if ending and not values[ending.value] else np.asarray
        if strides := self._stencil_strides(values, steps):
            values, steps, written = _storing_without_gaps(values, steps, strides)
            self._cutter = cutters.stencil_cutter(values, written, shape, order, strides)
        else:
            self._cutter = cutters.plain_cutter(values, shape, order, len(grid.outer) + 1)
        rows = [] if order or strides else _short_rows(values, steps, shape, grid)
        if rows:
            self._cutter = cutters.tiling_cutter(self._cutter, rows, -(-grid.length // grid.cuts))
        self._program, temporaries = _compile(values, steps, ending)
        self.scratch = (temporaries + len(rows)) * nbytes // grid.blocks

    def empty(self, dtype: DType) -> HostArray:
        """An array for a result."""
        array = np.empty(self._shape, dtype)
        return array.transpose(np.argsort(self._order)) if self._order else array

    def run(self, arrays: Sequence[Any], alone: bool = False) -> None:
        grid, program, cut, alone = self._grid, self._program, self._cutter(arrays), alone or self._is_light

        def compute(index: Index) -> list[Any]:
            values = cut(index)
            for kernel, inputs, out, result, spent in program:
                values[result] = kernel(*[values[value] for value in inputs], out=values[out])
                for value in spent:
                    values[value] = None
            return values

        if self._ending is None:
            POOL.run(lambda number: compute(grid.block(number)), grid.blocks, alone)
            return
        reduction, reduced, array = self._ending
        out = cutters.aligned(arrays[array].reshape(self._kept), len(self._shape), self._order)
        totals, laid_out = Totals(reduction, self._shape, grid, out), self._laid_out
        POOL.run(lambda task: totals.add_up(task, lambda at: laid_out(compute(at)[reduced])), totals.tasks, alone)
        POOL.run(lambda _: totals.finish(), 1)

    def _stencil_strides(self, values: list[Access | None], steps: list[Step]) -> Shape | None:
        """A lone step would not repay the copy that drops the gaps, and a value in a gap must not make a step fail."""
        if len(steps) < 2 or self._ending or any(step.stage.may_fail for step in steps):
            return None
        results = {step.result for step in steps}
        reads = [access for value, access in enumerate(values) if access and value not in results]
        return cutters.stencil_strides(reads, self._shape, self._order)


def _grid_for(shape: Shape, width: int, steps: list[Step], ending: Ending | None) -> Grid:
    if ending:
        return grid_of(shape, REDUCED_BLOCK)
    first, *others = steps
    is_lone = not others and (first.stage.is_ufunc or first.stage.cost == 1)
    size = min(math.prod(shape) * width // _ENOUGH_BLOCKS, _LONE_BLOCK_BYTES if is_lone else _MOST_BLOCK_BYTES)
    return grid_of(shape, max(max(size, _LEAST_BLOCK_BYTES) // width, MIN_BLOCK))


def _short_rows(values: list[Access | None], steps: list[Step], shape: Shape, grid: Grid) -> list[int]:
    """The values like the mean in `x - x.mean(0)`, if only ufuncs read them whose bits do not depend on the layout."""
    if grid.outer or grid.cuts < _ENOUGH_BLOCKS or not 1 < math.prod(shape[1:]) <= cutters.SHORT_ROW:
        return []
    others = [step for step in steps if step.stage.kernel not in _SIMPLE or step.stage.dtype.kind == "c"]
    excluded = {value for step in others for value in step.inputs}
    rows = (value for value, access in enumerate(values) if access and access.shape in (shape[1:], (1, *shape[1:])))
    return [value for value in rows if value not in excluded]


def _storing_without_gaps(
    values: list[Access | None], steps: list[Step], strides: Shape
) -> tuple[list[Access | None], list[Step], list[int]]:
    """Makes every result a temporary, which one more step copies to its array. Also returns those steps' values."""
    values, longer, written = values.copy(), [], []
    for step in steps:
        longer.append(step)
        if values[step.result]:
            store = Stage(partial(cutters.without_gaps, strides), step.stage.dtype, False, 1, False)
            longer.append(Step(store, [step.result], len(values)))
            written.append(len(values))
            values.append(values[step.result])
            values[step.result] = None
    return values, longer, written


def _compile(
    values: list[Access | None], steps: list[Step], ending: Ending | None
) -> tuple[list[tuple[Kernel, Sequence[int], int, int, set[int]]], int]:
    """For each step: its kernel and inputs, the value that it writes over, its result, and the values that it drops.

    Also returns the most temporaries that a block has at a time.
    """
    last_reads = {value: number for number, step in enumerate(steps) for value in (*step.inputs, step.result)}
    if ending:
        last_reads[ending.value] = len(steps)
    program, most = [], 0
    alive: dict[int, DType] = {}
    for number, (stage, inputs, result) in enumerate(steps):
        out = result
        if not values[result]:
            if stage.is_ufunc:
                dying = (value for value in inputs if value in alive and last_reads[value] == number)
                out = next((value for value in dying if alive[value] == stage.dtype), result)
            alive[result] = stage.dtype
        inner = _KERNEL_TEMPORARIES * (stage.cost > 1 and not stage.is_ufunc)
        most = max(most, len(alive) - (out != result) + inner)
        spent = {value for value in (*inputs, result) if value in alive and last_reads[value] == number}
        for value in spent:
            del alive[value]
        program.append((stage.kernel, inputs, out, result, spent))
    return program, most
