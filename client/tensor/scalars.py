"""Which tensors of rank 0 stand for NumPy's scalars, and so act as values.

As in NumPy, those are the results of computing: a reduction, an element, arithmetic on such. One that was put, created,
loaded or read from a variable is an array. Answers here are True, False, or None if a shape must be known first.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from teletensor.client.tensor.storage import Region, Storage
from teletensor.common.ops.registry import Op

T = TypeVar("T")

_PRODUCTS = ("ArrayMatMul", "MatMul", "BatchMatMulV2")


def is_scalar(region: Region) -> bool | None:
    if region.shape is None:
        return region.is_scalar
    return not region.shape and region.is_scalar is not False


def scalar_if(condition: bool | None, result: T) -> T:
    """Sets what a new result is if its rank is 0, and returns it. A view or a graph's output is left as it is."""
    region = getattr(result, "region", None)
    if type(region) is Storage:
        region.is_scalar = condition and (True if region.shape is not None else region.is_scalar or None)
    return result


def of_rank_0(result: T) -> T:
    """Makes a new result a scalar. That is also its shape, which the op's rule may not have known."""
    if type(region := getattr(result, "region", None)) is Storage:
        region.is_scalar = True
        if region.shape is None and region.is_real:  # A graph keeps its own account of shapes.
            region.handle.shape = ()
            region.refresh()
    return result


def predict(op: Op, inputs: Sequence[Any]) -> bool | None:
    """Whether an op's result of unknown shape is a scalar. This saves `+=` a wait, which a trace could not make."""
    unknown = [given.is_scalar for given in inputs if given.shape is None]
    highest_rank = max((len(given.shape) for given in inputs if given.shape is not None), default=0)
    if not (op.gives_scalars and unknown):  # Masks and the like give a list of elements.
        return False
    if op.is_elementwise:
        return False if highest_rank or False in unknown else all(unknown) or None
    return False if op.name in _PRODUCTS and highest_rank > 1 else None
