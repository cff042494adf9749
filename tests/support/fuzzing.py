"""Makes and spoils messages of any type by their descriptors, so that a new field is covered as soon as it exists.

Choices come from a `Random` that Hypothesis seeds. That is many times quicker than a draw per field, and a message
with a few changes needs no shrinking.
"""

import contextlib
import copy
import itertools
import math
import re
from pathlib import Path

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from hypothesis import strategies as st

from teletensor.common import codec, dtypes, errors
from teletensor.common.ops import OPS
from teletensor.common.packed import key_of
from teletensor.protos.operation_pb2 import AttrValue
from teletensor.protos.tensor_pb2 import TensorProto

randoms = st.randoms(use_true_random=True)

SMALL = [0, 0, 1, 1, 2, 3, 4, 5, -1, -1, -2, -3]
LARGE = [33, 255, 65535, 65536, 10**6, 10**8, 2**31 - 1, 2**31, 2**32, 2**40, 2**47, 2**58, 2**62, 2**63 - 1]
INTEGERS = [*SMALL, *SMALL, *LARGE, *map(key_of, range(1, 5)), -key_of(1), -(10**8), -(2**31), -(2**63), 2**64 - 1]
REALS = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-30, 1e9, 1e30, -1e30, math.inf, -math.inf, math.nan]
TEXTS = [
    *["", "x", "\0", "a\nb\x1b[2J", "\u202e\u2028", "%s{0}", "é" * 5000, "../x", "a/b", "_x", "...,i->i", "CPU:0"],
    *["/cpu:7", "/gpu:0", "/job:worker/task:0", "/job:worker/task:1", "/job:other", "/task:" + "9" * 30],
]
ATTR_NAMES = sorted({name for op in OPS.values() for name in op.attrs})
UNTYPED = {errors.InternalError.code, errors.UnknownError.code}


def generate(kind, random, depth=5):
    """Returns a random message of the class `kind`."""
    message = kind()
    _fill(message, random, depth)
    return message


def mutate(original, random):
    """Returns a copy of the message with a few random changes."""
    message = copy.deepcopy(original)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        parts = list(parts_of(message))
        tensors = [part for part in parts if isinstance(part, TensorProto)]
        attrs = [part for part in parts if isinstance(part, AttrValue | AttrValue.ListValue)]
        if tensors and random.random() < 0.5:
            with contextlib.suppress(errors.Error):  # An earlier change has made it invalid.
                random.choice([_change_values, _change_sizes] * 2 + [_change_dtype])(tensors, random)
        elif (part := random.choice(parts + attrs * 4)).DESCRIPTOR.fields:
            present = [field for field, _ in part.ListFields()]
            _change(part, random.choice(present * 4 + list(part.DESCRIPTOR.fields)), random, depth=3)
    return message


def extremes(operation):
    """Copies of a valid op in which sizes or numbers are as large as they can be, while the message stays small."""
    shapes = [codec.decode_shape(tensor.tensor_shape) for tensor in _inline_tensors(operation)]
    sizes, rank = sorted({size for shape in shapes for size in shape}), max(map(len, shapes), default=0)
    for huge in 10**8, 2**31 - 1, 2**50:
        for pair in itertools.permutations(sizes, 2):
            changed = dict(zip(pair, (0, huge), strict=True))
            yield _reshaped(operation, [[changed.get(size, size) for size in shape] for shape in shapes])
        for pair in itertools.permutations(range(rank), 2):
            changed = dict(zip(pair, (0, huge), strict=True))
            yield _reshaped(operation, [list(itertools.starmap(changed.get, enumerate(shape))) for shape in shapes])
    for huge in 10**8, 2**31 - 1, 2**63 - 1, -(2**63):
        yield from _with_one_number(operation, huge)


def garble(data, random):
    """Cuts, overwrites or inserts a few bytes."""
    start = random.randint(0, len(data))
    patch = random.choice([random.randbytes(1), random.randbytes(8), b"\xff" * 8, b"\0", b""])
    return data[:start] + patch + data[random.choice([start, start + len(patch), start + 1, len(data)]) :]


def parsed(kind, data):
    try:
        return kind.FromString(data)
    except DecodeError:
        return None


def peak_memory(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def parts_of(message):
    """The message, and every message nested in it."""
    yield message
    for field, value in message.ListFields():
        if _is_map(field):
            children = [value[key] for key in sorted(value)] if _map_value(field).message_type else []
        else:
            children = [] if not field.message_type else value if _is_list(message, field) else [value]
        for child in children:
            yield from parts_of(child)


def _fill(message, random, depth):
    for field in message.DESCRIPTOR.fields if depth else ():
        if random.random() < (1.5 / len(field.containing_oneof.fields) if field.containing_oneof else 0.6):
            _change(message, field, random, depth - 1)


def _change(message, field, random, depth):
    value = getattr(message, field.name)
    if random.random() < 0.1:
        message.ClearField(field.name)
    elif _is_map(field):
        key = random.choice(random.choice([_attrs_of(message), sorted(value)]) or ATTR_NAMES + TEXTS)
        if field.message_type.fields_by_name["key"].type != FieldDescriptor.TYPE_STRING:
            key = random.choice([0, 1, 2**31 - 1])
        if _map_value(field).message_type:
            _fill(value[key], random, depth)
        else:
            value[key] = _scalar(_map_value(field), "", random)
    elif _is_list(message, field):
        _change_list(value, field, random, depth)
    elif field.message_type:
        value.SetInParent()
        _fill(value, random, depth)
    else:
        with contextlib.suppress(ValueError):  # Out of the field's range.
            setattr(message, field.name, _scalar(field, value, random))


def _change_list(items, field, random, depth):
    position = random.randrange(len(items)) if items else None
    action = random.choice(["add", "drop", "repeat", "replace", "replace", "replace"]) if items else "add"
    with contextlib.suppress(ValueError):
        if action == "drop":
            del items[position]
        elif action == "repeat":
            items.extend([items[position]] * random.choice([1, 1, 2, 40]))
        elif field.message_type:
            _fill(items.add() if action == "add" else items[position], random, depth)
        elif action == "add":
            items.append(_scalar(field, b"", random))
        else:
            items[position] = _scalar(field, items[position], random)


def _scalar(field, old, random):
    match field.cpp_type:
        case FieldDescriptor.CPPTYPE_BOOL:
            return not old
        case FieldDescriptor.CPPTYPE_ENUM:
            return random.choice([*field.enum_type.values_by_number, -1, 99])
        case FieldDescriptor.CPPTYPE_FLOAT | FieldDescriptor.CPPTYPE_DOUBLE:
            return random.choice(REALS)
        case FieldDescriptor.CPPTYPE_STRING if field.type == FieldDescriptor.TYPE_BYTES:
            return random.choice([garble(old, random), random.choice(TEXTS).encode()])
        case FieldDescriptor.CPPTYPE_STRING:
            return random.choice(sorted(OPS) if field.name == "name" and random.random() < 0.8 else TEXTS)
    return random.choice(INTEGERS)


def _change_values(tensors, random):
    tensor = random.choice(tensors)
    array = codec.decode_tensor(tensor).copy()
    for _ in range(random.choice([1, 1, 2, 8]) if array.size else 0):
        value = random.choice(INTEGERS if array.dtype in dtypes.INTEGERS else REALS)
        with np.errstate(all="ignore"):
            array.flat[random.randrange(array.size)] = np.array(value).astype(array.dtype)
    tensor.tensor_content = array.tobytes()


def _change_dtype(tensors, random):
    old, new = random.choice(tensors).dtype, random.choice(dtypes.ALL)
    for tensor in (tensor for tensor in tensors if tensor.dtype == old):
        array = codec.decode_tensor(tensor)
        tensor.CopyFrom(codec.encode_tensor(np.ones(array.shape, new) if array.size else np.empty(array.shape, new)))


def _change_sizes(tensors, random):
    """Replaces the same sizes in every tensor, so that their shapes still match. Empty tensors can get huge sizes."""
    found = [dim.size for tensor in tensors for dim in tensor.tensor_shape.dim] or [0]
    sizes = {random.choice(found): random.choice([0, 0, 0, 1, 7]), random.choice(found): random.choice([0, 1, *LARGE])}
    for tensor in tensors:
        _resize(tensor, [sizes.get(dim.size, dim.size) for dim in tensor.tensor_shape.dim])


def _resize(tensor, shape):
    """Gives the tensor a new shape, unless that shape has too many elements."""
    if 0 <= math.prod(shape) < 10_000:
        tensor.tensor_content = np.resize(codec.decode_tensor(tensor).ravel(), math.prod(shape)).tobytes()
        tensor.tensor_shape.CopyFrom(codec.encode_shape(shape))


def _reshaped(original, shapes):
    operation = copy.deepcopy(original)
    for tensor, shape in zip(_inline_tensors(operation), shapes, strict=True):
        _resize(tensor, shape)
    return operation


def _with_one_number(original, number):
    """Yields copies of the op with `number` in one place: an integer attr, or either end of an integer input."""
    for name, attr in sorted(original.attrs.items()):
        for position in range(len(attr.list.i) or attr.HasField("i")):
            operation = copy.deepcopy(original)
            if attr.HasField("i"):
                operation.attrs[name].i = number
            else:
                operation.attrs[name].list.i[position] = number
            yield operation
    for index, array in enumerate(map(codec.decode_tensor, _inline_tensors(original))):
        for position in sorted({0, array.size - 1}) if array.size and array.dtype in dtypes.SIGNED else ():
            operation, changed, bounds = copy.deepcopy(original), array.copy(), np.iinfo(array.dtype)
            changed.flat[position] = min(max(number, bounds.min), bounds.max)
            _inline_tensors(operation)[index].tensor_content = changed.tobytes()
            yield operation


def _inline_tensors(operation):
    return [given.tensor for given in operation.op_inputs if given.HasField("tensor")]


def _attrs_of(message):
    op = OPS.get(getattr(message, "name", ""))
    return list(op.attrs) if op else []


def _is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _map_value(field):
    return field.message_type.fields_by_name["value"]


def _is_list(message, field):
    """Whether the field is repeated. No descriptor attribute tells that in every supported protobuf version."""
    return hasattr(getattr(message, field.name), "extend")
