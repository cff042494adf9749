"""Runs lean ops on small NumPy arrays of any shape, with little more than their shape rule around the kernel.

Loops over slices never repeat a shape, so they cannot afford a plan per shape or the memory meter. A shortcut is made
from the first plan for some dtypes, and declines whatever is unusual: a large or unfinished input, a base that is not
row-major, a shared target, any error. The op then takes the full path, which also explains the error.
"""

from collections.abc import Hashable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from teletensor.common import codec
from teletensor.common.device_arrays import is_exclusive
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops.registry import Kernel, ShapeRule
from teletensor.common.packed import FIRST_OPERAND
from teletensor.common.references import count_references
from teletensor.common.specs import TensorSpec, spec_of
from teletensor.server.execution.entries import Entry, Table
from teletensor.server.execution.plans import Plan
from teletensor.server.memory.budget import LARGE_BYTES, TENSOR_OVERHEAD, Allowance

MAX_REPEATS = 64
STENCIL_BYTES = 384 << 10  # From this size on, a ufunc of a view with gaps between its rows is better off in a chain.
_MAX_FACTOR_BYTES = 4 << 20  # A product copies a factor once at most, and up to here a plan would cost more than it.
_MAX_LITERALS, _MAX_LITERAL_BYTES = 4, 64
ABSENT: Entry = (None, None)  # The second input of an op that has one.


class ViewInput(NamedTuple):
    """An input that is a view. Its offset, sizes and strides begin at `start` among the record's fields."""

    position: int
    start: int
    rank: int


class _Shortcut(NamedTuple):
    rule: ShapeRule
    kernel: Kernel
    dtype: DType
    device: str
    most_input_bytes: int  # 0 if the size of the output bounds them.


class Literals(dict[bytes, HostArray]):
    """The arrays for one inline input, by their bytes. A loop passes the same few scalars and axes again and again."""

    def __init__(self, spec: TensorSpec) -> None:
        self._spec = spec

    def __missing__(self, content: bytes) -> HostArray:
        array = codec.array_from(content, self._spec)
        if len(self) >= _MAX_LITERALS:
            self.clear()
        if len(content) <= _MAX_LITERAL_BYTES:
            self[content] = array
        return array


class Shortcuts:
    """Those of one prepared op.

    Attributes:
        by_kinds: By the dtypes and devices of the inputs that are handles.
        repeats: For small runs on one or two whole inputs whose specs have been seen: kernel, output spec and cost.
    """

    def __init__(
        self,
        allowance: Allowance,
        literals: Sequence[Literals | None] = (),
        views: Sequence[ViewInput] = (),
        updates: bool = False,
    ) -> None:
        """`literals` has an item per input, which is None for a handle."""
        self.by_kinds: dict[tuple[Hashable, ...], _Shortcut] = {}
        self.repeats: dict[Hashable, tuple[Kernel, TensorSpec, int]] = {}
        self._allowance = allowance
        self._operands = list(enumerate(literals, FIRST_OPERAND))
        self._views = views
        self._updates = updates
        self._unchained: set[int] = set()
        self._can_repeat = len(literals) in (1, 2) and not (views or updates or literals.count(None) < len(literals))

    def add(self, plan: Plan, kernel: Kernel) -> None:
        """For an update, `kernel` must take `out`."""
        kinds = [spec.kind for spec, (_, literal) in zip(plan.inputs, self._operands, strict=True) if literal is None]
        (output,), op = plan.outputs, plan.bound.op
        self._can_repeat &= not op.has_const_inputs
        is_product = op.function_name(plan.bound.attrs) == "matmul"
        most = 0 if op.is_elementwise else _MAX_FACTOR_BYTES if is_product else LARGE_BYTES
        self.by_kinds[tuple(kinds)] = _Shortcut(plan.bound.rule, kernel, output.dtype, output.device, most)

    def add_repeat(self, inputs: Sequence[TensorSpec | None], kernel: Kernel, output: TensorSpec, cost: int) -> None:
        if len(self.repeats) >= MAX_REPEATS:
            self.repeats.clear()
        self.repeats[inputs[0], inputs[1] if len(inputs) > 1 else None] = kernel, output, cost

    def keep_unchained(self, source: int) -> None:
        """Notes a line of the user's at which the op began a chain that was too short to pay."""
        if len(self._unchained) >= MAX_REPEATS:
            self._unchained.clear()
        self._unchained.add(source)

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
        return np.asarray(result) if not spec.shape and isinstance(result, np.generic) else result, spec

    def run(self, table: Table, record: Sequence[Any]) -> Entry | None:
        """The output for an unpacked record, or None if the op has to take the full path."""
        values, kinds = [], []
        try:
            if self._updates and not is_sole_owner(table, record[FIRST_OPERAND]):
                return None
            for at, literals in self._operands:
                if literals is None:
                    value, spec = table[record[at]]
                    values.append(value)
                    kinds.append(spec.kind)  # type: ignore[union-attr]
                else:
                    values.append(literals[record[at]])
            rule, kernel, dtype, device, most_input_bytes = self.by_kinds[tuple(kinds)]
            for position, start, rank in self._views:
                values[position] = _view(values[position], record, start, rank)
            if self._updates:
                if not 0 < values[0].nbytes < LARGE_BYTES or rule(*values) != values[0].shape:
                    return None
                kernel(*values, out=values[0])  # No value makes it fail, so it cannot stop half way.
                return table[record[FIRST_OPERAND]]
            shape = rule(*values)
            output = spec_of(dtype, shape, device)
            if not 0 < output.nbytes < STENCIL_BYTES and not self._takes(output, kernel, values, record[2]):
                return None
            for value in values if most_input_bytes else ():
                if not 0 < value.nbytes < most_input_bytes:
                    return None
            cost, allowance = output.nbytes + TENSOR_OVERHEAD, self._allowance
            if allowance.left >= cost:
                allowance.left -= cost
            elif not allowance.spend(cost):
                return None
            result = kernel(*values)
        except Exception:
            return None
        if self._can_repeat:
            self.add_repeat((table[record[FIRST_OPERAND]][1], spec)[: len(values)], kernel, output, cost)
        if not shape:
            return np.asarray(result), output
        # NumPy's results take after their inputs, and the views of one that is not row-major have no shortcut.
        return np.ascontiguousarray(result) if self._views and len(shape) > 1 else result, output

    def _takes(self, output: TensorSpec, kernel: Kernel, values: Sequence[HostArray], source: int) -> bool:
        """For a result that is empty or of middling size."""
        has_gaps = any(rank > 1 and not values[position].flags.forc for position, _, rank in self._views)
        is_stencil = (
            has_gaps and isinstance(kernel, np.ufunc) and not kernel.signature and source not in self._unchained
        )
        return 0 < output.nbytes < LARGE_BYTES and not is_stencil


def is_sole_owner(entries: Any, key: int, holders: int = 1, views: int = 0) -> bool:
    """Whether nothing leads to an entry's memory but `holders` references in `entries`, and that many views."""
    return (
        count_references(getitem, entries, key) == holders
        and count_references(getitem, entries[key], 0) == 1 + views
        and is_exclusive(entries[key][0])
    )


def _view(base: HostArray, record: Sequence[int], start: int, rank: int) -> Any:
    """Raises unless the base is row-major and the view lies within it. NumPy's own check can overflow."""
    offset = record[start]
    if offset < 0 or not (base.ndim == 1 or base.flags.c_contiguous):
        raise IndexError
    if rank < 2:
        flat = base if base.ndim == 1 else base.ravel()
        if not rank:
            return flat[offset, ...]
        count, stride = record[start + 1], record[start + 2]
        if stride > 0 and len(view := flat[offset : offset + count * stride : stride]) == count:
            return view
    shape, width = record[start + 1 : start + 1 + rank], base.itemsize
    lowest = highest = offset
    strides = []
    for at, size in enumerate(shape, start + 1 + rank):
        stride = record[at]
        strides.append(stride * width)
        if size < 1:  # NumPy would take -1 for the whole buffer.
            raise IndexError
        if stride < 0:
            lowest += (size - 1) * stride
        else:
            highest += (size - 1) * stride
    if lowest < 0 or highest >= base.size or not base.flags.c_contiguous:
        raise IndexError
    return np.ndarray(shape, base.dtype, base, offset * width, strides)
