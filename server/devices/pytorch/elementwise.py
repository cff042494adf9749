"""Elementwise functions. NumPy chooses the dtypes, so torch sees operands of one dtype and promotes nothing."""

import contextlib
import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, TypeAlias

import numpy as np
import torch

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.ops.registry import Namespace
from teletensor.server.devices.pytorch.arrays import TorchArray
from teletensor.server.devices.pytorch.storage_types import BITS_OF_WIDTH, KIND, STORED_AS

_Function: TypeAlias = Callable[..., torch.Tensor]
_WEAK = (int, float, complex)


def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def _by_parts(function: _Function) -> _Function:
    """Works on real and imaginary parts. Torch would add `1 * y`, which turns a complex infinity into NaN."""
    return lambda *operands: torch.view_as_complex(function(*map(torch.view_as_real, operands)).contiguous())


def _float_sign(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.isnan(), x, x.sign())


def _float_remainder(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x.remainder(y).copysign(y)  # Torch leaves a zero with the sign of `x`.


def _safe_divisor(divisor: torch.Tensor) -> torch.Tensor:
    """Dividing by 0, or the lowest integer by -1, traps on a CPU and gives nonsense on a GPU."""
    return divisor.masked_fill(_is_unit_or_zero(divisor), 1)


def _is_unit_or_zero(x: torch.Tensor) -> torch.Tensor:
    return (x <= 1) & (x >= -1) if x.dtype.is_signed else x <= 1


def _integer_quotient(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.where(_is_unit_or_zero(y), x * y, x.floor_divide(_safe_divisor(y)))


def _heaviside(x: torch.Tensor, at_zero: torch.Tensor) -> torch.Tensor:
    return torch.where(x.isnan(), x, torch.heaviside(x, at_zero))


def _torch(kinds: str, names: str) -> dict[str, dict[str, _Function]]:
    return {name: {kinds: getattr(torch, name)} for name in names.split()}


# By NumPy's name, the torch function for each group of kinds in `storage_types.KIND`. Other kinds run on the host.
_LOOPS: dict[str, dict[str, _Function]] = {
    **_torch("f", "acos acosh asin asinh atan atanh expm1 log10 log1p log2 exp2"),
    **_torch("f", "atan2 copysign deg2rad hypot logaddexp logaddexp2 nextafter rad2deg signbit"),
    **_torch("fc", "cos cosh divide exp log reciprocal sin sinh sqrt tan tanh"),
    **_torch("biuf", "fmax fmin greater greater_equal less less_equal maximum minimum"),
    **_torch("biuw", "bitwise_and bitwise_or bitwise_xor"),
    **_torch("biuwfc", "isfinite isinf isnan logical_and logical_not logical_or logical_xor not_equal"),
    **{name: {"f": getattr(torch, name), "biuw": _copy} for name in ("ceil", "floor", "trunc")},
    "abs": {"ifc": torch.abs, "buw": _copy},
    "add": {"biuwf": torch.add, "c": _by_parts(torch.add)},
    "bitwise_invert": {"biuw": torch.bitwise_not},
    "bitwise_left_shift": {"iu": torch.bitwise_left_shift},
    "bitwise_right_shift": {"iu": torch.bitwise_right_shift},
    "conj": {"c": torch.conj_physical, "iuwf": _copy},
    "equal": {"biuwfc": torch.eq},
    "fabs": {"f": torch.abs},
    "float_power": {"f": torch.pow},
    "floor_divide": {"f": torch.floor_divide, "iu": _integer_quotient},
    "fmod": {"f": torch.fmod, "iu": lambda x, y: x.fmod(_safe_divisor(y))},
    "heaviside": {"f": _heaviside},
    "multiply": {"biuwfc": torch.multiply},
    "negative": {"iuwf": torch.negative, "c": _by_parts(torch.negative)},
    "positive": {"iuwfc": _copy},
    "power": {"iuf": torch.pow},
    "remainder": {"f": _float_remainder, "iu": lambda x, y: x.remainder(_safe_divisor(y))},
    "rint": {"f": torch.round, "c": _by_parts(torch.round)},
    "sign": {"f": _float_sign, "iu": torch.sign},
    "square": {"iuwfc": lambda x: x * x},
    "subtract": {"iuwf": torch.subtract, "c": _by_parts(torch.subtract)},
}


@functools.lru_cache(maxsize=None, typed=True)  # A dtype equals the Python type that it stands for.
def _loop(name: str, *given: DType | type) -> tuple[_Function | None, list[DType], DType]:
    """Raises NumPy's `TypeError` for dtypes that the function does not take."""
    *inputs, output = getattr(np, name).resolve_dtypes((*given, None))
    found = (function for kinds, function in _LOOPS[name].items() if KIND[inputs[0]] in kinds)
    return next(found, None) if len(set(inputs)) == 1 else None, inputs, output


def _type_of(operand: Any) -> DType | type:
    if isinstance(operand, TorchArray):
        return operand.dtype
    return type(operand) if type(operand) in _WEAK else np.asarray(operand).dtype


def _tensor_of(xp: Namespace, operand: Any, dtype: DType) -> torch.Tensor:
    if not isinstance(operand, TorchArray):
        return xp.operand(np.asarray(operand, dtype)).tensor
    return operand.tensor if operand.dtype == dtype else xp.astype(operand, dtype).tensor


def _apply(name: str, xp: Namespace, *operands: Any, out: TorchArray | None = None) -> TorchArray:
    function, inputs, output = _loop(name, *map(_type_of, operands))
    if function is None:
        raise NotImplementedError
    try:
        tensors = [_tensor_of(xp, operand, inputs[0]) for operand in operands]
    except OverflowError:  # NumPy can still compare with a Python integer that does not fit.
        raise NotImplementedError from None
    if out is None:
        return TorchArray(xp, function(*tensors), output)
    if out.dtype == output and isinstance(function, BuiltinFunctionType):
        function(*tensors, out=out.tensor)
    else:
        out[...] = TorchArray(xp, function(*tensors), output)
    return out


def _ufunc(name: str) -> Callable[..., TorchArray]:
    """`_apply`, with a fast path for arrays that need no cast. Launch overhead often limits a GPU's speed."""
    direct: dict[DType, tuple[_Function, DType]] = {}
    count = getattr(np, name).nin
    for dtype in dtypes.ALL:
        with contextlib.suppress(TypeError):
            function, inputs, output = _loop(name, *[dtype] * count)
            if function and inputs[0] == dtype:
                direct[dtype] = function, output

    def unary(xp: Namespace, x: Any, out: TorchArray | None = None) -> TorchArray:
        if out is None and isinstance(x, TorchArray) and (loop := direct.get(x.dtype)):
            return TorchArray(xp, loop[0](x.tensor), loop[1])
        return _apply(name, xp, x, out=out)

    def binary(xp: Namespace, x: Any, y: Any, out: TorchArray | None = None) -> TorchArray:
        are_alike = isinstance(x, TorchArray) and isinstance(y, TorchArray) and x.dtype is y.dtype
        if out is None and are_alike and (loop := direct.get(x.dtype)):
            return TorchArray(xp, loop[0](x.tensor, y.tensor), loop[1])
        return _apply(name, xp, x, y, out=out)

    return unary if count == 1 else binary


UFUNCS = {name: _ufunc(name) for name in _LOOPS}
UFUNCS |= {"at_least": UFUNCS["maximum"], "at_most": UFUNCS["minimum"], "one_over": UFUNCS["reciprocal"]}


def pow(xp: Namespace, x: TorchArray, y: TorchArray) -> Any:
    *_, dtype = _loop("power", x.dtype, y.dtype)
    if dtype.kind == y.dtype.kind == "i" and x.size and y.size and xp.extremes(y)[0] < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    return xp.power(x, y)


def round(xp: Namespace, x: TorchArray) -> Any:
    return xp.rint(x) if x.dtype in dtypes.INEXACT else x


def clip(xp: Namespace, x: TorchArray, low: float, high: float) -> Any:
    return xp.minimum(xp.maximum(x, low), high)


def maximum_into(xp: Namespace, target: TorchArray, x: TorchArray) -> None:
    xp.maximum(target, x, out=target)


def where(xp: Namespace, condition: TorchArray, x: Any, y: Any) -> TorchArray:
    dtype = np.result_type(*(it if type(it) in _WEAK else it.dtype for it in (x, y)))
    return TorchArray(xp, torch.where(condition.tensor, _tensor_of(xp, x, dtype), _tensor_of(xp, y, dtype)), dtype)


def cleared_at_zeros(xp: Namespace, temporary: TorchArray, x: TorchArray) -> TorchArray:
    return where(xp, xp.equal(x, 0), 0, temporary)


def multiply_keeping_zeros(xp: Namespace, x: TorchArray, y: TorchArray) -> TorchArray:
    """It always applies the mask, since looking for a NaN first would be a wait on a GPU."""
    return x.like((x.tensor * y.tensor).masked_fill_(y.tensor == 0, 0))


def real(xp: Namespace, x: TorchArray) -> TorchArray:
    return TorchArray(xp, x.tensor.real) if x.dtype.kind == "c" else x


def imag(xp: Namespace, x: TorchArray) -> TorchArray:
    return TorchArray(xp, x.tensor.imag)


def complex_from_parts(xp: Namespace, real: TorchArray, imag: TorchArray) -> TorchArray:
    return TorchArray(xp, torch.complex(real.tensor, imag.tensor))


def truncate_mantissa(xp: Namespace, x: TorchArray, dropped_bits: int) -> TorchArray:
    cleared = x.tensor.view(BITS_OF_WIDTH[x.dtype.itemsize]) & -(1 << dropped_bits)
    return x.like(torch.where(x.tensor.isnan(), x.tensor, cleared.view(STORED_AS[x.dtype])))
