"""Which of TensorFlow's ops do the work of each of ours. Most ops are the same in both."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor.client.tensorflow import arrays, elementwise, indexing
from teletensor.client.tensorflow.items import Remote, constant
from teletensor.client.tensorflow.requests import Request
from teletensor.client.tensorflow.staging import Receipt
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidTypeError, UnimplementedError
from teletensor.common.ops import OPS, rules
from teletensor.common.ops.binding import bind_flat, flat_args
from teletensor.common.ops.registry import Origin
from teletensor.common.ops.state import ANONYMOUS
from teletensor.common.specs import PartialShape, fits


def translate(tf: Request, inputs: Sequence[Any]) -> Sequence[Remote]:
    """Adds the ops of the current task to the request, and returns the task's outputs."""
    action = tf.task.action
    if action.op_type in _UNCHECKED:
        return _UNCHECKED[action.op_type](tf, *inputs, **action.attrs)
    if not all(type(x) is Remote for x in inputs):
        raise InvalidTypeError("its resource is not a variable")
    rewrite = _REWRITES.get(action.op_type)
    if rewrite is None:
        if OPS[action.op_type].origin is not Origin.TENSORFLOW:
            raise UnimplementedError("TensorFlow has no such op. Run it on a teletensor worker, or on .numpy()")
        return _same_op(tf, action.op_type, inputs, action.attrs)
    bound = bind_flat(OPS[action.op_type], [x.dtype for x in inputs], action.attrs)
    values = {at: tf.value_of(inputs[at]) for at in bound.const_positions}
    bound.infer([x.spec for x in inputs], values, action.device)  # Only now may all the shapes be known.
    arguments = bound.group([values.get(at, x) for at, x in enumerate(inputs)])
    result = rewrite(tf, *arguments, **{name: bound.attrs[name] for name in _keywords(rewrite)})
    return list(map(tf.stored, [result] if isinstance(result, Remote) else result))


def _same_op(tf: Request, op_type: str, inputs: Sequence[Remote], attrs: Any) -> Sequence[Remote]:
    if op_type in _WIDENED and (dtype := inputs[0].dtype) in _WIDENED[op_type]:
        wide = dtypes.FLOAT32 if dtype in dtypes.HALVES else dtypes.INT64
        data = OPS[op_type].inputs[0].type_attr
        args = flat_args(OPS[op_type], len(inputs))
        widened = [tf.cast(x, wide) if arg.type_attr == data else x for x, arg in zip(inputs, args, strict=True)]
        (result,) = tf.run(op_type, widened, {**attrs, data: wide})
        return [tf.cast(result, dtype) if OPS[op_type].outputs[0].type_attr == data else result]
    if op_type == "Mean" and inputs[0].dtype.kind == "c" and not inputs[0].size:  # TensorFlow says 0.
        return [tf("AddV2", *tf.run(op_type, inputs, attrs), constant(complex(np.nan, np.nan), inputs[0].dtype))]
    return tf.run(op_type, inputs, attrs)


@functools.cache
def _keywords(function: Callable[..., Any]) -> list[str]:
    return [it.name for it in inspect.signature(function).parameters.values() if it.kind is it.KEYWORD_ONLY]


def _identity(tf: Request, x: Any, **_: Any) -> list[Remote]:
    return [tf.stored(x) if isinstance(x, Remote) and x.dtype != dtypes.RESOURCE else x]


def _keep(tf: Request, receipt: Any, keep: bool = True) -> list[Remote]:
    if not isinstance(receipt, Receipt):
        raise InvalidTypeError("its resource is not a receipt from StageTake")
    receipt.is_kept = keep
    return []


def _variable(tf: Request, **attrs: Any) -> list[Remote]:
    resource = tf("VarHandleOp", **attrs)
    resource.is_shared = attrs["shared_name"] != ANONYMOUS
    return [resource]


def _read_variable(tf: Request, resource: Remote, *, dtype: DType, shape: PartialShape) -> Remote:
    """Any session may have assigned it another shape, so the server checks."""
    if shape is None or None in shape:
        value = tf("ReadVariableOp", resource, dtype=dtype)
        if not fits(value.shape, shape):
            raise InvalidTypeError(f"the variable has shape {value.shape}, not {shape}")
        return value
    known = tuple(size or 0 for size in shape)
    (value,) = tf.foreign("ReadVariableOp", [resource], [(dtype, known)], dtype=dtype)
    return tf("EnsureShape", value, shape=known)


def _initialize_variable(tf: Request, resource: Remote, value: Remote) -> list[Remote]:
    """TensorFlow cannot do this in one step, so two sessions that make a variable at once may both assign it."""
    if resource.is_shared and tf.value_of(tf("VarIsInitializedOp", resource)):
        shape = tuple(tf.value_of(tf("VariableShape", resource, out_type=dtypes.INT64)).tolist())
        rules.require(shape == value.shape, f"the variable has shape {shape}, not {value.shape}")
        # A read with the wrong dtype can crash a server. This assignment fails either way, for the dtype first.
        misfit = constant(np.empty((0, *shape), value.dtype))
        complaint = tf.refusal("AssignVariableOp", [resource, misfit], dtype=value.dtype, validate_shape=True)
        if "wrong dtype" in str(complaint):
            raise InvalidTypeError(f"the variable is not {value.dtype}: {complaint}")
        return []
    return tf.run("AssignVariableOp", [resource, value], {})


_RARE = (dtypes.BOOL, dtypes.INT8, dtypes.INT16, *dtypes.UNSIGNED)
# By op, the dtypes that are computed in a wider one.
_WIDENED = {
    # TensorFlow sums 16-bit floats as such, and so stops growing at 256 or 2048.
    **dict.fromkeys(("Sum", "Mean", "Prod", "Cumsum", "Cumprod"), dtypes.HALVES),
    # It has no kernels for these.
    **dict.fromkeys(("Einsum", "MatMul", "BatchMatMulV2"), _RARE),
    "Tile": (dtypes.UINT16,),
    "Where": dtypes.HALVES,
}
# These get their inputs flat and unchecked.
_UNCHECKED: dict[str, Callable[..., list[Remote]]] = {
    "put": _identity,
    "Identity": _identity,
    "NoOp": lambda tf: [],
    "StageKeep": _keep,
    "VarHandleOp": _variable,
}
# These are called as kernels are, once the op's shape rule has passed.
_REWRITES: dict[str, Callable[..., Any]] = {
    "ReadVariable": _read_variable,
    "InitializeVariable": _initialize_variable,
    "RequireNonEmpty": lambda tf, x, axes: x,
    "ArrayUnary": elementwise.unary,
    "ArrayBinary": elementwise.binary,
    "ArrayView": indexing.view,
    "ArrayGather": indexing.gather,
    "ArrayWrite": indexing.write,
    "ArrayCheckWrite": indexing.check_write,
    **arrays.REWRITES,
}
