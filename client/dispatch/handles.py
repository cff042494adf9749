"""Devices, and handles to the immutable values on them."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from teletensor.client.transport.link import Link
from teletensor.common import codec
from teletensor.common.device_names import DeviceName
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.registry import Op
from teletensor.common.packed import RELEASE_RECORD, RELEASE_SLOT, split_key
from teletensor.common.specs import PartialShape, TensorSpec
from teletensor.protos.tensor_pb2 import RemoteTensorHandle


class Device:
    """One device of one worker in one session. `str()` gives its full name."""

    __slots__ = ("_link", "_name", "name", "session")

    def __init__(self, session: Any, link: Link, name: DeviceName) -> None:
        self.session = session
        self.name = str(name)
        self._name = name
        self._link = link

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<Device {self.name} at {self._link.address}>"


class ResourceSpec(NamedTuple):
    dtype: DType
    shape: PartialShape


class Handle:
    """Owns one value on a worker, and releases it when dropped.

    Attributes:
        constant: The value, if it is small and came from the client, for shape inference.
        resource: What the variable that it refers to was declared as.
        copies: Its copies on other devices. Those that an op needed live as long as this handle, so that the value
            crosses once. Those that the user asked for are weak, so that dropping them frees them.
    """

    __slots__ = ("__del__", "__weakref__", "constant", "copies", "device", "key", "resource", "spec")

    def __init__(self, device: Device, key: int, spec: TensorSpec) -> None:
        # A finalizer with no Python code in it. A `def __del__` would swallow any Ctrl-C that came while it ran.
        self.__del__ = partial(device._link.outgoing.add, RELEASE_RECORD.pack(RELEASE_SLOT, key))
        self.device = device
        self.key = key
        self.spec = spec
        self.constant: HostArray | None = None
        self.resource: ResourceSpec | None = None
        self.copies: dict[Device, Handle | weakref.ref[Handle]] | None = None

    def release(self) -> None:
        """Frees the value now, for when a traceback may keep the handle alive. A second release does nothing."""
        self.__del__()

    def copy_on(self, device: Device) -> "Handle | None":
        copy = self.copies.get(device) if self.copies else None
        copy = copy() if isinstance(copy, weakref.ref) else copy
        return copy if copy is not None and copy.is_trusted else None

    @property
    def is_trusted(self) -> bool:
        """For a copy or upload that is cached: false if it may be lost, or have failed for a cause that can pass."""
        return self.key >= self.device._link.first_trusted_key

    def to_proto(self) -> RemoteTensorHandle:
        op_id, output_num = split_key(self.key)
        name, dtype = self.device.name, codec.encode_dtype(self.spec.dtype)
        message = RemoteTensorHandle(op_id=op_id, output_num=output_num, device=name, op_device=name, dtype=dtype)
        if self.resource is not None:
            message.resource_dtypes_and_shapes.add(
                dtype=codec.encode_dtype(self.resource.dtype), shape=codec.encode_shape(self.resource.shape)
            )
        return message


def resource_made_by(op: Op, attrs: Attrs, inputs: Sequence[Any]) -> ResourceSpec | None:
    """What is declared about the variable behind an op's first output. Inputs are operands or arrays."""
    if op.name == "VarHandleOp":
        return ResourceSpec(attrs["dtype"], attrs["shape"])
    return getattr(inputs[0], "_resource", None) if op.name == "Identity" else None
