"""The keyword arguments of a ufunc's call, as steps before and after the plain call."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, array_like, home_of, integers
from teletensor.client.arrays.elementwise import weak_or_array
from teletensor.client.arrays.folds import mask_for
from teletensor.client.arrays.outputs import converted_for, written
from teletensor.client.tensor.operand import Operand, evaluator_of, kind_of
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError


def call_with_options(
    ufunc: np.ufunc,
    plain: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    out: Sequence[Array] = (),
    where: Array = True,
    dtype: Any = None,
    signature: Any = None,
    casting: Any = "same_kind",
    order: str = "K",
    subok: bool = True,
    **core_axes: Any,
) -> Any:
    """`order` and `subok` change no value. Where NumPy would leave a new result uninitialised, it is zero."""
    outs = list(out) or [None] * ufunc.nout
    # `array += tensor` ends on the client, so it is cheaper to bring the tensor than to send the array there and back.
    if any(it is not None and not isinstance(it, Operand) for it in outs):
        raise UnimplementedError("NumPy writes to its own arrays.")
    if dtype is not None or signature is not None or casting != "same_kind":
        signature = signature if dtype is None else (*[None] * ufunc.nin, *[dtypes.as_dtype(dtype)] * ufunc.nout)
        inputs = _cast_for_loop(ufunc, list(map(weak_or_array, inputs)), signature, casting)
    if not evaluator_of(inputs):
        inputs = _beside(next(it for it in (*outs, where) if isinstance(it, Operand)), ufunc, inputs)
    if where is not True and ufunc is np.power and xp.result_type(*map(weak_or_array, inputs)).kind == "i":
        exponent = array_like(inputs[1]).astype(xp.result_type(*map(weak_or_array, inputs)))
        inputs = [inputs[0], xp.where(where, exponent, 0)]  # A negative one fails, unless it is masked.
    results = _along_axes(ufunc, plain, inputs, **core_axes) if core_axes else plain(*inputs)
    if ufunc.nout == 1:
        return _stored(ufunc, outs[0], results, where, casting)
    return tuple(_stored(ufunc, it, result, where, casting) for it, result in zip(outs, results, strict=True))


def _cast_for_loop(ufunc: np.ufunc, inputs: list[Any], signature: Any, casting: Any) -> list[Any]:
    kinds = [dtypes.BOOL if type(it) is bool else kind_of(it) for it in inputs]
    try:
        loop = dtypes.loop_of(ufunc, (*kinds, *[None] * ufunc.nout), signature, casting=casting)
    except TypeError as error:
        raise InvalidTypeError(str(error)) from None
    return [
        np.asarray(it, dtype) if type(it) in WEAK_TYPES else it.astype(dtype, copy=False)
        for it, dtype in zip(inputs, loop, strict=False)
    ]


def _beside(tensor: Array, ufunc: np.ufunc, inputs: Sequence[Any]) -> list[Any]:
    """The inputs, of which the first is uploaded to where the tensor is."""
    first, *others = _cast_for_loop(ufunc, list(map(weak_or_array, inputs)), None, "unsafe")
    return [xp.asarray(first, device=home_of(tensor)), *others]


def _along_axes(
    ufunc: np.ufunc, plain: Any, inputs: Sequence[Any], axes: Any = None, axis: Any = None, keepdims: bool = False
) -> Array:
    """For `matmul` and its kin, whose own axes are the last unless these arguments say otherwise."""
    if ufunc is not np.vecdot and (axis is not None or keepdims):
        raise InvalidTypeError(f"{ufunc.__name__} takes `axes`, but neither `axis` nor `keepdims`.")
    if axes is None:
        axes = [-1 if axis is None else axis] * (ufunc.nin + keepdims)
    places = [integers(it, "axes") for it in axes]
    cores = re.findall(r"\((.*?)\)", str(ufunc.signature))
    if len(places) != ufunc.nin + 1 and (len(places) != ufunc.nin or cores[-1]):
        raise InvalidArgumentError(f"`axes` needs an item for each operand and result of {ufunc.__name__}.")
    moved = [xp.moveaxis(x, it, range(-len(it), 0)) for x, it in zip(inputs, places, strict=False)]
    result = plain(*moved)[..., None] if keepdims else plain(*moved)
    last = places[ufunc.nin] if len(places) > ufunc.nin else ()
    return xp.moveaxis(result, range(-len(last), 0), last) if last else result


def _stored(ufunc: np.ufunc, out: Array, result: Array, where: Array, casting: Any) -> Array:
    if out is None:
        return result if where is True else xp.where(mask_for(array_like(where), where), result, result.dtype.type(0))
    if where is not True:
        result = xp.where(mask_for(out, where), converted_for(out, result, casting), out)
    fits = ufunc.signature or result.shape == out.shape
    return written(out, result if fits else xp.broadcast_to(result, out.shape), casting)
