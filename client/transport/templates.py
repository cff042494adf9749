"""The part of an op that stays the same from run to run. A worker validates it once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from teletensor.common import codec, dtypes
from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.ops.registry import Op
from teletensor.common.packed import record_layout
from teletensor.common.specs import TensorSpec
from teletensor.common.transport import MAX_MESSAGE_BYTES
from teletensor.protos.operation_pb2 import Operation
from teletensor.protos.tensor_pb2 import RemoteTensorHandle

# In a link's window, an op weighs 1 KiB and a value weighs its bytes.
OP_WEIGHT = 1024
MAX_ATTR_BYTES = MAX_MESSAGE_BYTES // 4  # An op shares its batch with others.


class ViewOfRank(NamedTuple):
    rank: int


@dataclass(frozen=True, slots=True, eq=False)
class Template:
    """`counts_as` and `payload` are for `stats()`, which leaves out the ops that the session adds by itself."""

    message: Operation
    pack: Callable[..., bytes]
    weight: int
    counts_as: int
    payload: int
    needs_views: bool


@functools.lru_cache(maxsize=4096)
def template_of(
    op: Op,
    attrs: tuple[tuple[str, Any], ...],
    device: str,
    inputs: tuple[TensorSpec | ViewOfRank | str, ...],
    *,
    controls: int = 0,
    keep_completion: bool = False,
    consumes: bool = False,
    updates: bool = False,
    counts_as: int = 1,
    payload: int = 0,
    loan_bytes: int = 0,
) -> Template:
    """An input is the spec of a literal, a view, or the device of a handle (empty for the op's own worker)."""
    message = operation_of(op, attrs, device, keep_completion)
    message.consumes_input, message.updates_input = consumes, updates
    message.loan_bytes = loan_bytes
    message.control_op_ids.extend([0] * controls)
    for given in inputs:
        added = message.op_inputs.add()
        if isinstance(given, TensorSpec):
            codec.write_header(added.tensor, given.dtype, given.shape or ())
        elif isinstance(given, str):
            added.remote_handle.device = given
        else:
            added.remote_handle.SetInParent()
            added.view.SetInParent()
            added.view.shape.extend([0] * given.rank)
    sizes = [given.nbytes if isinstance(given, TensorSpec) else None for given in inputs]
    ranks = [given.rank for given in inputs if isinstance(given, ViewOfRank)]
    layout = record_layout(sizes + [None] * controls, ranks)
    return Template(message, layout.pack, OP_WEIGHT + layout.size, counts_as, payload, updates or bool(ranks))


@functools.lru_cache(maxsize=256)
def own_template(name: str, device: str, input_count: int, integer_count: int = 0) -> Template:
    """For one of the worker's ops "teletensor::..." that takes handles, and then int64 scalars."""
    message = Operation(
        name=name, device=device, op_inputs=[Operation.Input(remote_handle=RemoteTensorHandle())] * input_count
    )
    for _ in range(integer_count):
        codec.write_header(message.op_inputs.add().tensor, dtypes.INT64, ())
    layout = record_layout([None] * input_count + [dtypes.INT64.itemsize] * integer_count)
    return Template(message, layout.pack, OP_WEIGHT + layout.size, 0, 0, True)


def operation_of(op: Op, attrs: tuple[tuple[str, Any], ...], device: str, keep_completion: bool) -> Operation:
    encoded = {name: codec.encode_attr(op.attrs[name], value) for name, value in attrs}
    message = Operation(name=op.name, attrs=encoded, device=device, keep_completion=keep_completion)
    if message.ByteSize() > MAX_ATTR_BYTES:
        raise ResourceExhaustedError(f"the attrs of one op may take {MAX_ATTR_BYTES >> 20} MiB. Use several ops")
    return message
