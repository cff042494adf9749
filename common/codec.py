"""Converts dtypes, shapes, tensors and attrs to and from protobuf messages. Decoding validates all input."""

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops.attrs import MAX_LIST_ITEMS, Attr, Kind
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.specs import PartialShape, Shape, TensorSpec, spec_of
from teletensor.protos import tensor_pb2, worker_pb2
from teletensor.protos.operation_pb2 import AttrValue
from teletensor.protos.tensor_pb2 import DataType, TensorProto, TensorShapeProto

_NUMBERS = {
    dtypes.BOOL: tensor_pb2.DT_BOOL,
    dtypes.INT8: tensor_pb2.DT_INT8,
    dtypes.INT16: tensor_pb2.DT_INT16,
    dtypes.INT32: tensor_pb2.DT_INT32,
    dtypes.INT64: tensor_pb2.DT_INT64,
    dtypes.UINT8: tensor_pb2.DT_UINT8,
    dtypes.UINT16: tensor_pb2.DT_UINT16,
    dtypes.UINT32: tensor_pb2.DT_UINT32,
    dtypes.UINT64: tensor_pb2.DT_UINT64,
    dtypes.BFLOAT16: tensor_pb2.DT_BFLOAT16,
    dtypes.FLOAT16: tensor_pb2.DT_HALF,
    dtypes.FLOAT32: tensor_pb2.DT_FLOAT,
    dtypes.FLOAT64: tensor_pb2.DT_DOUBLE,
    dtypes.COMPLEX64: tensor_pb2.DT_COMPLEX64,
    dtypes.COMPLEX128: tensor_pb2.DT_COMPLEX128,
    dtypes.RESOURCE: tensor_pb2.DT_RESOURCE,
}
_DTYPES: dict[int, DType] = {number: dtype for dtype, number in _NUMBERS.items() if dtype != dtypes.RESOURCE}


def encode_dtype(dtype: DType) -> DataType.ValueType:
    return _NUMBERS[dtype]


def decode_dtype(number: int) -> DType:
    if number not in _DTYPES:
        raise InvalidArgumentError(f"{number} is not the number of a dtype that data can have")
    return _DTYPES[number]


def encode_policy(policy: DevicePlacementPolicy) -> worker_pb2.DevicePlacementPolicy.ValueType:
    return worker_pb2.DevicePlacementPolicy.Value(f"PLACEMENT_{policy.name}")


def encode_shape(shape: PartialShape) -> TensorShapeProto:
    if shape is None:
        return TensorShapeProto(unknown_rank=True)
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=-1 if size is None else size) for size in shape])


def decode_shape(message: TensorShapeProto) -> Shape | None:
    return None if message.unknown_rank else tuple([dim.size for dim in message.dim])


def write_header(message: TensorProto, dtype: DType, shape: Shape) -> None:
    """Fills a message in place, since protobuf copies one that is passed to a constructor."""
    message.dtype = _NUMBERS[dtype]
    for size in shape:
        message.tensor_shape.dim.add().size = size


def write_tensor(message: TensorProto, array: HostArray) -> None:
    write_header(message, array.dtype, array.shape)
    message.tensor_content = array.tobytes()


def encode_tensor(array: HostArray) -> TensorProto:
    message = TensorProto()
    write_tensor(message, array)
    return message


def decode_header(message: TensorProto, device: str = "") -> TensorSpec:
    shape = decode_shape(message.tensor_shape)
    if shape is None:
        raise InvalidArgumentError("a tensor's rank cannot be unknown")
    return spec_of(decode_dtype(message.dtype), shape, device)


def spec_in(answer: worker_pb2.Answer) -> TensorSpec:
    return spec_of(decode_dtype(answer.dtype), tuple(answer.shape), "")


def array_from(content: bytes, spec: TensorSpec) -> HostArray:
    """A read-only view of `content`."""
    assert spec.shape is not None
    if len(content) != spec.nbytes:
        raise InvalidArgumentError(f"a {spec} tensor has {spec.nbytes} bytes of content, not {len(content)}")
    return np.ndarray(spec.shape, spec.dtype, content)


def decode_tensor(message: TensorProto) -> HostArray:
    return array_from(message.tensor_content, decode_header(message))


def _as_is(value: Any) -> Any:
    return value


_ATTR_FIELDS: dict[Kind, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "string": ("s", lambda text: text.encode(errors="surrogateescape"), _as_is),
    "int": ("i", _as_is, _as_is),
    "float": ("f", _as_is, _as_is),
    "bool": ("b", _as_is, _as_is),
    "type": ("type", encode_dtype, decode_dtype),
    "shape": ("shape", encode_shape, decode_shape),
    "tensor": ("tensor", encode_tensor, decode_tensor),
}


def encode_attr(attr: Attr, value: Any) -> AttrValue:
    field, encode, _ = _ATTR_FIELDS[attr.kind]
    if attr.is_list:
        return AttrValue(list=AttrValue.ListValue(**{field: list(map(encode, value))}))
    return AttrValue(**{field: encode(value)})


def decode_attr(name: str, attr: Attr, message: AttrValue) -> Any:
    """Returns an unchecked value, to be passed to `Attr.convert`."""
    field, _, decode = _ATTR_FIELDS[attr.kind]
    if attr.is_list:
        if message.HasField("list") and all(filled.name == field for filled, _ in message.list.ListFields()):
            return list(map(decode, getattr(message.list, field)[: MAX_LIST_ITEMS + 1]))  # One too many fails later.
    elif message.WhichOneof("value") == field:
        return decode(getattr(message, field))
    where = f"list.{field}" if attr.is_list else field
    raise InvalidArgumentError(f"attr {name!r} takes a {attr.type_name}, in the field {where!r}")
