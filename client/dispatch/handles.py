"""Devices, and handles to the immutable values on them."""

import weakref
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.transport.link import Link
from teletensor.common import codec
from teletensor.common.device_names import DeviceName
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.registry import Op
from teletensor.common.ops.state import ANONYMOUS
from teletensor.common.packed import RELEASE_RECORD, RELEASE_SLOT, split_key
from teletensor.common.specs import PartialShape, Shape, TensorSpec, check_shape, spec_of
from teletensor.protos.tensor_pb2 import RemoteTensorHandle

_pack_release = RELEASE_RECORD.pack


class Device:
    """One device of one worker in one session. `str()` gives its full name."""

    __slots__ = ("_types", "link", "name", "parsed_name", "session")

    def __init__(self, session: Any, link: Link, name: DeviceName) -> None:
        self.session = session  # The `EagerSession`, for users. The packages below it only compare it.
        self.name = str(name)
        self.parsed_name = name
        self.link = link
        self._types: dict[DType, TypesByRank] = {}

    @property
    def is_current(self) -> bool:
        """False on a worker of the first release or of TensorFlow. Views as operands came with the ops they lack."""
        return self.link.takes_views

    def types(self, dtype: DType) -> "TypesByRank":
        return self._types.get(dtype) or self._types.setdefault(dtype, TypesByRank(self, dtype))

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Device {self.name} at {self.link.address}>"


class TensorType:
    """What rarely changes about an operand, and so keys the cache of plans. Equal types are the same object.

    Attributes:
        rank: None while the shape is unknown.
        wholes: The types of whole tensors with this device and dtype.
        views: The types of views of them.
    """

    __slots__ = ("device", "dtype", "rank", "views", "wholes")

    def __init__(self, wholes: "TypesByRank", rank: int | None) -> None:
        self.device, self.dtype, self.rank = wholes.device, wholes.dtype, rank
        self.wholes, self.views = wholes, wholes.views


class TypesByRank(dict[int | None, TensorType]):
    """The types with one device and dtype, made on first use."""

    def __init__(self, device: Device, dtype: DType, wholes: "TypesByRank | None" = None) -> None:
        self.device, self.dtype = device, dtype
        self._wholes = self if wholes is None else wholes
        self.views: TypesByRank = TypesByRank(device, dtype, self) if wholes is None else self

    def __missing__(self, rank: int | None) -> TensorType:
        check_shape((1,) * (rank or 0))
        return self.setdefault(rank, TensorType(self._wholes, rank))

    def of(self, shape: Shape | None) -> TensorType:
        return self[None if shape is None else len(shape)]


class ResourceSpec(NamedTuple):
    """`name` is the container and shared name, if the variable has one."""

    dtype: DType
    shape: PartialShape
    name: tuple[str, str] | None = None


class Handle:
    """Owns one value on a worker, and releases it when dropped.

    A handle is made before its op is queued, so that an interrupt between the two cannot leak the value. A worker
    ignores the release of a key that it never had.

    Attributes:
        shape: None until it is known.
        constant: The value, if the client knows it. That is an array for a small upload, and a NumPy scalar for an
            integer that was picked from such an upload or computed from such integers.
        resource: The declared dtype and shape of the variable that the handle refers to.
        copies: Its copies on other devices. Those that an op needed live as long as this handle, so that the value
            crosses once. Those that the user asked for are weak, so that dropping them frees them.
    """

    __slots__ = ("__del__", "__weakref__", "constant", "copies", "key", "resource", "shape", "type")

    def __init__(self, key: int, type: TensorType, shape: Shape | None) -> None:
        # A finalizer with no Python code in it. A `def __del__` would swallow any Ctrl-C that came while it ran.
        # `MethodType` binds one argument as `functools.partial` does, in a third of the time.
        self.__del__ = MethodType(type.device.link.outgoing.add, _pack_release(RELEASE_SLOT, key))
        self.key = key
        self.type = type
        self.shape = shape
        self.constant: HostArray | np.generic | None = None
        self.resource: ResourceSpec | None = None
        self.copies: dict[Device, Handle | weakref.ref[Handle]] | None = None

    @property
    def device(self) -> Device:
        return self.type.device

    @property
    def spec(self) -> TensorSpec:
        return spec_of(self.type.dtype, self.shape, self.type.device.name)

    @property
    def is_trusted(self) -> bool:
        """False if a cached copy or upload may be lost, or may have failed for a cause that can pass."""
        return self.key >= self.type.device.link.first_trusted_key

    @property
    def known_value(self) -> HostArray | np.generic | None:
        """`constant`, unless the worker may not have that value, as after a cancellation."""
        return self.constant if self.constant is not None and self.is_trusted else None

    def release(self) -> None:
        """Frees the value now, for when a traceback may keep the handle alive. A second release does nothing."""
        self.__del__()

    def kept_copy_on(self, device: Device) -> "Handle | None":
        """The copy that an earlier op needed, if it is ready for another as it is."""
        copy = self.copies.get(device) if self.copies else None
        return copy if type(copy) is Handle and copy.shape is not None and copy.is_trusted else None

    def copy_on(self, device: Device) -> "Handle | None":
        copy = self.copies.get(device) if self.copies else None
        copy = copy() if isinstance(copy, weakref.ref) else copy
        return copy if copy is not None and copy.is_trusted else None

    def to_proto(self) -> RemoteTensorHandle:
        op_id, output_num = split_key(self.key)
        name, dtype = self.device.name, codec.encode_dtype(self.type.dtype)
        message = RemoteTensorHandle(op_id=op_id, output_num=output_num, device=name, op_device=name, dtype=dtype)
        if self.resource is not None:
            message.resource_dtypes_and_shapes.add(
                dtype=codec.encode_dtype(self.resource.dtype), shape=codec.encode_shape(self.resource.shape)
            )
        return message


def resource_made_by(op: Op, attrs: Attrs, first_input: ResourceSpec | None) -> ResourceSpec | None:
    """The declaration of the variable behind an op's first output, if there is one."""
    if op.name == "VarHandleOp":
        name = attrs.get("container", ""), attrs.get("shared_name", "")
        return ResourceSpec(attrs["dtype"], attrs["shape"], None if name[1] == ANONYMOUS else name)
    return first_input if op.name == "Identity" else None
