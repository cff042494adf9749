"""Converts between TensorFlow's tensor messages and the executor's entries."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from teletensor.common import codec, dtypes
from teletensor.common.device_names import parse_device_name
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from teletensor.common.sizes import show_size
from teletensor.common.specs import TensorSpec, spec_of
from teletensor.common.transport import MAX_MESSAGE_BYTES
from teletensor.protos import tensorflow_pb2 as tf
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.entries import Entry

# No kernel takes strings. They pass through in their wire form, as an array of bytes.
STRING: DType = np.dtype(object)

DT_STRING, DT_RESOURCE, DT_VARIANT = 7, 20, 21
_DTYPES: dict[int, DType] = {codec.encode_dtype(dtype): dtype for dtype in dtypes.ALL}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()} | {STRING: DT_STRING, dtypes.RESOURCE: DT_RESOURCE}
_MISSING = {
    DT_STRING: "strings",
    DT_RESOURCE: "resource handles",
    DT_VARIANT: "variants, such as datasets, optionals and tensor lists",
}
# The field in which a dtype's values may be listed, and their type there. The small integers are in `int_val`.
_LISTS = {
    dtypes.BOOL: ("bool_val", "?"),
    dtypes.INT64: ("int64_val", "i8"),
    dtypes.UINT32: ("uint32_val", "u4"),
    dtypes.UINT64: ("uint64_val", "u8"),
    dtypes.BFLOAT16: ("half_val", "u2"),
    dtypes.FLOAT16: ("half_val", "u2"),
    dtypes.FLOAT32: ("float_val", "f4"),
    dtypes.FLOAT64: ("double_val", "f8"),
    dtypes.COMPLEX64: ("scomplex_val", "f4"),
    dtypes.COMPLEX128: ("dcomplex_val", "f8"),
}


@dataclass(frozen=True, slots=True)
class Foreign:
    """A resource of another task. Ops on it are forwarded to that task."""

    device: str
    reference: bytes  # An `Operation.Input`, by which that task knows it.

    @classmethod
    def entry(cls, device: str, reference: tf.Operation.Input) -> Entry:
        return cls(device, reference.SerializeToString()), spec_of(dtypes.RESOURCE, (), device)


def decode_dtype(number: int) -> DType:
    """Raises unless kernels can compute with the dtype."""
    if number not in _DTYPES:
        kind = _MISSING.get(number, f"tensors of dtype number {number}")
        raise UnimplementedError(
            f"teletensor's workers do not compute with {kind}. Do that outside the worker's tf.device scope"
        )
    return _DTYPES[number]


def decode(message: tf.TensorProto, device: str, session: SessionContext) -> Entry:
    """The result is charged to the worker's memory."""
    if message.dtype == DT_RESOURCE:
        return _decode_resource(message, session)
    if message.tensor_shape.unknown_rank:
        raise InvalidArgumentError("a tensor's rank cannot be unknown")
    dtype = STRING if message.dtype == DT_STRING else decode_dtype(message.dtype)
    spec = spec_of(dtype, tuple([dim.size for dim in message.tensor_shape.dim]), device)
    content = message.tensor_content
    if dtype is STRING:
        array = np.frombuffer(content or _listed_strings(message, spec), np.uint8)
    elif content or not spec.nbytes:
        array = codec.array_from(content, spec)
    else:
        return _listed_numbers(message, spec, session), spec
    session.memory.admit(array)
    return array, spec


def write(messages: Iterable[tf.TensorProto], entries: list[Entry], room: int = MAX_MESSAGE_BYTES) -> int:
    """Fills the parts of one message, and returns how many bytes of room are left in it."""
    for (value, spec), message in zip(entries, messages, strict=False):
        assert spec is not None
        if spec.dtype is dtypes.RESOURCE:
            raise UnimplementedError("a resource handle cannot leave a teletensor worker. Read the variable instead")
        if (room := room - value.nbytes) < 0:
            raise ResourceExhaustedError(
                f"a tensor of {show_size(value.nbytes)} does not fit: TensorFlow's protocol sends it in one message, "
                f"and the limit is {show_size(MAX_MESSAGE_BYTES)}. Move it in slices"
            )
        message.dtype = _NUMBERS[spec.dtype]
        write_shape(message.tensor_shape, spec)
        message.tensor_content = value.tobytes()
    return room


def write_shape(message: tf.TensorShapeProto, spec: Any) -> None:
    for size in spec.shape:
        message.dim.add().size = size


def strings_in(content: bytes, count: int, limit: int) -> list[bytes]:
    """The first `limit` of a tensor's `count` strings."""
    lengths: list[int] = []
    length = shift = offset = 0
    while count:
        if offset == len(content) or shift > 28:
            raise InvalidArgumentError("the lengths of a tensor's strings are malformed")
        byte, offset = content[offset], offset + 1
        length, shift = length | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            if len(lengths) < limit:
                lengths.append(length)
            length, shift, count = 0, 0, count - 1
    return [content[offset : (offset := offset + length)] for length in lengths]


def _listed_numbers(message: tf.TensorProto, spec: TensorSpec, session: SessionContext) -> HostArray:
    field, listed_as = _LISTS.get(spec.dtype, ("int_val", spec.dtype))
    listed = np.array(getattr(message, field)).astype(listed_as)
    if listed.nbytes > spec.nbytes or listed.nbytes % spec.dtype.itemsize:
        raise InvalidArgumentError(f"the {listed.size} numbers in {field} do not fit a {spec} tensor")
    values = listed.view(spec.dtype)
    array = session.allocate(spec)
    flat = array.reshape(-1)
    flat[: values.size] = values
    flat[values.size :] = values[-1] if values.size else 0
    return array


def _listed_strings(message: tf.TensorProto, spec: TensorSpec) -> bytes:
    count = math.prod(spec.shape or ())
    *others, last = message.string_val[:count] or [b""]
    repeats = count - len(others)
    if repeats * (len(last) + 1) > MAX_MESSAGE_BYTES:
        raise ResourceExhaustedError(f"the limit is {show_size(MAX_MESSAGE_BYTES)} in a tensor of strings")
    lengths = b"".join(_varint(len(text)) for text in others) + _varint(len(last)) * repeats
    return lengths + b"".join(others) + last * repeats


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _decode_resource(message: tf.TensorProto, session: SessionContext) -> Entry:
    """Our own handles are never sent as tensors, so this one belongs to another task, usually the client."""
    if message.tensor_shape.dim or message.ByteSize() > 4096:
        raise InvalidArgumentError("a resource handle is a scalar of at most 4 KiB")
    try:
        handle = next(iter(message.resource_handle_val), None) or tf.ResourceHandleProto.FromString(
            strings_in(message.tensor_content, 1, 1)[0]
        )
    except DecodeError:
        raise InvalidArgumentError("a resource tensor does not hold a resource handle") from None
    if parse_device_name(handle.device).over(session.task).task_name == session.task.task_name:
        raise InvalidArgumentError("a resource of this worker must be named by its handle, not sent as a tensor")
    session.memory.charge(message.ByteSize())
    return Foreign.entry(handle.device, tf.Operation.Input(tensor=message))
