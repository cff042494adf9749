"""Entries as `Answer` messages, for clients and peers alike."""

from teletensor.common import codec, dtypes
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.failure import Failure
from teletensor.common.packed import MAX_OP_ID, OUTPUT_BITS, key_of, split_key
from teletensor.common.transport import INLINE_BYTES
from teletensor.protos.worker_pb2 import Answer
from teletensor.server.entries import Entry

# A reply is closed once its content, plus an allowance per part, passes this.
REPLY_BYTES = 4 << 20
PART_BYTES = 1024

NOT_DATA = InvalidArgumentError("a resource handle has no value to read or copy. Use it as an op's input")


def checked_key(op_id: int, output_num: int) -> int:
    if not (0 <= op_id <= MAX_OP_ID and 0 <= output_num < 1 << OUTPUT_BITS):
        raise InvalidArgumentError(f"(op {op_id}, output {output_num}) cannot be a handle")
    return key_of(op_id, output_num)


def write_answer(answer: Answer, key: int, omit_content: bool, entry: Entry) -> int:
    """Gives the number of content bytes written."""
    answer.read.op_id, answer.read.output_num = split_key(key)
    answer.read.omit_content = omit_content
    value, spec = entry
    if spec is None:
        answer.failure.CopyFrom(value.to_proto())
    elif spec.dtype == dtypes.RESOURCE:
        if omit_content:
            codec.write_header(answer.tensor, spec.dtype, ())
        else:
            answer.failure.CopyFrom(Failure.of(NOT_DATA).to_proto())
    elif omit_content or value.nbytes > INLINE_BYTES:
        codec.write_header(answer.tensor, value.dtype, value.shape)
    else:
        codec.write_tensor(answer.tensor, value)
        return int(value.nbytes)
    return 0
