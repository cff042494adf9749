"""Shortcuts for one element at a time, which loops in Python ask for by the thousand.

They issue what the general code would, and decline all that is not the plainest case, mistakes included.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.dispatch.handles import Handle
from teletensor.client.support import callsite
from teletensor.client.tensor.interpreter import TRACE
from teletensor.client.tensor.tape import OPEN_TAPES
from teletensor.client.tensor.views import View, Viewable
from teletensor.common.layout import row_major
from teletensor.common.ops import OPS
from teletensor.common.packed import OUTPUT_BITS

_offset_bytes = struct.Struct("<q").pack
_ONE_ELEMENT = {"shape": (), "strides": ()}


def read_element(x: Viewable, index: Any) -> Handle | None:
    base, offset = _locate(x, index)
    if base is None or (handle := base._value) is None:
        return None
    device = handle.device
    shortcuts = device.session._dispatcher.shortcuts
    plan = shortcuts.get(key := ("read", handle.spec)) or _learn(key, "ArrayView", base, [], copy=True)
    op_id = device._link.issue(plan.template, callsite.caller(3), (handle.key, _offset_bytes(offset)))
    return Handle(device, op_id << OUTPUT_BITS, plan.outputs[0])


def write_element(x: Viewable, index: Any, value: Viewable) -> bool:
    base, offset = _locate(x, index)
    source = value._value
    if base is None or source is None or source.device is not x._device or source.spec.shape != ():
        return False
    if base._readers or not (base is x or x._view.is_writable):  # type: ignore[union-attr]
        return False
    session = x._device.session
    key = ("write", base._handle.spec, source.spec)
    plan = session._dispatcher.shortcuts.get(key) or _learn(key, "ArrayWrite", base, [value, []])
    x._device._link.make_room()
    session._swap(plan, base, (_offset_bytes(offset), source))
    return True


def _locate(x: Viewable, index: Any) -> tuple[Any, int]:
    """The base and the element's position in it, or no base."""
    view, items = x._view, index if type(index) is tuple else (index,)
    if type(view) is View:
        base, (shape, strides, offset), _ = view
    elif view is None and (handle := x._value) is not None and handle.spec.shape is not None:
        base, (shape, strides, offset) = x, row_major(handle.spec.shape)
    else:
        return None, 0
    if len(items) != len(shape) or OPEN_TAPES or TRACE.get() is not None:
        return None, 0
    for item, size, stride in zip(items, shape, strides):  # noqa: B905 - Checked above, and `strict` is slow.
        if type(item) is not int or not -size <= item < size:
            return None, 0
        offset += item % size * stride
    return base if x._device.session._dispatcher.asynchronous else None, offset


def _learn(key: Any, op_type: str, base: Viewable, inputs: Sequence[Any], **attrs: Any) -> Any:
    session, given = base._evaluator, (base, np.int64(0), *inputs)
    plan, _ = session._plan(OPS[op_type], given, _ONE_ELEMENT | attrs, base._device, None, 0, False)
    session._dispatcher.remember(key, plan)
    return plan
