"""TensorFlow's own kernels. This runs in a process of its own, which the tests call into."""

import itertools
import os
from typing import NamedTuple

import numpy as np

_names = (f"resource-{number}" for number in itertools.count())


class Stored(NamedTuple):
    """A resource input: a variable with this value."""

    value: np.ndarray


class Outcome(NamedTuple):
    """An op's outputs followed by the contents of its variables or staging area, or the status code it failed with."""

    values: list = ()
    code: str = "OK"
    message: str = ""


def start():
    global tf
    # Whether oneDNN's kernels take the place of TensorFlow's depends on the processor.
    os.environ.update(TF_ENABLE_ONEDNN_OPTS="0", TF_CPP_MIN_LOG_LEVEL="3")
    import tensorflow as tf


def signatures(names):
    """For each named op that TensorFlow has, returns its input names, output names and attr defaults."""
    from tensorflow.python.framework import op_def_registry

    def plain(value):
        kind = value.WhichOneof("value")
        if kind == "list":
            return tuple(item for _, items in value.list.ListFields() for item in items)
        if kind == "type":
            return np.dtype(tf.as_dtype(value.type).as_numpy_dtype)
        return None if kind == "shape" else value.s.decode() if kind == "s" else getattr(value, kind)

    return {
        op.name: (
            [arg.name for arg in op.input_arg],
            [arg.name for arg in op.output_arg],
            {attr.name: plain(attr.default_value) if attr.HasField("default_value") else ... for attr in op.attr},
        )
        for op in filter(None, map(op_def_registry.get, names))
    }


def run(name, inputs, attrs, output_count, staged):
    """Runs an op on flat inputs. Its staging area, if it has one, holds the element `staged`."""
    if "shared_name" in attrs:
        attrs["shared_name"] = next(_names)
    tensors = [_variable(x.value) if isinstance(x, Stored) else tf.constant(x) for x in inputs]
    try:
        if staged:
            _execute("Stage", list(map(tf.constant, staged)), attrs, 0)
        values = [None if y.dtype == tf.resource else y.numpy() for y in _execute(name, tensors, attrs, output_count)]
    except tf.errors.OpError as error:
        return Outcome(code=type(error).__name__, message=error.message)
    values += [_take(handle, x.value.dtype) for handle, x in zip(tensors, inputs, strict=True) if isinstance(x, Stored)]
    return Outcome(values + ([_execute("StageSize", [], attrs, 1)[0].numpy()] if staged else []))


def _execute(name, tensors, attrs, output_count):
    from tensorflow.python.eager import context, execute

    if name == "Const":  # It exists only in graphs.
        proto = tf.make_tensor_proto(attrs["value"])
        return [tf.compat.v1.wrap_function(lambda: tf.raw_ops.Const(value=proto, dtype=proto.dtype), [])()]
    flat = [part for key, value in attrs.items() for part in (key, _attr(value))]
    return execute.execute(name.encode(), output_count, tensors, tuple(flat), context.context()) or []


def _attr(value):
    if isinstance(value, tuple):
        return list(map(_attr, value))
    return tf.as_dtype(value).as_datatype_enum if isinstance(value, np.dtype) else value


def _variable(value):
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=next(_names))
    tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(value))
    return handle


def _take(handle, dtype):
    if not tf.raw_ops.VarIsInitializedOp(resource=handle):
        return None
    value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy()
    tf.raw_ops.DestroyResourceOp(resource=handle)
    return value
