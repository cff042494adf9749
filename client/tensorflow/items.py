"""Tensors and ops as a stock server takes them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.tensorflow.server import Server
from teletensor.common import codec
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InternalError
from teletensor.common.ops import OPS
from teletensor.common.ops.attrs import Attr, Kind
from teletensor.common.ops.binding import bind_flat
from teletensor.common.specs import Shape, TensorSpec, spec_of
from teletensor.protos import tensorflow_pb2 as tf

_KINDS: dict[type, Kind] = {bool: "bool", int: "int", str: "string", tuple: "shape"}


class Remote:
    """A tensor as TensorFlow's ops take it: a handle, or a constant that travels with each op.

    Attributes:
        is_shared: For a variable's handle: other sessions may have one too.
    """

    __slots__ = ("constant", "handle", "is_shared", "operand", "server", "spec")

    def __init__(self, spec: TensorSpec, handle: tuple[int, int] | None, constant: HostArray | None = None) -> None:
        self.server: Server | None = None  # Set once the server has it. Releasing any other handle is an error.
        self.spec = spec
        self.handle = handle
        self.constant = constant
        self.is_shared = False
        self.operand = operand = tf.Operation.Input()
        if handle is not None:
            # A server crashes on a handle without a device, and does not check its dtype.
            remote = operand.remote_handle
            remote.op_id, remote.output_num = handle
            remote.device = remote.op_device = spec.device
            remote.dtype = codec.encode_dtype(spec.dtype)
        elif constant is not None:
            codec.write_tensor(operand.tensor, constant)  # type: ignore[arg-type]  # It has the same fields.

    def __del__(self) -> None:
        if self.server is not None and self.handle is not None:
            self.server.garbage.append(self.handle)

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def shape(self) -> Shape:
        assert self.spec.shape is not None
        return self.spec.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def constant(value: Any, dtype: DType | None = None) -> Remote:
    array = np.asarray(value, dtype)
    return Remote(spec_of(array.dtype, array.shape, ""), None, array)


def content_of(tensor: tf.TensorProto, spec: TensorSpec) -> bytes:
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    if tensor.dtype != codec.encode_dtype(spec.dtype) or shape != spec.shape:
        raise InternalError(f"the server has a tensor other than the {spec} that was inferred")
    return tensor.tensor_content


def item_of(op_type: str, device: str, op_id: int, inputs: Sequence[Remote], **attrs: Any) -> tf.QueueItem:
    item = tf.QueueItem()
    item.CopyFrom(template_of(op_type, device, tuple(attrs.items())))
    item.operation.id = op_id
    item.operation.op_inputs.extend([x.operand for x in inputs])
    return item


@functools.lru_cache(maxsize=4096)
def plan_of(
    op_type: str,
    attrs: tuple[tuple[str, Any], ...],
    specs: tuple[TensorSpec, ...],
    values: tuple[bytes, ...],
    device: str,
) -> tuple[tf.QueueItem, list[TensorSpec]]:
    """Runs our own shape rule first, which raises as a worker would and keeps bad input from crashing the server."""
    op = OPS[op_type]
    bound = bind_flat(op, [spec.dtype for spec in specs], dict(attrs))
    known = {at: codec.array_from(value, specs[at]) for at, value in zip(bound.const_positions, values, strict=True)}
    # A server infers no attr. Defaults are left out, since an older one may not know them.
    settled = [(name, op.attrs[name], value) for name, value in bound.attrs.items()]
    needed = [(name, attr, value) for name, attr, value in settled if attr.kind == "type" or value != attr.default]
    return _template(op_type, device, needed), bound.infer(specs, known, device)


@functools.lru_cache(maxsize=1024)
def template_of(op_type: str, device: str, attrs: tuple[tuple[str, Any], ...]) -> tf.QueueItem:
    """An op's message without operands. The op need not be in our registry."""

    def declared(name: str, value: Any) -> Attr:
        return (
            Attr("type", is_list=True)
            if name in ("dtypes", "T") and type(value) is tuple
            else Attr(_KINDS.get(type(value), "type"))
        )

    return _template(op_type, device, [(name, declared(name, value), value) for name, value in attrs])


def _template(op_type: str, device: str, attrs: list[tuple[str, Attr, Any]]) -> tf.QueueItem:
    item = tf.QueueItem(operation=tf.Operation(name=op_type, device=device))
    for name, attr, value in attrs:
        item.operation.attrs[name].ParseFromString(codec.encode_attr(attr, value).SerializeToString())
    return item


TRUE = constant(True)
