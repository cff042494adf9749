"""Short forms for declaring the many ops that map one or two tensors element by element."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from teletensor.common.dtypes import DType
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.registry import Family, K, Kernel, ShapeRule


@dataclass(frozen=True, slots=True)
class Form:
    """A signature and shape rule that ops of one family share. Their only attr is the dtype, `T`."""

    family: Family
    signature: str
    shape: ShapeRule

    def add(self, name: str, allowed: tuple[DType, ...], kernel: Kernel | str, summary: str, **fields: Any) -> None:
        self.family.add(name, self.signature, summary, kernel=kernel, **self._fields(allowed) | fields)

    def op(self, name: str, allowed: tuple[DType, ...], **fields: Any) -> Callable[[K], K]:
        """`add` as a decorator of the kernel, whose docstring is the summary."""
        return self.family.op(name, self.signature, **self._fields(allowed) | fields)

    def _fields(self, allowed: tuple[DType, ...]) -> dict[str, Any]:
        return {"attrs": {"T": attrs.dtype(allowed)}, "shape": self.shape, "is_elementwise": True}


def unary(family: Family, result: str = "T") -> Form:
    return Form(family, f"x: T -> y: {result}", rules.unchanged)


def binary(family: Family, result: str = "T") -> Form:
    return Form(family, f"x: T, y: T -> z: {result}", rules.broadcast)
