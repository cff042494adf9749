"""How sessions and tensors show in a notebook. As with `repr`, nothing here waits or downloads."""

from collections.abc import Sequence

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.support.tables import Table, as_html
from teletensor.common.dtypes import DType, name_of
from teletensor.common.sizes import show_size
from teletensor.common.specs import Shape, spec_of


def session_html(devices: Sequence[Device], policy: str, is_closed: bool) -> str:
    rows = [
        (device, device.link.address, "closed" if is_closed else _state(device), device.link.ops) for device in devices
    ]
    headings = ["Device", "Worker", "State", ">Ops sent to the worker"]
    return as_html([Table("EagerSession", headings, rows, f"Placement policy: {policy}")])


def tensor_html(kind: str, dtype: DType, shape: Shape | None, handle: Handle, is_closed: bool) -> str | None:
    """`handle` holds the value, or its base. For a traced value this returns None, so the notebook uses `repr`."""
    if type(handle) is not Handle:
        return None
    device = handle.device
    sizes = ("not known yet", "") if shape is None else (shape, show_size(spec_of(dtype, shape, "").nbytes))
    if is_closed:
        note = "Its session is closed, so its value is gone."
    elif device.link.stream.failure or handle.key < device.link.first_key:
        note = "Its worker was lost, so its value is gone."
    else:
        note = "The value is on the worker. numpy() downloads it."
    row = name_of(dtype), *sizes, device, device.link.address
    return as_html([Table(kind, ["Dtype", "Shape", ">Size", "Device", "Worker"], [row], note)])


def _state(device: Device) -> str:
    return "lost" if device.link.stream.failure else "connected"
