"""How sessions and tensors show in a notebook."""

import html
from collections.abc import Sequence

from teletensor.client.dispatch.handles import Device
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


def tensor_html(kind: str, dtype: DType, shape: Shape | None, device: Device, value: str | None) -> str:
    """`value` is None if it is not ready."""
    sizes = ("not known yet", "") if shape is None else (shape, show_size(spec_of(dtype, shape, "").nbytes))
    row = name_of(dtype), *sizes, device, device.link.address
    note = "The value is not ready yet. print() waits for it." if value is None else ""
    table = as_html([Table(kind, ["Dtype", "Shape", ">Size", "Device", "Worker"], [row], note)])
    return table if value is None else f"{table}<pre>{html.escape(value)}</pre>"


def _state(device: Device) -> str:
    return "lost" if device.link.stream.failure else "connected"
