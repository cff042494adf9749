"""Named variables and staging areas, which outlive the sessions that made them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.op_builder import ExecutionEnvironment
from teletensor.client.monitoring.stats import describe
from teletensor.client.support.deadline import Deadline
from teletensor.client.transport.link import Link
from teletensor.common import codec
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.specs import Shape
from teletensor.protos import worker_pb2 as pb


@dataclass(frozen=True, slots=True)
class NamedResource:
    """A variable has `dtype` and `shape`; a staging area has `size` and `closed`."""

    kind: Literal["variable", "staging area"]
    device: str
    container: str
    shared_name: str
    bytes: int
    dtype: DType | None = None
    shape: Shape | None = None
    size: int | None = None
    closed: bool | None = None


def named_resources(links: Sequence[Link], devices: Sequence[Device], deadline: Deadline) -> list[NamedResource]:
    """Leaves out workers that are lost."""
    names = {(device.link, device.parsed_name.local_name): device.name for device in devices}
    return [
        _decode(message, names[link, message.device])
        for link in links
        for message in (describe(link, deadline, list_resources=True) or pb.Description()).resources
    ]


def deletion_of(resource: NamedResource, environment: ExecutionEnvironment) -> Any:
    """Builds the operation that deletes a resource."""
    if not isinstance(resource, NamedResource):
        raise InvalidArgumentError(f"delete_resource() takes an item of list_resources(), not {resource!r:.80}.")
    builder = environment.op_builder("VarHandleOp" if resource.kind == "variable" else "StageDelete")
    builder.set_attr("container", resource.container).set_attr("shared_name", resource.shared_name)
    builder.set_device(resource.device)
    if resource.kind == "variable":
        handle = builder.set_attr("dtype", resource.dtype).set_attr("shape", resource.shape).build().output(0)
        builder = environment.op_builder("DestroyResourceOp").add_input(handle)
    return builder.build()


def _decode(message: pb.NamedResource, device: str) -> NamedResource:
    container, shared_name = (
        name.decode(errors="surrogateescape") for name in (message.container, message.shared_name)
    )
    if message.HasField("variable"):
        spec = codec.decode_header(message.variable)
        return NamedResource("variable", device, container, shared_name, message.bytes, spec.dtype, spec.shape)
    area = message.staging_area
    return NamedResource(
        "staging area", device, container, shared_name, message.bytes, size=area.size, closed=area.closed
    )
