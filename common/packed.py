"""Handle keys, and the layout of packed records. operation.proto describes both for other languages."""

import struct
from collections.abc import Iterable

from teletensor.protos.operation_pb2 import Operation
from teletensor.protos.pytorch_pb2 import PytorchValue

OUTPUT_BITS = 16
MAX_OP_ID = 2**47 - 1
ALL_OPS = -1
MAX_SLOT = 2**16 - 1

FIRST_OPERAND = 3  # Among a record's fields, after its slot, op id and source.
RELEASE_SLOT = 0
RELEASE_RECORD = struct.Struct("<Hq")

_NUMBER_FORMATS = {
    PytorchValue.Number.UINT64: "Q",
    PytorchValue.Number.FLOAT64: "d",
    PytorchValue.Number.COMPLEX128: "dd",
}


def key_of(op_id: int, output_num: int = 0) -> int:
    return op_id << OUTPUT_BITS | output_num


def split_key(key: int) -> tuple[int, int]:
    return divmod(key, 1 << OUTPUT_BITS)


def record_layout(inline_sizes: Iterable[int | None], view_ranks: Iterable[int] = ()) -> struct.Struct:
    """Slot, op id, source, per operand a key (for None) or that many bytes, and then the layouts of the views."""
    operands = "".join("q" if size is None else f"{size}s" for size in inline_sizes)
    return struct.Struct(f"<Hqq{operands}{sum(1 + 2 * rank for rank in view_ranks)}q")


def pytorch_record_layout(message: Operation) -> struct.Struct:
    """Slot, op id, source, a key per input, and then the tensors' offsets and the numbers among the arguments."""
    return struct.Struct(f"<Hqq{len(message.op_inputs)}q{_numbers_in(message.pytorch.arguments)}")


def _numbers_in(values: Iterable[PytorchValue]) -> str:
    formats = []
    for value in values:
        match value.WhichOneof("kind"):
            case "tensor":
                formats.append("q")
            case "number":
                formats.append(_NUMBER_FORMATS.get(value.number.kind, "q"))
            case "list":
                formats.append(_numbers_in(value.list.items))
    return "".join(formats)
