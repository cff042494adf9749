"""Repeats a small operator that makes one new tensor and writes to none, with little around its kernel.

It declines whatever is unusual: an op that must wait, an input that is no healthy buffer, any error. The op then takes
the full path, which also explains the error.
"""

from collections.abc import Callable, Collection, Hashable
from typing import Any

from teletensor.common.packed import FIRST_OPERAND
from teletensor.server.execution.entries import Entry, Table
from teletensor.server.execution.pytorch.arguments import Arguments, Record
from teletensor.server.execution.pytorch.buffers import Buffer
from teletensor.server.execution.pytorch.results import Exact
from teletensor.server.memory.budget import Allowance


class Shortcut:
    """It has the members of `Shortcuts` that the executor uses. `strands` are the scheduler's."""

    repeats = by_kinds = False

    def __init__(self, allowance: Allowance, strands: Collection[Hashable], input_count: int) -> None:
        self._allowance = allowance
        self._strands = strands
        self._keys = slice(FIRST_OPERAND, FIRST_OPERAND + input_count)

    def open(self, function: Callable[..., Any], arguments: Arguments, result: Exact, cost: int) -> None:
        self._function, self._build, self._result, self._cost = function, arguments.build, result, cost
        self.by_kinds = True

    def run(self, table: Table, record: Record) -> Entry | None:
        inputs = []
        for key in record[self._keys]:
            if type(buffer := (entry := table[key])[0]) is not Buffer or buffer.failure:
                return None
            inputs.append(entry)
        if self._strands or not self._allowance.spend(self._cost):
            return None
        try:
            tensor = self._function(*self._build(inputs, record))
        except Exception:
            return None
        layout, strides, spec = self._result
        return (Buffer(tensor, layout), spec) if tensor.shape == layout.shape and tensor.stride() == strides else None
