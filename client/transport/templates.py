"""The part of an op that stays the same from run to run. A worker validates it once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from teletensor.common import codec
from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.ops.registry import Op
from teletensor.common.packed import record_layout
from teletensor.common.specs import TensorSpec
from teletensor.common.transport import MAX_MESSAGE_BYTES
from teletensor.protos.operation_pb2 import Operation

# An op weighs 1 KiB and a value its bytes, in a link's window.
OP_WEIGHT = 1024
MAX_ATTR_BYTES = MAX_MESSAGE_BYTES // 4  # An op shares its batch with others.


@dataclass(frozen=True, slots=True, eq=False)
class Template:
    message: Operation
    pack: Callable[..., bytes]
    weight: int
    # For `stats()`: copies and completions that the session adds by itself are not the user's ops.
    counts_as: int
    payload: int


@functools.lru_cache(maxsize=4096)
def template_of(
    op: Op,
    attrs: tuple[tuple[str, Any], ...],
    device: str,
    inputs: tuple[TensorSpec | str, ...],
    *,
    controls: int = 0,
    keep_completion: bool = False,
    consumes: bool = False,
    counts_as: int = 1,
    payload: int = 0,
) -> Template:
    """An input is the spec of an inline tensor, or the device of a handle (empty for the op's own worker)."""
    message = operation_of(op, attrs, device, keep_completion)
    message.consumes_input = consumes
    message.control_op_ids.extend([0] * controls)
    for given in inputs:
        if isinstance(given, str):
            message.op_inputs.add().remote_handle.device = given
        else:
            codec.write_header(message.op_inputs.add().tensor, given.dtype, given.shape or ())
    layout = record_layout([None if isinstance(given, str) else given.nbytes for given in inputs] + [None] * controls)
    return Template(message, layout.pack, OP_WEIGHT + layout.size, counts_as, payload)


def operation_of(op: Op, attrs: tuple[tuple[str, Any], ...], device: str, keep_completion: bool) -> Operation:
    encoded = {name: codec.encode_attr(op.attrs[name], value) for name, value in attrs}
    message = Operation(name=op.name, attrs=encoded, device=device, keep_completion=keep_completion)
    if message.ByteSize() > MAX_ATTR_BYTES:
        raise ResourceExhaustedError(f"the attrs of one op may take {MAX_ATTR_BYTES >> 20} MiB. Use several ops")
    return message
