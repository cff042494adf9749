"""An op's inputs as users pass them, turned into a flat list of operands and arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.tensor.operand import Evaluator, Operand
from teletensor.client.tensor.values import fitted, host_array, is_python_value
from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.attrs import REQUIRED, Attrs
from teletensor.common.ops.binding import convert_attrs
from teletensor.common.ops.registry import Arg, Op


def flatten_inputs(
    evaluator: Evaluator, op: Op, given: Sequence[Any], attrs: dict[str, Any]
) -> list[Operand | HostArray]:
    """Adds to `attrs` the dtype of a variable that the op works on, unless the caller set it."""
    if len(given) != len(op.inputs):
        names = ", ".join(f"[{arg.name}, ...]" if arg.is_list else arg.name for arg in op.inputs)
        raise InvalidArgumentError(f"it takes {len(op.inputs)} inputs ({names}), but got {len(given)}")
    args: list[Arg] = []
    flat: list[Any] = []
    untyped = []
    for arg, value in zip(op.inputs, given, strict=True):
        if arg.is_list and not isinstance(value, list | tuple):
            raise InvalidArgumentError(f"input {arg.name!r} takes a list of tensors, not one {type(value).__name__}")
        for item in value if arg.is_list else (value,):
            if isinstance(item, Operand):
                item = item.as_input(evaluator, arg.dtype is dtypes.RESOURCE)
            elif not is_python_value(item):
                item = host_array(item)
                item = item.astype(dtypes.as_dtype(item.dtype), copy=False)
            elif isinstance(item, list | tuple) and any(isinstance(element, Operand) for element in item):
                raise InvalidArgumentError(
                    f"input {arg.name!r} takes one tensor, not a list of them. Join them with Pack"
                )
            else:
                untyped.append(len(flat))
            args.append(arg)
            flat.append(item)
    if op.has_list_inputs and len({len(it) for arg, it in zip(op.inputs, given, strict=True) if arg.is_list}) > 1:
        raise InvalidArgumentError("its lists of inputs must be equally long")
    if flat and args[0].dtype is dtypes.RESOURCE and isinstance(flat[0], Operand) and (resource := flat[0].resource):
        for name in op.attrs.keys() & {"dtype", "T"}:
            attrs.setdefault(name, op.attrs[name].convert(name, resource.dtype))
    for position in untyped:
        flat[position] = _typed(op, args, flat, position, attrs)
    return flat


def constant_value(op: Op, attrs: Attrs) -> HostArray:
    """The value of a `Const` op."""
    if "value" not in attrs:
        raise InvalidArgumentError("attr 'value' (tensor) has no default, so it must be set")
    value = attrs["value"]
    dtype = convert_attrs(op, {name: given for name, given in attrs.items() if name != "value"}).get("dtype")
    array = fitted(value, dtype) if dtype is not None and is_python_value(value) else host_array(value)
    if array is None or (dtype is not None and dtypes.as_dtype(array.dtype) != dtype):
        raise InvalidTypeError(f"attr 'value' is {host_array(value).dtype}, but attr 'dtype' is {dtype}")
    return array.astype(dtypes.as_dtype(array.dtype), copy=False)


def _typed(op: Op, args: list[Arg], flat: list[Any], position: int, attrs: Attrs) -> HostArray:
    """A Python value takes the dtype that the op or another input fixes, else the attr's default, else NumPy's."""
    arg, value = args[position], flat[position]
    sharing = [item for other, item in zip(args, flat, strict=True) if other.type_attr == arg.type_attr]
    dtype: DType | None
    if arg.is_list and not arg.number_attr:
        listed = attrs.get(arg.type_attr, ())
        dtype = listed[position - args.index(arg)] if len(listed) == len(sharing) else host_array(value).dtype
    elif arg.dtype is not None or arg.type_attr in attrs:
        dtype = attrs.get(arg.type_attr, arg.dtype)
    else:
        dtype = next((dtypes.as_dtype(item.dtype) for item in sharing if not is_python_value(item)), None)
    if dtype is None:
        default = op.attrs[arg.type_attr].default
        if default is not REQUIRED and all(fitted(item, default) is not None for item in sharing):
            dtype = default
        else:
            naturals = [array.dtype for array in map(host_array, sharing) if array.size]
            # An empty list implies no dtype, and is usually the shape of a scalar.
            dtype = np.result_type(*naturals) if naturals else dtypes.INT64 if arg.is_const else dtypes.FLOAT64
    array = None if dtype == dtypes.RESOURCE else fitted(value, dtype)
    if array is None:
        raise InvalidTypeError(f"input {arg.name!r} must be {dtypes.name_of(dtype)}, which {value!r:.80} does not fit")
    return array
