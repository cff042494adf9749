"""Large copies between workers, which go through a handle of their own so that workers can wait for them.

The source's own handle is then released where the program drops it, and the loan as soon as it has been copied.
"""

import functools

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.transport.batching import SizedItem
from teletensor.client.transport.bulk import MAX_VALUE_WEIGHT
from teletensor.common.packed import split_key
from teletensor.common.specs import TensorSpec
from teletensor.common.transport import INLINE_BYTES, MIN_LOAN_BYTES
from teletensor.protos.tensor_pb2 import RemoteTensorHandle
from teletensor.protos.worker_pb2 import Item

_SIZE_BITS = 3  # Sizes are rounded up to this many significant bits, so that few templates serve them all.


def loan_bytes(spec: TensorSpec, source: Device, target: Device) -> int:
    """About the size of the loan that a copy to another worker takes, or 0 if it takes none."""
    size = INLINE_BYTES if spec.shape is None else spec.nbytes
    if size < MIN_LOAN_BYTES or not (source.is_current and target.is_current):
        return 0
    step = 1 << (size.bit_length() - _SIZE_BITS)
    return -(-size // step) * step


def as_loan(handle: Handle) -> Handle:
    """Makes its release overtake the worker's queued ops. They may wait for it, so nothing but a pin may keep it."""
    release = SizedItem(Item(release=RemoteTensorHandle(op_id=split_key(handle.key)[0])))
    handle.__del__ = functools.partial(handle.device.link.outgoing.add, release)  # type: ignore[assignment]
    return handle


def copy_weight(spec: TensorSpec) -> int:
    """In the target's window. That alone bounds the memory of copies that are no loans, and of loans on a GPU."""
    size = spec.nbytes
    return 4 * size if size < MIN_LOAN_BYTES else min(size // 16, MAX_VALUE_WEIGHT)
