"""Which op computes a NumPy ufunc. NumPy itself says how the dtypes promote."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.dispatch.plans import Call
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidTypeError
from teletensor.common.ops import OPS
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.families.numpy_like import BINARY_FUNCTIONS, MIXED_FACTORS, UNARY_FUNCTIONS
from teletensor.common.ops.registry import Op

FUNCTIONS: dict[np.ufunc, str] = {getattr(np, name): name for name in (*UNARY_FUNCTIONS, *BINARY_FUNCTIONS, "matmul")}
COMPARISONS = frozenset({np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal})

# TensorFlow's ops that give NumPy's result for every dtype that they take.
_SAME_AS = {
    "abs": "Abs",
    "add": "AddV2",
    "bitwise_and": "BitwiseAnd",
    "bitwise_invert": "Invert",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "cos": "Cos",
    "divide": "RealDiv",
    "equal": "Equal",
    "exp": "Exp",
    "greater": "Greater",
    "greater_equal": "GreaterEqual",
    "less": "Less",
    "less_equal": "LessEqual",
    "log": "Log",
    "maximum": "Maximum",
    "minimum": "Minimum",
    "multiply": "Mul",
    "negative": "Neg",
    "not_equal": "NotEqual",
    "pow": "Pow",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "square": "Square",
    "subtract": "Sub",
    "tanh": "Tanh",
}
_PRODUCTS = ("MatMul", "BatchMatMulV2", "ArrayMatMul")

CALLS = {ufunc: Call(ufunc) for ufunc in FUNCTIONS}
UPDATES = {ufunc: Call(ufunc, updates=True) for ufunc in FUNCTIONS}


class Lowering(NamedTuple):
    op: Op
    attrs: Attrs
    input_dtypes: tuple[DType, ...]
    output_dtype: DType


def lower(ufunc: np.ufunc, kinds: Sequence[Any], ranks: Sequence[int | None]) -> Lowering:
    """A kind is a dtype, or the type of a Python number, which is weak: it adapts to the other operand."""
    # `float == np.dtype("float64")`, so the cache needs the kinds' types in its key.
    return _lower(ufunc, tuple(ranks) if ufunc is np.matmul else (), *kinds)


@functools.lru_cache(maxsize=4096, typed=True)
def _lower(ufunc: np.ufunc, ranks: tuple[int | None, ...], *kinds: Any) -> Lowering:
    function = FUNCTIONS[ufunc]
    try:
        *inputs, output = dtypes.loop_of(ufunc, (*map(_dtype_or_weak, kinds), None))
    except TypeError:
        names = (dtypes.name_of(kind) if isinstance(kind, np.dtype) else kind.__name__ for kind in kinds)
        raise InvalidTypeError(f"{function} does not take {' and '.join(names)}. Convert with astype().") from None
    if ufunc is np.matmul:
        are_matrices = all(rank is not None and rank >= 2 for rank in ranks)
        op_type = "MatMul" if ranks == (2, 2) else "BatchMatMulV2" if are_matrices else None
        return Lowering(
            OPS[op_type if op_type and _takes(op_type, inputs) else "ArrayMatMul"], {}, tuple(inputs), output
        )
    if function in _SAME_AS and _takes(_SAME_AS[function], inputs):
        return Lowering(OPS[_SAME_AS[function]], {}, tuple(inputs), output)
    op_type = "ArrayUnary" if len(inputs) == 1 else "ArrayBinary"
    return Lowering(OPS[op_type], {"function": function, "Tout": output}, tuple(inputs), output)


def without_casts(lowering: Lowering, kinds: Sequence[Any]) -> Lowering:
    """For a worker newer than the first release, which multiplies float32 by 16-bit weights as they are."""
    if lowering.op.name in _PRODUCTS and set(kinds) in MIXED_FACTORS:
        return Lowering(OPS["ArrayMixedMatMul"], {}, tuple(kinds), lowering.output_dtype)
    return lowering


def _dtype_or_weak(kind: Any) -> Any:
    return dtypes.BOOL if kind is bool else kind


def _takes(op_type: str, inputs: list[DType]) -> bool:
    return len(set(inputs)) == 1 and inputs[0] in (OPS[op_type].attrs["T"].allowed or ())
