"""Runs lean ops on small NumPy arrays of any shape, with little more than their shape rule around the kernel.

Loops over slices never repeat a shape, so they cannot afford a plan per shape or the memory meter. A shortcut is made
from the first plan for some dtypes, and declines whatever is unusual: a large or unfinished input, a base that is not
row-major, a shared target, any error. The op then takes the full path, which also explains the error.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor.common.device_arrays import is_exclusive
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops.registry import Kernel, ShapeRule
from teletensor.common.references import count_references
from teletensor.common.specs import TensorSpec, spec_of
from teletensor.server.execution.entries import Entry
from teletensor.server.memory.budget import LARGE_BYTES, TENSOR_OVERHEAD, Allowance

MAX_REPEATS = 64
ABSENT: Entry = (None, None)  # The second input of an op that has one.


class ViewInput(NamedTuple):
    """An input that is a view. Its offset, sizes and strides begin at `start` among the record's layouts."""

    position: int
    start: int
    rank: int


class _Shortcut(NamedTuple):
    rule: ShapeRule
    kernel: Kernel
    dtype: DType
    device: str
    can_repeat: bool


class Shortcuts:
    """Those of one prepared op.

    Attributes:
        by_kinds: By the dtypes and devices of the inputs.
        repeats: For small runs on one or two whole inputs whose specs have been seen: kernel, output spec and cost.
    """

    def __init__(self, allowance: Allowance, views: Sequence[ViewInput] = (), updates: bool = False) -> None:
        self.by_kinds: dict[tuple[Hashable, ...], _Shortcut] = {}
        self.repeats: dict[Hashable, tuple[Kernel, TensorSpec, int]] = {}
        self._allowance = allowance
        self._views = views
        self._updates = updates
        self._has_layouts = bool(views) or updates

    def add(
        self, inputs: Sequence[TensorSpec], rule: ShapeRule, kernel: Kernel, output: TensorSpec, has_const: bool
    ) -> None:
        """For an update, `kernel` must take `out`."""
        can_repeat = len(inputs) in (1, 2) and not (self._has_layouts or has_const)
        self.by_kinds[tuple(spec.kind for spec in inputs)] = _Shortcut(
            rule, kernel, output.dtype, output.device, can_repeat
        )

    def add_repeat(self, inputs: Sequence[TensorSpec | None], kernel: Kernel, output: TensorSpec, cost: int) -> None:
        if len(self.repeats) >= MAX_REPEATS:
            self.repeats.clear()
        self.repeats[inputs[0], inputs[1] if len(inputs) > 1 else None] = kernel, output, cost

    def clear(self) -> None:
        self.by_kinds.clear()
        self.repeats.clear()

    def repeat(self, first: Entry, second: Entry = ABSENT) -> Entry | None:
        """The output, or None if the op has to take a longer path."""
        known = self.repeats.get((first[1], second[1]))
        if known is None:
            return None
        kernel, spec, cost = known
        allowance = self._allowance
        if allowance.left >= cost:
            allowance.left -= cost
        elif not allowance.spend(cost):
            return None
        try:
            result = kernel(first[0]) if second is ABSENT else kernel(first[0], second[0])
        except Exception:
            return None  # Such a kernel has no effects, so it can be called again.
        return np.asarray(result) if isinstance(result, np.generic) else result, spec

    def run(self, inputs: Sequence[Entry], layouts: Sequence[int] = ()) -> Entry | None:
        """The output, or None if the op has to take the full path."""
        if self._updates and not is_sole_owner(inputs):
            return None
        values, kinds = [], []
        try:
            for value, spec in inputs:
                values.append(value)
                kinds.append(spec.kind)  # type: ignore[union-attr]
            rule, kernel, dtype, device, can_repeat = self.by_kinds[tuple(kinds)]
            for position, start, rank in self._views:
                values[position] = _view(values[position], layouts, start, rank)
            for value in values:
                if not 0 < value.nbytes < LARGE_BYTES:
                    return None
            shape = rule(*values)
            if self._updates:
                kernel(*values, out=values[0])  # It refuses a larger result before it writes, and fails on no data.
                return inputs[0]
            output = spec_of(dtype, shape, device)
            cost, allowance = output.nbytes + TENSOR_OVERHEAD, self._allowance
            if allowance.left >= cost and output.nbytes < LARGE_BYTES:
                allowance.left -= cost
            elif output.nbytes >= LARGE_BYTES or not allowance.spend(cost):
                return None
            result = kernel(*values)
        except Exception:
            return None
        if can_repeat:
            self.add_repeat([spec for _, spec in inputs], kernel, output, cost)
        if not shape:
            return np.asarray(result), output
        # NumPy's results take after their inputs, and the views of one that is not row-major have no shortcut.
        return np.ascontiguousarray(result) if self._views and len(shape) > 1 else result, output


def is_sole_owner(inputs: Sequence[Entry]) -> bool:
    """Whether only `inputs` leads to the memory of its first value. A view refers to its base, so views count too."""
    holders = count_references(operator.getitem, inputs, 0)
    if holders > 1 and holders > sum([entry is inputs[0] for entry in inputs]):
        return False
    return count_references(operator.getitem, inputs[0], 0) == 1 and is_exclusive(inputs[0][0])


def _view(base: HostArray, layouts: Sequence[int], start: int, rank: int) -> Any:
    """Raises unless the base is row-major and the view lies within it. NumPy's own check can overflow."""
    offset = layouts[start]
    if not base.flags.c_contiguous or offset < 0:
        raise IndexError
    if rank == 0:
        return base.ravel()[offset, ...]
    if rank == 1 and (stride := layouts[start + 2] or int(layouts[start + 1] == 1)) > 0:
        count = layouts[start + 1]
        view = base.ravel()[offset : offset + count * stride : stride]
        if len(view) != count:
            raise IndexError
        return view
    shape, width = layouts[start + 1 : start + 1 + rank], base.itemsize
    lowest = highest = offset
    strides = []
    for at, size in enumerate(shape, start + 1 + rank):
        stride = layouts[at]
        strides.append(stride * width)
        if stride < 0:
            lowest += (size - 1) * stride
        else:
            highest += (size - 1) * stride
    if lowest < 0 or highest >= base.size:
        raise IndexError
    return np.ndarray(shape, base.dtype, base, offset * width, strides)
