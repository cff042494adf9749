"""Named variables and staging areas, which outlive the sessions that made them."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.dispatch.op_builder import ExecutionEnvironment
from teletensor.client.dispatch.placer import Placer
from teletensor.client.monitoring.stats import describe
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support.deadline import Deadline
from teletensor.client.tensor.eager import Eager
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.transport.link import Link
from teletensor.common import codec
from teletensor.common.dtypes import DType
from teletensor.common.ops import OPS
from teletensor.common.specs import Shape
from teletensor.protos import worker_pb2 as pb


@dataclass(frozen=True, slots=True)
class NamedResource:
    """A variable has `dtype` and `shape`; a staging area has `size` and `closed`.

    Attributes:
        position: Of a variable that `share` made, in its container. It counts from 1, and is 0 for any other.
        container_size: How many variables `share` left in the container. It is 0 once one has been deleted.
    """

    kind: Literal["variable", "staging area"]
    device: str
    container: str
    shared_name: str
    bytes: int
    dtype: DType | None = None
    shape: Shape | None = None
    size: int | None = None
    closed: bool | None = None
    position: int = field(default=0, repr=False)
    container_size: int = field(default=0, repr=False)


def resources_on(link: Link, placer: Placer, deadline: Deadline) -> list[tuple[Device, NamedResource]] | None:
    """None if the worker is lost or absent."""
    if (description := describe(link, deadline, list_resources=True)) is None:
        return None
    devices = {device.parsed_name.local_name: device for device in placer.devices if device.link is link}
    known = (message for message in description.resources if message.device in devices)
    return [(device := devices[message.device], _decode(message, device.name)) for message in known]


def variable_handle(device: Device, container: str, name: str, dtype: DType | None, shape: Shape | None) -> Tensor:
    """It waits for nothing, even in a synchronous session."""
    evaluator: Eager[Tensor] = evaluator_for(device)
    attrs = {"container": container, "shared_name": name, "dtype": dtype, "shape": shape}
    return evaluator.tensor(evaluator.start(OPS["VarHandleOp"], [], attrs, device).outputs[0])


def container_entry(resource: Tensor, position: int, size: int) -> Handle:
    """Issues `PlaceInContainer`, and returns its completion."""
    done = resource.evaluator.start(OPS["PlaceInContainer"], [resource], {"position": position, "size": size}).done
    assert done is not None
    return done.handle


def forget_container_size(resource: NamedResource, placer: Placer) -> list[Handle]:
    """Tells the workers that the container is about to lose a variable on purpose."""
    one_each = {device.link: device for device in placer.devices} if resource.container_size else {}
    return [
        container_entry(variable_handle(device, resource.container, resource.shared_name, resource.dtype, None), 0, 0)
        for link, device in one_each.items()
        if device.is_current and link.stream.failure is None
    ]


def deletion_of(resource: NamedResource, environment: ExecutionEnvironment) -> Any:
    """Builds the operation that deletes a resource."""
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
        found = NamedResource("variable", device, container, shared_name, message.bytes, spec.dtype, spec.shape)
        return replace(found, position=message.position, container_size=message.container_size)
    area = message.staging_area
    return NamedResource(
        "staging area", device, container, shared_name, message.bytes, size=area.size, closed=area.closed
    )
