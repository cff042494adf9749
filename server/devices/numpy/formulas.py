"""Runs elementwise kernels over one shape block by block, on the pool's threads.

A result that only later steps read exists one block at a time, in the cache. The kernels are the ops' own, and a block
is never so small that one of them would choose another method, so each element gets the bits that it would otherwise.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops.registry import Kernel
from teletensor.common.specs import Shape
from teletensor.server.devices.numpy.grids import Grid, Index, Order, grid_of
from teletensor.server.devices.numpy.threads import POOL
from teletensor.server.devices.numpy.totals import Reduction, Totals

MIN_BLOCK = 1 << 15
REDUCED_BLOCK = 1 << 17  # A reduction has more Python around each call.
_BLOCK_BYTES = 256 << 10
_LONE_BLOCK_BYTES = 2 << 20  # For one call that makes no temporary, and so has nothing to keep in the cache.
_LONE_BLOCKS = 16
_SHARED_BYTES = 3 << 20  # A simple ufunc takes about as long over this much as a helper needs to repay its waking.
_KERNEL_TEMPORARIES = 4
_SIMPLE = frozenset({np.add, np.subtract, np.multiply, np.negative, np.absolute, np.square, np.maximum, np.minimum})
_SHORT_ROW = 1024
_MOST_GAPS = 0.4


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
        return Stage(kernel, dtype, True, 1 if kernel in _SIMPLE else 4, may_fail)
    if takes_out:
        return Stage(kernel, dtype, False, 1, may_fail)

    def run(*inputs: HostArray, out: HostArray | None) -> Any:
        result = kernel(*inputs)
        if out is None:
            return result.copy() if any(np.may_share_memory(result, given) for given in inputs) else result
        out[...] = result
        return out

    return Stage(run, dtype, False, 4, may_fail)


class _Step(NamedTuple):
    stage: Stage
    inputs: Sequence[int]
    result: int


class Formula:
    """Values are numbered as they are added. Arrays broadcast to `shape`, and blocks follow `order`."""

    def __init__(self, shape: Shape, order: Order) -> None:
        self._shape = tuple([shape[axis] for axis in order]) if order else shape
        self._order = order
        self._arrays: list[Any] = []  # For each value: an operand, where a result goes, or None for a temporary.
        self._steps: list[_Step] = []
        self._ending: tuple[Reduction, int, HostArray] | None = None

    def empty(self, dtype: DType) -> HostArray:
        """An array for a result."""
        array = np.empty(self._shape, dtype)
        return array.transpose(np.argsort(self._order)) if self._order else array

    def operand(self, array: HostArray) -> int:
        self._arrays.append(self._aligned(array) if array.ndim else array)
        return len(self._arrays) - 1

    def step(self, stage: Stage, inputs: Sequence[int], out: HostArray | None = None) -> int:
        """`out` may share memory only with operands that lie exactly as it does, and that no later step reads."""
        self._steps.append(_Step(stage, inputs, len(self._arrays)))
        self._arrays.append(None if out is None else self._aligned(out))
        return len(self._arrays) - 1

    def reduce(self, reduction: Reduction, value: int, out: HostArray) -> None:
        """Ends the formula. `out` is row-major, with or without the reduced axes."""
        if order := self._order:
            kept = [1 if axis in reduction.axes else self._shape[order.index(axis)] for axis in range(len(order))]
            reduction = reduction._replace(axes=tuple(sorted(map(order.index, reduction.axes))))
        else:
            kept = [1 if axis in reduction.axes else size for axis, size in enumerate(self._shape)]
        self._ending = reduction, value, self._aligned(out.reshape(kept))

    def scratch(self) -> int:
        """An estimate of the bytes that each thread takes for temporaries."""
        last_reads, alive, most = self._last_reads(), 0, 0
        for number, (stage, inputs, result) in enumerate(self._steps):
            alive -= len({value for value in inputs if self._arrays[value] is None and last_reads[value] == number})
            alive += self._arrays[result] is None
            most = max(most, alive + _KERNEL_TEMPORARIES * (stage.cost > 1 and not stage.is_ufunc))
        return most * math.prod(self._shape) // self._grid().blocks * self._width()

    def run(self, alone: bool = False) -> None:
        grid = self._grid()
        work = sum([step.stage.cost for step in self._steps]) + bool(self._ending)
        alone = alone or work * math.prod(self._shape) * self._width() < _SHARED_BYTES
        cut = self._cutter_with_gaps() or self._cutter(len(grid.outer) + 1)
        program = self._program()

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
        reduction, reduced, out = self._ending
        # A temporary is laid out as it would be if it were stored, since the order of a sum follows the layout.
        laid_out: Kernel = np.ascontiguousarray if self._arrays[reduced] is None else np.asarray
        totals = Totals(reduction, self._shape, grid, out)
        POOL.run(lambda task: totals.add_up(task, lambda at: laid_out(compute(at)[reduced])), totals.tasks, alone)
        POOL.run(lambda _: totals.finish(), 1)

    def _aligned(self, array: HostArray) -> HostArray:
        if missing := len(self._shape) - array.ndim:
            array = array[(None,) * missing]
        return array.transpose(self._order) if self._order else array

    def _width(self) -> int:
        stored = [array.itemsize for array in self._arrays if array is not None]
        return max(stored + [step.stage.dtype.itemsize for step in self._steps])

    def _grid(self) -> Grid:
        if self._ending:
            return grid_of(self._shape, REDUCED_BLOCK)
        size, (first, *others) = _BLOCK_BYTES, self._steps
        if not others and (first.stage.is_ufunc or first.stage.cost == 1):
            size = min(max(math.prod(self._shape) * self._width() // _LONE_BLOCKS, size), _LONE_BLOCK_BYTES)
        return grid_of(self._shape, max(size // self._width(), MIN_BLOCK))

    def _last_reads(self) -> dict[int, int]:
        """For each value, the number of the last step that needs it."""
        last_reads = {}
        for number, (_, inputs, result) in enumerate(self._steps):
            for value in (*inputs, result):
                last_reads[value] = number
        if self._ending:
            last_reads[self._ending[1]] = len(self._steps)
        return last_reads

    def _program(self) -> list[tuple[Kernel, Sequence[int], int, int, list[int]]]:
        """For each step: its kernel and inputs, the value that it writes over, its result, and what it can drop."""
        arrays, last_reads, program = self._arrays, self._last_reads(), []
        temporaries: dict[int, DType] = {}
        for number, (stage, inputs, result) in enumerate(self._steps):
            out = result
            if arrays[result] is None:
                temporaries[result] = stage.dtype
            spent = [value for value in (*inputs, result) if value in temporaries and last_reads[value] == number]
            if arrays[result] is None and stage.is_ufunc:
                out = next((value for value in spent if temporaries[value] == stage.dtype), result)
            program.append((stage.kernel, inputs, out, result, spent))
        return program

    def _cutter(self, rank: int) -> Callable[[Index], list[Any]]:
        """A function that gives each array's part of a block, whose index covers `rank` axes."""
        arrays, leading, varying = self._arrays, self._shape[:rank], []
        for value, array in enumerate(arrays):
            if array is not None and array.ndim:
                if array.shape[:rank] == leading:
                    varying.append((value, array))
                elif max(array.shape[:rank]) > 1:
                    varying.append((value, np.broadcast_to(array, leading + array.shape[rank:])))

        def cut(index: Index) -> list[Any]:
            values = arrays.copy()
            for value, array in varying:
                values[value] = array[index]
            return values

        return cut

    def _cutter_with_gaps(self) -> Callable[[Index], list[Any]] | None:
        """Treats a stencil's views as vectors that include the gaps between their rows, if it has such views.

        NumPy is two or three times as fast on one vector as on many short rows. What the gaps give is not stored.
        """
        shape, arrays = self._shape, self._arrays
        if len(shape) < 2 or len(self._steps) < 2 or self._ending or shape[-1] >= _SHORT_ROW:
            return None
        results = {step.result for step in self._steps}
        views = {at: array for at, array in enumerate(arrays) if at not in results and array.ndim}
        strides = _narrow_gaps(shape, list(views.values()))
        if strides is None or any(step.stage.may_fail for step in self._steps):
            return None
        vectors = [(value, _from_first_element(view)) for value, view in views.items()]
        outs = self._store_without_gaps(strides)

        def cut(index: Index) -> list[Any]:
            start = sum([part.start * stride for part, stride in zip(index, strides, strict=False)])
            ends = [part.stop for part in index] + list(shape[len(index) :])
            span = slice(start, 1 + sum([(end - 1) * stride for end, stride in zip(ends, strides, strict=True)]))
            values = arrays.copy()
            for value, vector in vectors:
                values[value] = vector[span]
            for value in outs:
                values[value] = arrays[value][index]
            return values

        return cut

    def _store_without_gaps(self, strides: Shape) -> list[int]:
        """Makes every result a temporary, which another step copies to its `out`. Returns those steps' values."""

        def store(vector: HostArray, out: HostArray) -> None:
            out[...] = np.ndarray(out.shape, out.dtype, vector, 0, [stride * out.itemsize for stride in strides])

        arrays, steps, outs = self._arrays, [], []
        for step in self._steps:
            steps.append(step)
            if arrays[step.result] is not None:
                outs.append(len(arrays))
                steps.append(_Step(Stage(store, step.stage.dtype, False, 1, False), [step.result], len(arrays)))
                arrays.append(arrays[step.result])
                arrays[step.result] = None
        self._steps = steps
        return outs


def collide(operand: HostArray, out: HostArray) -> bool:
    """Whether writing one block of `out` might change what another block reads of `operand`."""
    if not np.may_share_memory(operand, out):
        return False
    return (operand.shape, operand.strides, _address(operand)) != (out.shape, out.strides, _address(out))


def _narrow_gaps(shape: Shape, views: Sequence[HostArray]) -> Shape | None:
    """The views' strides in elements, if all have the same ones and those leave small gaps between whole rows."""
    if not views or views[0].flags.c_contiguous:
        return None
    first = views[0]
    for view in views:
        is_alike = view.shape == shape and view.strides == first.strides and view.itemsize == first.itemsize
        base = view.base
        if not (is_alike and isinstance(base, np.ndarray) and base.dtype == view.dtype and base.flags.c_contiguous):
            return None
    strides = tuple([stride // first.itemsize for stride in first.strides])
    span = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride < span:
            return None
        span += (size - 1) * stride
    return strides if span <= (1 + _MOST_GAPS) * first.size else None


def _from_first_element(view: HostArray) -> HostArray:
    base: Any = view.base
    vector: HostArray = base.reshape(-1)[(_address(view) - _address(base)) // view.itemsize :]
    return vector


def _address(array: HostArray) -> int:
    return array.ctypes.data
