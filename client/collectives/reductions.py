"""How the parts of a reduction are combined."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.collectives.backends import Backend
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError


class Reduction(NamedTuple):
    name: str
    ufunc: np.ufunc
    kinds: str  # Those of the dtypes that it takes, in NumPy's letters.

    def check(self, dtype: DType, name: str) -> None:
        if ("f" if dtype in dtypes.FLOATS else dtype.kind) not in self.kinds:
            raise InvalidTypeError(f"{name} is {dtype}, which op={self.name!r} does not take. Convert it first")

    def of(self, backend: Backend, parts: Sequence[Any]) -> Any:
        """From the first part to the last. Floats of 16 bits are combined in float32 and rounded once."""
        if len(parts) == 1:
            return backend.copy(parts[0])
        dtype = backend.dtype_of(parts[0])
        wide = dtypes.FLOAT32 if dtype in dtypes.FLOATS and dtype.itemsize == 2 else dtype
        widened = (backend.cast(part, wide) for part in parts)
        total = functools.reduce(functools.partial(backend.combine, self.ufunc), widened)
        return backend.cast(total / len(parts) if self.name == "mean" else total, dtype)


_REDUCTIONS = [
    Reduction("sum", np.add, "iufc"),
    Reduction("mean", np.add, "fc"),
    Reduction("prod", np.multiply, "iufc"),
    Reduction("max", np.maximum, "biuf"),
    Reduction("min", np.minimum, "biuf"),
]


def reduction_named(op: Any) -> Reduction:
    for reduction in _REDUCTIONS:
        if isinstance(op, str) and op == reduction.name:
            return reduction
    raise InvalidArgumentError(f"`op` is one of {', '.join(repr(it.name) for it in _REDUCTIONS)}, not {op!r:.80}")
